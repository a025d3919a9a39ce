"""The parts of a state whose rows lie in files of their own: tracks and annotations."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from agents.policy import tensor_file
from replay_memory.annotations import Annotations
from replay_memory.records import Tree
from replay_memory.track import Track
from runners.storage import annotations, tracks

Part = Track | Annotations
# The files that hold each part, by its path.
Chains = dict[str, list[Any]]
# Each kind's entry in a header, and its module.
_KINDS: dict[type, tuple[str, Any]] = {
    Track: ("tracks", tracks),
    Annotations: ("annotations", annotations),
}


def is_part(node: Tree) -> bool:
    return type(node) in _KINDS


def parts_of(tree: Tree) -> dict[str, Part]:
    nodes = tensor_file.flatten(tree, is_leaf=is_part)
    return {path: node for path, node in nodes.items() if is_part(node)}


def without_rows(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: node._replace(data=None) if is_part(node) else node, tree, is_leaf=is_part
    )


def save(parts: Mapping[str, Part], chains: Chains, folder: Path, prefix: str) -> dict[str, Chains]:
    """Writes what `chains` lack. Returns the entries of a header."""
    entries: dict[str, Chains] = {"tracks": {}}
    for index, (path, part) in enumerate(parts.items()):
        entry, module = _KINDS[type(part)]
        chain = module.save(part, chains.get(path, []), folder, f"{prefix}-{index}")
        entries.setdefault(entry, {})[path] = chain
    return entries


def restore(part: Part, shapes: Tree, chain: list[Any], folder: Path) -> Part:
    """Returns the part with its rows, which lie where the sharding of `shapes` says."""
    data = jax.tree.map(lambda own: jnp.zeros(own.shape, own.dtype, device=own.sharding), shapes)
    filled: Part = _KINDS[type(part)][1].restore(part._replace(data=data), chain, folder)
    return filled


def chains_in(header: Mapping[str, Any]) -> Chains:
    return {**header["tracks"], **header.get("annotations", {})}


def files_in(header: Mapping[str, Any]) -> set[str]:
    return {chunk["file"] for chain in chains_in(header).values() for chunk in chain}
