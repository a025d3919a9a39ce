"""Sweeps on machines unlike this one. Accelerators and Ray are mocks."""

import contextlib
import json
import os
import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gin
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import InputError
from benchmarks.imitation import record_script
from runners import run_experiment
from runners.experiment import memory_checks
from runners.support import machine
from runners.sweep import sweep
from tests import support
from tests.runners.sweeps.test_limits import GB, cgroup  # noqa: F401

MB = 10**6
COMPILED_DQN = *support.TINY_DQN, support.COMPILED


@gin.configurable
class Wide(gymnasium.Env):
    """An episode's observations take 20 MB."""

    observation_space, action_space = Box(0, 1, (10_000,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(10_000, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.zeros(10_000, np.float32), 0.0, self.time == 500, False, {}


@gin.configurable
class Heavy(run_experiment.JaxEnvironment):
    """Its state takes 20 MB."""

    observation_space, action_space, max_episode_steps = Box(0, 1, (1,)), Discrete(2), 2

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(5 * MB)

    def step(self, key, state, action):
        return jnp.zeros(1), state, 0.0, False, False, {}


AGENT = [own for own in support.TINY_DQN if "environment_name" not in own and "capacity" not in own]
DATASET = "create_runner.schedule = 'offline'", "OfflineRunner.dataset = 'wide/zeros-v0'"
HOLDING_20_MB = {
    "dataset": DATASET,
    "demonstrations": (
        "Runner.create_environment_fn = @Wide",
        "ReplayBuffer.replay_capacity = 8",
        "Demonstrations.source = 'wide/zeros-v0'",
        "create_agent.reward_signals = [@GAIL()]",
    ),
    "environments": ("Runner.create_environment_fn = @Heavy", "ReplayBuffer.replay_capacity = 8"),
}


@pytest.fixture(scope="module")
def wide_data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        record_script("wide/zeros-v0", Wide(), lambda _: 0, episodes=1)
        yield


@pytest.fixture
def plan(tmp_path, capsys):
    def dry_run(*bindings, **keywords):
        sweep([], bindings, tmp_path / "sweep", dry_run=True, **keywords)
        return capsys.readouterr().out

    return dry_run


def at_a_time(text):
    return int(re.search(r"(\d+) at a time", text)[1])


@pytest.fixture
def asked_of_ray(monkeypatch):
    """Stands for a cluster whose jobs end at once. Holds the memory that each asked for."""
    asked = []

    def task(**resources):
        def remote(*_):
            asked.append(resources["memory"])
            return len(asked)

        return SimpleNamespace(remote=remote, options=lambda **more: task(**resources | more))

    ray = mock.Mock(
        nodes=lambda: [{"Alive": True, "Resources": {"CPU": 1, "memory": 100 * GB}}],
        remote=lambda **resources: lambda function: task(**resources),
        wait=lambda references, **_: (references, []),
        get=lambda reference: ({}, []),
    )
    monkeypatch.setitem(sys.modules, "ray", ray)
    return asked


def sweep_on_ray(folder, *bindings, seeds=1):
    # The closing table may find that no run has trained.
    with contextlib.suppress(InputError):
        sweep([], bindings, folder, seeds=seeds, ray_address="mock")


@pytest.mark.parametrize("holding", HOLDING_20_MB)
def test_ray_is_asked_for_all_that_a_job_holds(tmp_path, wide_data, asked_of_ray, holding):
    sweep_on_ray(tmp_path / "small", *COMPILED_DQN)
    sweep_on_ray(tmp_path / "large", *AGENT, *HOLDING_20_MB[holding])
    small, large = asked_of_ray
    assert large - small > (100 if holding == "demonstrations" else 19.9) * MB


def test_ray_is_asked_for_each_run_of_a_batch_and_one_dataset(tmp_path, wide_data, asked_of_ray):
    for holding in "environments", "dataset":
        for seeds in 1, 8:
            sweep_on_ray(
                tmp_path / f"{holding}{seeds}", *AGENT, *HOLDING_20_MB[holding], seeds=seeds
            )
    one, eight, offline_one, offline_eight = asked_of_ray
    assert eight - one > 7 * 20 * MB > offline_eight - offline_one > 0


def test_each_process_counts_its_copy_of_a_dataset(plan, wide_data, cgroup, monkeypatch):  # noqa: F811
    assert at_a_time(plan(*AGENT, *DATASET, seeds=32)) == 8
    size_of = machine.size_of
    monkeypatch.setattr(
        machine, "size_of", lambda x: size_of(x) * (size_of(x) > 20 * MB) * 500 or 1
    )
    monkeypatch.setattr(machine, "host_memory", lambda: 25 * GB)
    assert at_a_time(plan(*AGENT, *DATASET, seeds=32)) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"/proc/meminfo": f"MemTotal: {GB} kB\nMemAvailable:   {25 * MB} kB\n"},
        {"/proc/self/status": f"Name:\tpython\nRssAnon:\t{952 * MB} kB\n"},
    ],
    ids=["other programs", "this process"],
)
def test_a_plan_counts_the_hosts_free_memory(plan, cgroup, monkeypatch, files):  # noqa: F811
    monkeypatch.setattr(memory_checks, "size_on_host", lambda _: 10 * GB)
    cgroup.update(files)
    assert at_a_time(plan(*support.TINY_DQN, seeds=8)) == 2


