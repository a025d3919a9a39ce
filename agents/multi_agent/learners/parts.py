"""What a joint learner is made of: networks with a loss each, and the batch that they read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from agents.multi_agent.learners.nets import Nets, Seen


class Batch(NamedTuple):
    """Steps as one player saw them. `weight` is 0 where it was absent.

    `next_b` comes from the others' target policies. It and `x` are only for a learner that
    `sees_peers`.
    """

    o: Seen
    a: jax.Array
    b: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_o: Seen
    weight: jax.Array
    x: Any = None
    next_x: Any = None
    next_b: Any = None


class Part(NamedTuple):
    """One network. A signature such as 'oab->q' gives its inputs and its output.

    `loss` gives each example's. With `on_recent` those are the newest steps, not random ones.
    """

    signature: str
    loss: Callable[[Nets, Batch, jax.Array, jax.Array], jax.Array]
    on_recent: bool = False
    has_target: bool = False
