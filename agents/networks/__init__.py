"""Flax modules: torsos that turn observations into features, and the heads on top of them."""

from agents.networks.batch_renorm import BatchRenormMLP as BatchRenormMLP
from agents.networks.cells import GRU as GRU
from agents.networks.cells import LSTM as LSTM
from agents.networks.cells import Cell as Cell
from agents.networks.fourier import FourierBasis as FourierBasis
from agents.networks.gtrxl import GTrXL as GTrXL
from agents.networks.heads import ValueNetwork as ValueNetwork
from agents.networks.impala import ImpalaCNN as ImpalaCNN
from agents.networks.linear_cells import S5 as S5
from agents.networks.linear_cells import MinGRU as MinGRU
from agents.networks.observations import Network as Network
from agents.networks.observations import choose_network as choose_network
from agents.networks.q_network import QNetwork as QNetwork
from agents.networks.resnet import ResNet as ResNet
from agents.networks.simba import SimBa as SimBa
from agents.networks.simba import SimBaV2 as SimBaV2
from agents.networks.torsos import MLP as MLP
from agents.networks.torsos import MultiInput as MultiInput
from agents.networks.torsos import NatureCNN as NatureCNN
from agents.networks.torsos import SmallCNN as SmallCNN
from agents.networks.torsos import Torso as Torso
