"""Saves what several devices divide, with files of its own for each device.

A process writes and reads only its own devices' files, so it does not matter how many hosts the
devices are on. A checkpoint's header lists each device's `share`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import SingleDeviceSharding

from agents.policy.tensor_file import Arrays
from replay_memory.devices import BY_COLUMN, BY_ROW, Devices, is_divided, on_device
from replay_memory.records import Tree
from runners.storage import rows, tracks
from runners.storage.rows import Chains, Part

# The `file` and `sha256` of its other arrays, and the entries that `rows.save` gives.
Share = dict[str, Any]


def save(
    parts: Mapping[str, Part],
    arrays: Mapping[str, Tree],
    chains: Mapping[int, Chains],
    folder: Path,
    prefix: str,
) -> dict[int, Share]:
    """Takes only what is divided. Returns this process's shares, by their devices' positions."""
    leaves = [leaf for leaf in jax.tree.leaves((parts, arrays)) if is_divided(leaf)]
    shares = {}
    for position, device in Devices(leaves[0].sharding.num_devices).own.items() if leaves else ():
        own_parts, own_arrays = on_device((parts, arrays), device)
        entries = rows.save(own_parts, chains.get(position, {}), folder, f"{prefix}-{position}")
        name, checksum = tracks.write_chunk(folder, prefix, position, own_arrays)
        shares[position] = {"file": name, "sha256": checksum, **entries}
    return shares


def read_arrays(shares: Sequence[Share], folder: Path) -> Arrays:
    devices = Devices(len(shares))
    pieces = [
        jax.device_put(tracks.read_chunk(folder, shares[position]), device)
        for position, device in devices.own.items()
    ]
    joined: Arrays = devices.joined(pieces, BY_ROW)
    return joined


def restore(part: Part, shapes: Tree, path: str, shares: Sequence[Share], folder: Path) -> Part:
    """Returns the part with its rows, each device's on that device."""
    devices, pieces = Devices(len(shares)), []
    for position, device in devices.own.items():

        def of_share(like: Tree, device: Any = device) -> Tree:
            length, columns, *rest = like.shape
            shape = length, columns // devices.count, *rest
            return jax.ShapeDtypeStruct(shape, like.dtype, sharding=SingleDeviceSharding(device))

        # Restoring gives up the part, whose cursors are still needed.
        own = jax.tree.map(jnp.copy, on_device(part, device))
        chain = rows.chains_in(shares[position])[path]
        pieces.append(rows.restore(own, jax.tree.map(of_share, shapes), chain, folder).data)
    return part._replace(data=devices.joined(pieces, BY_COLUMN))


def files_in(shares: Sequence[Share]) -> set[str]:
    return {name for share in shares for name in (share["file"], *rows.files_in(share))}
