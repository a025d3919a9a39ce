"""A network together with its parameters, which can be called, saved and loaded alone."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.networks import Network, modes
from agents.policy import description, tensor_file, upgrade
from replay_memory.records import Tree

_KIND = "model"


class Model:
    """Calls a Flax module on batches. `params` is a nested dict of arrays."""

    def __init__(self, network: Network, params: Tree) -> None:
        self.network, self.params = network, jax.tree.map(jnp.array, params)
        self._apply = jax.jit(
            lambda params, *args, **kwargs: modes.apply(network, params, None, *args, **kwargs)
        )

    @classmethod
    def create(cls, network: Network, *inputs: Tree, seed: int = 0) -> "Model":
        """Returns a model with fresh parameters, for batches like `inputs`."""
        return cls(network, modes.init_params(network, jax.random.key(seed), *inputs))

    def __call__(self, *inputs: Tree, **named_inputs: Tree) -> Any:
        return jax.tree.map(np.array, self._apply(self.params, *inputs, **named_inputs))

    def clone(self) -> "Model":
        """Returns the same network with a copy of the parameters."""
        return Model(self.network, self.params)

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {
            "network": description.describe(self.network),
            "layout": tensor_file.layout(self.params),
        }
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        tensor_file.write(Path(path), _KIND, header, tensor_file.flatten(self.params))


def load_model(path: str | os.PathLike[str]) -> Model:
    """Loads what `Model.save` wrote. No code runs from the file."""
    contents = tensor_file.read(Path(path).expanduser(), _KIND)
    params = tensor_file.from_layout(contents.header["layout"], contents.arrays)
    network, params = upgrade.model(contents, params)
    return Model(description.rebuild(network), params)
