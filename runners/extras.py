"""Optional dependencies, imported when a feature first needs them."""

import importlib
from typing import Any

from agents.errors import InputError


def missing_extra(extra: str, feature: str) -> InputError:
    return InputError(
        f"{feature} needs the '{extra}' extra. In Levodopa's folder: pip install \".[{extra}]\""
    )


def require(module: str, extra: str, feature: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        raise missing_extra(extra, feature) from None
