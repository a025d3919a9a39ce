"""What all agents that learn from a replay have in common."""

import dataclasses
from typing import Annotated, Literal

from agents import spaces
from agents.agent import Agent
from agents.errors import InputError
from agents.memory import Memory, Replay, ReplayBuffer
from agents.settings import Count, Fixed, Limit, Multiplier, Natural


@dataclasses.dataclass(frozen=True, kw_only=True)
class OffPolicyAgent(Agent):
    """After `min_replay_history` steps, takes `updates_per_period` every `update_period` steps.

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
            buffer=self.replay,
            horizon=self.update_horizon,
            prioritized=self.replay_scheme == "prioritized",
            warm_up=self.min_replay_history,
            period=self.update_period,
            repeats=self.updates_per_period,
            augments=self.data_augmentation,
        )
