"""Reads and writes Minari datasets on disk. Nothing is ever downloaded."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from agents.errors import InputError
from runners import extras
from runners.demonstrations.records import Recording, Trajectory

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_METADATA = "metadata.json"


def _minari(module: str) -> Any:
    for needed in ("h5py", "PIL"):
        extras.require(needed, "imitation", "A Minari dataset")
    return extras.require(f"minari.{module}", "imitation", "A Minari dataset")


def root() -> Path:
    """Minari's own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def data_folder(folder: Path) -> Path | None:
    """Returns where a dataset keeps its data, if `folder` is a dataset's or that place itself."""
    return next((data for data in (folder / "data", folder) if (data / _METADATA).is_file()), None)


def read(data: Path, source: str, max_episodes: int | None = None) -> Recording:
    storages = _minari("dataset.minari_storage").MinariStorage
    try:
        # Without its spaces, Minari would make the environment, importing what the file names.
        if not {"observation_space", "action_space"} <= set(storages.read_raw_metadata(data)):
            raise InputError(
                f"{source} does not store its spaces. If you trust it, load it with Minari and "
                "save it again."
            )
        storage = storages.read(data)
        count = min(storage.total_episodes, max_episodes or storage.total_episodes)
        episodes = [
            Trajectory(e["observations"], e["actions"], e["rewards"], bool(e["terminations"][-1]))
            for e in (storage.get_episodes(range(count)) if count else ())
            if len(e["rewards"])
        ]
    except InputError:
        raise
    except (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read the Minari dataset {source}: {error!r}. Record it again."
        ) from None
    return Recording(source, storage.observation_space, storage.action_space, episodes)


def check_writable(folder: Path) -> None:
    _minari("dataset.minari_storage")
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} already exists. Remove it, or choose another name.")


def write(
    folder: Path,
    dataset_id: str,
    observation_space: Space[Any],
    action_space: Space[Any],
    episodes: Iterable[Trajectory],
) -> None:
    """Takes one episode at a time. The folder appears whole, or not at all."""
    check_writable(folder)
    storages = _minari("dataset.minari_storage").MinariStorage
    buffers = (_minari("data_collector").EpisodeBuffer(**_fields(e)) for e in episodes)
    folder = folder.absolute()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
            (partial := Path(scratch, "dataset")).mkdir()
            storage = storages.new(
                partial / "data", observation_space, action_space, jpeg_encoding=False
            )
            storage.update_episodes(buffers)
            version = extras.require("minari", "imitation", "A Minari dataset").__version__
            storage.update_metadata({"dataset_id": dataset_id, "minari_version": version})
            with contextlib.suppress(FileNotFoundError):
                folder.rmdir()
            partial.rename(folder)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from None


def _fields(episode: Trajectory) -> dict[str, Any]:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        "infos": {},
    }
