"""Measures `python -m runners.report` on a synthetic sweep, with five seeds a point.

python -m benchmarks.report --runs=1000 --iterations=1000 --games=6
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from runners import run_experiment
from runners.reports.atari import human_scales
from runners.storage.folder import RECORD
from runners.storage.logs import METRICS
from runners.support import command

_SEEDS = 5
_OTHER_METRICS = ("loss", "mean_q", "gradient_norm", "train_episodes", "eval_episodes", "updates")


def real_record(folder: Path) -> dict[str, Any]:
    presets = ["configs/classic/dqn_cartpole.gin"]
    run_experiment.load_gin_configs(presets, ["Runner.num_iterations = 0"])
    run_experiment.create_runner(folder).run_experiment()
    return json.loads((folder / RECORD).read_text())


def synthetic_metrics(game: str, point: int, iterations: int, rng: np.random.Generator) -> str:
    random, human = human_scales()[game]
    ceiling, rate, lines = rng.normal(1 + point % 7 / 5, 0.15), rng.normal(900, 40), []
    for iteration in range(iterations):
        skill = ceiling * (1 - np.exp(-4 * iteration / iterations)) + rng.normal(0, 0.05, 2)
        train, evaluation = random + skill * (human - random)
        steps = (iteration + 1) * 250_000
        line = {
            "iteration": iteration,
            "env_steps": steps,
            "train_return": train,
            "eval_return": evaluation,
            "steps_per_second": rng.normal(rate, 10),
            "wall_seconds": steps / rate,
            **{key: rng.lognormal(0, 0.1) / (1 + iteration / 20) for key in _OTHER_METRICS},
        }
        lines.append(json.dumps(line) + "\n")
    return "".join(lines)


def write_sweep(base: Path, record: dict[str, Any], runs: int, iterations: int, games: int) -> None:
    rng, settings = np.random.default_rng(0), record["settings"]
    for index in range(runs):
        cell, seed = divmod(index, _SEEDS)
        point, game = cell // games, list(human_scales())[cell % games]
        settings["runner"]["fields"].update(seed=seed, num_iterations=iterations)
        settings["agent"]["fields"]["update_horizon"] = point + 1
        settings.update(environment={"create_atari_environment.game_name": repr(game)})
        settings.update(evaluation={})
        folder = base / f"{game}_{point}" / f"seed_{seed}"
        folder.mkdir(parents=True)
        (folder / RECORD).write_text(json.dumps(record))
        (folder / METRICS).write_text(synthetic_metrics(game, point, iterations, rng))


def main() -> None:
    given = flags.FLAGS
    with tempfile.TemporaryDirectory() as temporary:
        sweep, page = Path(temporary, "sweep"), Path(given.output or Path(temporary, "page.html"))
        record = real_record(Path(temporary, "template"))
        write_sweep(sweep, record, given.runs, given.iterations, given.games)
        arguments = ["-m", "runners.report", str(sweep), f"--output={page}"]
        began = time.monotonic()
        subprocess.run([sys.executable, *arguments], check=True)
        wall, used = time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        # Linux counts memory in units of 1,024 bytes.
        print(
            f"{wall:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU, "
            f"{used.ru_maxrss * 1024 / 1e6:.0f} MB of memory, "
            f"and a file of {page.stat().st_size / 1e6:.1f} MB"
        )


if __name__ == "__main__":
    flags.DEFINE_integer("runs", 300, "Default: 300.", lower_bound=1)
    flags.DEFINE_integer("iterations", 200, "In each run. Default: 200.", lower_bound=1)
    flags.DEFINE_integer("games", 6, "Up to 57. Default: 6.", lower_bound=1, upper_bound=57)
    flags.DEFINE_string("output", None, "A file in which to keep the report.")
    command.run(main, __doc__)
