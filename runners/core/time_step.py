"""What the environments hand to the loop."""

from typing import Any, NamedTuple

from replay_memory.records import Tree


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
