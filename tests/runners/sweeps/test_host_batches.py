"""Runs that share a vmapped program, each with its own environments on the host."""

import json
import re
import shutil
import signal
import time

import gin
import gymnasium
import numpy as np
import pytest

from agents import load_policy
from runners.experiment.open_run import OpenRun
from runners.support.errors import Interrupted, RunError
from runners.sweep import sweep
from tests import support
from tests.runners.disturbances import NO_EVALUATION, TAMPERED, Tampered
from tests.runners.searches.in_process import jobs_in_process
from tests.runners.sweeps.planning import Planned

BINDINGS = *support.TINY_DQN, TAMPERED


@gin.configurable
class SeedsTheGlobalGenerator(gymnasium.Wrapper):
    """It might draw from it only on a rare event."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed % 2**32)
        return super().reset(seed=seed)


@gin.configurable
class SharesAGenerator(gymnasium.ObservationWrapper):
    def reset(self, *, seed=None, options=None):
        SharesAGenerator.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def observation(self, observation):
        return observation + np.float32(self.generator.normal(0, 0.01, 4))


def train(folder, *bindings):
    with jobs_in_process():
        sweep([], (*BINDINGS, *bindings), folder, seeds=3, processes=1)


def runs(folder):
    return sorted(folder.glob("base/seed_*"))


def results(folder):
    logs = [support.read_log(run, name) for run in runs(folder) for name in ("metrics", "episodes")]
    return logs, [load_policy(run).params["head"]["kernel"].tolist() for run in runs(folder)]


def batches(folder):
    records = ((run / "run.json").read_text() for run in runs(folder))
    return [int(re.search(r'"runs_in_vmapped_batch": (\d+)', text)[1]) for text in records]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("sweep"))
    return folder


def test_each_seed_agrees_with_its_run_alone_and_can_be_continued(undisturbed, tmp_path):
    assert batches(undisturbed) == [3, 3, 3]
    last = runs(undisturbed)[-1]
    support.train(tmp_path / "alone", files=[last / "config.gin"])
    assert support.read_log(last, "episodes") == support.read_log(tmp_path / "alone", "episodes")
    alone = load_policy(tmp_path / "alone").params["head"]["kernel"]
    close = [np.allclose(own, alone, atol=1e-5) for own in results(undisturbed)[1]]
    assert close == [False, False, True]

    shutil.copytree(last, tmp_path / "longer")
    support.train(tmp_path / "longer", "Runner.num_iterations = 3", files=[last / "config.gin"])
    assert support.read_log(tmp_path / "longer")[:-1] == support.read_log(last)


def acting_once(monkeypatch, act):
    """The first environment that steps after an iteration has been logged does `act`."""
    waiting, finish, finished = [act], OpenRun.finish_iteration, []

    def on_step(self, *result):
        return waiting.pop()(result) if waiting and finished else result

    monkeypatch.setattr(Tampered, "on_step", on_step)
    monkeypatch.setattr(OpenRun, "finish_iteration", lambda *own: finished.append(finish(*own)))


@pytest.mark.parametrize(
    ("act", "cause"),
    [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda own: (own[0], np.nan, *own[2:]), "NaN")],
)
def test_a_run_fails_alone_and_catches_up_exactly(undisturbed, tmp_path, monkeypatch, act, cause):
    acting_once(monkeypatch, act)
    with pytest.raises(RunError, match=f"(?s)1 of 3 runs failed.*{cause}"):
        train(tmp_path)
    assert [len(support.read_log(run)) for run in runs(tmp_path)] == [1, 2, 2]
    train(tmp_path)
    assert results(tmp_path) == results(undisturbed)


def test_a_signal_leaves_the_results_as_they_were(undisturbed, tmp_path, monkeypatch):
    acting_once(monkeypatch, lambda own: signal.raise_signal(signal.SIGTERM) or own)
    with pytest.raises((Interrupted, RunError), match="SIGTERM"):
        train(tmp_path)
    train(tmp_path)
    assert results(tmp_path) == results(undisturbed)


@pytest.mark.parametrize("wrapper", ["SeedsTheGlobalGenerator", "SharesAGenerator"])
def test_environments_that_share_a_generator_get_a_process_each(tmp_path, capsys, wrapper):
    own = f"create_gym_environment.wrappers = [@{wrapper}]"
    train(tmp_path / "sweep", own)
    assert "random generator" in capsys.readouterr().out and batches(tmp_path / "sweep") == [
        1,
        1,
        1,
    ]
    support.train(tmp_path / "alone", *BINDINGS, own)
    assert support.read_log(runs(tmp_path / "sweep")[0]) == support.read_log(tmp_path / "alone")


def test_the_trial_steps_leave_no_trace_in_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        Tampered, "on_step", lambda env, seen, _, *rest: (seen, env.steps // 201, *rest)
    )
    train(tmp_path / "sweep")
    support.train(tmp_path / "alone", *BINDINGS)
    first, alone = (
        support.read_log(run) for run in (runs(tmp_path / "sweep")[0], tmp_path / "alone")
    )
    assert (
        batches(tmp_path / "sweep")[0] == 3 and first[0]["train_return"] == alone[0]["train_return"]
    )


def test_slow_environments_get_a_process_each(tmp_path, monkeypatch):
    monkeypatch.setattr(Tampered, "on_step", lambda _, *result: time.sleep(0.0011) or result)
    train(tmp_path)
    assert batches(tmp_path) == [1, 1, 1]


@pytest.mark.parametrize(
    ("bindings", "seeds", "workers", "sizes"),
    [
        ((), 16, 2, [8, 8]),
        ((), 3, 8, [1, 1, 1]),
        ((), 40, 2, [10, 10, 10, 10]),
        # Nothing shows that this one can be opened twice.
        ((NO_EVALUATION,), 2, 1, [1, 1]),
        (("Runner.overlap = True",), 2, 1, [1, 1]),
    ],
)
def test_batches_keep_every_core_busy(tmp_path, bindings, seeds, workers, sizes):
    jobs = Planned(tmp_path, (*BINDINGS, *bindings), seeds=seeds).jobs([], workers, 1e9)
    assert [len(job.runs) for job in jobs] == sizes


def test_a_sweeps_processes_compile_each_program_once_between_them(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    flags = support.binding_flags("import counting", *support.TINY_DQN)
    words = "-m", "runners.sweep", "--seeds=4", "--processes=2", "--base_dir=sweep", *flags
    done = support.run_python(
        *words, cwd=tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache")
    )
    assert done.returncode == 0, done.stderr
    compiled = list(map(json.loads, (tmp_path / "compiled").read_text().splitlines()))
    # One trains, and one evaluates.
    assert compiled.count("jit__take_steps") == 2


COUNTING = """
from jax._src import compiler

compile_and_load = compiler.backend_compile_and_load


def counted(backend, module, *arguments):
    with open("compiled", "a") as file:
        print(module.operation.attributes["sym_name"], file=file)
    return compile_and_load(backend, module, *arguments)


compiler.backend_compile_and_load = counted
"""
