"""Flax modules: torsos that turn observations into features, and the heads on top of them."""

from agents.networks.fourier import FourierBasis
from agents.networks.heads import ValueNetwork
from agents.networks.impala import ImpalaCNN
from agents.networks.observations import Network, choose_network
from agents.networks.q_network import QNetwork
from agents.networks.torsos import MLP, MultiInput, NatureCNN, SmallCNN, Torso

__all__ = [
    "MLP",
    "FourierBasis",
    "ImpalaCNN",
    "MultiInput",
    "NatureCNN",
    "Network",
    "QNetwork",
    "SmallCNN",
    "Torso",
    "ValueNetwork",
    "choose_network",
]
