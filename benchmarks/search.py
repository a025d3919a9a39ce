"""Searches from a poor start for PPO on compiled CartPole, and then drives the same trials by hand.

By hand, each seed of each trial is one call of `train`, all in one process, and goes only as far as
it did in the search. The runs on fresh seeds follow, and the time is given without and with them.
Both sides start with an empty cache of compiled programs.

    python -m benchmarks.search
"""

import contextlib
import csv
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import flags

from runners.support import command

_PRESET = "configs/classic/ppo_cartpole.gin"
_START = ["create_gym_environment.backend = 'gymnax'", "Adam.learning_rate = 1e-5"]
_SPACE = {
    "Adam.learning_rate": "log(1e-5, 1e-2)",
    "PPOAgent.gamma": "uniform(0.9, 0.999)",
    "PPOAgent.num_epochs": "[2, 4, 8]",
}
_SEEDS = 3


def timed(cache: Path, *arguments: str) -> tuple[float, float]:
    """Returns the seconds that a new interpreter takes, and the CPU-seconds with its children."""

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    variables = {**os.environ, "XDG_CACHE_HOME": str(cache)}
    variables.pop("JAX_COMPILATION_CACHE_DIR", None)
    began, cpu_before = time.monotonic(), cpu_seconds()
    subprocess.run([sys.executable, *arguments], env=variables, check=True)
    return time.monotonic() - began, cpu_seconds() - cpu_before


def read_trials(folder: Path) -> list[dict[str, str]]:
    with (folder / "search/trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def drive_by_hand(folder: Path, on_fresh_seeds: bool) -> None:
    """Trains the search's trials again, or its finalists and its start."""
    from runners.storage import searches
    from runners.train import train

    search = searches.read(folder / "search")
    assert search is not None
    values = {trial.name: trial.values for trial in search.trials}
    for run in sorted(folder.glob(f"search/{'fresh/*' if on_fresh_seeds else 'trial_*'}/seed_*")):
        own = values.get(run.parent.name, {})
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        if not lines:
            continue
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            train(
                "ppo",
                "CartPole-v1",
                steps=lines[-1]["env_steps"],
                training_steps=lines[0]["env_steps"],
                seed=int(run.name.removeprefix("seed_")),
                gin_files=[_PRESET],
                gin_bindings=[*_START, *(f"{name} = {text}" for name, text in own.items())],
                base_dir=folder / "by_hand" / run.relative_to(folder / "search"),
            )


def main() -> None:
    given = flags.FLAGS
    with tempfile.TemporaryDirectory() as name:
        folder = Path(given.base_dir or name)
        seconds, cpu = timed(
            Path(name, "search_cache"),
            *("-m", "runners.search", f"--gin_files={_PRESET}", f"--base_dir={folder}/search"),
            *(f"--gin_bindings={own}" for own in (*_START, f"Runner.seed = {given.seed}")),
            *(f"--space={name}={values}" for name, values in _SPACE.items()),
            *(f"--trials={given.trials}", f"--seeds={_SEEDS}"),
        )
        best = max(float(own["fresh_score"]) for own in read_trials(folder) if own["fresh_score"])
        print(f"The search: {seconds:.0f} s, {cpu:.0f} CPU-seconds, {best:.1f} on fresh seeds.")
        cpu_by_hand = 0.0
        for on_fresh_seeds in (False, True) if given.by_hand else ():
            call = f"drive_by_hand(Path({str(folder)!r}), {on_fresh_seeds})"
            cache = Path(name, "by_hand_cache")
            cpu_by_hand += timed(cache, "-c", f"from benchmarks.search import *; {call}")[1]
            work = "with the runs on fresh seeds" if on_fresh_seeds else "the trials alone"
            print(
                f"By hand, {work}: {cpu_by_hand:.0f} CPU-seconds. The whole search takes "
                f"{cpu / cpu_by_hand:.2f} of that.",
                flush=True,
            )


if __name__ == "__main__":
    flags.DEFINE_integer("trials", 48, "How many trials.", lower_bound=1)
    flags.DEFINE_integer("seed", 100, "The first seed, which also decides the trials.")
    flags.DEFINE_bool("by_hand", True, "--noby_hand only searches.")
    flags.DEFINE_string("base_dir", None, "A new folder to keep the runs in.")
    command.run(main, __doc__)
