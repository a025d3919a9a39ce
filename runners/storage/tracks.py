"""Saves the ring's tracks as a chain of chunks, each holding only the rows new since the last.

A position counts a column's rows from the start of the run. Rows go through compiled gathers and
scatters of a fixed size, because a NumPy view of a track would make its next update copy it whole.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays, DamagedFileError
from replay_memory.records import Tree
from replay_memory.track import Track

T = TypeVar("T")
_KIND = "replay"
BLOCK_BYTES = 1 << 20
BLOCKS_IN_CHUNK, _CHUNKS_AT_ONCE = 32, 3
# Small chunks merge up to this share of a track, which bounds the disk space that merging costs.
_LARGEST_MERGED_SHARE = 1 / 16


class ReplayFile(TypedDict):
    """A file of `count` rows, which start at the position `first` in each column."""

    file: str
    sha256: str
    first: list[int]
    count: int


def save(track: Track, chain: list[ReplayFile], folder: Path, prefix: str) -> list[ReplayFile]:
    """Writes what `chain` lacks, and returns the chain of the chunks that are still needed."""
    # The row at the cursor may hold a next observation, and the one before it can still change.
    end = np.array(track.laps, np.int64) * track.rows + np.array(track.cursor) + 1
    saved_end = np.array(chain[-1]["first"]) + chain[-1]["count"] if chain else np.full_like(end, 2)
    block = _block_rows(track)
    largest = min(block * BLOCKS_IN_CHUNK, int(track.rows * _LARGEST_MERGED_SHARE))
    count = min(_merged_count(chain, end, int((end - saved_end).max()) + 2, largest), track.rows)

    def write(offset: int) -> ReplayFile:
        first, size = end - count + offset, min(block * BLOCKS_IN_CHUNK, count - offset)
        blocks = [_read(track, rows) for _, rows in _blocks(track, first, size)]
        data = jax.tree.map(lambda *parts: np.concatenate(parts)[:size], *blocks)
        name, checksum = write_chunk(folder, prefix, offset, {"data": data})
        return ReplayFile(file=name, sha256=checksum, first=first.tolist(), count=size)

    offsets = range(0, count, block * BLOCKS_IN_CHUNK)
    return _needed([*chain, *map_ahead(write, offsets)], end, track.rows)


def restore(track: Track, chain: list[ReplayFile], folder: Path) -> Track:
    """Fills an empty track, which is given up for the purpose."""
    block, shapes = _block_rows(track), track.shapes

    def read(chunk: ReplayFile) -> Tree:
        return tensor_file.unflatten({"data": shapes}, read_chunk(folder, chunk))["data"]

    for chunk, data in zip(chain, map_ahead(read, chain), strict=True):
        for offset, rows in _blocks(track, np.array(chunk["first"]), chunk["count"]):
            mask = offset + np.arange(block)[:, None] < chunk["count"]
            entries = jax.tree.map(functools.partial(padded, offset, block), data)
            track = _write(track, rows, entries, mask)
        # Otherwise chunks queue up in memory faster than they are copied in.
        jax.block_until_ready(track)
    return track


def write_chunk(folder: Path, prefix: str, offset: int, tree: Tree) -> tuple[str, str]:
    """Returns the file's name and its checksum."""
    name = f"{prefix}-{offset:010d}.safetensors"
    return name, tensor_file.write(folder / name, _KIND, {}, tensor_file.flatten(tree))


def read_chunk(folder: Path, chunk: Mapping[str, Any]) -> Arrays:
    contents = tensor_file.read(folder / chunk["file"], _KIND)
    if contents.checksum != chunk["sha256"]:
        raise DamagedFileError(f"{folder / chunk['file']} belongs to another checkpoint.")
    return contents.arrays


def map_ahead(function: Callable[[Any], T], items: Sequence[Any]) -> Iterator[T]:
    """Works on a few chunks at once, so that hashing and copying go on while the disk is busy."""
    with futures.ThreadPoolExecutor(_CHUNKS_AT_ONCE) as threads:
        begun = [threads.submit(function, item) for item in items[1:_CHUNKS_AT_ONCE]]
        yield from map(function, items[:1])
        for item in items[_CHUNKS_AT_ONCE:]:
            begun.append(threads.submit(function, item))
            yield begun.pop(0).result()
        while begun:
            yield begun.pop(0).result()


def _merged_count(chain: list[ReplayFile], end: NDArray[np.int64], count: int, largest: int) -> int:
    """Returns how many rows to write so that the new chunk replaces recent ones of its own size.

    Sizes then halve along the chain, so frequent saves leave few files and rewrite each row rarely.
    """
    for chunk in reversed(chain):
        merged = max(count, int((end - chunk["first"]).max()))
        if chunk["count"] >= 2 * count or merged > largest:
            break
        count = merged
    return count


def _needed(chain: list[ReplayFile], end: NDArray[np.int64], rows: int) -> list[ReplayFile]:
    needed, covered_from = [], end
    for chunk in reversed(chain):
        if (np.maximum(chunk["first"], np.maximum(end - rows, 0)) < covered_from).any():
            needed.append(chunk)
            covered_from = np.minimum(covered_from, chunk["first"])
    return needed[::-1]


def _block_rows(track: Track) -> int:
    leaves = jax.tree.leaves(track.shapes)
    row_bytes = sum(math.prod(leaf.shape[1:]) * leaf.dtype.itemsize for leaf in leaves)
    return int(np.clip(BLOCK_BYTES // row_bytes, 1, min(track.rows, 4096)))


def _blocks(track: Track, first: NDArray[np.int64], count: int) -> Iterator[tuple[int, Tree]]:
    block, rows = _block_rows(track), track.rows
    for offset in range(0, count, block):
        yield offset, ((first + offset + np.arange(block)[:, None]) % rows).astype(np.int32)


def padded(offset: int, size: int, array: NDArray[Any]) -> NDArray[Any]:
    rows = array[offset : offset + size]
    return rows if len(rows) == size else np.resize(rows, (size, *array.shape[1:]))


@jax.jit
def _read(track: Track, rows: jax.Array) -> Tree:
    return track.read(rows, jnp.arange(rows.shape[1]))


@functools.partial(jax.jit, donate_argnums=0)
def _write(track: Track, rows: jax.Array, entries: Tree, mask: jax.Array) -> Track:
    return track.write(rows, jnp.arange(rows.shape[1]), entries, mask)
