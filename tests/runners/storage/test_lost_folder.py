"""A run's hold on its folder, and writes that fail."""

import errno
import fcntl
import itertools
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from agents import InputError
from runners.formats.video import VideoFile
from runners.record import record
from runners.support.errors import RunError
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import FOUR_ITERATIONS, TAMPERED, Tampered, contents, run_in
from tests.support import TINY_DQN

LOST = "was deleted or moved"
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="No /dev/full.")


@pytest.fixture(scope="module")
def runner():
    own = "Runner.keep_policy_every = 1", "Runner.log_every_n = 3"
    return support.build("unused", *TINY_DQN, FOUR_ITERATIONS, TAMPERED, *own)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return support.train(tmp_path_factory.mktemp("other"), *TINY_DQN, "Runner.seed = 7").base_dir


@pytest.fixture
def no_flock(monkeypatch, recwarn):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", flock)


def at_step(monkeypatch, runner, step, act):
    acts, steps_before = [act], disturbances.clock_of(runner)

    def on_step(env, *result):
        if steps_before(env) == step and acts:
            acts.pop()()
        return result

    monkeypatch.setattr(Tampered, "on_step", on_step)


def replace(folder, other):
    shutil.rmtree(folder)
    shutil.copytree(other, folder)


def holds(folder, other):
    def relative(root):
        return {path.relative_to(root): data for path, data in contents(root).items()}

    return relative(folder) == relative(other)


@pytest.mark.parametrize("then", ["nothing", "signal", "exception"])
@pytest.mark.parametrize("step", [60, 96, 192], ids=["training", "evaluating", "last"])
def test_a_run_leaves_its_successor_alone(tmp_path, runner, other, monkeypatch, step, then):
    def act():
        replace(tmp_path / "run", other)
        if then == "signal":
            signal.raise_signal(signal.SIGTERM)
        if then == "exception":
            raise ZeroDivisionError("its own")

    at_step(monkeypatch, runner, step, act)
    with pytest.raises(BaseException, match="its own" if then == "exception" else LOST):
        run_in(tmp_path / "run", runner)
    assert holds(tmp_path / "run", other) and runner.driver.step <= step + 48


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere a save that has begun goes on.")
@pytest.mark.parametrize("is_moved", [False, True], ids=["deleted", "moved"])
def test_a_folder_replaced_at_any_write_is_left_alone(
    tmp_path, runner, other, monkeypatch, is_moved
):
    for moment in range(24):
        folder, writes = tmp_path / str(moment), itertools.count(-moment)

        def fsync(_, folder=folder, writes=writes):
            if next(writes) == 0:
                if is_moved:
                    folder.rename(f"{folder}_moved")
                    folder.mkdir()
                replace(folder, other)

        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(RunError, match=LOST):
            run_in(folder, runner)
        assert holds(folder, other), moment


def test_a_moved_folder_is_not_made_again_and_resumes(tmp_path, runner, monkeypatch):
    expected = disturbances.outcome(run_in(tmp_path / "whole", runner))
    at_step(monkeypatch, runner, 100, lambda: (tmp_path / "run").rename(tmp_path / "moved"))
    with pytest.raises(RunError, match=LOST):
        run_in(tmp_path / "run", runner)
    assert not (tmp_path / "run").exists()
    assert disturbances.outcome(run_in(tmp_path / "moved", runner)) == expected


def test_an_emptied_folder_stays_empty(tmp_path, runner, monkeypatch):
    def empty():
        for path in list(tmp_path.glob("[!.]*")):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)

    at_step(monkeypatch, runner, 60, empty)
    with pytest.raises(RunError, match=r"or its \.lock or run\.json was"):
        run_in(tmp_path, runner)
    assert list(tmp_path.iterdir()) == [tmp_path / ".lock"]


def test_without_flock_a_successor_keeps_its_lock(tmp_path, runner, other, monkeypatch, no_flock):
    at_step(monkeypatch, runner, 60, lambda: replace(tmp_path / "run", other))
    with pytest.raises(RunError, match=LOST):
        run_in(tmp_path / "run", runner)
    assert holds(tmp_path / "run", other)


