"""The container of policies and checkpoints: safetensors with a versioned header and a checksum.

Arrays are keyed by their path in the tree, so a file depends on no class and no order of leaves.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from agents.errors import InputError
from replay_memory.records import Tree

FORMAT_VERSION = 3
PARTIAL_SUFFIX = ".partial"
_METADATA_KEY = "levodopa"

Arrays = dict[str, NDArray[Any]]


class DamagedFileError(InputError):
    """A file is missing, cut off or altered."""


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: Arrays
    checksum: str

    @property
    def version(self) -> int:
        return int(self.header["format_version"])


def flatten(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Returns the leaves of a tree by path, such as 'torso/dense_0/kernel'."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)
    }


def unflatten(template: Tree, arrays: Mapping[str, Any]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[p] for p in flatten(template)])


def layout(tree: Tree) -> Tree:
    """Returns a tree's structure for a header. Paths alone would lose tuples and empty dicts."""
    if tree is None:
        return None
    if isinstance(tree, Mapping):
        return {str(name): layout(part) for name, part in tree.items()}
    return [layout(part) for part in tree] if isinstance(tree, list | tuple) else 0


def from_layout(structure: Tree, arrays: Mapping[str, Any]) -> Tree:
    def with_tuples(part: Tree) -> Tree:
        if isinstance(part, dict):
            return {name: with_tuples(own) for name, own in part.items()}
        return tuple(map(with_tuples, part)) if isinstance(part, list) else part

    return unflatten(with_tuples(structure), arrays)


def section(arrays: Arrays, name: str) -> Arrays:
    """Returns the arrays below one name, keyed by the rest of their paths."""
    prefix = f"{name}/"
    return {path.removeprefix(prefix): a for path, a in arrays.items() if path.startswith(prefix)}


def misfits(template: Tree, arrays: Mapping[str, Any]) -> list[str]:
    """Describes each way in which `arrays` differ from the template's paths and shapes."""
    wanted = {path: tuple(leaf.shape) for path, leaf in flatten(template).items()}
    given = {path: np.shape(leaf) for path, leaf in arrays.items()}
    return [
        f"{path} is {given.get(path, 'missing')} but should be {wanted.get(path, 'absent')}"
        for path in sorted(wanted.keys() | given.keys())
        if wanted.get(path) != given.get(path)
    ]


def write_atomically(path: Path, data: bytes) -> None:
    """Leaves either the old file or the whole new one, even if the machine goes down."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Makes the renames in a folder durable."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write(path: Path, kind: str, header: dict[str, Any], arrays: Mapping[str, Any]) -> str:
    """Writes a file and returns its checksum."""
    # safetensors silently stores the wrong values of an array that is not C-ordered.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header = {"kind": kind, "format_version": FORMAT_VERSION, **header}
    checksum = _checksum(header, ordered)
    metadata = {_METADATA_KEY: json.dumps({**header, "sha256": checksum}, allow_nan=False)}
    write_atomically(path, safetensors.numpy.save(ordered, metadata))
    return checksum


def read(path: Path, kind: str, verify: bool = True) -> Contents:
    """Reads a file. A caller that passes `verify=False` calls `check` after its own checks."""
    try:
        # Safetensors reports a forbidden file as a missing one.
        path.open("rb").close()
        with safetensors.safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise DamagedFileError(f"{path} is not a Levodopa {kind} file.")
            check_version(path, header["format_version"])
            arrays = file.get_tensors()
        contents = Contents(header, arrays, header.pop("sha256"))
    except FileNotFoundError:
        raise DamagedFileError(f"There is no {kind} file at {path}.") from None
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission denied. Change its mode.") from None
    except InputError:
        raise
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedFileError(
            f"{path} is cut off, damaged or not a {kind} file ({error})."
        ) from None
    if verify:
        check(path, contents)
    return contents


def check(path: Path, contents: Contents) -> None:
    if _checksum(contents.header, contents.arrays) != contents.checksum:
        raise DamagedFileError(f"{path} is damaged: its contents do not match its checksum.")


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this Levodopa reads only up to "
            f"{FORMAT_VERSION}. Upgrade Levodopa."
        )


def _checksum(header: dict[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
