"""Pure learning rules, and the policy file that stores what they learnt."""

from agents.actor_critic.a2c import A2CAgent
from agents.actor_critic.crossq import CrossQAgent
from agents.actor_critic.ppo import PPOAgent
from agents.actor_critic.sac import SACAgent
from agents.actor_critic.simba_v2 import SimbaV2Agent
from agents.actor_critic.td3 import DDPGAgent, TD3Agent
from agents.actor_critic.tqc import TQCAgent
from agents.agent import Agent, AgentState, LearnerOutput, Lookahead, Mode, register_agent
from agents.components.metrics import Histogram, Max, Min
from agents.components.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from agents.components.optimizers import Adam, AdamW, LaProp, Optimizer, RAdam, RMSProp
from agents.components.schedules import (
    CosineSchedule,
    ExponentialSchedule,
    LinearSchedule,
    Schedule,
    StepSchedule,
    final_value,
)
from agents.components.two_hot import TwoHot, symexp, symlog
from agents.errors import InputError
from agents.hindsight import Hindsight
from agents.imitation.cloning import Cloning
from agents.imitation.curiosity import Curiosity
from agents.imitation.demonstrations import Demonstrations
from agents.imitation.gail import GAIL
from agents.imitation.rnd import RND
from agents.imitation.signal import Experience, Extrinsic, RewardSignal
from agents.losses import (
    clipped_surrogate_loss,
    lambda_returns,
    midpoints,
    project_distribution,
    quantile_loss,
)
from agents.multi_agent.alpha_zero import AlphaZeroAgent
from agents.multi_agent.learners.independent import IndependentDDPG, IndependentSAC
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.learners.maddpg import MADDPG
from agents.multi_agent.learners.opponent_model import DDPGOM, DDPGToM
from agents.multi_agent.learners.parts import Part
from agents.multi_agent.learners.pr2 import PR2, PR2Soft
from agents.multi_agent.learners.pr2_k import PR2K
from agents.multi_agent.learners.rommeo import ROMMEO
from agents.multi_agent.simulator import Simulator
from agents.multi_agent.team.policy import TeamPolicy
from agents.multi_agent.team.self_play import SelfPlay
from agents.networks import (
    GRU,
    LSTM,
    MLP,
    S5,
    BatchRenormMLP,
    Cell,
    FourierBasis,
    GTrXL,
    ImpalaCNN,
    MinGRU,
    MultiInput,
    NatureCNN,
    QNetwork,
    ResNet,
    SimBa,
    SimBaV2,
    SmallCNN,
    ValueNetwork,
)
from agents.networks.convolution import Conv
from agents.networks.dense import Dense
from agents.networks.linear_cells import linear_recurrence
from agents.networks.modes import differentiate
from agents.networks.simba import SimBaV2Head
from agents.networks.torsos import run_network
from agents.off_policy import OffPolicyAgent
from agents.offline.bc import BCAgent
from agents.offline.iql import IQLAgent
from agents.offline.td3_bc import ReBRACAgent, TD3BCAgent
from agents.on_policy import OnPolicyAgent, Rollout
from agents.policy.loading import load_policy
from agents.policy.model import Model, load_model
from agents.policy.policy import Policy
from agents.replay import Replay, ReplayBuffer
from agents.resets.redo import ReDo
from agents.resets.resets import Resets
from agents.resets.shrink_and_perturb import ShrinkAndPerturb
from agents.settings import Fixed, Stateful, Traced, configurable, with_defaults
from agents.trajectory_replay import TrajectoryReplay
from agents.value.bbf import BBFAgent
from agents.value.dqn import DQNAgent
from agents.value.hl_gauss import HLGaussAgent
from agents.value.implicit_quantile import ImplicitQuantileAgent
from agents.value.munchausen import MunchausenAgent, MunchausenIQNAgent
from agents.value.pqn import PQNAgent
from agents.value.quantile import QuantileAgent
from agents.value.r2d2 import R2D2Agent
from agents.value.rainbow import RainbowAgent
from agents.value.regularized import DQNClippedAgent, DQNRegAgent
from agents.value.spr import SPRAgent
from agents.value.support import clipped_share
from agents.value.value_agent import take
from agents.world_model.dreamer import DreamerAgent

__all__ = [
    "DDPGOM",
    "GAIL",
    "GRU",
    "LSTM",
    "MADDPG",
    "MLP",
    "PR2",
    "PR2K",
    "RND",
    "ROMMEO",
    "S5",
    "A2CAgent",
    "Adam",
    "AdamW",
    "Agent",
    "AgentState",
    "AlphaZeroAgent",
    "BBFAgent",
    "BCAgent",
    "BatchRenormMLP",
    "Cell",
    "Cloning",
    "Conv",
    "CosineSchedule",
    "CrossQAgent",
    "Curiosity",
    "DDPGAgent",
    "DDPGToM",
    "DQNAgent",
    "DQNClippedAgent",
    "DQNRegAgent",
    "Demonstrations",
    "Dense",
    "DreamerAgent",
    "Experience",
    "ExponentialSchedule",
    "Extrinsic",
    "Fixed",
    "FourierBasis",
    "GTrXL",
    "GaussianNoise",
    "HLGaussAgent",
    "Hindsight",
    "Histogram",
    "IQLAgent",
    "ImpalaCNN",
    "ImplicitQuantileAgent",
    "IndependentDDPG",
    "IndependentSAC",
    "InputError",
    "JointLearner",
    "LaProp",
    "LearnerOutput",
    "LinearSchedule",
    "Lookahead",
    "Max",
    "Min",
    "MinGRU",
    "Mode",
    "Model",
    "MultiInput",
    "MunchausenAgent",
    "MunchausenIQNAgent",
    "NatureCNN",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "Optimizer",
    "OrnsteinUhlenbeckNoise",
    "PPOAgent",
    "PQNAgent",
    "PR2Soft",
    "Part",
    "Policy",
    "QNetwork",
    "QuantileAgent",
    "R2D2Agent",
    "RAdam",
    "RMSProp",
    "RainbowAgent",
    "ReBRACAgent",
    "ReDo",
    "Replay",
    "ReplayBuffer",
    "ResNet",
    "Resets",
    "RewardSignal",
    "Rollout",
    "SACAgent",
    "SPRAgent",
    "Schedule",
    "SelfPlay",
    "ShrinkAndPerturb",
    "SimBa",
    "SimBaV2",
    "SimBaV2Head",
    "SimbaV2Agent",
    "Simulator",
    "SmallCNN",
    "Stateful",
    "StepSchedule",
    "TD3Agent",
    "TD3BCAgent",
    "TQCAgent",
    "TeamPolicy",
    "Traced",
    "TrajectoryReplay",
    "TwoHot",
    "ValueNetwork",
    "clipped_share",
    "clipped_surrogate_loss",
    "configurable",
    "differentiate",
    "final_value",
    "lambda_returns",
    "linear_recurrence",
    "load_model",
    "load_policy",
    "midpoints",
    "project_distribution",
    "quantile_loss",
    "register_agent",
    "run_network",
    "symexp",
    "symlog",
    "take",
    "with_defaults",
]
