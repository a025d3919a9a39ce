"""What every adapter hands to the loop."""

from typing import Any, NamedTuple

from gymnasium.spaces import Space

from replay_memory.records import Tree


class Traits(NamedTuple):
    """What an agent and the runner need to know about an environment.

    A player of a game also has `others`: the other players' observation and action spaces.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    stack_size: int
    time_limit: int | None
    takes_turns: bool = False
    others: tuple[Space[Any], Space[Any]] | None = None


class TimeStep(NamedTuple):
    """The result of one action in each environment.

    `next_observation` is the true successor. `observation` is the one to act on next, which after
    an ending is the new episode's first.
    """

    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Tree
    observation: Tree


class Episode(NamedTuple):
    """A finished episode. `step` is the run's step count when it ended."""

    step: int
    env: int
    total_reward: float
    length: int
    info: dict[str, float]
