"""Imports the ONNX libraries with their telemetry off."""

import os
from typing import Any

from runners.support import extras


def require(module: str) -> Any:
    # ONNX Runtime reads this when it is imported, and jax2onnx imports it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return extras.require(module, "onnx", "Export")
