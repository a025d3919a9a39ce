"""The networks that `network` can be bound to. Each turns float inputs into features."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, TypeVar, cast

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.networks.convolution import Conv
from agents.networks.dense import Dense
from agents.networks.flags import flags_of, is_training
from agents.settings import MOST_LAYERS, Multiplier, Range, Real, Settings, Size, Widths
from replay_memory.records import Tree

Layer = Callable[[jax.Array], jax.Array]
Activation = Literal["relu", "tanh", "swish", "elu", "gelu"]
Initializer = Literal["xavier_uniform", "fan_in_uniform", "he_normal", "orthogonal"]
Padding = Literal["SAME", "VALID"]
Convolutions = Annotated[tuple[tuple[Multiplier, ...], ...], MOST_LAYERS]
INITIALIZERS = {
    "xavier_uniform": nn.initializers.xavier_uniform(),
    "fan_in_uniform": nn.initializers.variance_scaling(3**-0.5, "fan_in", "uniform"),
    "he_normal": nn.initializers.he_normal(),
    "orthogonal": nn.initializers.orthogonal(2**0.5),
}
T = TypeVar("T")


def configurable_network(cls: T) -> T:
    return cast(T, gin.configurable(cls, denylist=["parent", "name"]))


def side_by_side(inputs: Tree) -> jax.Array:
    """Joins a batch of trees into one [batch, size] array."""
    return jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(inputs)], -1)


class Torso(nn.Module, Settings, kw_only=True):
    """An encoder followed by dense layers, which a head may make noisy or condition.

    Each dense layer is followed by `dropout`, `layer_norm` and the activation, in that order.
    `norm_after_activation` swaps the last two.
    """

    activation: Activation = "relu"
    initializer: Initializer = "xavier_uniform"
    layer_norm: bool = False
    norm_after_activation: bool = False
    dropout: Annotated[float, Range(lambda x: 0 <= x < 1, "of 0 or more and below 1")] = 0.0

    head_has_bias: ClassVar[bool] = True

    def __post_init__(self) -> None:
        Settings.__post_init__(self)
        super().__post_init__()

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        raise NotImplementedError

    def encode(self, inputs: Tree) -> jax.Array:
        """Returns the [batch, feature] array that the dense layers read."""
        return side_by_side(inputs)

    @nn.compact
    def __call__(
        self, inputs: Tree, dense: Callable[..., Layer] = Dense, condition: Layer | None = None
    ) -> jax.Array:
        """`condition` is applied once, to the first features that have been learnt."""
        x = self.encode(inputs)
        sizes = self.dense_sizes
        conditioned_layer = min(len(sizes), 1 if isinstance(self, MLP) else 0)
        for index in range(len(sizes) + 1):
            if condition is not None and index == conditioned_layer:
                x = condition(side_by_side(x))
            if index < len(sizes):
                layer = dense(sizes[index], kernel_init=self.kernel_init, name=f"dense_{index}")
                x = layer(x)
                if self.dropout:
                    x = nn.Dropout(self.dropout, deterministic=not is_training(self))(x)
                x = self.activate(x)
        return x

    @property
    def kernel_init(self) -> Any:
        return INITIALIZERS[self.initializer]

    def activate(self, x: jax.Array, axes: int | tuple[int, ...] = -1) -> jax.Array:
        activation: Layer = getattr(nn, self.activation)
        if self.layer_norm and self.norm_after_activation:
            return nn.LayerNorm(reduction_axes=axes)(activation(x))
        return activation(nn.LayerNorm(reduction_axes=axes)(x) if self.layer_norm else x)


def features(
    network: nn.Module,
    inputs: Tree,
    dense: Callable[..., Layer] = Dense,
    condition: Layer | None = None,
) -> jax.Array:
    """Runs a torso, or any Flax module that maps a batch of inputs to a batch of features."""
    if isinstance(network, Torso) and _accepts(network, inputs, dense, condition):
        x = run_network(network, inputs, dense, condition)
        return x if condition else side_by_side(x)
    x = side_by_side(run_network(network, inputs))
    return condition(x) if condition else x


def run_network(network: Any, *arguments: Any, **keywords: Any) -> jax.Array:
    """Calls a submodule, and tells it its mode if it takes `train` or such a flag."""
    keywords = {**flags_of(network), **keywords}
    try:
        inspect.signature(network.__call__).bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(
            f"{type(network).__name__} cannot be called on its inputs alone: {error}. Give that "
            "argument a default or, if it tells training from acting, name it `train`."
        ) from None
    return cast(jax.Array, network(*arguments, **keywords))


def _accepts(torso: Torso, *arguments: Any) -> bool:
    """A subclass's `__call__` may take the inputs alone."""
    try:
        inspect.signature(torso.__call__).bind(*arguments, **flags_of(torso))
    except TypeError:
        return False
    return True


