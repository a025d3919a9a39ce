"""Resuming in a new process: exact under the same conditions, and announced under others."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from agents.policy import tensor_file
from runners.sweep import sweep
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import FOUR_ITERATIONS, NO_EVALUATION
from tests.support import COMPILED, TINY_DQN

NOTICE = "this run resumes with a change of "
STOPPED_IN_MID_ITERATION = """
import runpy, signal
from runners.drivers.driver import Driver

run = Driver.run

def run_until_signal(driver, steps, **options):
    if not driver.loop.learns:
        return run(driver, steps, **options)
    episodes = run(driver, min(steps, 81 - driver.step))
    if driver.step == 81:
        signal.raise_signal(signal.SIGTERM)
    return episodes

Driver.run = run_until_signal
runpy.run_module("runners.train", run_name="__main__")
"""


def saved(folder):
    """Returns the newest checkpoint's arrays, the policy and the logs, without timings."""
    arrays = tensor_file.read(disturbances.checkpoints(folder)[-1], "checkpoint").arrays
    return {
        **{path: array.tobytes() for path, array in arrays.items() if not path.startswith("logs")},
        "policy": (folder / "policy.safetensors").read_bytes(),
        **{name: support.read_log(folder, name) for name in ("metrics", "episodes")},
    }


@pytest.mark.parametrize("driver", [(), (COMPILED,)], ids=["host", "compiled"])
def test_optimised_programs_resume_exactly_in_a_new_process(tmp_path, monkeypatch, driver):
    bindings = (
        *TINY_DQN,
        *driver,
        FOUR_ITERATIONS,
        "Runner.num_envs = 3",
        "DQNAgent.replay_scheme = 'prioritized'",
        "DQNAgent.update_horizon = 3",
    )

    def train(name, *start):
        flags = f"--base_dir={tmp_path / name}", *support.binding_flags(*bindings)
        # Each folder has its own cache, so the two runs share no program.
        cache = str(tmp_path / f"{name}_cache")
        with monkeypatch.context() as patch:
            for variable in [key for key in os.environ if key.startswith(("XLA_", "JAX_"))]:
                patch.delenv(variable)
            # Python also starts and exits as it does for a user.
            patch.setenv("PYTHONPATH", str(support.ROOT))
            return support.run_python(*start, *flags, XDG_CACHE_HOME=cache, JAX_PLATFORMS="cpu")

    assert train("whole", "-m", "runners.train").returncode == 0
    assert train("parts", "-c", STOPPED_IN_MID_ITERATION).returncode == 128 + signal.SIGTERM
    resumed = train("parts", "-m", "runners.train")

    assert (resumed.returncode, resumed.stderr) == (0, "") and "at step 81" in resumed.stdout
    assert saved(tmp_path / "parts") == saved(tmp_path / "whole")
    runner = support.build(tmp_path / "whole", *bindings)
    whole, parts = (disturbances.saved_state(tmp_path / n, runner) for n in ("whole", "parts"))
    assert support.trees_equal(whole["loop"].buffer_state, parts["loop"].buffer_state)


@pytest.fixture(scope="module")
def runner():
    return support.build("unused", *TINY_DQN, NO_EVALUATION)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory, runner):
    runner.base_dir = tmp_path_factory.mktemp("stopped")
    disturbances.interrupt(runner, 60)
    return runner.base_dir


@pytest.fixture
def folder(tmp_path, stopped):
    return shutil.copytree(stopped, tmp_path / "run")


def edit_record(folder, edit):
    record = json.loads((folder / "run.json").read_text())
    edit(record)
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="One core.")
def test_fewer_cores_get_a_notice(folder, runner, capsys):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        disturbances.run_in(folder, runner)
    finally:
        os.sched_setaffinity(0, cores)
    assert f"{NOTICE}cores from {len(cores)} to 1." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("section", "name"),
    [
        *(("versions", name) for name in ("jax", "jaxlib", "numpy", "flax", "optax", "gymnasium")),
        *(("conditions", name) for name in ("processor", "jax_enable_x64")),
        (None, "device"),
    ],
)
def test_each_condition_is_named_once(folder, runner, capsys, section, name):
    edit_record(folder, lambda record: record.get(section, record).update({name: "other"}))
    runner.base_dir = folder
    disturbances.interrupt(runner, 70)
    assert f"{NOTICE}{name} from other to " in (said := capsys.readouterr().err)
    assert ";" not in said
    runner.run_experiment()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "value"), [("XLA_FLAGS", "--xla_cpu_enable_fast_math=true"), ("NPROC", "999")]
)
def test_a_changed_variable_is_named(folder, runner, capsys, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    disturbances.run_in(folder, runner)
    said = capsys.readouterr().err
    assert f"{NOTICE}{name} from " in said and f" to {value}." in said


def test_only_a_simulator_in_use_is_compared(folder, runner, capsys, monkeypatch):
    pytest.importorskip("gymnax")
    monkeypatch.delitem(sys.modules, "mujoco", raising=False)
    edit_record(folder, lambda record: record["versions"].update(mujoco="0", gymnax="0"))
    disturbances.run_in(folder, runner)
    assert "gymnax from 0 to " in (said := capsys.readouterr().err) and "mujoco" not in said


def test_what_a_record_lacks_gives_no_notice(folder, runner, capsys):
    edit_record(folder, lambda record: (record.pop("conditions"), record["versions"].pop("jax")))
    disturbances.run_in(folder, runner)
    assert capsys.readouterr().err == ""


def test_a_finished_run_gets_its_notice_only_when_it_is_extended(folder, runner, capsys):
    disturbances.run_in(folder, runner)
    edit_record(folder, lambda record: record["versions"].update(jax="0.1"))
    runner.run_experiment()
    assert capsys.readouterr().err == ""
    support.train(folder, *TINY_DQN, NO_EVALUATION, "Runner.num_iterations = 3")
    assert f"{NOTICE}jax from 0.1 to " in capsys.readouterr().err


def test_a_sweep_shows_the_notice_of_a_run_that_changed_machines(tmp_path, capfd):
    def errors_of_sweep(iterations):
        own = NO_EVALUATION, f"Runner.num_iterations = {iterations}"
        sweep([], [*TINY_DQN, *own], tmp_path, seeds=2, processes=1)
        return capfd.readouterr().err

    errors_of_sweep(1)
    edit_record(tmp_path / "base/seed_1", lambda record: record.update(device="abacus"))
    said = [line for line in errors_of_sweep(2).splitlines() if NOTICE in line]
    assert len(said) == 1 and f"{NOTICE}device from abacus to cpu." in said[0]
    assert str(Path("logs", "base,seed_0.txt")) in said[0]