def test_without_flock_the_lock_of_another_node_is_named(tmp_path, runner, no_flock):
    (lock := tmp_path / ".lock").write_text("4242\nanother-node\n")
    with pytest.raises(InputError, match=f"remove {re.escape(str(lock))}"):
        run_in(tmp_path, runner)
    lock.unlink()
    assert len(support.read_log(run_in(tmp_path, runner).base_dir)) == 4


@pytest.mark.parametrize(
    "name",
    [
        "run.json",
        "config.gin",
        "checkpoints",
        "policy.safetensors",
        "best_policy.safetensors",
        "policies",
        "metrics.jsonl",
        "episodes.jsonl",
        "tensorboard",
    ],
)
def test_a_read_only_place_is_named(tmp_path, runner, monkeypatch, name):
    """Modes do not bind root, so the calls fail instead."""

    def refusing(function, writes=lambda *_: True):
        def call(path, *arguments, **keywords):
            if os.path.realpath(path).startswith(str(tmp_path / name)) and writes(*arguments):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
            return function(path, *arguments, **keywords)

        return call

    monkeypatch.setattr(Path, "open", refusing(Path.open, lambda mode="r", *_: mode != "rb"))
    monkeypatch.setattr(Path, "mkdir", refusing(Path.mkdir))
    path = re.escape(str(tmp_path / name))
    with pytest.raises(RunError, match=f"Cannot write to {path}.*: Permission denied"):
        run_in(tmp_path, runner)


def fill_own_disk(*_):
    raise OSError(errno.ENOSPC, "the simulator's own disk is full")


def test_an_environments_own_error_is_not_blamed_on_a_write(tmp_path, runner, monkeypatch):
    run_in(tmp_path / "whole", runner)
    monkeypatch.setattr(Tampered, "on_step", fill_own_disk)
    with pytest.raises(OSError, match="the simulator's own"):
        run_in(tmp_path / "run", runner)

    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    with pytest.raises(OSError, match="the simulator's own"):
        record(tmp_path / "whole", "pole-v0")
    assert not any(tmp_path.glob("datasets/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the size of files.")
@pytest.mark.parametrize("limit", [1_000, 300_000])
def test_a_dataset_that_does_not_fit_is_named(tmp_path, other, limit):
    pytest.importorskip("minari")
    script = (
        f"import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
        "runpy.run_module('runners.record', run_name='__main__', alter_sys=True)"
    )
    variables = {
        "MINARI_DATASETS_PATH": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    flags = f"--policy={other}", "--dataset_id=pole-v0", "--episodes=100"
    result = support.run_python("-c", script, *flags, **variables)
    assert result.stderr == f"Error: Cannot write {tmp_path / 'pole-v0'}: File too large.\n"
    assert result.returncode == 2 and not any(tmp_path.iterdir())


@needs_full_device
@pytest.mark.parametrize("frames", [1, 80])
@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_a_video_on_a_full_disk_is_named(tmp_path, name, frames):
    pytest.importorskip("av")
    (tmp_path / f"{name}.partial").symlink_to("/dev/full")
    pictures = np.random.default_rng(0).integers(256, size=(frames, 96, 96, 3), dtype=np.uint8)
    with (
        pytest.raises(InputError, match=f"Cannot write .*{name}: No space left"),
        VideoFile(tmp_path / name).writing(30) as add_frame,
    ):
        for picture in pictures:
            add_frame(picture)
    assert not any(tmp_path.iterdir())


@needs_full_device
def test_a_video_does_not_hide_the_environments_error(tmp_path):
    pytest.importorskip("av")
    (tmp_path / "clip.mp4.partial").symlink_to("/dev/full")
    with (
        pytest.raises(OSError, match="the simulator's own"),
        VideoFile(tmp_path / "clip.mp4").writing(30) as add_frame,
    ):
        add_frame(np.zeros((8, 8, 3), np.uint8))
        fill_own_disk()
