"""Checks learning, resume and speed on JAX's default device, meant to be a GPU.

Evaluation is on throughout. A rate is environment steps a second, over all seeds, after the first
iteration. Checks that would begin after `--minutes` are skipped, and one still running is stopped.

    python -m benchmarks.accelerator
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from absl import flags

from agents.policy import tensor_file
from runners.storage.logs import read_lines
from runners.support import command


class Check(NamedTuple):
    """It has learnt if the median of its runs' best evaluations reaches `enough`."""

    preset: str
    bindings: tuple[str, ...]
    enough: float | None
    seeds: int = 1
    resumes: bool = False


_COMPILED = "create_gym_environment.backend = 'gymnax'"
_ATARI = (
    "DQNAgent.min_replay_history = 2_000",
    "Runner.num_iterations = 2",
    "Runner.training_steps = 3_000",
    "Runner.evaluation_episodes = 1",
)
CHECKS = {
    "dqn": Check("classic/dqn_cartpole", (_COMPILED,), 400, resumes=True),
    "ppo_64_seeds": Check("classic/ppo_cartpole", (_COMPILED,), 475, seeds=64),
    "sac_bfloat16": Check(
        "classic/sac_pendulum", (_COMPILED, "SACAgent.compute_dtype = 'bfloat16'"), -250
    ),
    "pqn_minatar": Check("minatar/pqn", ("Runner.num_iterations = 2",), 3, resumes=True),
    "atari_dqn": Check("atari/dqn", _ATARI, None),
    "atari_dqn_overlap": Check("atari/dqn", (*_ATARI, "Runner.overlap = True"), None),
    "atari_dqn_host_replay": Check("atari/dqn", (*_ATARI, "Runner.replay_on_host = True"), None),
}


def train(check: Check, folder: Path, deadline: float) -> None:
    words = ["runners.train"] if check.seeds == 1 else ["runners.sweep", f"--seeds={check.seeds}"]
    words += [f"--gin_files=configs/{check.preset}.gin", f"--base_dir={folder}"]
    words += [f"--gin_bindings={binding}" for binding in check.bindings]
    left = max(deadline - time.monotonic(), 0)
    subprocess.run([sys.executable, "-m", *words], check=True, stdout=2, timeout=left)


def resumes_exactly(check: Check, folder: Path, deadline: float) -> bool:
    """Takes the last iteration again, from the checkpoint before it."""
    again = shutil.copytree(folder, folder.with_name("again"))
    max(again.glob("checkpoints/*.safetensors")).unlink()
    (again / "policy.safetensors").unlink()
    train(check, again, deadline)
    policies = [tensor_file.read(run / "policy.safetensors", "policy") for run in (folder, again)]
    return policies[0].checksum == policies[1].checksum


def measure(check: Check, folder: Path, deadline: float) -> tuple[str, bool]:
    began = time.monotonic()
    train(check, folder, deadline)
    seconds, files = time.monotonic() - began, list(folder.rglob("metrics.jsonl"))
    device = json.loads(files[0].with_name("run.json").read_text())["device"]
    logs = [read_lines(file) for file in files]
    score = statistics.median(max(line["eval_return"] for line in log) for log in logs)
    rate = statistics.median(line["steps_per_second"] for line in logs[0][1:]) * len(logs)
    has_learnt = check.enough is None or score >= check.enough
    is_exact = not check.resumes or resumes_exactly(check, folder, deadline)
    learning = "" if check.enough is None else f"{score:.4g}, needs {check.enough}"
    resume = ("Exact" if is_exact else "DIFFERS") if check.resumes else ""
    row = f"{device} | {learning} | {resume} | {rate:,.0f} | {seconds:.0f} s"
    return row, has_learnt and is_exact


def main() -> None:
    deadline, failed = time.monotonic() + 60 * flags.FLAGS.minutes, []
    print("| Check | Device | Best return | Resume | Rate | Whole command |")
    print("|---|---|--:|---|--:|--:|")
    for name in flags.FLAGS.checks:
        with tempfile.TemporaryDirectory() as folder:
            try:
                row, is_good = measure(CHECKS[name], Path(folder, "run"), deadline)
            except subprocess.TimeoutExpired:
                row, is_good = "Out of time | | | |", False
            except subprocess.CalledProcessError:
                row, is_good = "FAILED | | | |", False
        print(f"| {name} | {row} |", flush=True)
        if not is_good:
            failed.append(name)
    if failed:
        sys.exit(f"These checks did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    flags.DEFINE_list("checks", list(CHECKS), "By default, all.")
    flags.DEFINE_float("minutes", 7.5, "The time for all the checks.")
    command.run(main, __doc__)
