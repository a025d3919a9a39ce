"""How many runs fit in the memory, the cores and the files that the process may use."""

import os
from pathlib import Path

import jax
import pytest

from agents import InputError
from runners.experiment import memory_checks
from runners.support import machine
from runners.sweeps.places import Pool
from tests import support
from tests.runners.sweeps.planning import Planned

GB = 10**9


@pytest.fixture
def cgroup(monkeypatch):
    """Stands in for the kernel's files, on a machine of eight cores and 1,000 GB."""
    files, read_text = {}, Path.read_text

    def read(path, *arguments, **keywords):
        if not str(path).startswith(("/sys/fs/cgroup", "/proc/")):
            return read_text(path, *arguments, **keywords)
        if (name := str(path).removeprefix("/sys/fs/cgroup/")) not in files:
            raise FileNotFoundError(path)
        return files[name]

    sizes, sysconf = {"SC_PAGE_SIZE": 1000, "SC_PHYS_PAGES": GB}, os.sysconf
    monkeypatch.setattr(Path, "read_text", read)
    monkeypatch.setattr(os, "sysconf", lambda name: sizes.get(name) or sysconf(name))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return files


def planned(folder, *bindings):
    return Planned(folder, (*support.TINY_DQN, *bindings)).needs


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A plan of runs that are tiny but for 14 GB on the host."""
    monkeypatch.setattr(memory_checks, "size_on_host", lambda _: 14 * GB)
    return planned(tmp_path, "Runner.replay_on_host = True")


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize(("memory", "workers"), [(25 * GB, 1), (29 * GB, 2)])
def test_a_replay_on_the_host_counts_against_the_host(
    large, cgroup, monkeypatch, backend, memory, workers
):
    monkeypatch.setattr(machine, "host_memory", lambda: memory)
    if backend == "gpu":
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
        monkeypatch.setattr(machine, "available", lambda: GB)
    assert Pool(large, None).workers == workers


@pytest.mark.parametrize(("temporaries", "workers"), [(0, 8), (2 * GB, 4)])
def test_a_gpu_takes_few_processes_each_with_its_context(
    tmp_path, monkeypatch, temporaries, workers
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(machine, "core_limit", lambda: 64)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(machine, "available", lambda: 10 * GB)
    monkeypatch.setattr(memory_checks, "temporaries", lambda _: temporaries)
    assert Pool(planned(tmp_path), None).workers == workers


def test_on_a_cpu_both_parts_share_one_memory(tmp_path, monkeypatch):
    runner = support.build(tmp_path, *support.TINY_DQN, "Runner.replay_on_host = True")
    loop = runner.driver.loop
    total = machine.size_of(loop.shapes) + memory_checks.size_on_host(loop)
    monkeypatch.setattr(machine, "host_memory", lambda: total)
    runner.dry_run()
    monkeypatch.setattr(machine, "host_memory", lambda: total - 1)
    with pytest.raises(InputError, match="does not fit in memory"):
        runner.dry_run()


@pytest.mark.parametrize(
    "files",
    [
        {
            "/proc/self/cgroup": "0::/slurm/job_7/task_0\n",
            "slurm/memory.max": f"{90 * GB}\n",
            "slurm/job_7/memory.max": f"{25 * GB}\n",
            "slurm/job_7/task_0/memory.max": "max\n",
            "slurm/job_8/memory.max": "1\n",
            "slurm/cpu.max": "max 100000\n",
            "slurm/job_7/cpu.max": "350000 100000\n",
        },
        {
            "/proc/self/cgroup": "4:memory:/slurm/job_7\n2:cpu,cpuacct:/own\n1:pids:/other\n0::/\n",
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
            "memory/slurm/memory.limit_in_bytes": f"{25 * GB}\n",
            "memory/other/memory.limit_in_bytes": "1\n",
            "cpu/cpu.cfs_quota_us": "-1\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "cpu/own/cpu.cfs_quota_us": "150000\n",
            "cpu/own/cpu.cfs_period_us": "50000\n",
        },
        {
            "/proc/self/cgroup": "4:memory:/docker/abc\n2:cpu:/docker/abc\n",
            "memory/memory.limit_in_bytes": f"{25 * GB}\n",
            "cpu/cpu.cfs_quota_us": "300000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
    ids=["v2", "v1", "v1 in a container"],
)
def test_the_tightest_of_the_own_cgroups_counts(tmp_path, cgroup, files):
    small = planned(tmp_path)
    assert (machine.host_memory(), Pool(small, None).workers) == (1000 * GB, 8)
    cgroup.update(files)
    assert (machine.host_memory(), Pool(small, None).workers) == (25 * GB, 3)
