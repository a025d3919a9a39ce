"""Finds and opens gin files: beside the including file, in the working directory, or a preset."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agents.errors import InputError, nearest, shorten
from runners.gin_config import limits
from runners.support.files import naming_the_file

PRESETS = Path(__file__).parents[2] / "configs"
# Each file's path and text, by its name and any file that includes it. Loads that share one of
# these read each file once, so an edit in between reaches none of them.
ReadFiles = dict[tuple[Any, ...], tuple[Path, str]]


class Reader:
    """Gin's file reader for one load. It knows the chain of files that are open."""

    def __init__(self, read: ReadFiles) -> None:
        self.chain: list[Path] = []
        self._opened, self._read = 0, read

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[io.StringIO]:
        place = name, *self.chain[-1:]
        if place not in self._read:
            self._read[place] = (path := self._find(name)), _text_of(path)
        path, text = self._read[place]
        if path in self.chain:
            cycle = " -> ".join(file.name for file in [*self.chain, path])
            raise InputError(f"These gin files form an include cycle: {cycle}. Remove one include.")
        if len(self.chain) > limits.DEEPEST_NESTING:
            raise InputError(
                f"Includes are nested too deeply, from {self.chain[0]} to {path}. The limit is "
                f"{limits.DEEPEST_NESTING} levels."
            )
        self._opened += 1
        if self._opened > limits.MOST_FILES:
            raise InputError(
                f"There are too many gin files, counting {path} and each repeated include. The "
                f"limit is {limits.MOST_FILES:,}."
            )
        file = io.StringIO(text)
        file.name = str(path)
        self.chain.append(path)
        try:
            yield file
        finally:
            self.chain.pop()

    def _find(self, name: str) -> Path:
        folders = [*(file.parent for file in self.chain[-1:]), Path.cwd(), PRESETS.parent]
        for folder in folders:
            # Unlike pathlib's, these two never raise, even for a name that no file can have.
            if os.path.isfile(path := folder / os.path.expanduser(name)):
                return path.resolve()
        if os.path.exists(name) and not os.path.isdir(name):
            raise InputError(f"{name} is a device or a pipe. Save the gin text in a regular file.")
        presets = [path.relative_to(PRESETS.parent).as_posix() for path in PRESETS.rglob("*.gin")]
        parent = (folders[0] / name).parent
        siblings = [
            str(Path(name).parent / path.name)
            for path in (parent.glob("*.gin") if os.path.isdir(parent) else ())
            if path.resolve() not in self.chain
        ]
        same_name = [preset for preset in sorted(presets) if Path(preset).stem == Path(name).stem]
        match = (
            nearest(name, same_name)
            or nearest(name, presets + siblings)
            or next(iter(same_name), None)
        )
        where = f", which {self.chain[-1]} includes" if self.chain else ""
        cure = f"Did you mean {match}?" if match else f"The presets are in {PRESETS}."
        if ".gin," in name:
            cure = "Give each file its own --gin_files."
        raise InputError(f"There is no gin file {shorten(name)!r}{where}. {cure}")


def _text_of(path: Path) -> str:
    # Stray bytes do no harm in a comment, and the parser refuses them anywhere else.
    with naming_the_file("read", path), path.open(encoding="utf-8-sig", errors="replace") as file:
        # One character past the limit is enough for the parser to refuse it.
        return file.read(limits.MOST_CHARACTERS + 1)
