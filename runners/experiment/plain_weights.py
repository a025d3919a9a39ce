"""Reads a safetensors file that another program wrote."""

import hashlib
import re
from pathlib import Path

import safetensors

from agents.errors import InputError
from agents.policy.tensor_file import Arrays


def is_plain(file: Path) -> bool:
    """It is false for a missing or damaged file, which the reader of policies then explains."""
    try:
        with safetensors.safe_open(file, "np") as opened:
            return "levodopa" not in (opened.metadata() or {})
    except (OSError, safetensors.SafetensorError):
        return False


def read(file: Path) -> Arrays:
    """Keys may have '.' for '/'. Flax's batch statistics join the layers that they belong to."""
    try:
        with safetensors.safe_open(file, "np") as opened:
            arrays = {key.replace(".", "/"): a for key, a in opened.get_tensors().items()}
    except (AttributeError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {file} ({error}). Save its arrays as float32.") from None
    root = "params/" if any(key.startswith("params/") for key in arrays) else ""
    return {re.sub("^batch_stats/", root, key): array for key, array in arrays.items()}


def checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
