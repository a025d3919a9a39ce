"""What all agents that learn from a replay have in common."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents import spaces
from agents.agent import Agent, AgentState, LearnerOutput, Memory
from agents.components.augmentation import augment_batch
from agents.components.metrics import collect
from agents.components.schedules import Schedule, value_at
from agents.errors import InputError
from agents.settings import (
    Count,
    Count32,
    Fixed,
    Limit,
    Multiplier,
    Natural,
    NonNegative,
    Settings,
    Size,
    configurable,
)
from replay_memory import Ring, RingState, Transitions, sampling, views

# Keeps a step with zero loss in the draw, and its importance weight finite.
_SMALLEST_PRIORITY = 1e-10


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

    settings: ReplayBuffer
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

    def buffer(self, num_envs: int, stack_size: int) -> Ring:
        # In the worst case every step ends an episode, and so takes two observations.
        if self.settings.replay_capacity < (least := 2 * self.span * num_envs):
            raise InputError(
                f"ReplayBuffer.replay_capacity = {self.settings.replay_capacity} is too small for "
                f"samples of {self.span} steps from {num_envs} environments. Make it {least} or "
                "more."
            )
        return Ring(
            length=self.settings.replay_capacity // num_envs,
            columns=num_envs,
            span=self.span,
            stack_size=stack_size,
            prioritized=self.prioritized,
        )

    def start(self, num_envs: int) -> int:
        """Returns the step from which periods count."""
        return max(self.warm_up, (self.span - 1) * num_envs)

    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return np.maximum(steps - self.start(num_envs), 0) // self.period * self.repeats

    def batch_size(self, agent: Agent, ring: Ring) -> int:
        return self.settings.batch_size

    def draw(self, ring: Ring, state: RingState, key: jax.Array, size: int) -> sampling.Selection:
        """Picks steps evenly from those that a learner step learns from."""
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
    ) -> LearnerOutput:
        sample_key, update_key = jax.random.split(key)
        batch_size = max(self.settings.batch_size // (self.sequence_length or 1), 1)
        if self.prioritized:
            exponent = value_at(self.settings.importance_exponent, step)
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
            exponent = value_at(self.settings.priority_exponent, step)
            size = jnp.abs(losses).reshape(batch_size, -1).mean(-1)
            priority = jnp.maximum(size, _SMALLEST_PRIORITY) ** exponent
            ring_state = sampling.set_priorities(ring, ring_state, selection, priority)
        return LearnerOutput(state, ring_state, collect(metrics), updates=jnp.ones((), jnp.int32))

    def sample(
        self, agent: Agent, ring: Ring, state: RingState, key: jax.Array, size: int
    ) -> Transitions:
        ring = dataclasses.replace(ring, span=self.horizon)
        if not (state.size >= ring.span).any():
            raise InputError("The replay holds no whole transition yet. Train for longer first.")
        return views.transitions(ring, state, sampling.uniform(ring, state, key, size), agent.gamma)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyAgent(Agent):
    """Takes `updates_per_period` updates every `update_period` steps, after `min_replay_history`.

    `data_augmentation` shifts and brightens replayed images at random.
    """

    replay: ReplayBuffer = dataclasses.field(default_factory=ReplayBuffer)
    replay_scheme: Fixed[Literal["uniform", "prioritized"]] = "uniform"
    update_horizon: Fixed[Multiplier] = 1
    min_replay_history: Natural = 20_000
    update_period: Count = 4
    updates_per_period: Annotated[Count, Limit(1_000_000)] = 1
    data_augmentation: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_augmentation and not spaces.has_image(self.observation_space):
            raise InputError(
                f"{type(self).__name__}.data_augmentation changes images, but the observation "
                f"space {self.observation_space} has none. Set it to False."
            )

    @property
    def memory(self) -> Memory:
        return Replay(
            settings=self.replay,
            horizon=self.update_horizon,
            prioritized=self.replay_scheme == "prioritized",
            warm_up=self.min_replay_history,
            period=self.update_period,
            repeats=self.updates_per_period,
            augments=self.data_augmentation,
        )
