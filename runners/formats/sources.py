"""Finds what `Demonstrations.source` names, and reads it."""

from collections.abc import Iterator
from pathlib import Path

from agents import Demonstrations
from agents.errors import InputError, nearest
from runners.formats import minari_files
from runners.formats.recordings import Recording
from runners.formats.unity import demo_file


def read(wanted: Demonstrations) -> Iterator[Recording]:
    left = wanted.max_episodes
    for source in wanted.source:
        for recording in _read_one(str(source), wanted):
            episodes = recording.episodes[:left]
            yield recording._replace(episodes=episodes)
            if left is not None and not (left := left - len(episodes)):
                return


def _read_one(source: str, wanted: Demonstrations) -> Iterator[Recording]:
    path = Path(source).expanduser()
    places = [path, minari_files.root() / source] if minari_files.is_id(source) else [path]
    if data := next(filter(None, map(minari_files.data_folder, places)), None):
        yield minari_files.read(data, source, wanted.max_episodes)
    elif not path.exists():
        root = minari_files.root()
        known = [p.parent.parent.relative_to(root).as_posix() for p in root.glob("**/data/*.json")]
        match = nearest(source, known)
        raise InputError(
            f"Demonstrations.source = {source!r} is no file, no folder and no dataset in {root}. "
            + (f"Did you mean {match!r}?" if match else "Record one with runners.record.")
        )
    else:
        for file in demo_file.files(path):
            yield demo_file.read(file, wanted.alignment).recording
