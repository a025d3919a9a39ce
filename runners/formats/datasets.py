"""Loads recorded episodes: Minari datasets as an offline run's replay, and demonstrations."""

import dataclasses
import hashlib
import json
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Space

from agents import Demonstrations, spaces
from agents.errors import InputError
from agents.networks.normalizers import vector_positions
from agents.policy import description
from replay_memory import RingState
from replay_memory.dataset import DatasetBuilder, Share, divide
from replay_memory.devices import ONE_DEVICE, Devices
from replay_memory.records import InfoShapes, Tree
from runners.environments.spec import Spaces
from runners.formats import minari_files, recordings, unity
from runners.formats.minari_files import MinariReader
from runners.formats.recordings import Recording, Trajectory
from runners.support import machine

# Positions in a ring have 32 bits.
MOST_ROWS = 1_000_000_000
_BYTES_BESIDE_A_STEP = 9
_FILES_OF_ARRAYS = {".npz", ".npy", ".hdf5", ".h5", ".pkl", ".pt", ".csv", ".parquet", ".json"}


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """`rows` hold actions in the agent's units, and the moments of each vector that is observed.

    `checksum` names the task in reports, so the stored entries of `info` have one of their own.
    """

    rows: RingState
    num_steps: int
    num_episodes: int
    checksum: str
    info_checksum: str | None
    worst_return: float
    best_return: float
    reference_scores: tuple[float, float] | None


# Runs of one process share a dataset for as long as any of them holds it.
_loaded = weakref.WeakValueDictionary[str, Dataset]()


def open_readers(sources: Sequence[str]) -> list[MinariReader]:
    if not sources:
        raise InputError(
            "No dataset is chosen. Bind OfflineRunner.dataset to a Minari id or folder, which "
            "runners.record can make."
        )
    readers = []
    for source in sources:
        if (data := minari_files.find(source)) is None:
            raise minari_files.not_found("OfflineRunner.dataset", source)
        readers.append(MinariReader(data, source))
    return readers


def spaces_of(reader: MinariReader) -> Spaces:
    """Leaves out the parts of an observation that no agent can read, such as text."""
    observation_space = recordings.without_extra_parts(reader.observation_space, None)
    return observation_space, spaces.without_huge_bounds(reader.action_space)


def load(
    readers: Sequence[MinariReader],
    wanted: Spaces,
    clip_rewards: bool,
    devices: Devices = ONE_DEVICE,
    info_keys: Sequence[str] = (),
) -> Dataset:
    files = [path for reader in readers for path in sorted(reader.data.resolve().rglob("*"))]
    versions = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    episodes, options = [str(own.numbers) for own in readers], [clip_rewards, devices.count]
    key = json.dumps([versions, episodes, description.describe(wanted), options, info_keys])
    if (dataset := _loaded.get(key)) is None:
        dataset = _loaded[key] = _read(readers, wanted, clip_rewards, devices, info_keys)
    return dataset


def _read(
    readers: Sequence[MinariReader],
    wanted: Spaces,
    clip_rewards: bool,
    devices: Devices,
    info_keys: Sequence[str],
) -> Dataset:
    observation_space, action_space = wanted
    # Each must have the keys, and `episodes` holds the others to the shapes of the first.
    shapes, *_ = [reader.find_info_shapes(info_keys) for reader in readers]
    builder = _builder(readers, wanted, devices, shapes)
    digest, info_digest, returns = hashlib.sha256(), hashlib.sha256(), []
    moments = _Moments(observation_space)
    for episode in _episodes(readers, wanted, shapes):
        for own, part in ((digest, episode._replace(info={})), (info_digest, episode.info)):
            for leaf in jax.tree.leaves(part):
                own.update(np.ascontiguousarray(leaf).data)
        rewards = episode.rewards.clip(-1, 1) if clip_rewards else episode.rewards
        builder.add(
            episode.observations, episode.actions, rewards, episode.terminated, episode.info
        )
        moments.add(episode.observations)
        returns.append(float(rewards.sum()))
    if not returns:
        names = ", ".join(reader.source for reader in readers)
        raise InputError(f"There are no steps in {names}. Record some.")
    rows = builder.finish()
    entries = rows.steps.data
    action = jax.jit(lambda own: spaces.from_environment(action_space, own))
    steps = rows.steps._replace(data=entries._replace(action=action(entries.action)))
    return Dataset(
        rows=rows._replace(steps=steps, moments=moments.result()),
        num_steps=int(np.array(rows.size).sum()),
        num_episodes=len(returns),
        checksum=digest.hexdigest()[:16],
        info_checksum=info_digest.hexdigest()[:16] if shapes else None,
        worst_return=min(returns),
        best_return=max(returns),
        reference_scores=_reference_scores(readers),
    )


