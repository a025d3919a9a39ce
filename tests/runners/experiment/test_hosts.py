"""One run in two processes, on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from jax._src import clusters

from agents.agent import AGENTS
from agents.errors import InputError
from agents.policy import tensor_file
from benchmarks.imitation import record_script
from runners.storage.checkpoints import Checkpoints
from runners.support import coordinator
from runners.train import load_run
from tests import support
from tests.agents.test_contract import bindings_for
from tests.release import families
from tests.runners import disturbances
from tests.runners.experiment import two_processes

TWO = (
    "Runner.num_devices = 2",
    "Runner.num_envs = 4",
    "Runner.num_iterations = 3",
    "Runner.training_steps = 32",
)
PRIORITIZED = "DQNAgent.replay_scheme = 'prioritized'"
PLAIN_DQN = *support.TINY_DQN, support.COMPILED, PRIORITIZED, *TWO
DQN = *PLAIN_DQN, "Runner.hooks = [@Looks()]"
ON_FIRST = (
    *(own for own in support.TINY_DQN if "environment_name" not in own),
    "Runner.create_environment_fn = @OnTheFirstDevice",
)
OFFLINE = "create_runner.schedule = 'offline'", "TD3BCAgent.normalize_observations = True"
STORED = support.ROOT / "tests/release/stored_families/v2/two_devices"
FULL_DISK = """
def write_chunk(*_):
    raise OSError(28, "No space left on device")
patch.setattr("runners.storage.tracks.write_chunk", write_chunk)
"""
BAD_WEIGHTS = """
from agents.errors import InputError
def initial_weights(_):
    raise InputError("Its copy of the weights is damaged.")
patch.setattr("runners.experiment.opening.initial_weights", initial_weights)
"""
EARLY_SIGNAL = """
import signal
from runners.experiment.open_run import OpenRun
def start_driver(run, start=OpenRun.start_driver):
    signal.raise_signal(signal.SIGUSR1)
    start(run)