class VectorTorso(Torso, kw_only=True):
    """Reads the flattened observation. `input_low` and `input_high`, if given, map to -1 and 1."""

    input_low: tuple[Real, ...] = ()
    input_high: tuple[Real, ...] = ()

    def encode(self, inputs: Tree) -> jax.Array:
        x = super().encode(inputs)
        if not (self.input_low or self.input_high):
            return x
        low, high = (np.array(bound, np.float32) for bound in (self.input_low, self.input_high))
        if not (low.size == high.size and low.size in (1, x.shape[-1]) and (low < high).all()):
            raise InputError(
                f"{type(self).__name__}.input_low and input_high must each hold {x.shape[-1]} "
                "numbers, one for each input, with every low below its high."
            )
        return 2 * (x - low) / (high - low) - 1


@configurable_network
class MLP(VectorTorso, kw_only=True):
    """Dense layers on the flattened observation."""

    hidden_sizes: Widths = (256, 256)

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return self.hidden_sizes


class ImageTorso(Torso, kw_only=True):
    """Encodes one image, and adds one dense layer. Without `features_dim`, it gives the map."""

    features_dim: Size | None = 512

    @property
    def dense_sizes(self) -> tuple[int, ...]:
        return (self.features_dim,) if self.features_dim else ()

    def encode(self, inputs: Tree) -> jax.Array:
        return super().encode(inputs) if self.dense_sizes else jnp.asarray(inputs)


class CNN(ImageTorso, kw_only=True):
    """Convolutions, each given as (channels, kernel size, stride).

    `layer_norm` is over each pixel's channels or, with `norm_whole_image`, over all pixels too.
    """

    norm_whole_image: bool = False
    convolutions: Convolutions = ()
    padding: Padding = "VALID"

    def encode(self, inputs: Tree) -> jax.Array:
        (x,) = jax.tree.leaves(inputs)
        if any(len(layer) != 3 for layer in self.convolutions):
            raise InputError(
                f"Each of {type(self).__name__}.convolutions must be (channels, kernel size, "
                f"stride), but they are {self.convolutions}."
            )
        for index, (channels, size, stride) in enumerate(self.convolutions):
            conv = Conv(
                channels, size, stride, self.padding, self.kernel_init, name=f"conv_{index}"
            )
            x = self.activate(conv(x), (1, 2, 3) if self.norm_whole_image else -1)
        return super().encode(x)


@configurable_network
class NatureCNN(CNN, kw_only=True):
    """The network of Mnih et al. 2015. It needs 36 pixels with VALID padding."""

    convolutions: Convolutions = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


@configurable_network
class SmallCNN(CNN, kw_only=True):
    """The network of Young and Tian 2019, for small images."""

    convolutions: Convolutions = ((16, 3, 1),)
    features_dim: Size | None = 128


@configurable_network
class MultiInput(MLP, kw_only=True):
    """Dense layers on the vectors and on each image's features from its own `image_network`."""

    image_network: nn.Module | None = None

    def encode(self, inputs: Tree) -> jax.Array:
        leaves = jax.tree.leaves(inputs)
        for index, leaf in enumerate(leaves):
            if leaf.ndim == 4:
                assert self.image_network is not None
                leaves[index] = run_network(self.image_network.copy(name=f"image_{index}"), leaf)
        return super().encode(leaves)


class MultiInputWithTrunk(MultiInput, kw_only=True):
    """Has `trunk`, a user's subclass of `MLP`, in place of its own dense layers and bounds."""

    trunk: MLP

    @nn.compact
    def __call__(
        self, inputs: Tree, dense: Callable[..., Layer] = Dense, condition: Layer | None = None
    ) -> jax.Array:
        return features(self.trunk, self.encode(inputs), dense, condition)


def layer_fields(mlp: Any) -> dict[str, Any]:
    """Returns the fields that describe an MLP's dense layers."""
    names = (
        "hidden_sizes",
        "activation",
        "initializer",
        "layer_norm",
        "norm_after_activation",
        "dropout",
    )
    return {name: getattr(mlp, name) for name in names}


def has_own_layers(mlp: Any) -> bool:
    """Returns whether a subclass of `MLP` computes other layers than `layer_fields` describe."""
    return _overrides(mlp, "__call__", "setup", "activate", "dense_sizes", "kernel_init")


def has_own_code(mlp: Any) -> bool:
    return has_own_layers(mlp) or _overrides(mlp, "encode")


def _overrides(mlp: Any, *names: str) -> bool:
    added = [cls for cls in type(mlp).__mro__ if cls not in MultiInput.__mro__]
    return any(name in vars(cls) for cls in added for name in names)
