"""Reads and writes Minari datasets on disk. Nothing is ever downloaded."""

import contextlib
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Space

from agents.errors import InputError, nearest, shorten
from replay_memory.records import NO_INFO, Info, InfoShapes
from runners.environments.conversions import flatten_info
from runners.environments.step_info import InfoSurvey, as_entry, describe_absence
from runners.formats import episode_lists
from runners.formats.recordings import Recording, Trajectory
from runners.support import extras

_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_METADATA, _EPISODES = "metadata.json", "main_data.hdf5"
_HDF5_OVERHEAD_BYTES = 256 << 10


def _minari() -> Any:
    for needed in ("h5py", "PIL"):
        extras.require(needed, "imitation", "A Minari dataset")
    return extras.require("minari", "imitation", "A Minari dataset")


def root() -> Path:
    """Minari's own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def find(source: str) -> Path | None:
    """Returns the data folder of the dataset that an id or a path names, if there is one.

    A path may name the dataset's folder, or the data folder itself. A list of episodes may follow.
    """
    return _find(source) or _find(episode_lists.without_list(source))


def _find(source: str) -> Path | None:
    path = Path(source).expanduser()
    folders = [path, root() / source] if is_id(source) else [path]
    places = (data for folder in folders for data in (folder / "data", folder))
    return next((data for data in places if (data / _METADATA).is_file()), None)


def as_sources(dataset: Any) -> Any:
    """Replaces each `MinariDataset` by the text that names its episodes, which a run can record."""
    if isinstance(dataset, list | tuple):
        return [as_sources(own) for own in dataset]
    if "minari" not in sys.modules or not isinstance(dataset, sys.modules["minari"].MinariDataset):
        return dataset
    data, episodes = Path(dataset.storage.data_path).resolve(), dataset.episode_indices.tolist()
    if not episodes:
        raise InputError(f"This selection of {dataset.id} has no episodes. Loosen its filter.")
    by_id = _find(dataset.id)
    source = dataset.id if by_id and by_id.resolve() == data else str(data)
    is_whole = sorted(episodes) == list(range(dataset.storage.total_episodes))
    return source if is_whole else episode_lists.with_list(source, episodes)


def not_found(setting: str, source: str) -> InputError:
    source = episode_lists.without_list(source)
    if Path(source).expanduser().exists():
        return InputError(
            f"{setting} = {source!r} exists, but is not the folder of a Minari dataset. "
            "docs/offline.md shows how to make one from your own arrays."
        )
    known = [p.parent.parent.relative_to(root()).as_posix() for p in root().glob("**/data/*.json")]
    match = nearest(source, known)
    return InputError(
        f"{setting} = {source!r} is no file, no folder and no dataset in {root()}. "
        + (f"Did you mean {match!r}?" if match else "Record one with runners.record.")
    )


class MinariReader:
    """One dataset, or the episodes of it that `source` lists, which are read one at a time."""

    def __init__(self, data: Path, source: str) -> None:
        self.data, self.source = data, source if _find(source) else shorten(source)
        storages = _minari().dataset.minari_storage.MinariStorage
        with self._reading():
            self.metadata = storages.read_raw_metadata(data)
            # Without its spaces, Minari would make the environment, importing what the file names.
            if not {"observation_space", "action_space"} <= set(self.metadata):
                raise InputError(
                    f"{source} does not store its spaces. If you trust it, load it with Minari and "
                    "save it again."
                )
            self._storage = storage = storages.read(data)
            total = int(storage.total_episodes)
            listed = None if _find(source) else episode_lists.listed(source, total)
            self.numbers = listed or range(total)
            self.num_episodes, self.num_steps = len(self.numbers), int(storage.total_steps)
            if listed:
                lengths = (own["total_steps"] for own in storage.get_episode_metadata(listed))
                self.num_steps = int(sum(lengths))
        self.observation_space, self.action_space = storage.observation_space, storage.action_space

    def find_info_shapes(self, keys: Sequence[str]) -> InfoShapes:
        """Reads episodes until each key has shown."""
        survey = InfoSurvey(keys)
        with self._reading():
            for own in self._storage.get_episodes(self.numbers) if keys else ():
                survey.read(_infos(own))
                if not survey.missing:
                    break
        if survey.missing:
            raise InputError(
                describe_absence(survey.missing[0], survey.seen, f"any episode of {self.source}")
                + " Use a dataset that was recorded with it."
            )
        return {key: shape[1:] for key, shape in survey.found.items()}

    def episodes(
        self, most: int | None = None, info_shapes: InfoShapes = NO_INFO
    ) -> Iterator[tuple[int, Trajectory]]:
        """Yields those that have steps, each with its number."""
        numbers, held = self.numbers[:most], 0
        with self._reading():
            stored = self._storage.get_episodes(numbers) if numbers else ()
            for number, own in zip(numbers, stored, strict=True):
                if not len(own["rewards"]) and not any(map(len, _arrays(own["actions"]))):
                    continue
                episode = _trajectory(f"Episode {number} of {self.source}", own, info_shapes)
                if (held := held + len(episode.rewards)) > self.num_steps:
                    raise InputError(
                        f"{self.source} lists {self.num_steps:,} steps, but has more by episode "
                        f"{number}. Record it again."
                    )
                yield number, episode
        if len(numbers) == self.num_episodes and held < self.num_steps:
            raise InputError(
                f"{self.source} lists {self.num_steps:,} steps, but holds {held:,}. Copy it whole, "
                "or record it again."
            )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (AssertionError, ImportError, LookupError, OSError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot read the Minari dataset {self.source}: {error!r}. Record it again."
            ) from None


def _trajectory(name: str, episode: dict[str, Any], info_shapes: InfoShapes) -> Trajectory:
    length = len(episode["rewards"])
    for part in ("observations", "actions", "terminations", "truncations"):
        wanted = length + 1 if part == "observations" else length
        for leaf in _arrays(episode[part]):
            if len(leaf) != wanted:
                raise InputError(
                    f"{name} has {len(leaf):,} {part} for {length:,} rewards, and needs "
                    f"{wanted:,}. Record it again."
                )
    for part in ("rewards", "terminations", "truncations"):
        values = np.asarray(episode[part])
        if values.size != length or values.dtype.kind not in "biuf":
            raise InputError(
                f"{name} has {part} of shape {values.shape} and type {values.dtype}. Store one "
                "number for each step."
            )
        episode[part] = values.ravel()
    for part, verb in (("terminations", "terminates"), ("truncations", "is truncated")):
        if not np.isin(episode[part], (0, 1)).all():
            raise InputError(f"{name} has {part} other than 0 and 1. Store true where it ends.")
        # The observation after such a step would start another trajectory.
        if len(early := np.flatnonzero(episode[part][:-1])):
            raise InputError(
                f"{name} {verb} before its last step, at step {early[0]:,} of {length:,}. Split it "
                "into one episode for each trajectory, as docs/offline.md shows."
            )
    steps = episode["observations"], episode["actions"], episode["rewards"]
    info = _info_of_steps(name, episode, info_shapes)
    return Trajectory(*steps, terminated=bool(episode["terminations"][-1]), info=info)


def _infos(episode: dict[str, Any]) -> dict[str, Any]:
    return flatten_info(infos) if isinstance(infos := episode.get("infos"), Mapping) else {}


def _info_of_steps(name: str, episode: dict[str, Any], shapes: InfoShapes) -> Info:
    """Minari's collector stores the info of the reset first."""
    length, infos, found = len(episode["rewards"]), _infos(episode), {}
    for key, shape in shapes.items():
        values = infos.get(key, np.zeros((length, *shape)))
        if np.shape(values) not in ((length, *shape), (length + 1, *shape)):
            raise InputError(
                f"{name} has infos[{key!r}] of shape {np.shape(values)}. Store an entry of shape "
                f"{shape} for each of its {length:,} steps, with or without one for the reset."
            )
        found[key] = as_entry(key, values[-length:], (length, *shape))
    return found


