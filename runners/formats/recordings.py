"""What every reader of demonstrations returns."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import NDArray

from replay_memory.records import Tree


class Trajectory(NamedTuple):
    """T steps and their T + 1 observations, in the environment's units. Leaves lead with time.

    One that did not terminate was truncated, or the recording stopped.
    """

    observations: Tree
    actions: Tree
    rewards: NDArray[np.float64]
    terminated: bool


class Recording(NamedTuple):
    """`source` names the file or dataset in messages."""

    source: str
    observation_space: Space[Any]
    action_space: Space[Any]
    episodes: list[Trajectory]
