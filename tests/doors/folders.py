"""Judges a run by the files in its folder."""

import jax
import numpy as np

from agents.policy import tensor_file
from tests import support
from tests.doors import strict


def checkpoints(folder):
    """Returns the two that a run keeps, the older first, with their devices' shares joined."""
    files = sorted(folder.glob("checkpoints/*.safetensors"))
    return [_with_shares(folder, tensor_file.read(file, "checkpoint")) for file in files]


def _with_shares(folder, saved):
    shares = [_read(folder, share) for share in saved.header.get("shares", ())]
    joined = jax.tree.map(lambda *own: np.concatenate(own), *shares) if shares else {}
    return saved._replace(arrays=saved.arrays | joined)


def _read(folder, entry):
    return tensor_file.read(folder / "checkpoints/replay" / entry["file"], "replay").arrays


def replay(folder):
    """Returns each track's rows, by column and place. Where a run saved makes no difference."""
    saved, tracks = checkpoints(folder)[-1], {}
    for position, share in enumerate(saved.header.get("shares", [saved.header])):
        for name, chain in share["tracks"].items():
            tracks.setdefault(name, {}).update(_rows(folder, saved, name, chain, position))
    return tracks


def _rows(folder, saved, name, chain, device):
    ends = np.array(chain[-1]["first"]) + chain[-1]["count"] - 1
    first_column = device * len(ends)
    cursors, laps = (
        saved.arrays[f"state/{name}/{field}"][first_column : first_column + len(ends)]
        for field in ("cursor", "laps")
    )
    lengths = [(e - c) // n if n else e + 1 for e, c, n in zip(ends, cursors, laps, strict=True)]
    for chunk in chain:
        arrays = _read(folder, chunk)
        for row, column in np.ndindex(chunk["count"], len(ends)):
            if (position := chunk["first"][column] + row) >= 0:
                own = {path: array[row, column].tolist() for path, array in arrays.items()}
                yield (first_column + column, int(position % lengths[column])), own


def outcome(folder):
    saved = checkpoints(folder)[-1]
    policies = {
        f"{file.name}/{path}": array
        for file in folder.glob("*policy.safetensors")
        for path, array in tensor_file.read(file, "policy").arrays.items()
    }
    # Which lines of the logs still wait in a checkpoint depends on where the run stopped.
    arrays = {path: a for path, a in saved.arrays.items() if not path.startswith("logs/")}
    return {
        **{path: (a.dtype, a.shape, a.tobytes()) for path, a in (arrays | policies).items()},
        **replay(folder),
        **{name: support.read_log(folder, name) for name in ("metrics", "episodes")},
    }


def differences(first, second):
    a, b = outcome(first), outcome(second)
    return sorted(name for name in a.keys() | b.keys() if a.get(name) != b.get(name))


def check_same(folder, undisturbed):
    found = differences(folder, undisturbed)
    assert not found, f"{folder} differs from {undisturbed} in {found}."


def check_training(folder, frozen=None):
    """Each iteration made updates, and the last moved the weights, but not those of `frozen`."""
    updates = [0, *(line["updates"] for line in support.read_log(folder))]
    assert len(updates) > 1 and min(np.diff(updates)) > 0, "An iteration made no updates."
    before, after = (
        tensor_file.section(c.arrays, "state/agent/params") for c in checkpoints(folder)
    )
    moved = {p: not np.array_equal(before[p], after[p]) for p in after if p.endswith("kernel")}
    assert any(moved.values()), "No weights moved."
    if frozen:
        own = {moved[path] for path in moved if path.startswith(frozen)}
        assert own == {False}, "The frozen player's weights moved."


def check_returns(folder):
    """Each logged return is what the environments say that they paid."""
    pairs = [
        (line[key], line[key.replace("_paid", "_return")])
        for line in support.read_log(folder)
        for key in line
        if "_paid" in key
    ]
    assert pairs and np.allclose(*np.transpose(pairs)), "A logged return is not what was paid."


def check_rows(folder):
    """Each stored step has the reward of its own observation and action, and its own successor."""
    tracks, arrays = replay(folder), checkpoints(folder)[-1].arrays
    rings = [name.removesuffix("/steps") for name in tracks if name.endswith("/steps")]
    assert rings
    for ring in rings:
        observations = {at: _seen(row) for at, row in tracks[f"{ring}/observations"].items()}
        for column, size in enumerate(arrays[f"state/{ring}/size"]):
            steps = _column(tracks[f"{ring}/steps"], column)
            seen, cursor = (
                _column(observations, column),
                arrays[f"state/{ring}/steps/cursor"][column],
            )
            assert size > 0
            for step in (steps[place] for place in range(cursor - size, cursor)):
                now, after = (seen[(step["data/slot"] + ahead) % len(seen)] for ahead in (0, 1))
                is_paid = step["data/reward"] == strict.pay(now, step["data/action"])
                assert is_paid, f"A row has another's reward: {step} at {now}."
                assert list(after - now) == [0, strict.TICK], "A row has another's successor."


def _column(rows, column):
    return [row for (own, _), row in sorted(rows.items()) if own == column]


def _seen(row):
    return np.array(row.get("data") or row["data/observation"])
