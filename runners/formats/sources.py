"""Finds what `Demonstrations.source` names, and reads it."""

from collections.abc import Iterator
from pathlib import Path

from agents import Demonstrations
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
    if data := minari_files.find(source):
        yield minari_files.read(data, source, wanted.max_episodes)
    elif not path.exists():
        raise minari_files.not_found("Demonstrations.source", source)
    else:
        for file in demo_file.files(path):
            yield demo_file.read(file, wanted.alignment).recording
