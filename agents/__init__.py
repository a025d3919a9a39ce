"""Pure learning rules, and the policy file that stores what they learnt."""

from agents.actor_critic.a2c import A2CAgent
from agents.actor_critic.ppo import PPOAgent
from agents.actor_critic.sac import SACAgent
from agents.actor_critic.td3 import DDPGAgent, TD3Agent
from agents.actor_critic.tqc import TQCAgent
from agents.agent import Agent, AgentState, Mode, register_agent
from agents.errors import InputError
from agents.memory import ReplayBuffer
from agents.model import Model, load_model
from agents.networks import (
    MLP,
    FourierBasis,
    ImpalaCNN,
    MultiInput,
    NatureCNN,
    SmallCNN,
    ValueNetwork,
)
from agents.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from agents.optimizers import Adam, RAdam, RMSProp
from agents.policy import Policy, load_policy
from agents.schedules import LinearSchedule
from agents.value.dqn import DQNAgent
from agents.value.implicit_quantile import ImplicitQuantileAgent
from agents.value.munchausen import MunchausenAgent, MunchausenIQNAgent
from agents.value.pqn import PQNAgent
from agents.value.quantile import QuantileAgent
from agents.value.rainbow import RainbowAgent
from agents.value.regularized import DQNClippedAgent, DQNRegAgent

__all__ = [
    "MLP",
    "A2CAgent",
    "Adam",
    "Agent",
    "AgentState",
    "DDPGAgent",
    "DQNAgent",
    "DQNClippedAgent",
    "DQNRegAgent",
    "FourierBasis",
    "GaussianNoise",
    "ImpalaCNN",
    "ImplicitQuantileAgent",
    "InputError",
    "LinearSchedule",
    "Mode",
    "Model",
    "MultiInput",
    "MunchausenAgent",
    "MunchausenIQNAgent",
    "NatureCNN",
    "OrnsteinUhlenbeckNoise",
    "PPOAgent",
    "PQNAgent",
    "Policy",
    "QuantileAgent",
    "RAdam",
    "RMSProp",
    "RainbowAgent",
    "ReplayBuffer",
    "SACAgent",
    "SmallCNN",
    "TD3Agent",
    "TQCAgent",
    "ValueNetwork",
    "load_model",
    "load_policy",
    "register_agent",
]
