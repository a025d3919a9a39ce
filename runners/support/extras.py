"""Optional dependencies, imported when a feature first needs them."""

import importlib
import sys
import types
from collections.abc import Sequence
from typing import Any

from agents.errors import InputError


def missing_extra(extra: str, feature: str) -> InputError:
    return InputError(
        f"{feature} needs the '{extra}' extra. In Levodopa's folder: "
        f'pip install -c constraints.txt -e ".[{extra}]"'
    )


def require(module: str, extra: str, feature: str, deferred: Sequence[str] = ()) -> Any:
    """`deferred` names slow modules that `module` imports, to be loaded only if it uses them."""
    for name in deferred:
        sys.modules.setdefault(name, _StandIn(name))
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(extra, feature) from None
    except ImportError as error:
        # Such as a package that was written for another JAX. The extra names versions that fit.
        cure = missing_extra(extra, feature).message
        raise InputError(f"{module} failed to import: {error}\n{cure}") from None
    finally:
        for name in deferred:
            _withdraw(name)


class _StandIn(types.ModuleType):
    """`importlib.util.LazyLoader` would not do: an import statement is enough to make it load."""

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        _withdraw(self.__name__)
        return getattr(importlib.import_module(self.__name__), attribute)


def _withdraw(name: str) -> None:
    if isinstance(sys.modules.get(name), _StandIn):
        del sys.modules[name]
