"""Watches an agent's dense and convolutional layers, and finds which of them feed which."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from agents.networks.convolution import Conv
from agents.networks.dense import Dense, NoisyDense
from replay_memory.records import Tree

# The keys that lead to a layer's parameters.
KeyPath = tuple[str, ...]
ForwardPass = Callable[[Tree, Any], Tree]
_LAYERS = (Dense, NoisyDense, Conv, nn.Dense, nn.Conv)


class Watched(NamedTuple):
    """What each layer read and gave on its first call, and what the networks gave."""

    inputs: dict[KeyPath, jax.Array]
    outputs: dict[KeyPath, jax.Array]
    result: Tree


def dict_keys(path: Any) -> KeyPath:
    return tuple(entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey))


def watch(
    run: ForwardPass, params: Tree, batch: Any, replaced: dict[KeyPath, Any] | None = None
) -> Watched:
    """Calls `run(params, batch)`. With `replaced`, the layers give those outputs instead."""
    paths = {id(leaf): dict_keys(path)[:-1] for path, leaf in jax.tree.leaves_with_path(params)}
    inputs, outputs = dict[KeyPath, jax.Array](), dict[KeyPath, jax.Array]()

    def intercept(call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        output, layer = call(*arguments, **keywords), context.module
        is_layer = isinstance(layer, _LAYERS) and context.method_name == "__call__"
        if not (path := is_layer and paths.get(id(layer.get_variable("params", "kernel")))):
            return output
        if path in inputs:
            return output if replaced is None else jnp.zeros(output.shape, output.dtype)
        inputs[path], outputs[path] = arguments[0], output
        return output if replaced is None else replaced[path]

    with nn.intercept_methods(intercept):
        return Watched(inputs, outputs, run(params, batch))


def readers(
    run: ForwardPass, params: Tree, batch: Any, watched: Watched
) -> dict[KeyPath, list[KeyPath]]:
    """Returns each layer whose units are all that some other layers read, with those layers.

    That leaves out output layers, and any that feed a residual sum, a product or a concatenation.
    """
    layers = list(watched.outputs)

    def cut_apart(outputs: list[jax.Array], batch: Any) -> list[Any]:
        again = watch(run, params, batch, dict(zip(layers, outputs, strict=True)))
        return [*(again.inputs[layer] for layer in layers), again.result]

    jaxpr = jax.make_jaxpr(cut_apart)(list(watched.outputs.values()), batch).jaxpr

    def sources(wanted: range) -> set[KeyPath | None]:
        """None stands for the batch."""
        _, used = dce_jaxpr(jaxpr, [index in wanted for index in range(len(jaxpr.outvars))])
        return {layers[i] if i < len(layers) else None for i, is_used in enumerate(used) if is_used}

    reads = {layer: sources(range(index, index + 1)) for index, layer in enumerate(layers)}
    in_result, found = sources(range(len(layers), len(jaxpr.outvars))), {}
    for layer in layers:
        own, units = [other for other in layers if layer in reads[other]], watched.outputs[layer]
        is_alone = all(reads[other] == {layer} for other in own)
        is_whole = all(watched.inputs[other].shape[-1] % units.shape[-1] == 0 for other in own)
        if own and is_alone and is_whole and layer not in in_result:
            found[layer] = own
    return found
