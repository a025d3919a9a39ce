"""Saves a ring's annotations as a chain of files, each of the steps written in a span of its clock.

A save takes over the newest spans while they are not twice its size. Sizes then halve along the
chain, so it holds at most twice the annotations, and a step is saved again only now and then.
"""

import functools
import math
from pathlib import Path
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.policy import tensor_file
from replay_memory.annotations import AnnotationRows, Annotations
from replay_memory.records import Tree
from runners.storage import tracks


class AnnotationFile(TypedDict):
    """A file of `count` steps, whose last write came after the clock was `since`, by `until`."""

    file: str
    sha256: str
    since: int
    until: int
    count: int


def save(
    annotations: Annotations, chain: list[AnnotationFile], folder: Path, prefix: str
) -> list[AnnotationFile]:
    """Writes what `chain` lacks, and returns the chain of the files that are still needed."""
    rows, clock = annotations.data, int(annotations.clock)
    if chain and clock < chain[-1]["until"]:
        chain = []  # The clock has overflowed.
    # A NumPy view of the stamps themselves would make their next update copy them.
    stamps, since = np.asarray(jnp.copy(rows.stamps)), chain[-1]["until"] if chain else 0
    places = np.flatnonzero(stamps > since)
    while chain and sum(own["count"] for own in chain if own["until"] == since) < 2 * len(places):
        since = chain[-1]["since"]
        chain = [own for own in chain if own["until"] <= since]
        places = np.flatnonzero(stamps > since)
    block = _block_size(rows)

    def write(offset: int) -> AnnotationFile:
        own = places[offset : offset + block * tracks.BLOCKS_IN_CHUNK]
        blocks = [_read(rows, tracks.padded(i, block, own)) for i in range(0, len(own), block)]
        data = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(own)], *blocks)
        name, checksum = tracks.write_chunk(folder, prefix, offset, {"places": own, "data": data})
        return AnnotationFile(file=name, sha256=checksum, since=since, until=clock, count=len(own))

    return [*chain, *tracks.map_ahead(write, range(0, len(places), block * tracks.BLOCKS_IN_CHUNK))]


def restore(annotations: Annotations, chain: list[AnnotationFile], folder: Path) -> Annotations:
    """Fills empty annotations, which are given up for the purpose."""
    rows, block = annotations.data, _block_size(annotations.data)
    for arrays in tracks.map_ahead(functools.partial(tracks.read_chunk, folder), chain):
        places, saved = arrays["places"], tensor_file.section(arrays, "data")
        wanted = jax.eval_shape(_read, rows, places)
        if misfits := tensor_file.misfits(wanted, saved):
            raise InputError(
                f"The replay's annotations are not those of the checkpoint: {misfits[0]}. Undo the "
                "change, or train in a new --base_dir."
            )
        data = places, tensor_file.unflatten(wanted, saved)
        for offset in range(0, len(places), block):
            rows = _write(
                rows, *jax.tree.map(functools.partial(tracks.padded, offset, block), data)
            )
        jax.block_until_ready(rows)
    return annotations._replace(data=rows)


def _block_size(rows: AnnotationRows) -> int:
    step_bytes = sum(math.prod(x.shape[2:]) * x.dtype.itemsize for x in jax.tree.leaves(rows))
    return int(np.clip(tracks.BLOCK_BYTES // step_bytes, 1, min(rows.stamps.size, 16_384)))


@jax.jit
def _read(rows: AnnotationRows, places: jax.Array) -> Tree:
    index = jnp.divmod(places, rows.stamps.shape[1])
    return jax.tree.map(lambda leaf: leaf[index], rows)


@functools.partial(jax.jit, donate_argnums=0)
def _write(rows: AnnotationRows, places: jax.Array, data: AnnotationRows) -> Tree:
    """Padding repeats whole steps, so it writes nothing else."""
    index = jnp.divmod(places, rows.stamps.shape[1])
    return jax.tree.map(lambda old, new: old.at[index].set(new), rows, data)
