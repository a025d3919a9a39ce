"""Whole sweeps, in a pool of processes and on Ray."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from agents import load_policy
from tests import support

BINDINGS = (
    *support.TINY_DQN,
    "import tests.runners.sweeps.stalling",
    "Runner.callbacks = [@stall, @crash]",
    "Runner.hooks = [@Signing()]",
)
COMMAND = ["-m", "runners.sweep", "--base_dir=sweep", *support.binding_flags(*BINDINGS)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("alone") for _ in range(2)]
    for seed, folder in enumerate(folders):
        support.train(folder, *support.TINY_DQN, f"Runner.seed = {seed}")
    return folders


def assert_same_runs(sweep, alone):
    for seed, whole in enumerate(alone):
        ours = sweep / "base" / f"seed_{seed}"
        assert support.read_log(ours) == [
            {**own, "own_seed": seed} for own in support.read_log(whole)
        ]
        assert support.trees_equal(load_policy(ours).params, load_policy(whole).params)


def test_a_kill_a_crash_and_more_seeds(alone, tmp_path):
    (tmp_path / "stall").touch()
    with subprocess.Popen([sys.executable, *COMMAND], cwd=tmp_path) as first:
        while not (tmp_path / "stalled").exists():
            assert first.poll() is None
            time.sleep(0.1)
        first.kill()

    # Now seed 0 crashes after its last save, and seed 1 gets the process that replaces its own.
    (tmp_path / "crash").touch()
    second = support.run_python(*COMMAND, "--seeds=2", "--processes=1", cwd=tmp_path)
    assert second.returncode == 1 and "too few seeds" in second.stdout
    assert "1 of 2 runs failed" in second.stderr and "base/seed_0: Its process" in second.stderr
    assert_same_runs(tmp_path / "sweep", alone)


def test_a_lost_ray_worker(alone, tmp_path):
    isolate = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "sh", "-c"]
    search = f"{os.environ['PATH']}:/usr/sbin"
    probe = [*isolate, "ip link set lo up"]
    if not shutil.which("unshare") or subprocess.run(probe, env={"PATH": search}).returncode:
        pytest.skip("Ray only starts in a network namespace of its own, which is refused here.")
    (tmp_path / "stall").touch()
    # Ray's socket paths must be short.
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            **{name: value for name, value in os.environ.items() if name[:4] in ("JAX_", "XLA_")},
            "PATH": search,
            "PYTHONPATH": os.environ["PYTHONPATH"],
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        script = [sys.executable, Path(__file__).with_name("cluster.py"), *BINDINGS]
        result = subprocess.run(
            [*isolate, 'ip link set lo up && "$@"', "sh", *script],
            cwd=tmp_path,
            env=variables,
            capture_output=True,
            text=True,
            timeout=280,
        )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "removed").exists()
    assert sum("Resuming" in log.read_text() for log in tmp_path.glob("sweep/logs/*")) >= 1
    assert_same_runs(tmp_path / "sweep", alone)
