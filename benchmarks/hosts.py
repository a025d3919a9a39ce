"""Runs one run in several processes on loopback: kills them, weighs them and times them.

`kills` sends SIGKILL to either of two processes, every other time just after a save is seen to
begin, and then freezes each once, as a host that loses its power would seem to. The run must end as
an undisturbed one in a single process does.

    python -m benchmarks.hosts --checks=kills,memory,speed
"""

import collections
import contextlib
import json
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from absl import flags

from benchmarks import kill
from benchmarks.imitation import record_script
from runners import run_experiment
from runners.support import command, coordinator

_CARTPOLE = (
    "create_gym_environment.environment_name = 'CartPole-v1'",
    "create_gym_environment.backend = 'gymnax'",
    "create_agent.agent_name = 'dqn'",
    "DQNAgent.min_replay_history = 64",
    "Runner.num_envs = 4",
)
_KILLED = (
    *_CARTPOLE,
    "DQNAgent.replay_scheme = 'prioritized'",
    "DQNAgent.update_horizon = 3",
    "DQNAgent.update_period = 16",
    "MLP.hidden_sizes = (32,)",
    "ReplayBuffer.replay_capacity = 3000",
    "Runner.num_devices = 2",
    "Runner.training_steps = 160",
    "Runner.evaluation_episodes = 1",
)
_WIDTHS, _OBSERVATION_FLOATS = (64, 256, 1024, 2048), 2_000
_LONGEST_SECONDS = coordinator.SILENT_SECONDS + 10


