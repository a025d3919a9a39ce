"""What all agents that learn from a replay have in common."""

import dataclasses
import math
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent, AgentState, Lookahead, Memory
from agents.components.schedules import Schedule, check_range
from agents.errors import InputError
from agents.replay import Replay, ReplayBuffer
from agents.resets.resets import Resets
from agents.settings import (
    Count,
    Fixed,
    Limit,
    Multiplier,
    Natural,
    Positive,
    Real,
    Stateful,
    Traced,
)
from replay_memory.records import Transitions

_LONGEST_HORIZON = 100_000

Horizon = Fixed[Multiplier | Schedule]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyAgent(Agent):
    """Takes `updates_per_period` updates every `update_period` steps, after `min_replay_history`.

    `data_augmentation` shifts and brightens replayed images at random. A schedule of
    `update_horizon` is rounded. Targets have each reward times `reward_scale`, plus `reward_shift`.
    """

    replay: ReplayBuffer = dataclasses.field(default_factory=ReplayBuffer)
    replay_scheme: Fixed[Literal["uniform", "prioritized"]] = "uniform"
    update_horizon: Horizon = 1
    min_replay_history: Natural = 20_000
    update_period: Count = 4
    updates_per_period: Annotated[Count, Limit(1_000_000)] = 1
    data_augmentation: bool = False
    resets: Stateful[Resets | None] = None
    reward_scale: Traced[Positive | None] = None
    reward_shift: Traced[Real | None] = None

    # What `batch_bytes` grows with.
    batch_settings: ClassVar[str] = "ReplayBuffer.batch_size"

    def __post_init__(self) -> None:
        super().__post_init__()
        name, horizon = f"{type(self).__name__}.update_horizon", self.update_horizon
        check_range(name, horizon, 1, _LONGEST_HORIZON)
        if self.replay.hindsight:
            self.replay.hindsight.check_space(self.observation_space)
        if isinstance(horizon, Schedule) and horizon.extremes is None:
            raise InputError(
                f"{name} needs to know the largest value of its schedule. Give "
                f"{type(horizon).__name__} a property `extremes`: its smallest and largest value."
            )
        if self.data_augmentation and not spaces.has_image(self.observation_space):
            raise InputError(
                f"{type(self).__name__}.data_augmentation changes images, but the observation "
                f"space {self.observation_space} has none. Set it to False."
            )

    @property
    def longest_horizon(self) -> int:
        """The most that `lookahead` gives."""
        if not isinstance(self.update_horizon, Schedule):
            return self.update_horizon
        return round(max(self.update_horizon.extremes or ()))

    @property
    def batch_bytes(self) -> int:
        """The least that an update needs, whose networks read two observations of each example."""
        inputs = sum(math.prod(leaf.shape) for leaf in spaces.leaves(self.observation_space))
        return int(self.replay.batch_size * 2 * 4 * inputs * self.stack_size)

    def lookahead(self, state: AgentState, step: jax.Array) -> Lookahead:
        gamma, _ = super().lookahead(state, step)
        if not isinstance(self.update_horizon, Schedule):
            return Lookahead(gamma)
        return Lookahead(gamma, jnp.round(self.update_horizon(step)).astype(jnp.int32))

    def learnt_reward(self, reward: jax.Array, steps: jax.Array | None = None) -> jax.Array:
        """Scales and shifts one step's rewards, or sums over these discounted `steps`."""
        if self.reward_scale is not None:
            reward = self.reward_scale * reward
        if self.reward_shift is not None:
            reward = reward + self.reward_shift * (1.0 if steps is None else steps)
        return reward

    def for_targets(self, batch: Transitions) -> Transitions:
        """Returns the batch with the rewards and the discounts that targets are made of."""
        reward = self.learnt_reward(batch.reward, batch.discounted_steps)
        discount = self.zero_if_stuck(batch.discount, batch.next_observation)
        return batch._replace(reward=reward, discount=discount)

    @property
    def memory(self) -> Memory:
        return Replay(
            settings=self.replay,
            horizon=self.longest_horizon,
            prioritized=self.replay_scheme == "prioritized",
            warm_up=self.min_replay_history,
            period=self.update_period,
            repeats=self.updates_per_period,
            augments=self.data_augmentation,
            resets=self.resets,
        )
