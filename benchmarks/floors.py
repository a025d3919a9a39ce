"""Times each feature beside its floor, small and large, and prints a Markdown table.

A floor is the bare environment, the same run without the feature, or plain reading or writing of
the same bytes. All that is compiled has been called once before. Use an idle machine.

    python -m benchmarks.floors --features=vectors,replay
"""

import contextlib
import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gin
import gymnasium
import h5py
import jax
from absl import flags

from benchmarks import checkpoint, dataset_size, report
from benchmarks.workloads import gin_file
from runners import run_experiment
from runners.environments.petting_zoo import create_pettingzoo_environment
from runners.export import export
from runners.formats import datasets
from runners.record import record
from runners.report import report as write_report
from runners.support import command
from runners.train import train

# What was timed, its seconds, the floor, and that one's seconds.
Row = tuple[str, float, str, float]
_PPO, _BARE = str(gin_file("ppo_cartpole_host")), "The bare environment"


def seconds(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def training_step(file: str, steps: int, *bindings: str) -> float:
    lines: list[dict[str, float]] = []
    length = ["Runner.num_iterations = 4", f"Runner.training_steps = {steps}"]
    run_experiment.load_gin_configs([file], [*bindings, *length])
    with tempfile.TemporaryDirectory() as folder:
        run_experiment.TrainRunner(folder, callbacks=[lines.append]).run_experiment()
    return 1 / statistics.median(line["steps_per_second"] for line in lines[1:])


def bare_step(env: Any, steps: int = 2_000) -> float:
    count = getattr(env, "num_envs", 0)
    actions = [env.action_space.sample() for _ in range(steps)]

    def play() -> None:
        env.reset(seed=0)
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if not count and (terminated or truncated):
                env.reset()

    return seconds(play) / steps / max(count, 1)


@gin.configurable
def acrobots(count: int) -> Any:
    return gymnasium.make_vec("Acrobot-v1", count, "sync")


def vectors(_: Path) -> Iterator[Row]:
    for count in (4, 64):
        own = ["Runner.create_environment_fn = @acrobots", f"acrobots.count = {count}"]
        step = training_step(_PPO, 8_192, *own, f"Runner.num_envs = {count}")
        yield f"A PPO step, {count} Acrobots", step, _BARE, bare_step(acrobots(count), 200)


def petting_zoo(_: Path) -> Iterator[Row]:
    for players in (3, 8):
        game = create_pettingzoo_environment("mpe/simple_spread-v4", N=players).game
        game.reset(seed=0)

        def play(game: Any = game) -> None:
            for _ in range(200):
                game.step(dict.fromkeys(game.agents, 0)) if game.agents else game.reset()

        own = f"create_pettingzoo_environment.N = {players}"
        step = training_step("configs/multi_agent/ppo_simple_spread.gin", 1_000, own)
        yield f"A PPO step, {players} players", step, _BARE, seconds(play) / 200


def hindsight(_: Path) -> Iterator[Row]:
    for batch in (32, 512):
        own = "configs/goals/dqn_bitflip.gin", 2_000, f"ReplayBuffer.batch_size = {batch}"
        plain = training_step(*own, "ReplayBuffer.hindsight = None")
        yield f"A DQN step, batches of {batch}", training_step(*own), "Without hindsight", plain


def curricula(_: Path) -> Iterator[Row]:
    lessons = [
        "environment_parameters.gravity = @Curriculum()",
        "Curriculum.lessons = [9.8, 12.0]",
        "Curriculum.thresholds = [400]",
    ]
    for count in (1, 16):
        own = _PPO, 4_096, f"Runner.num_envs = {count}", "PPOAgent.minibatch_size = 128"
        step, plain = training_step(*own, *lessons), training_step(*own)
        yield f"A PPO step, {count} in the vector", step, "Without a curriculum", plain


def offline_loading(folder: Path) -> Iterator[Row]:
    def load(path: Path) -> None:
        readers = datasets.open_readers([str(path)])
        held = datasets.load(readers, datasets.spaces_of(readers[0]), clip_rewards=False)
        jax.block_until_ready(held.rows)

    def read(path: Path) -> None:
        with h5py.File(next(path.rglob("*.hdf5"))) as file:
            for episode in file.values():
                for name in ("observations", "actions", "rewards", "terminations", "truncations"):
                    episode[name][()]

    for steps in (20_000, 500_000):
        dataset_size.write(path := folder / str(steps), steps)
        load(path)
        ours, plain = seconds(lambda p=path: load(p)), seconds(lambda p=path: read(p))
        yield f"{steps:,} steps", ours, "Reading the arrays", plain


def recording(folder: Path) -> Iterator[Row]:
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    for task, steps in (("Acrobot-v1", 500), ("HalfCheetah-v5", 1_000)):
        train("ppo", task, steps=2_048, base_dir=folder / task)
        record(folder / task, f"warm/{task}", 1)
        took = seconds(lambda task=task: record(folder / task, f"timed/{task}", 20))
        yield f"A step of {task}", took / 20 / steps, _BARE, bare_step(gymnasium.make(task))


def exporting(folder: Path) -> Iterator[Row]:
    for width in (64, 1_024):
        own = [f"MLP.hidden_sizes = ({width}, {width})"]
        policy = train("ppo", "Acrobot-v1", steps=1, base_dir=folder / str(width), gin_bindings=own)
        export(policy.policy, folder / "warm.onnx")
        took = seconds(lambda p=policy.policy: export(p, folder / "timed.onnx"))
        plain = seconds(lambda p=policy.policy: p.save(folder / "policy.safetensors"))
        yield f"Two layers of {width}", took, "Saving the policy", plain


def reports(folder: Path) -> Iterator[Row]:
    template = report.real_record(folder / "template")
    for runs in (10, 300):
        report.write_sweep(path := folder / str(runs), template, runs, 200, min(runs // 5, 6))

        def parse(path: Path = path) -> None:
            for file in path.rglob("*.jsonl"):
                list(map(json.loads, file.read_text().splitlines()))

        took = seconds(lambda path=path: write_report([path], output=folder / "page.html"))
        yield f"{runs} runs", took, "Parsing the logs", seconds(parse)


def replay(folder: Path) -> Iterator[Row]:
    block, plain = bytearray(os.urandom(1 << 25)), folder / "plain"

    def write(size: int) -> None:
        with plain.open("wb", buffering=0) as file:
            for _ in range(size // len(block)):
                file.write(block)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    for steps in (20_000, 300_000):
        saved = checkpoint.save(path := folder / str(steps), steps)
        resumed, size = checkpoint.resume(path, steps), f"{saved.replay_bytes / 1e9:.1f} GB"
        wrote = seconds(lambda saved=saved: write(saved.replay_bytes))
        yield f"Saving {size}", saved.seconds[0], "Writing the bytes", wrote
        yield f"Resuming {size}", resumed.seconds[0], "Reading the bytes", seconds(plain.read_bytes)


_TIMERS = vectors, petting_zoo, hindsight, curricula, offline_loading, recording, exporting, reports
FEATURES = {timer.__name__: timer for timer in (*_TIMERS, replay)}


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs" if seconds < 0.01 else f"{seconds:.2f} s"


def main() -> None:
    print("| Feature | Timed | Levodopa | Floor | Its time | Ratio |\n|---|---|--:|---|--:|--:|")
    for name in flags.FLAGS.features:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            run_experiment.load_gin_configs([], [])
            rows = list(FEATURES[name](Path(folder)))
        for what, ours, floor, least in rows:
            cells = name, what, _duration(ours), floor, _duration(least), f"{ours / least:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("features", list(FEATURES), f"Any of {', '.join(FEATURES)}.")
    command.run(main, __doc__)
