"""What an agent learns from and when: the link between the ring and `Agent.update`.

A lesson is one bout of learning: a fixed number of updates, due after a fixed number of steps.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import Agent, AgentState, Metrics
from agents.augmentation import augment_batch
from agents.errors import InputError
from agents.schedules import Schedule, value_at
from agents.settings import Count32, Fixed, NonNegative, Settings, Size, configurable
from replay_memory import Ring, RingState, sampling, views
from replay_memory.records import Tree

# Keeps a step with zero loss in the draw, and its importance weight finite.
_SMALLEST_PRIORITY = 1e-10
# A team's metric 'loss/a' is a sum over the updates that its metric 'new_updates/a' counts.
OWN_UPDATES = "new_updates"


class Lesson(NamedTuple):
    """The result of a lesson. `metrics` are sums over its `updates`."""

    state: AgentState
    ring_state: RingState
    metrics: Metrics
    updates: jax.Array


class Memory(abc.ABC):
    @abc.abstractmethod
    def ring(self, num_envs: int, stack_size: int) -> Ring: ...

    @abc.abstractmethod
    def lessons_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        """Returns how many lessons are due within the first `steps` environment steps."""

    def round_size(self, num_envs: int) -> int:
        """Returns the number of steps of which an iteration is a multiple."""
        return num_envs

    @abc.abstractmethod
    def learn(
        self,
        agent: Agent,
        state: AgentState,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
    ) -> Lesson: ...


@configurable
class ReplayBuffer(Settings):
    """The size of a replay and of its batches.

    Attributes:
        replay_capacity: Observations kept, over all environments. An episode holds one more
            observation than it has steps.
        batch_size: Examples in one update.
        priority_exponent: A prioritized step is drawn in proportion to its loss to this power.
        importance_exponent: Its weight is its probability to minus this power.
    """

    replay_capacity: Fixed[Count32] = 1_000_000
    batch_size: Size = 32
    priority_exponent: NonNegative | Schedule = 0.5
    importance_exponent: NonNegative | Schedule = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay(Memory):
    """Learns from n-step `Transitions`, drawn from all the steps that are still stored.

    With `sequence_length`, a batch is made of sequences, which together hold `batch_size` steps.
    """

    buffer: ReplayBuffer
    horizon: int
    prioritized: bool
    warm_up: int
    period: int
    repeats: int
    augments: bool = False
    sequence_length: int | None = None
    burn_in: int = 0

    @property
    def span(self) -> int:
        return self.burn_in + (self.sequence_length or 1) + self.horizon - 1

    def ring(self, num_envs: int, stack_size: int) -> Ring:
        # In the worst case every step ends an episode, and so takes two observations.
        if self.buffer.replay_capacity < (least := 2 * self.span * num_envs):
            raise InputError(
                f"ReplayBuffer.replay_capacity = {self.buffer.replay_capacity} is too small for "
                f"samples of {self.span} steps from {num_envs} environments. Make it {least} or "
                "more."
            )
        return Ring(
            length=self.buffer.replay_capacity // num_envs,
            columns=num_envs,
            span=self.span,
            stack_size=stack_size,
            prioritized=self.prioritized,
        )

    def start(self, num_envs: int) -> int:
        """Returns the step from which periods count."""
        return max(self.warm_up, (self.span - 1) * num_envs)

    def lessons_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return np.maximum(steps - self.start(num_envs), 0) // self.period * self.repeats

    def batch_size(self, agent: Agent, ring: Ring) -> int:
        return self.buffer.batch_size

    def draw(self, ring: Ring, state: RingState, key: jax.Array, size: int) -> sampling.Selection:
        """Picks steps evenly from those that a lesson learns from."""
        return sampling.uniform(ring, state, key, size)

    def learn(
        self,
        agent: Agent,
        state: AgentState,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
        rewards: views.Rewards | None = None,
    ) -> Lesson:
        sample_key, update_key = jax.random.split(key)
        batch_size = max(self.buffer.batch_size // (self.sequence_length or 1), 1)
        if self.prioritized:
            exponent = value_at(self.buffer.importance_exponent, step)
            selection = sampling.prioritized(ring, ring_state, sample_key, batch_size, exponent)
        else:
            selection = sampling.uniform(ring, ring_state, sample_key, batch_size)
        if self.sequence_length is None:
            batch = views.transitions(ring, ring_state, selection, agent.gamma, rewards)
        else:
            window = self.sequence_length, self.burn_in
            batch = views.sequences(ring, ring_state, selection, agent.gamma, *window, rewards)
        if self.augments:
            update_key, augment_key = jax.random.split(update_key)
            batch = augment_batch(agent.observation_space, batch, augment_key)
        state, losses, metrics = agent.update(state, batch, update_key, step)
        if self.prioritized and losses is not None:
            exponent = value_at(self.buffer.priority_exponent, step)
            size = jnp.abs(losses).reshape(batch_size, -1).mean(-1)
            priority = jnp.maximum(size, _SMALLEST_PRIORITY) ** exponent
            ring_state = sampling.set_priorities(ring, ring_state, selection, priority)
        return Lesson(state, ring_state, metrics, jnp.ones((), jnp.int32))


def repeat(
    function: Callable[[Tree, jax.Array], Tree], count: jax.Array, carry: Tree, key: jax.Array
) -> tuple[Tree, Tree]:
    """Calls a function `count` times. Returns the last carry, and the sums of its other output."""
    traced_once = jax.jit(function, inline=True)

    def once(index: jax.Array, state: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        carry, numbers = traced_once(state[0], jax.random.fold_in(key, index))
        return carry, jax.tree.map(jnp.add, state[1], numbers)

    zeros = jax.tree.map(jnp.zeros_like, traced_once.eval_shape(carry, key)[1])
    return jax.lax.fori_loop(0, count, once, (carry, zeros))