def test_a_plan_counts_what_an_earlier_run_holds_of_a_gpu(plan, cgroup, monkeypatch):  # noqa: F811
    statistics = {"bytes_limit": 30 * GB, "bytes_in_use": 0, "pool_bytes": 0}
    gpu = SimpleNamespace(memory_stats=lambda: statistics)
    only_here = SimpleNamespace(**vars(jax) | {"local_devices": lambda: [gpu]})
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    only_here.default_backend = jax.default_backend
    monkeypatch.setattr(machine, "jax", only_here)
    monkeypatch.setattr(memory_checks, "temporaries", lambda _: 4 * GB)
    assert at_a_time(plan(*support.TINY_DQN, seeds=8)) == 6

    statistics["pool_bytes"] = 30 * GB
    assert at_a_time(plan(*support.TINY_DQN, seeds=8)) == 2

    monkeypatch.setattr(memory_checks, "temporaries", lambda _: 12 * GB)
    with pytest.raises(InputError, match=r"this process holds 30\.00 GB of it, and leaves 10\.00"):
        plan(*support.TINY_DQN, seeds=8)


@gin.configurable
def note_process(line):
    with Path("processes").open("a") as file:
        print(os.getpid(), file=file)
    if Path("interrupt").exists():
        Path("interrupt").unlink()
        signal.raise_signal(signal.SIGTERM)


def test_on_a_tpu_the_sweeps_own_process_trains_and_stops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    bindings = *support.TINY_DQN, "Runner.callbacks = [@note_process]"
    with pytest.raises(InputError, match="a TPU serves only one process"):
        sweep([], bindings, "sweep", seeds=2, processes=2)

    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt, match="SIGTERM and saved at step 96"):
        sweep([], bindings, "sweep", seeds=2)
    sweep([], bindings, "sweep", seeds=2)

    assert Path("processes").read_text().split() == [str(os.getpid())] * 4


@pytest.mark.parametrize(
    "bindings",
    [
        (*support.TINY_DQN, "Runner.replay_on_host = True"),
        ("include 'configs/goals/dqn_bitflip.gin'", "Hindsight.reward_fn = None"),
    ],
    ids=["replay", "hindsight"],
)
def test_callbacks_without_the_cpu_backend_are_refused(tmp_path, bindings):
    jax.devices()
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(InputError, match="Set JAX_PLATFORMS=cuda,cpu"):
            support.build(tmp_path, *bindings)
    finally:
        jax.config.update("jax_platforms", "cpu")


FEW_FILES = """
import resource, sys
from runners.sweep import sweep

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 96))
    sweep([], sys.argv[1:], "sweep", seeds=32, processes=1)
"""


def test_batches_fit_the_limit_on_open_files(tmp_path):
    (tmp_path / "script.py").write_text(FEW_FILES)
    short = "Runner.num_iterations = 1", "Runner.evaluation_episodes = 0"
    result = support.run_python("script.py", *COMPILED_DQN, *short, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("sweep/*/seed_*/policy.safetensors"))) == 32


@pytest.mark.parametrize(("hard", "largest"), [(256, 43), (-1, 256)])
def test_a_low_soft_limit_is_raised_and_a_hard_one_splits(plan, monkeypatch, hard, largest):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "RLIM_INFINITY", -1)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (256, hard))
    monkeypatch.setattr(resource, "setrlimit", raised := mock.Mock())
    assert f"batches of {largest}" in plan(*COMPILED_DQN, seeds=256, processes=1)
    assert raised.called == (hard != 256)


def test_a_stored_batch_that_needs_more_files_is_refused(plan, tmp_path, monkeypatch):
    batch = [f"base/seed_{seed}" for seed in range(100)]
    (tmp_path / "sweep").mkdir()
    record = {"kind": "levodopa sweep", "format_version": 1, "batches": [batch]}
    (tmp_path / "sweep" / "sweep.json").write_text(json.dumps(record))
    monkeypatch.setattr(pytest.importorskip("resource"), "getrlimit", lambda _: (256, 256))
    with pytest.raises(InputError, match="ulimit -n 464"):
        plan(*COMPILED_DQN, seeds=100)
