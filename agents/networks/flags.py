"""Tells a Flax module its mode, and refuses one that does not follow it.

A module is in training mode if it was applied with a key for dropout.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Collection
from typing import Any

import flax.errors
import flax.linen as nn
import jax

from agents.components import parts
from agents.components.statistics import BATCH_STATS
from agents.errors import InputError
from replay_memory.records import Tree

# The keywords by which modules ask for their mode, each with its value in training.
_FLAGS = {
    **dict.fromkeys(["train", "training", "is_train", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average", "inference", "is_eval"], False),
}
_CURE = (
    "Give the network's __call__ a keyword `train`, and write nn.BatchNorm(use_running_average="
    "not train) and nn.Dropout(rate, deterministic=not train). Call a module that it holds through "
    "agents.run_network. To freeze a part on purpose, call it with train=False from a network that "
    "takes `train`."
)


def is_training(module: nn.Module) -> bool:
    """Tells a module, while it is being applied, which mode it is in."""
    return module.has_rng("dropout")


def flags_of(module: nn.Module) -> dict[str, bool]:
    """Returns the keywords that give a submodule its mode."""
    parameters = inspect.signature(module.__call__).parameters
    # Flax's own layers refuse a flag that was also set as a field.
    names = [
        n for n in _FLAGS if n in parameters and (_FLAGS[n] or getattr(module, n, None) is None)
    ]
    return {name: _FLAGS[name] == is_training(module) for name in names}


class Watch:
    """Follows the layers of one pass, as a Flax interceptor.

    The module's weights are the entry `name` of the parameters, in which `frozen` are paths.
    """

    def __init__(self, name: str | None = None, frozen: Collection[str] = ()) -> None:
        self.has_modes = False
        self._root, self._frozen = (name,) if name else (), frozen
        self._told: bool | None = None  # The mode that the innermost flag has given.
        self._moved: dict[tuple[str, ...], bool] = {}

    def apply(self, module: nn.Module, variables: Tree, /, *inputs: Any, **options: Any) -> Any:
        try:
            with nn.intercept_methods(self):
                result = module.apply(variables, *inputs, **options)
        except flax.errors.ModifyScopeVariableError:
            raise InputError(
                f"The network changes its batch statistics while it acts. {_CURE}"
            ) from None
        except flax.errors.InvalidRngError as error:
            raise InputError(
                "The network draws random numbers while it acts, or from another stream than "
                f"'dropout'. {_CURE}"
            ) from error
        for path in (path for path, moved in self._moved.items() if not moved):
            raise InputError(
                f"The batch statistics of {'/'.join(path)} do not move in training. {_CURE}"
            )
        return result

    def __call__(self, call: Any, arguments: Any, keywords: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or layer.scope is None:
            return call(*arguments, **keywords)
        if self._is_frozen(layer):
            arguments, keywords = _in_evaluation_mode(layer, arguments, keywords)
        if isinstance(layer, nn.Dropout):
            self.has_modes |= layer.rate != 0
        if type(layer).__call__ is nn.Dropout.__call__:
            return self._drop_out(layer, call, *arguments, **keywords)
        if isinstance(layer, nn.MultiHeadDotProductAttention) and layer.dropout_rate:
            self.has_modes = True
            self._check_drops_out(layer, keywords.get("deterministic"))
        before, flags = _own_statistics(layer), flags_of(layer)
        self.has_modes |= bool(before or flags)
        outer = self._told
        if flags and not type(layer).__module__.startswith("flax."):
            given = _given(layer, arguments, keywords)
            for mode in (given[n] == _FLAGS[n] for n in flags if isinstance(given.get(n), bool)):
                # Only a module that knows of training can choose to keep a part out of it.
                self._told = mode if mode or outer is not None else None
        try:
            output = call(*arguments, **keywords)
            if before and self._must_train(layer) and _can_be_switched(layer):
                # Flax hands back the very array that it was given, unless the layer wrote another.
                moved = any(new is not before[name] for name, new in _own_statistics(layer).items())
                self._moved[layer.path] = moved or self._moved.get(layer.path, False)
        finally:
            self._told = outer
        return output

    def _must_train(self, layer: nn.Module) -> bool:
        return is_training(layer) and self._told is not False and not self._is_frozen(layer)

    def _is_frozen(self, layer: nn.Module) -> bool:
        path = self._frozen and parts.path_of("/".join((*self._root, *layer.path)))
        return any(parts.is_within(str(path), part) for part in self._frozen)

    def _drop_out(
        self, layer: Any, call: Any, inputs: jax.Array, deterministic: Any = None, rng: Any = None
    ) -> Any:
        """Lets a module that takes no flag use `nn.Dropout` too."""
        if not self._must_train(layer):
            return inputs
        if layer.rate:
            self._check_drops_out(layer, deterministic)
        return call(inputs, False if layer.deterministic is None else None, rng)

    def _check_drops_out(self, layer: Any, deterministic: bool | None) -> None:
        if self._must_train(layer) and (layer.deterministic or deterministic):
            raise InputError(
                f"The dropout of {'/'.join(layer.path)} stays off in training. {_CURE}"
            )


def _in_evaluation_mode(layer: nn.Module, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    """Turns over each flag that the layer holds, and returns its arguments with theirs turned."""

    def turned(name: str | None, value: Any) -> Any:
        return not _FLAGS[name] if name in _FLAGS and isinstance(value, bool) else value

    for name in _FLAGS.keys() & vars(layer).keys():
        vars(layer)[name] = turned(name, vars(layer)[name])
    names = itertools.chain(inspect.signature(layer.__call__).parameters, itertools.repeat(None))
    arguments = tuple(map(turned, names, arguments))
    return arguments, {name: turned(name, value) for name, value in keywords.items()}


def _given(layer: nn.Module, arguments: Any, keywords: Any) -> dict[str, Any]:
    """Returns what a call passes, by name and without the defaults."""
    names = inspect.signature(layer.__call__).parameters
    return {**dict(zip(names, arguments, strict=False)), **keywords}


def _can_be_switched(layer: nn.Module) -> bool:
    """With no second argument and no flag among its fields, what a layer keeps is a constant."""
    has_option = len(inspect.signature(layer.__call__).parameters) > 1
    values = (getattr(layer, field.name) for field in dataclasses.fields(layer))
    return has_option or any(isinstance(value, bool) for value in values)


def _own_statistics(layer: nn.Module) -> dict[str, jax.Array]:
    kept = layer.variables.get(BATCH_STATS, {})
    return {name: value for name, value in kept.items() if hasattr(value, "shape")}
