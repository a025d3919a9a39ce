"""Records mixed datasets, learns from them offline, and prints a Markdown table.

Each dataset is an expert's episodes beside many random ones. A run ends at the mean of its last
three evaluations, and its speed is that of its last iteration.

    python -m benchmarks.offline --datasets=runs/datasets
    python -m benchmarks.offline --datasets=runs/datasets --rows=d3rlpy/td3_bc,d3rlpy/iql --seeds=3
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from benchmarks import learning
from benchmarks.peers.install import ensure_installed
from runners import run_experiment
from runners.formats import minari_files
from runners.record import record
from runners.support import command

# The expert's preset, and how each part of the dataset is recorded from it.
DATA: dict[str, tuple[str, dict[str, dict[str, Any]]]] = {
    "pendulum": (
        "classic/sac_pendulum",
        {"expert": {"episodes": 25, "noise": 0.1}, "random": {"episodes": 225, "epsilon": 1.0}},
    ),
    "cartpole": (
        "classic/ppo_cartpole",
        {"expert": {"episodes": 2, "epsilon": 0.5}, "random": {"episodes": 500, "epsilon": 1.0}},
    ),
}
ROWS = {
    **{name: (f"{name}_pendulum", []) for name in ("bc", "td3_bc", "iql", "rebrac")},
    "cql": ("cql_cartpole", []),
    "bc_cartpole": ("cql_cartpole", ["create_agent.agent_name = 'bc'"]),
}


def dataset_ids(task: str) -> list[str]:
    """Records the parts that do not exist yet."""
    preset, parts = DATA[task]
    ids = [f"{task}/{name}-v0" for name in parts]
    if not all(map(minari_files.find, ids)):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            compiled = ["create_gym_environment.backend = 'gymnax'"]
            run_experiment.load_gin_configs([f"configs/{preset}.gin"], compiled)
            run_experiment.create_runner(folder).run_experiment()
            on_host = ["create_gym_environment.backend = 'gymnasium'"]
            for seed, (own, options) in enumerate(zip(ids, parts.values(), strict=True)):
                record(folder, own, seed=seed, gin_bindings=on_host, **options)
    return ids


def ours(row: str) -> list[tuple[float, float]]:
    preset, bindings = ROWS[row]
    data = f"OfflineRunner.dataset = {dataset_ids(preset.rpartition('_')[2])}"
    bindings = [data, *bindings, *flags.FLAGS.gin_bindings]
    runs = learning.train([f"configs/offline/{preset}.gin"], bindings, learning.chosen_seeds())
    return [(run.ending, run.metrics[-1]["steps_per_second"]) for run in runs]


def of_d3rlpy(name: str) -> list[tuple[float, float]]:
    python = ensure_installed("d3rlpy", Path(flags.FLAGS.peers_dir).absolute())
    ids = dataset_ids("pendulum")
    bindings = [f"OfflineRunner.dataset = {ids}", *flags.FLAGS.gin_bindings]
    run_experiment.load_gin_configs([f"configs/offline/{name}_pendulum.gin"], bindings)
    runner = run_experiment.create_runner()
    agent: Any = runner.agent
    own = (
        {"expectile": agent.expectile, "weight_temp": agent.beta}
        if name == "iql"
        else {"alpha": agent.alpha}
    )
    own |= {"gamma": agent.gamma, "tau": agent.tau, "batch_size": agent.replay.batch_size}
    own |= {
        "hidden_sizes": agent.network.hidden_sizes,
        "learning_rate": agent.optimizer.learning_rate,
    }
    script = [str(python), "-m", "benchmarks.peers.learn_d3rlpy", name, json.dumps(own)]
    rest = [
        str(runner.num_iterations * runner.training_steps),
        *(str(minari_files.root() / i) for i in ids),
    ]
    outputs = (
        subprocess.check_output([*script, str(seed), *rest]) for seed in learning.chosen_seeds()
    )
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def main() -> None:
    os.environ["MINARI_DATASETS_PATH"] = os.path.abspath(flags.FLAGS.datasets)
    print("| Agent | Median | Each seed | Updates a second |\n|---|--:|---|--:|")
    for row in flags.FLAGS.rows:
        results = of_d3rlpy(row.removeprefix("d3rlpy/")) if "/" in row else ours(row)
        scores, rates = zip(*results, strict=True)
        each, rate = ", ".join(f"{score:.0f}" for score in scores), statistics.median(rates)
        print(f"| {row} | {statistics.median(scores):.0f} | {each} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("rows", list(ROWS), "Also d3rlpy/td3_bc and d3rlpy/iql.")
    flags.DEFINE_string("datasets", None, "The folder to keep the datasets in.", required=True)
    flags.DEFINE_string("peers_dir", ".peers", "Holds the virtual environment. Default: .peers")
    learning.define_flags()
    command.run(main, __doc__)