patch.setattr(OpenRun, "start_driver", start_driver)
"""
DRY_RUN = """
from runners.experiment.runner import Runner
patch.setattr(Runner, "run_experiment", Runner.dry_run)
"""
OTHER_VERSION = "patch.setattr('runners.storage.records._version', lambda name: '0.0')"
OTHER_CODE = "patch.setattr('runners.run_spec.code.checksum_of_ours', lambda: 'edited')"
OTHER_MODULE = "patch.setattr('runners.run_spec.code.as_imported', lambda own: dict.fromkeys(own))"
# The bindings of both, what the second has besides, and what both must say.
REFUSED = {
    "setting": ((), {"more": ["DQNAgent.gamma = 0.5"]}, "gamma is 0.5 there, and 0.99 in 0"),
    "devices": ((), {"more": ["Runner.num_devices = 4"]}, "num_devices is 4 there, and 2 in 0"),
    "mistake": ((), {"more": ["DQNAgent.gama = 0.5"]}, "gama"),
    "version": ((), {"code": OTHER_VERSION}, "flax is 0.0 there"),
    "our_code": ((), {"code": OTHER_CODE}, "the code of Levodopa is edited there"),
    "own_code": ((), {"code": OTHER_MODULE}, "the code of tests.* there"),
    "folder": ((), {"folder": "elsewhere"}, "elsewhere of process 1 is not the folder"),
    "dry_run": ((), {"code": DRY_RUN}, "--dry_run is True there"),
    "one_device": (["Runner.num_devices = 1"], {}, "Bind Runner.num_devices = 2"),
    "host": (
        ["create_gym_environment.backend = 'gymnasium'"],
        {},
        "steps on the host.*one process",
    ),
    "replay_on_host": (["Runner.replay_on_host = True"], {}, "Unbind Runner.replay_on_host"),
    "debug_nans": (["Runner.debug_nans = True"], {}, "debug_nans .* on one host"),
}


def agents(config):
    built_in = [name for name, cls in AGENTS.items() if cls.__module__.startswith("agents.")]
    return built_in if config.getoption("--full-matrix") else ["dqn", "ppo", "sac", "td3_bc"]


def pytest_generate_tests(metafunc):
    if "agent" in metafunc.fixturenames:
        metafunc.parametrize("agent", agents(metafunc.config))


@pytest.fixture(scope="module")
def pair(tmp_path_factory, request):
    """Has each case's folder under `two`, and each agent's run in one process under `one`."""
    two, one = tmp_path_factory.mktemp("two"), tmp_path_factory.mktemp("one")
    env = gymnasium.make("Pendulum-v1", max_episode_steps=20)
    record_script(str(one / "data-v0"), env, lambda _: env.action_space.sample(), 5)
    room = "ReplayBuffer.replay_capacity = 96"
    runs = {name: (*bindings_for(name, "compiled"), *TWO, room) for name in agents(request.config)}
    runs["td3_bc"] += *OFFLINE, f"OfflineRunner.dataset = {str(one / 'data-v0')!r}"
    runs["dqn"] = DQN
    for name in ("from_one", "damaged"):
        support.train(two / name, *DQN, "Runner.num_iterations = 2")
    max((two / "damaged/checkpoints/replay").glob("*-1-0-*")).write_bytes(b"cut")
    shutil.copytree(STORED, two / "stored")
    cases = {name: (own, {}) for name, own in runs.items()}
    cases |= {name: ((*DQN, *both), second) for name, (both, second, _) in REFUSED.items()}
    cases |= {
        "from_one": (DQN, {}),
        "damaged": (DQN, {}),
        "stored": (families.bindings("two_devices"), {}),
        "signal": ((*DQN, "Runner.hooks = [@Looks(), @SignalsTheOther()]"), {}),
        "early_signal": (DQN, {"code_of_first": EARLY_SIGNAL}),
        "bad_weights": (DQN, {"code": BAD_WEIGHTS}),
        "first_device": ((*ON_FIRST, *TWO), {}),
        "full_disk": (DQN, {"code": FULL_DISK}),
        "nan": ((*DQN, "RMSProp.learning_rate = 1e30"), {}),
    }
    processes = two_processes.start_pair(two, cases)
    try:
        runners = {name: support.train(one / name, *own) for name, own in runs.items()}
        said = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], "\n".join(said)
    first, second = (json.loads((two / f"{index}.json").read_text()) for index in range(2))
    outcomes = {name: (first[name], second[name]) for name in cases}
    return SimpleNamespace(one=one, two=two, runners=runners, outcomes=outcomes, said=said)


def ending(folder, runner):
    store = Checkpoints(folder / "checkpoints")
    saved = store.with_shares(store.resume(lambda saved: saved))
    arrays = (
        disturbances.saved_state(folder, runner),
        tensor_file.section(saved.arrays, "environments"),
    )
    return {
        **{path: np.array(leaf).tobytes() for path, leaf in tensor_file.flatten(arrays).items()},
        **{file.name: file.read_bytes() for file in folder.glob("*.safetensors")},
        **{name: support.read_log(folder, name) for name in ("metrics", "episodes")},
    }


def ends_as_in_one_process(pair, name, agent="dqn"):
    runner = pair.runners[agent]
    return ending(pair.two / name, runner) == ending(pair.one / agent, runner)


def statuses(pair, name):
    return [outcome["status"] for outcome in pair.outcomes[name]]


def test_two_processes_give_the_bits_of_one_with_two_devices(pair, agent):
    assert statuses(pair, agent) == [0, 0], pair.outcomes[agent]
    assert support.read_log(pair.two / agent)[-1]["updates"] > 0
    assert ends_as_in_one_process(pair, agent, agent)


def test_each_writes_its_own_share_and_only_the_first_all_else(pair):
    first, second = pair.outcomes["dqn"]
    of_device = [rf"\d{{8}}-({i}-\d-\d+|0{{9}}{i})\.safetensors" for i in range(2)]

    assert second["written"] and all(re.fullmatch(of_device[1], n) for n in second["written"])
    assert not any(re.fullmatch(of_device[1], name) for name in first["written"])
    assert (first["hook_calls"], second["hook_calls"]) == (3, 0)
    assert "iteration" in pair.said[0] and "iteration" not in pair.said[1]
    main = tensor_file.read(disturbances.checkpoints(pair.two / "dqn")[-1], "checkpoint")
    assert not [path for path in main.arrays if "levels" in path or "environments/episodes" in path]
    assert load_run(pair.two / "dqn").sample(3).reward.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["from_one", "damaged"])
def test_two_resume_from_the_newest_checkpoint_whose_shares_are_all_whole(pair, name):
    assert statuses(pair, name) == [0, 0]
    assert pair.outcomes[name][0]["hook_calls"] == {"from_one": 1, "damaged": 2}[name]
    assert ends_as_in_one_process(pair, name)


def test_two_resume_a_run_that_an_earlier_release_stored(pair, tmp_path):
    runner = support.train(
        shutil.copytree(STORED, tmp_path / "run"), *families.bindings("two_devices")
    )
    assert pair.outcomes["stored"][1]["written"]
    assert ending(pair.two / "stored", runner) == ending(tmp_path / "run", runner)


def test_a_signal_to_the_second_saves_and_stops_both_and_one_process_resumes(pair):
    assert statuses(pair, "signal") == [128 + signal.SIGTERM] * 2
    assert 32 <= disturbances.saved_step(pair.two / "signal") < 96
    support.train(pair.two / "signal", *DQN)
    assert ends_as_in_one_process(pair, "signal")


def test_a_checkpoint_without_the_seconds_share_does_not_count(pair):
    assert statuses(pair, "full_disk") == [1, 1]
    assert all("Free some space" in own["message"] for own in pair.outcomes["full_disk"])
    assert not disturbances.checkpoints(pair.two / "full_disk")
    support.train(pair.two / "full_disk", *DQN)
    assert ends_as_in_one_process(pair, "full_disk")


def test_a_signal_to_the_first_as_it_starts_waits_for_the_save(pair):
    assert statuses(pair, "early_signal") == [75, 75]
    assert disturbances.saved_step(pair.two / "early_signal") == 0


def test_a_file_that_only_the_second_cannot_read_stops_both(pair):
    assert statuses(pair, "bad_weights") == [2, 2]
    assert all("weights is damaged" in own["message"] for own in pair.outcomes["bad_weights"])


def test_a_simulator_may_put_its_model_on_the_first_device_as_mjx_does(pair):
    assert statuses(pair, "first_device") == [0, 0]


def test_a_nan_ends_both_and_is_recorded(pair):
    assert statuses(pair, "nan") == [1, 1]
    assert all("NaN or infinite" in own["message"] for own in pair.outcomes["nan"])
    assert json.loads((pair.two / "nan/failure.json").read_text())["kind"] == "diverged"


@pytest.mark.parametrize("name", REFUSED)
def test_both_are_refused_by_name_before_anything_is_written(pair, name):
    assert statuses(pair, name) == [2, 2]
    for outcome in pair.outcomes[name]:
        assert re.search(REFUSED[name][2], outcome["message"], re.DOTALL), outcome["message"]
    assert not (pair.two / name).exists() and not list(pair.two.glob(".lock*"))


def listening_addresses(pid):
    sockets = {os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    inodes = set(re.findall(r"socket:\[(\d+)\]", " ".join(sockets)))
    tables = filter(Path.exists, (Path(f"/proc/{pid}/net/{name}") for name in ("tcp", "tcp6")))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in inodes]


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="It reads Linux's list of sockets.")
def test_under_slurm_they_listen_on_its_address_alone_and_one_outlives_no_other(tmp_path):
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1,node2", "SLURM_NTASKS": "2"}
    slurm |= {"SLURM_LOCALID": "0", "JAX_COORDINATOR_PORT": str(two_processes.free_port())}
    long = *PLAIN_DQN, "Runner.training_steps = 10_000_000"
    command = "-m", "runners.train", "--distributed", f"--base_dir={tmp_path}"
    command += tuple(support.binding_flags(*long))
    first, second = (two_processes.start(*command, **slurm, SLURM_PROCID=own) for own in "01")
    try:
        assert any(line.startswith("Warming up") for line in first.stdout)
        addresses = [listening_addresses(process.pid) for process in (first, second)]
        second.kill()
        killed = time.monotonic()
        said, _ = first.communicate(timeout=120)
    finally:
        first.kill()
        second.kill()
        second.communicate()

    assert len(addresses[0]) == 2 and len(addresses[1]) == 1
    assert {own[-8:] for own in addresses[0] + addresses[1]} == {"0100007F"}
    assert time.monotonic() - killed < coordinator.SILENT_SECONDS + 10
    # It finds out in a collective, or else while it waits for an answer.
    assert re.search("another process has ended|another task died", said), said
    assert first.returncode and disturbances.saved_step(tmp_path) == 0


def test_a_coordinator_that_never_answers_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        flags = (
            f"--coordinator={address}",
            "--num_processes=2",
            "--process_id=1",
            "--join_seconds=1",
        )
        result = support.run_python("-m", "runners.train", *flags, f"--base_dir={tmp_path / 'run'}")
        with pytest.raises(InputError, match=r"in use.* a port that is free"):
            coordinator.join(coordinator.Place(address, 2, 0), 1)

    assert result.returncode == 2 and not (tmp_path / "run").exists()
    assert result.stderr.startswith(f"Error: The coordinator at {address} ")


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:x", ":1234", "http://127.0.0.1:1234"])
def test_an_address_must_have_a_host_and_a_port(address):
    with pytest.raises(InputError, match=r"Cannot use .* as the coordinator"):
        coordinator.join(coordinator.Place(address, 2, 1), 1)


def test_incomplete_flags_are_named(monkeypatch):
    monkeypatch.setattr(clusters.ClusterEnv, "_cluster_types", [])
    with pytest.raises(InputError, match="found no job of Slurm"):
        coordinator.find_place(True, None, None, None, 1)
    with pytest.raises(InputError, match=r"^To join processes by hand, give all of"):
        coordinator.find_place(False, "127.0.0.1:1", 2, None, 1)
    with pytest.raises(InputError, match="must be below --num_processes=2"):
        coordinator.find_place(False, "127.0.0.1:1", 2, 2, 1)
