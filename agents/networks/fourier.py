"""Fixed features for linear value functions on a few bounded numbers."""

import itertools
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.networks.torsos import VectorTorso, configurable_network
from agents.settings import Count, Limit
from replay_memory.records import Tree

_MOST_FEATURES = 1_000_000


@configurable_network
class FourierBasis(VectorTorso, kw_only=True):
    """The features cos(π c·x) of Konidaris et al. 2011, for every c in {0, ..., order}ᵈ but 0.

    The bounds, if given, scale x to [0, 1]. A Q-network's head on it has no bias.
    """

    order: Annotated[Count, Limit(_MOST_FEATURES)] = 3

    head_has_bias: ClassVar[bool] = False

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return ()

    def encode(self, inputs: Tree) -> jax.Array:
        x = super().encode(inputs)
        if (self.order + 1) ** x.shape[-1] > _MOST_FEATURES:
            raise InputError(
                f"FourierBasis.order = {self.order} on {x.shape[-1]} numbers gives more than "
                f"{_MOST_FEATURES:,} features. Lower the order, or use @MLP()."
            )
        orders = itertools.product(range(self.order + 1), repeat=x.shape[-1])
        c = np.array(list(orders)[1:], np.float32)
        return jnp.cos(jnp.pi * ((x + 1) / 2 if self.input_low else x) @ c.T)