@contextlib.contextmanager
def started(count: int, folder: Path, bindings: Sequence[str]) -> Iterator[list[Any]]:
    """With a count of 1, it is a plain command."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = f"--coordinator=127.0.0.1:{free.getsockname()[1]}", f"--num_processes={count}"
    program = [sys.executable, "-m", "runners.train", f"--base_dir={folder}"]
    program += [f"--gin_bindings={own}" for own in bindings]
    variables = os.environ | {"XDG_CACHE_HOME": str(folder.parent)}
    processes = []
    for index in range(count):
        own = [*program, *joining, f"--process_id={index}"] if count > 1 else program
        with folder.with_name(f"{index}.txt").open("w") as said:
            processes.append(subprocess.Popen(own, env=variables, stdout=said, stderr=said))
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def train(count: int, folder: Path, bindings: Sequence[str]) -> list[int]:
    """Returns the most bytes that each process has held."""
    with started(count, folder, bindings) as processes:
        ends = [os.wait4(process.pid, 0) for process in processes]
    if any(status for _, status, _ in ends):
        sys.exit(folder.with_name("0.txt").read_text())
    return [usage.ru_maxrss * 1024 for *_, usage in ends]


def lines_of(folder: Path) -> list[bytes]:
    file = folder / "metrics.jsonl"
    return file.read_bytes().splitlines() if file.exists() else []


def kills(root: Path) -> None:
    killed, undisturbed, chance = root / "killed", root / "undisturbed", random.Random(0)
    moments, waits = collections.Counter[str](), collections.defaultdict(list)
    numbers = [signal.SIGKILL] * flags.FLAGS.kills + [signal.SIGSTOP] * 2
    for life, number in enumerate(numbers):
        victim, before = life % 2, len(lines_of(killed))
        with started(2, killed, [*_KILLED, "Runner.num_iterations = 1_000_000"]) as processes:
            while len(lines_of(killed)) <= before:
                if processes[0].poll() is not None:
                    sys.exit((root / "0.txt").read_text())
                time.sleep(0.05)
            time.sleep(chance.uniform(0, 0.5))
            if life % 4 >= 2:
                while not kill.is_half_saved(killed):
                    time.sleep(0.0005)
                time.sleep(chance.uniform(0, 0.003))
            processes[victim].send_signal(number)
            began = time.monotonic()
            status = processes[1 - victim].wait(_LONGEST_SECONDS)
        event = f"{number.name} to process {victim}"
        waits[f"After {event}, the other exits with {status}"].append(time.monotonic() - began)
        moments[f"{event} {'in a save' if kill.is_half_saved(killed) else 'between saves'}"] += 1
    bindings = [*_KILLED, f"Runner.num_iterations = {len(lines_of(killed)) + 5}"]
    train(2, killed, bindings)
    train(1, undisturbed, bindings)
    run_experiment.load_gin_configs([], bindings)
    shapes = run_experiment.create_runner().driver.loop.shapes
    template = dict(zip(("agent", "loop"), shapes, strict=True))
    ours, theirs = kill.outcome(killed, template), kill.outcome(undisturbed, template)
    print(f"In {len(ours['metrics'])} iterations: {dict(sorted(moments.items()))}")
    for event, seconds in sorted(waits.items()):
        print(f"{event}: {len(seconds)} times, within {max(seconds):.1f} s.")
    if different := sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name)):
        sys.exit(f"These differ from the undisturbed run: {', '.join(different)}")
    print("The agent, replay, environments, policies and logs equal the undisturbed run's.")


def memory(root: Path) -> None:
    """Weighs four processes beside one that has a quarter of their steps, and one that has all."""
    common = [*_CARTPOLE[2:], "MLP.hidden_sizes = (8,)", "DQNAgent.replay_scheme = 'prioritized'"]

    def of_replay(count: int, quarters: int) -> list[int]:
        own = [*_CARTPOLE, *common, "create_runner.schedule = 'continuous_train'"]
        own += [f"Runner.num_devices = {count}", f"Runner.num_envs = {1_024 * quarters}"]
        own += [f"ReplayBuffer.replay_capacity = {30_000_000 * quarters}"]
        own += [f"Runner.training_steps = {500_000 * quarters}", "DQNAgent.update_period = 102_400"]
        folder = root / f"replay_{count}_{quarters}"
        lives = [train(count, folder, [*own, f"Runner.num_iterations = {n}"]) for n in (1, 2)]
        return list(map(max, *lives))

    def of_dataset(count: int, quarters: int) -> list[int]:
        if not (dataset := root / f"quarters_{quarters}-v0").exists():
            record_script(str(dataset), _Wide(), lambda _: 0, 100 * quarters)
        own = [
            *common,
            "create_runner.schedule = 'offline'",
            f"OfflineRunner.dataset = '{dataset}'",
        ]
        own += [f"Runner.num_devices = {count}", "Runner.num_envs = 1"]
        own += ["Runner.training_steps = 10", "Runner.num_iterations = 1"]
        return train(count, root / f"dataset_{count}_{quarters}", own)

    print("| Peak GB | Each of four | One with a quarter | One with all |\n|---|--:|--:|--:|")
    for name, weigh in (("Replay", of_replay), ("Dataset", of_dataset)):
        peaks = weigh(4, 4), weigh(1, 1), weigh(1, 4)
        cells = (", ".join(f"{size / 1e9:.2f}" for size in own) for own in peaks)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


class _Wide(gymnasium.Env[Any, Any]):
    observation_space = gymnasium.spaces.Box(0, 1, (_OBSERVATION_FLOATS,))
    action_space, length = gymnasium.spaces.Discrete(2), 1_000

    def reset(self, **_: Any) -> Any:
        self._steps = 0
        return np.ones(_OBSERVATION_FLOATS, np.float32), {}

    def step(self, action: Any) -> Any:
        self._steps += 1
        return np.ones(_OBSERVATION_FLOATS, np.float32), 0.0, self._steps == self.length, False, {}


def speed(root: Path) -> None:
    """Times DQN's update on a batch of 256, with the vector step that goes with it."""
    print("| Parameters | One device | Two devices | Two processes |\n|--:|--:|--:|--:|")
    for width in _WIDTHS:
        own = [*_CARTPOLE, f"MLP.hidden_sizes = ({width}, {width})", "Runner.num_iterations = 6"]
        own += ["create_runner.schedule = 'continuous_train'", "ReplayBuffer.batch_size = 256"]
        own += [f"Runner.training_steps = {400 if width < 1_000 else 128}"]
        cells = []
        for devices, count in ((1, 1), (2, 1), (2, 2)):
            folder = root / f"{width}_{devices}_{count}"
            train(count, folder, [*own, f"Runner.num_devices = {devices}"])
            rates = [json.loads(line)["steps_per_second"] for line in lines_of(folder)[1:]]
            cells.append(f"{4_000 / statistics.median(rates):.2f} ms")
        print(f"| {width * (width + 8) + 2:,} | {' | '.join(cells)} |", flush=True)


_CHECKS = {check.__name__: check for check in (kills, memory, speed)}


def main() -> None:
    for name in flags.FLAGS.checks:
        with tempfile.TemporaryDirectory() as root:
            _CHECKS[name](Path(root))


if __name__ == "__main__":
    flags.DEFINE_list("checks", list(_CHECKS), "By default, all.")
    flags.DEFINE_integer("kills", 20, "How often to kill a process.", lower_bound=1)
    command.run(main, __doc__)
