import gin
from gymnasium.spaces import Box, Discrete

from agents import RainbowAgent
from runners.run_experiment import load_gin_configs
from tests import support

WITH_ONLY_AGENTS = """
import sys, gin
from gymnasium.spaces import Box, Discrete
import agents
gin.parse_config("DQNAgent.gamma = 0.5")
print(agents.RainbowAgent(observation_space=Box(0, 1), action_space=Discrete(2)).gamma)
print("runners" in sys.modules)
"""


def gamma():
    return RainbowAgent(observation_space=Box(0, 1), action_space=Discrete(2)).gamma


def test_a_binding_reaches_a_subclass_with_only_agents_imported():
    assert support.run_python("-c", WITH_ONLY_AGENTS).stdout.split() == ["0.5", "False"]


def test_the_command_lines_rank_does_not_outlive_its_bindings():
    load_gin_configs([], ["DQNAgent.gamma = 1"])
    gin.parse_config("RainbowAgent.gamma = 0.5")
    assert gamma() == 1

    gin.clear_config()
    gin.parse_config(["DQNAgent.gamma = 1", "RainbowAgent.gamma = 0.5"])
    assert gamma() == 0.5
