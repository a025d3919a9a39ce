"""Pure learning rules, and the policy file that stores what they learnt."""

from agents.agent import Agent, AgentState, Mode, register_agent
from agents.errors import InputError
from agents.memory import ReplayBuffer
from agents.networks import MLP, NatureCNN, SmallCNN
from agents.optimizers import Adam, RMSProp
from agents.policy import Policy, load_policy
from agents.schedules import LinearSchedule
from agents.value.dqn import DQNAgent
from agents.value.implicit_quantile import ImplicitQuantileAgent
from agents.value.quantile import QuantileAgent
from agents.value.rainbow import RainbowAgent

__all__ = [
    "MLP",
    "Adam",
    "Agent",
    "AgentState",
    "DQNAgent",
    "ImplicitQuantileAgent",
    "InputError",
    "LinearSchedule",
    "Mode",
    "NatureCNN",
    "Policy",
    "QuantileAgent",
    "RMSProp",
    "RainbowAgent",
    "ReplayBuffer",
    "SmallCNN",
    "load_policy",
    "register_agent",
]