def _arrays(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, list))


def read(
    data: Path, source: str, max_episodes: int | None = None, info_keys: Sequence[str] = ()
) -> Recording:
    reader = MinariReader(data, source)
    episodes = [own for _, own in reader.episodes(max_episodes, reader.find_info_shapes(info_keys))]
    return Recording(source, reader.observation_space, reader.action_space, episodes)


def check_writable(folder: Path) -> None:
    _minari()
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
    minari, folder = _minari(), folder.absolute()
    with contextlib.ExitStack() as closing:
        with _writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(dir=folder.parent, prefix=".")
            (partial := Path(closing.enter_context(scratch), "dataset")).mkdir()
            storage = minari.dataset.minari_storage.MinariStorage.new(
                partial / "data", observation_space, action_space, jpeg_encoding=False
            )
        # Taking an episode may step an environment, whose errors are not those of a write.
        for episode in episodes:
            with _writing(folder):
                _check_room(partial / "data" / _EPISODES, episode)
                storage.update_episodes([minari.data_collector.EpisodeBuffer(**_fields(episode))])
        with _writing(folder):
            version = minari.__version__
            storage.update_metadata({"dataset_id": dataset_id, "minari_version": version})
            with contextlib.suppress(FileNotFoundError):
                folder.rmdir()
            partial.rename(folder)


def _check_room(path: Path, episode: Trajectory) -> None:
    """HDF5 can crash when a write fails, so a plain write of that size goes first."""
    size = sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(episode))
    with path.open("ab") as file:
        length = file.tell()
        file.write(bytes(size + _HDF5_OVERHEAD_BYTES))
        file.truncate(length)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        # After a failed write, h5py prints a traceback for each object that it closes.
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    except (OSError, RuntimeError) as error:
        # HDF5 gives the error's number only in its text.
        number = re.search(r"errno = (\d+)", str(error))
        cause = os.strerror(int(number[1])) if number else getattr(error, "strerror", None)
        raise InputError(f"Cannot write {folder}: {cause or error}.") from None


def _fields(episode: Trajectory) -> dict[str, Any]:
    is_last = np.arange(len(episode.rewards)) == len(episode.rewards) - 1
    return {
        "observations": episode.observations,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        # Minari's readers expect the reset's first.
        "infos": {key: np.insert(rows, 0, 0, axis=0) for key, rows in episode.info.items()},
    }