def _builder(
    readers: Sequence[MinariReader], wanted: Spaces, devices: Devices, info_shapes: InfoShapes
) -> DatasetBuilder:
    steps, episodes = (sum(getattr(r, n) for r in readers) for n in ("num_steps", "num_episodes"))
    observation, action = (
        spaces.map_leaves(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, spaces.dtype_of(leaf)), own)
        for own in wanted
    )
    info = {key: jax.ShapeDtypeStruct(shape, np.float32) for key, shape in info_shapes.items()}
    size = (steps + episodes) * machine.size_of(observation) + steps * (
        machine.size_of((action, info)) + _BYTES_BESIDE_A_STEP
    )
    memory = min(devices.count * machine.available(), machine.host_memory() / devices.own_part)
    if size > memory or steps + episodes > MOST_ROWS:
        raise InputError(
            f"The {steps:,} steps of OfflineRunner.dataset take {size / 1e9:,.2f} GB. The limits "
            f"are this machine's {memory / 1e9:,.2f} GB of memory, and {MOST_ROWS:,} steps. Use "
            "fewer episodes."
        )
    if devices.count == 1:
        return DatasetBuilder(observation, action, [Share(steps, episodes)], info)
    lengths = [len(own.rewards) for reader in readers for _, own in reader.episodes()]
    if len(lengths) < devices.count:
        raise InputError(
            f"Each device takes whole episodes, and the dataset has only {len(lengths)}. Lower "
            "Runner.num_devices."
        )
    return DatasetBuilder(observation, action, divide(lengths, devices.count), info)


def _episodes(
    readers: Sequence[MinariReader], wanted: Spaces, info_shapes: InfoShapes
) -> Iterator[Trajectory]:
    action_space = wanted[1]
    for reader in readers:
        recording = Recording(reader.source, reader.observation_space, reader.action_space, [])
        fit = recordings.fitter(recording, *wanted)
        recordings.check_bounds(recording, action_space)
        for number, episode in reader.episodes(info_shapes=info_shapes):
            try:
                episode = fit(episode)
            except InputError as error:
                raise InputError(f"Episode {number}: {error.message}") from None
            if count := recordings.count_outside(action_space, episode.actions):
                raise InputError(
                    f"Episode {number} of {reader.source} has {count:,} values of actions outside "
                    f"{action_space}. Record the actions as the environment took them, clipped."
                )
            yield episode


class _Moments:
    """Of each vector that is observed. It sums in 64 bits, around the first episode's mean."""

    def __init__(self, space: Space[Any]) -> None:
        leaves, self._count = list(spaces.leaves(space)), 0
        self._dtypes = {at: spaces.dtype_of(leaves[at]) for at in vector_positions(space)}
        self._sums: dict[int, Tree] = {}

    def add(self, observations: Tree) -> None:
        leaves = jax.tree.leaves(observations)
        self._count += len(leaves[0])
        for position, dtype in self._dtypes.items():
            values = np.asarray(leaves[position], dtype)
            centre, total, squares = self._sums.get(position) or (values.mean(0, np.float64), 0, 0)
            for block in np.array_split(values, -(-values.size // 2**18) or 1):
                offsets = block - centre
                total, squares = total + offsets.sum(0), squares + np.square(offsets).sum(0)
            self._sums[position] = centre, total, squares

    def result(self) -> tuple[Tree, ...]:
        def of_leaf(centre: Tree, total: Tree, squares: Tree) -> Tree:
            shift = total / self._count
            variance = np.maximum(squares / self._count - shift**2, 0)
            found = {"count": self._count, "mean": centre + shift, "variance": variance}
            return {name: jax.device_put(np.float32(value)) for name, value in found.items()}

        return tuple(of_leaf(*own) for own in self._sums.values())


def _reference_scores(readers: Sequence[MinariReader]) -> tuple[float, float] | None:
    """Returns the random and the expert score, if the datasets that have them agree."""
    found = {(r.metadata.get("ref_min_score"), r.metadata.get("ref_max_score")) for r in readers}
    usable = [(low, high) for low, high in found if None not in (low, high) and low != high]
    return (float(usable[0][0]), float(usable[0][1])) if len(usable) == 1 else None


def read_demonstrations(
    wanted: Demonstrations, info_keys: Sequence[str] = ()
) -> Iterator[Recording]:
    left = wanted.max_episodes
    for source in wanted.source:
        for recording in _read_source(str(source), wanted, info_keys):
            episodes = recording.episodes[:left]
            yield recording._replace(episodes=episodes)
            if left is not None and not (left := left - len(episodes)):
                return


def _read_source(
    source: str, wanted: Demonstrations, info_keys: Sequence[str]
) -> Iterator[Recording]:
    path = Path(source).expanduser()
    if data := minari_files.find(source):
        yield minari_files.read(data, source, wanted.max_episodes, info_keys)
    elif not path.exists() or path.suffix.lower() in _FILES_OF_ARRAYS:
        raise minari_files.not_found("Demonstrations.source", source)
    elif info_keys:
        raise InputError(
            f"Demonstrations.prefill_replay would store the steps of {source}, but Unity's files "
            "have no info for info_keys. Unbind one of the two, or use a Minari dataset."
        )
    else:
        for file in unity.files(path):
            yield unity.read(file, wanted.alignment).recording
