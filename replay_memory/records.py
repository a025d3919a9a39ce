"""What goes into the ring and what comes out of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Tree = Any
# The entries of a step's `info` that an agent's `info_keys` name, and the shapes of one step's.
Info = dict[str, Any]
InfoShapes = Mapping[str, tuple[int, ...]]
NO_INFO: Info = {}


class Step(NamedTuple):
    """One environment step. Leaves lead with [env] going in, and [time, env] in a rollout.

    `next_observation` is the true successor, never the first observation of the next episode.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_observation: Tree
    extras: Tree = ()
    info: Info = NO_INFO

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated


class History(NamedTuple):
    """The [sequence, time] steps around a batch of transitions, for a recurrent network.

    `extras` are those of each sequence's first step. `first` and `last` say where each transition's
    first and last step lie, once the two axes are flattened.
    """

    observation: Tree
    is_first: jax.Array
    extras: Tree
    first: jax.Array
    last: jax.Array
    action: Tree = None
    reward: Any = None


class Future(NamedTuple):
    """The [batch, k] steps from each sampled one on.

    `action[:, 0]` is the sampled step's own. `action[:, k]` earns `reward[:, k]` and leads to
    `observation[:, k]`. `valid` is false for steps beyond the episode or the rollout.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    valid: jax.Array
    info: Info = NO_INFO


class Transitions(NamedTuple):
    """A batch of n-step transitions, whose target is `reward + discount * V(next_observation)`.

    `discount` is gamma to the number of steps taken, or 0 after a termination. `weight` is the
    importance weight. `info` is that of the first step alone. `discounted_steps` is what `reward`
    would be if each step paid 1, and None stands for one step.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    discount: jax.Array
    next_observation: Tree
    weight: jax.Array
    extras: Tree = ()
    history: History | None = None
    future: Future | None = None
    info: Info = NO_INFO
    discounted_steps: jax.Array | None = None


class Trajectories(NamedTuple):
    """[batch, time] rows of consecutive observations, which run on through the ends of episodes.

    A row has the `reward` and the `info` that came with its observation, and the `action` that was
    chosen there. An episode's first row has zeros for those two. Its final observation has a row
    of its own, which `is_last` marks and whose action is zero. `is_terminal` marks those of the
    last rows that no time limit brought about. `context` has the annotations of row 0.
    """

    observation: Tree
    action: Tree
    reward: jax.Array
    is_first: jax.Array
    is_last: jax.Array
    is_terminal: jax.Array
    info: Info = NO_INFO
    context: Tree = None


class GoalFunctions(NamedTuple):
    """Each maps a batch of achieved goals and one of desired goals to a [batch] array."""

    reward: Callable[[Tree, Tree], jax.Array]
    terminated: Callable[[Tree, Tree], jax.Array] | None = None


def cast_like(old: Tree, new: Tree) -> Tree:
    """Returns `new` in the dtypes of `old`, as the state of a compiled loop must keep them.

    Under `jax_enable_x64`, arithmetic widens 32-bit values.
    """
    return jax.tree.map(lambda before, after: jnp.asarray(after, before.dtype), old, new)
