"""What the environments hand to the loop."""

from typing import Any, NamedTuple

from replay_memory.records import NO_INFO, Info, Tree

# A step's own reward is one number, which the logs add up. An environment with several players also
# gives a vector of theirs under this key of `info`, and that is what the agent gets.
PLAYER_REWARDS = "levodopa_player_rewards"


class TimeStep(NamedTuple):
    """The result of one action in each environment.

    `next_observation` is the true successor. `observation` is the one to act on next, which after
    an ending is the new episode's first. `reward` is [env], or [env, player]. `info` has
    only the entries that the agent stores, and after an ending it is still the step's own.
    """

    reward: Any
    terminated: Any
    truncated: Any
    next_observation: Tree
    observation: Tree
    info: Info = NO_INFO
