"""Flax modules: torsos that turn observations into features, and the heads on top of them."""

from agents.networks.observations import Network, choose_network
from agents.networks.q_network import QNetwork
from agents.networks.torsos import MLP, MultiInput, NatureCNN, SmallCNN, Torso

__all__ = [
    "MLP",
    "MultiInput",
    "NatureCNN",
    "Network",
    "QNetwork",
    "SmallCNN",
    "Torso",
    "choose_network",
]
