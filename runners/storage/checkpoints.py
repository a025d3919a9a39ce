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
from replay_memory.records import Tree
from replay_memory.track import Track
from runners.storage import tracks, upgrade
from runners.storage.tracks import ReplayFile

T = TypeVar("T")
CHECKPOINTS = "checkpoints"
_KIND = "checkpoint"
_OWN_FILE = re.compile(r"\d{8}(-\d+-\d+)?\.safetensors(\.partial)?")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder, self._replay_folder = folder, folder / "replay"
        self._chains: dict[str, list[ReplayFile]] = {}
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
        chains = {
            path: tracks.save(
                track, self._chains.get(path, []), self._replay_folder, f"{number}-{index}"
            )
            for index, (path, track) in enumerate(_tracks(tree).items())
        }
        file = self._folder / f"{number}.safetensors"
        arrays = {**tensor_file.flatten({"state": _without_rows(tree)}), **others}
        tensor_file.sync_folder(self._replay_folder)
        tensor_file.write(file, _KIND, {**header, "tracks": chains}, arrays)
        tensor_file.sync_folder(self._folder)
        kept = self._last_good | self._adopt(file, chains)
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
            self._adopt(file, contents.header["tracks"])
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
            contents, tensor_file.flatten(small), _tracks(template)
        )
        if misfits := tensor_file.misfits(small, arrays):
            raise InputError(
                "\n  ".join(["The checkpoint does not fit these settings:", *misfits[:5]])
                + "\nUndo the change, or train in a new --base_dir."
            )
        small = jax.tree.map(jnp.array, tensor_file.unflatten(small, arrays))
        chains = iter(saved_chains[path] for path in _tracks(template))

        def fill(like: Tree, saved: Tree) -> Tree:
            if not _is_track(like):
                return saved
            data = jax.tree.map(_allocate, like.data)
            return tracks.restore(saved._replace(data=data), next(chains), self._replay_folder)

        return jax.tree.map(fill, template, small, is_leaf=_is_track)

    def _adopt(self, file: Path, chains: dict[str, list[ReplayFile]]) -> set[Path]:
        chunks = {
            self._replay_folder / chunk["file"] for chain in chains.values() for chunk in chain
        }
        self._chains, self._last_good = chains, {file, *chunks}
        return self._last_good


def _allocate(like: Tree) -> jax.Array:
    return jnp.zeros(like.shape, like.dtype, device=like.sharding)


def _is_track(node: Tree) -> bool:
    return isinstance(node, Track)


def _tracks(tree: Tree) -> dict[str, Track]:
    nodes = tensor_file.flatten(tree, is_leaf=_is_track)
    return {path: node for path, node in nodes.items() if _is_track(node)}


def _without_rows(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda node: node._replace(data=None) if _is_track(node) else node, tree, is_leaf=_is_track
    )
