"""What goes into the ring and what comes out of it."""

from typing import Any, NamedTuple

import jax

Tree = Any


class Step(NamedTuple):
    """One environment step. Leaves lead with [env] going in, and [time, batch] in a window.

    `next_observation` is the true successor, never the first observation of the next episode.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_observation: Tree
    extras: Tree = ()


class Transitions(NamedTuple):
    """A batch of n-step transitions, whose target is `reward + discount * V(next_observation)`.

    `discount` is gamma to the number of steps taken, or 0 after a termination. `weight` is the
    importance weight.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    discount: jax.Array
    next_observation: Tree
    weight: jax.Array
    extras: Tree = ()
