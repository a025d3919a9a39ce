"""The episodes that end in a chunk. Past a limit, only their sums leave the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from runners.environments.spec import Episode


class EpisodeSums(NamedTuple):
    """Of the episodes that end in one vector step. Each entry is a sum and a count."""

    total_reward: Sequence[float]
    length: Sequence[float]
    info: dict[str, Sequence[float]]


class Endings(NamedTuple):
    """The first episodes one by one, and then the sums of the rest.

    `seconds` divides the chunk's time into 'environment' and 'learning', as far as that is known.
    """

    episodes: list[Episode]
    sums: Sequence[EpisodeSums] = ()
    seconds: Mapping[str, float] = {}

    @property
    def latest_return(self) -> float | None:
        for total, count in (row.total_reward for row in reversed(self.sums)):
            if count:
                return total / count
        return self.episodes[-1].total_reward if self.episodes else None


ChunkResult = Endings | BaseException  # Of one run in one chunk.


class Report(NamedTuple):
    """[vector step, env] arrays on the device. `length` is 0 unless an episode ended."""

    length: Any
    total_reward: Any
    info: dict[str, Any]


def read(
    report: Report, length: int, first_step: int, num_envs: int, rooms: Sequence[float | None]
) -> list[Endings]:
    """Reads the first `length` rows of a report that has several runs' environments side by side.

    A run's episodes are listed up to the end of the vector step that fills its room. So neither
    the list nor the sums depend on where chunks end. A run whose room is None is not read.
    """
    endings, sums = [], None
    rows = jax.device_get(report) if any(rooms) else None
    for run, room in enumerate(rooms):
        if room is None:
            endings.append(Endings([]))
            continue
        episodes, listed = [], 0
        if room > 0:
            own = jax.tree.map(lambda x, i=run * num_envs: x[:length, i : i + num_envs], rows)
            counts = np.count_nonzero(own.length, axis=1).cumsum()
            listed = int(np.searchsorted(counts, room)) + 1
            episodes = _episodes(own, listed, first_step)
        if listed >= length:
            endings.append(Endings(episodes))
            continue
        sums = sums or jax.device_get(_sums(report, len(rooms)))
        endings.append(Endings(episodes, [_at(sums, row, run) for row in range(listed, length)]))
    return endings


def _episodes(rows: Report, count: int, first_step: int) -> list[Episode]:
    places = np.nonzero(rows.length[:count])
    steps = first_step + (places[0].astype(np.int64) + 1) * rows.length.shape[1]
    lengths, returns, info = jax.tree.map(lambda x: x[places].tolist(), rows)
    return [
        Episode(step, env, returns[i], int(lengths[i]), {name: x[i] for name, x in info.items()})
        for i, (step, env) in enumerate(zip(steps.tolist(), places[1].tolist(), strict=True))
    ]


@jax.jit(static_argnums=1)
def _sums(report: Report, num_runs: int) -> Report:
    """Returns [vector step, run, 2] arrays, with a sum and a count of the finite numbers."""

    def reduce(values: jax.Array) -> jax.Array:
        counts = (report.length > 0) & jnp.isfinite(values)
        both = jnp.stack([jnp.where(counts, values, 0), counts], 1)
        return both.reshape(len(both), 2, num_runs, -1).sum(-1).swapaxes(1, 2)

    return Report(*jax.tree.map(reduce, tuple(report)))


def _at(sums: Report, row: int, run: int) -> EpisodeSums:
    info = {name: values[row, run].tolist() for name, values in sums.info.items()}
    return EpisodeSums(sums.total_reward[row, run].tolist(), sums.length[row, run].tolist(), info)
