"""Finds and opens gin files: beside the including file, in the working directory, or a preset."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

from agents.errors import InputError, nearest

PRESETS = Path(__file__).parents[2] / "configs"


class Reader:
    """Gin's file reader for one load. It knows the chain of files that are open."""

    def __init__(self) -> None:
        self.chain: list[Path] = []

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[io.StringIO]:
        path = self._find(name)
        if path in self.chain:
            cycle = " -> ".join(file.name for file in [*self.chain, path])
            raise InputError(f"These gin files form an include cycle: {cycle}. Remove one include.")
        try:
            # Stray bytes do no harm in a comment, and the parser refuses them anywhere else.
            file = io.StringIO(path.read_text(encoding="utf-8-sig", errors="replace"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        file.name = str(path)
        self.chain.append(path)
        try:
            yield file
        finally:
            self.chain.pop()

    def _find(self, name: str) -> Path:
        folders = [*(file.parent for file in self.chain[-1:]), Path.cwd(), PRESETS.parent]
        for folder in folders:
            if (path := folder / Path(name).expanduser()).is_file():
                return path.resolve()
        presets = [path.relative_to(PRESETS.parent).as_posix() for path in PRESETS.rglob("*.gin")]
        siblings = [
            str(Path(name).parent / path.name) for path in (folders[0] / name).parent.glob("*.gin")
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
        raise InputError(f"There is no gin file {name!r}{where}. {cure}")
