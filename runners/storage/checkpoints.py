"""Keeps a run's newest two checkpoints.

A checkpoint is one numbered file, written last, and the chunks of replay that it names. Checkpoints
have chunks in common. What several devices divide lies in their shares, which it names too.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from agents.errors import InputError, notice
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays, Contents, DamagedFileError
from replay_memory.devices import is_divided, on_device
from replay_memory.records import Tree
from runners.storage import rows, shares, upgrade
from runners.storage.shares import Share
from runners.support.hosts import ALONE, Hosts

T = TypeVar("T")
CHECKPOINTS = "checkpoints"
_KIND = "checkpoint"
_OWN_FILE = re.compile(r"\d{8}(-\d+)*\.safetensors(\.partial)?")


class Checkpoints:
    def __init__(self, folder: Path, hosts: Hosts = ALONE) -> None:
        self._folder, self._replay_folder, self._hosts = folder, folder / "replay", hosts
        self._chains: rows.Chains = {}
        self._chains_of_shares: dict[int, rows.Chains] = {}
        self._last_good: set[Path] = set()

    def files(self) -> list[Path]:
        """Returns the checkpoints, oldest first."""
        return sorted(self._folder.glob("[0-9]" * 8 + ".safetensors"))

    def save(self, tree: Tree, header: dict[str, Any], others: Arrays) -> None:
        """Saves a tree of fixed shape, plain data, and `others` that vary in shape."""
        self._replay_folder.mkdir(parents=True, exist_ok=True)
        number = f"{max((int(file.stem) for file in self.files()), default=-1) + 1:08d}"
        # Someone may have deleted what the next checkpoint would have in common with the last.
        is_afresh = not all(path.exists() for path in self._last_good)
        with self._hosts.asking("save_shares", number, is_afresh) as of_others:
            saved = self.save_shares(tree, others, number, is_afresh)
        saved += [share for own in of_others for share in own]
        parts, arrays = on_device(_chosen(tree, others, divided=False))
        chains = {} if is_afresh else self._chains
        header = header | rows.save(parts, chains, self._replay_folder, number)
        header |= {"shares": saved} if saved else {}
        file = self._folder / f"{number}.safetensors"
        tensor_file.sync_folder(self._replay_folder)
        tensor_file.write(file, _KIND, header, arrays)
        tensor_file.sync_folder(self._folder)
        kept = self._last_good | self._adopt(file, header)
        for path in self._folder.rglob("*"):
            if _OWN_FILE.fullmatch(path.name) and path not in kept:
                path.unlink()

    def save_shares(self, tree: Tree, others: Arrays, number: str, is_afresh: bool) -> list[Share]:
        """Writes those of this process's devices."""
        chains = {} if is_afresh else self._chains_of_shares
        divided = _chosen(tree, others, divided=True)
        if saved := shares.save(*divided, chains, self._replay_folder, number):
            tensor_file.sync_folder(self._replay_folder)
        self._chains_of_shares = {position: rows.chains_in(own) for position, own in saved.items()}
        return list(saved.values())

    def read(self, name: str) -> Contents:
        contents = upgrade.checkpoint(tensor_file.read(self._folder / name, _KIND))
        return contents._replace(header={**contents.header, "file": name})

    def with_shares(self, contents: Contents) -> Contents:
        """Adds the arrays that the devices divide, apart from the rows of the replay."""
        if not (saved := contents.header.get("shares")) or is_divided(contents.arrays):
            return contents
        divided = shares.read_arrays(saved, self._replay_folder)
        return contents._replace(arrays=contents.arrays | divided)

    def resume(self, load: Callable[[Contents], T]) -> T:
        """Calls `load` on the newest checkpoint, and on older ones while it finds damage."""
        damage = []
        for file in reversed(self.files()):
            try:
                contents = self.read(file.name)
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
        small, parts = rows.without_rows(template), rows.parts_of(template)
        arrays, chains = upgrade.state(
            self.with_shares(contents), tensor_file.flatten(small), parts
        )
        if misfits := tensor_file.misfits(small, arrays):
            raise InputError(
                "\n  ".join(["The checkpoint does not fit these settings:", *misfits[:5]])
                + "\nUndo the change, or train in a new --base_dir."
            )
        placed = {path: own if is_divided(own) else jnp.array(own) for path, own in arrays.items()}
        chains, paths = chains | contents.header.get("annotations", {}), iter(parts)
        saved: Sequence[Share] = contents.header.get("shares", ())
        self._chains_of_shares = dict(enumerate(map(rows.chains_in, saved)))

        def fill(like: Tree, part: Tree) -> Tree:
            if not rows.is_part(like):
                return part
            if (path := next(paths)) in chains:
                return rows.restore(part, like.data, chains[path], self._replay_folder)
            return shares.restore(part, like.data, path, saved, self._replay_folder)

        filled = tensor_file.unflatten(small, placed)
        return jax.tree.map(fill, template, filled, is_leaf=rows.is_part)

    def _adopt(self, file: Path, header: dict[str, Any]) -> set[Path]:
        names = rows.files_in(header) | shares.files_in(header.get("shares", ()))
        self._chains = rows.chains_in(header)
        self._last_good = {file, *(self._replay_folder / name for name in names)}
        return self._last_good


def _chosen(tree: Tree, others: Arrays, divided: bool) -> tuple[dict[str, rows.Part], Arrays]:
    """Returns the parts with rows and the other arrays that are divided, or those that are not."""
    arrays = tensor_file.flatten({"state": rows.without_rows(tree)}) | others
    return (
        {path: own for path, own in rows.parts_of(tree).items() if is_divided(own) == divided},
        {path: own for path, own in arrays.items() if is_divided(own) == divided},
    )
