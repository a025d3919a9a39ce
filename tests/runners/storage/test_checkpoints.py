"""The checkpoint store, on rings that no agent fills."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from agents.errors import InputError
from replay_memory import Ring, Selection, Step, set_annotations
from replay_memory.annotations import Annotations
from replay_memory.track import Track
from runners.storage import tracks
from runners.storage.checkpoints import Checkpoints
from tests import support

LATENT = (("latent", jax.ShapeDtypeStruct((8,), jnp.float32)),)


def reopen(folder, template):
    store = Checkpoints(folder)
    return store, store.resume(lambda saved: store.restore(template, saved))


def sizes(folder):
    return {path: path.stat().st_size for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("merged_share", [0, 1])
def test_every_save_restores_a_ring_whose_columns_drift_apart(tmp_path, monkeypatch, merged_share):
    monkeypatch.setattr(tracks, "_LARGEST_MERGED_SHARE", merged_share)
    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr(tracks, "BLOCK_BYTES", 100)
    monkeypatch.setattr(tracks, "BLOCKS_IN_CHUNK", 4 if merged_share else 2)
    random = np.random.default_rng(0)
    ring = Ring(length=20, columns=3, span=2, stack_size=2, prioritized=True, annotations=LATENT)
    add, truncate = jax.jit(ring.add), jax.jit(ring.truncate)
    annotate = jax.jit(functools.partial(set_annotations, ring))

    def step():
        before, after = random.random((2, 3, 2), np.float32)
        ends = random.random((2, 3)) < [0.0, 0.1, 0.5]
        return Step(before, random.integers(9, size=3), after[:, 0], *ends, after)

    state, store = jax.jit(ring.init)(step()), Checkpoints(tmp_path)
    for steps in random.choice([0, 1, 2, 5, 11, 22, 60], 80):
        state = truncate(state, random.random(3) < 0.3)
        for _ in range(steps):
            state = add(state, step(), random.random(3) < [1.0, 0.3, 0.9])
        if random.random() < 0.7:
            chosen = Selection(random.integers(24, size=2), random.integers(3, size=2), None)
            state = annotate(state, chosen, {"latent": random.random((2, 8))})
        store.save(state, {}, {})
        reopened, restored = reopen(tmp_path, state)
        assert support.trees_equal(restored, state)
        store = reopened if random.random() < 0.5 else store
    assert len(store.files()) == 2


def test_bytes_written_follow_the_new_frames(tmp_path):
    frames = jnp.asarray(np.random.default_rng(0).integers(256, size=(120_000, 1, 256), dtype="u1"))
    store = Checkpoints(tmp_path)

    def bytes_to_save(stored):
        before = sizes(tmp_path)
        laps, cursor = divmod(stored, len(frames))
        store.save({"frames": Track(frames, np.int32([cursor]), np.int32([laps]))}, {}, {})
        return sum(size for path, size in sizes(tmp_path).items() if path not in before)

    assert bytes_to_save(100_000) == pytest.approx(100_000 * 256, rel=0.01)
    assert bytes_to_save(101_000) == pytest.approx(1_000 * 256, rel=0.02)
    for stored in range(130_000, 400_000, 30_000):
        bytes_to_save(stored)
    assert sum(sizes(tmp_path).values()) < 1.01 * (120_000 + 2 * 30_000) * 256


def test_bytes_written_follow_the_changed_annotations(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    random, store, written = np.random.default_rng(0), Checkpoints(tmp_path), {}
    own, step_bytes = Annotations.empty(LATENT, 20_000, 1), 8 * 4 + 4 + 8
    # The clock overflows near the end.
    own = own._replace(clock=jnp.uint32(2**32 - 63))

    def bytes_to_save(count):
        nonlocal own
        row, values = random.choice(20_000, count, replace=False), random.random((count, 8))
        own = jax.jit(Annotations.write)(own, row, 0 * row, {"latent": values}, row >= 0)
        store.save({"own": own}, {}, {})
        new = {p: size for p, size in sizes(tmp_path / "replay").items() if p not in written}
        written.update(new)
        return sum(new.values())

    assert bytes_to_save(20_000) == pytest.approx(20_000 * step_bytes, rel=0.01)
    assert bytes_to_save(500) == pytest.approx(500 * step_bytes, rel=0.05)
    assert sum(bytes_to_save(500) for _ in range(60)) < 5 * 60 * 500 * step_bytes
    assert sum(sizes(tmp_path).values()) < 3 * 20_000 * step_bytes
    for _ in range(3):
        bytes_to_save(500)
    assert own.clock < 9
    assert support.trees_equal(reopen(tmp_path, {"own": own})[1], {"own": own})
    other = Annotations.empty((("state", LATENT[0][1]),), 20_000, 1)
    with pytest.raises(InputError, match="annotations are not those of the checkpoint"):
        reopen(tmp_path, {"own": other})


def test_many_small_saves_leave_few_files_and_rewrite_little(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    rows = jnp.arange(1_000_000, dtype=jnp.int32)[:, None]
    store, written, most_files = Checkpoints(tmp_path), {}, 0
    for stored in range(20, 6_001, 20):
        tree = {"rows": Track(rows, np.int32([stored]), np.int32([0]))}
        store.save(tree, {}, {})
        chunks = sizes(tmp_path / "replay")
        written, most_files = written | chunks, max(most_files, len(chunks))

    assert most_files <= 10
    assert sum(written.values()) < 10 * 6_000 * 4
    np.testing.assert_array_equal(reopen(tmp_path, tree)[1]["rows"].data[:6_000], rows[:6_000])


def test_a_save_after_the_checkpoints_were_deleted_is_whole(tmp_path):
    rows, store = jnp.arange(100)[:, None], Checkpoints(tmp_path / "checkpoints")
    store.save({"rows": Track(rows, np.int32([50]), np.int32([0]))}, {}, {})
    shutil.rmtree(tmp_path / "checkpoints")
    store.save(tree := {"rows": Track(rows, np.int32([60]), np.int32([0]))}, {}, {})
    assert support.trees_equal(
        reopen(tmp_path / "checkpoints", tree)[1]["rows"].data[:60], rows[:60]
    )


def test_saving_leaves_other_files_alone(tmp_path):
    (tmp_path / "keep_00000000.safetensors").write_text("mine")
    store = Checkpoints(tmp_path)
    for _ in range(3):
        store.save({"x": jnp.zeros(2)}, {}, {})
    assert sorted(path.stem for path in sizes(tmp_path)) == [
        "00000001",
        "00000002",
        "keep_00000000",
    ]


def test_a_checkpoint_of_other_shapes_names_them(tmp_path):
    Checkpoints(tmp_path).save({"x": jnp.zeros(2)}, {}, {})
    with pytest.raises(InputError, match=r"x is \(2,\) but should be \(3,\)"):
        reopen(tmp_path, {"x": jnp.zeros(3)})
