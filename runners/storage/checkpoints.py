"""Keeps a run's newest two checkpoints.

A checkpoint is one numbered file, written last, and the chunks of replay that it names. Checkpoints
share the chunks that they have in common.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from agents.errors import InputError, notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays, Contents, DamagedFileError
from replay_memory.annotations import Annotations
from replay_memory.records import Tree
from replay_memory.track import Track
from runners.storage import annotations, tracks, upgrade

T = TypeVar("T")
CHECKPOINTS = "checkpoints"
_KIND = "checkpoint"
# The parts whose rows lie in chunks, with each kind's entry in the header and its module.
_IN_CHUNKS: dict[type, tuple[str, Any]] = {
    Track: ("tracks", tracks),
    Annotations: ("annotations", annotations),
}
_OWN_FILE = re.compile(r"\d{8}(-\d+-\d+)?\.safetensors(\.partial)?")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder, self._replay_folder = folder, folder / "replay"
        self._chains: dict[str, list[Any]] = {}
        self._last_good: set[Path] = set()

    def files(self) -> list[Path]:
        """Returns the checkpoints, oldest first."""
        return sorted(self._folder.glob("[0-9]" * 8 + ".safetensors"))

    def save(self, tree: Tree, header: dict[str, Any], others: Arrays) -> None:
        """Saves a tree of fixed shape, plain data, and `others` that vary in shape."""
        self._replay_folder.mkdir(parents=True, exist_ok=True)
        number = f"{max((int(file.stem) for file in self.files()), default=-1) + 1:08d}"
        if not all(path.exists() for path in self._last_good):
            # Someone has deleted what the next checkpoint would share.
            self._chains = {}
        header = {**header, "tracks": {}}
        for index, (name, part) in enumerate(_chunked_parts(tree).items()):
            (entry, module), chain = _IN_CHUNKS[type(part)], self._chains.get(name, [])
            chain = module.save(part, chain, self._replay_folder, f"{number}-{index}")
            header.setdefault(entry, {})[name] = chain
        file = self._folder / f"{number}.safetensors"
        arrays = {**tensor_file.flatten({"state": _without_rows(tree)}), **others}
        tensor_file.sync_folder(self._replay_folder)
        tensor_file.write(file, _KIND, header, arrays)
        tensor_file.sync_folder(self._folder)
        kept = self._last_good | self._adopt(file, header)
        for path in self._folder.rglob("*"):
            if _OWN_FILE.fullmatch(path.name) and path not in kept:
                path.unlink()

    def resume(self, load: Callable[[Contents], T]) -> T:
        """Calls `load` on the newest checkpoint, and on older ones while it finds damage."""
        damage = []
        for file in reversed(self.files()):
            try:
                contents = upgrade.checkpoint(tensor_file.read(file, _KIND))
                result = load(contents)
            except DamagedFileError as error:
                damage.append(error.message)
                continue
            self._adopt(file, contents.header)
            if damage:
                notice(f"{damage[0]} Falling back to {file.name}; the work since then is redone.")
            return result
        raise InputError(
            "\n".join([*dict.fromkeys(damage), f"No checkpoint in {self._folder} is whole."])
            + " Restore the files, or train in a new --base_dir with Runner.initial_policy."
        )

    def restore(self, template: Tree, contents: Contents) -> Tree:
        """Returns the saved tree. `template` gives its structure and shapes."""
        small = _without_rows(template)
        arrays, saved_chains = upgrade.state(
            contents, tensor_file.flatten(small), _chunked_parts(template)
        )
        if misfits := tensor_file.misfits(small, arrays):
            raise InputError(
                "\n  ".join(["The checkpoint does not fit these settings:", *misfits[:5]])
                + "\nUndo the change, or train in a new --base_dir."
            )
        small = jax.tree.map(jnp.array, tensor_file.unflatten(small, arrays))
        saved_chains = {**saved_chains, **contents.header.get("annotations", {})}
        chains = iter(saved_chains[path] for path in _chunked_parts(template))

        def fill(like: Tree, saved: Tree) -> Tree:
            if not _is_chunked(like):
                return saved
            data = jax.tree.map(_allocate, like.data)
            _, module = _IN_CHUNKS[type(like)]
            return module.restore(saved._replace(data=data), next(chains), self._replay_folder)

        return jax.tree.map(fill, template, small, is_leaf=_is_chunked)

    def _adopt(self, file: Path, header: dict[str, Any]) -> set[Path]:
        chains = {**header["tracks"], **header.get("annotations", {})}
        chunks = {
            self._replay_folder / chunk["file"] for chain in chains.values() for chunk in chain
        }
        self._chains, self._last_good = chains, {file, *chunks}
        return self._last_good


def _allocate(like: Tree) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def _is_chunked(node: Tree) -> bool:
    return type(node) in _IN_CHUNKS


def _chunked_parts(tree: Tree) -> dict[str, Track | Annotations]:
    nodes = tensor_file.flatten(tree, is_leaf=_is_chunked)
    return {path: node for path, node in nodes.items() if _is_chunked(node)}


def _without_rows(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: node._replace(data=None) if _is_chunked(node) else node,
        tree,
        is_leaf=_is_chunked,
    )
