"""Compares our training speed on the CPU with other libraries', and prints a Markdown table.

A rate is environment steps a second while learning, after warm-up and compilation, without
evaluation. Each peer is installed in a virtual environment of its own on first use (7 GB in all).
Use an idle machine: PyTorch slows many times over when its threads have to share a core.

    python -m benchmarks.speed --workloads=dqn_cartpole_host --peers=sb3,sbx
"""

import itertools
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks import arithmetic
from benchmarks.peers import PEERS
from benchmarks.peers.install import ensure_installed
from benchmarks.workloads import WORKLOADS, gin_file

ROOT = Path(__file__).resolve().parent.parent
OURS = "levodopa"
# Read now, before a runner in this process adds our own compiler flags.
_VARIABLES = os.environ | {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}

_WORKLOADS = flags.DEFINE_list(
    "workloads", [], f"Any of {', '.join(WORKLOADS)}. By default, all that the chosen peers run."
)
_PEERS = flags.DEFINE_list("peers", list(PEERS), "Peers to run; empty to time only ourselves.")
_REPEATS = flags.DEFINE_integer("repeats", 3, "Interleaved runs of each side.", lower_bound=1)
_PEERS_DIR = flags.DEFINE_string(
    "peers_dir", None, "Where the peers are installed. By default, .peers in the repository."
)
_JSON = flags.DEFINE_string("json", None, "A file for every run's rate and counts.")

# One timed window: `steps_per_second`, `env_steps`, `updates`, `seconds`, and our `share`.
Run = dict[str, float]
# Workload -> library -> one run a repeat.
Results = dict[str, dict[str, list[Run]]]


def run_module(python: Path | str, module: str, *arguments: str) -> str:
    """Returns a module's output. It runs on the CPU, the one device that every peer can use."""
    command = [str(python), "-m", module, *arguments]
    return subprocess.run(
        command, cwd=ROOT, env=_VARIABLES, capture_output=True, text=True, check=True
    ).stdout


def time_ours(workload: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"--gin_files={gin_file(workload)}", f"--base_dir={folder}"
        run_module(sys.executable, "runners.train", *arguments)
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    # The first iteration holds warm-up and compilation, so it only marks the window's start.
    metrics = [json.loads(line) for line in lines]
    seconds = sum(
        (after["env_steps"] - before["env_steps"]) / after["steps_per_second"]
        for before, after in itertools.pairwise(metrics)
    )
    counts = {key: metrics[-1][key] - metrics[0][key] for key in ("env_steps", "updates")}
    share = arithmetic.flops(workload, **counts) / seconds / arithmetic.limit()
    rate = counts["env_steps"] / seconds
    return {"steps_per_second": rate, **counts, "seconds": seconds, "share": share}


def time_peer(peer: str, python: Path, workload: str) -> Run:
    output = run_module(python, f"benchmarks.peers.time_{peer}", workload)
    run: Run = json.loads(output.splitlines()[-1])
    return run


def run_round(workloads: list[str], interpreters: dict[str, Path], results: Results) -> None:
    """Adds one run of each side of each workload to `results`."""
    measured: dict[tuple[str, str], Run] = {}
    for workload in workloads:
        runs = {OURS: time_ours(workload)}
        for peer, source in WORKLOADS[workload].items():
            if peer in interpreters:
                if (peer, source) not in measured:
                    measured[peer, source] = time_peer(peer, interpreters[peer], source)
                runs[peer] = measured[peer, source]
        for library, run in runs.items():
            results.setdefault(workload, {}).setdefault(library, []).append(run)
        rates = ", ".join(f"{name} {run['steps_per_second']:,.0f}" for name, run in runs.items())
        print(f"{workload}: {rates}", file=sys.stderr)


def format_table(results: Results) -> str:
    lines = [
        "Environment steps a second: median (min to max). The ratio is of the medians.",
        f"The share is of {arithmetic.limit() / 1e9:.0f} GFLOP/s, the rate of a large product.",
        "",
        "| Workload | Levodopa | Share | Peer | Peer's rate | Ratio | Steps an update (both) |",
        "|---|--:|--:|---|--:|--:|--:|",
    ]
    for workload, runs in results.items():
        ours = runs[OURS]
        share = statistics.median(run["share"] for run in ours)
        start = f"| {workload} | {_spread(ours)} | {share:.0%} |"
        lines += [
            f"{start} {PEERS[peer]} | {_spread(theirs)} | {_median(ours) / _median(theirs):.2f} "
            f"| {_steps_per_update(ours)}, {_steps_per_update(theirs)} |"
            for peer, theirs in runs.items()
            if peer != OURS
        ] or [f"{start} - | - | - | {_steps_per_update(ours)} |"]
    return "\n".join(lines)


def _median(runs: list[Run]) -> float:
    return statistics.median(run["steps_per_second"] for run in runs)


def _spread(runs: list[Run]) -> str:
    rates = [run["steps_per_second"] for run in runs]
    return f"{_median(runs):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def _steps_per_update(runs: list[Run]) -> str:
    updates = sum(run["updates"] for run in runs)
    return f"{sum(run['env_steps'] for run in runs) / updates:.1f}" if updates else "no updates"


def _selection() -> tuple[list[str], list[str]]:
    """Returns the workloads to run, and those of the chosen peers that they need."""
    for holder, known in (_WORKLOADS, list(WORKLOADS)), (_PEERS, list(PEERS)):
        if unknown := [name for name in holder.value if name not in known]:
            message = f"Unknown {holder.name}: {', '.join(unknown)}. Known: {', '.join(known)}."
            raise app.UsageError(message, exitcode=2)
    peers = set(_PEERS.value)
    workloads = list(dict.fromkeys(_WORKLOADS.value)) or [
        name for name, row in WORKLOADS.items() if not peers or peers & row.keys()
    ]
    return workloads, sorted(peers & {peer for name in workloads for peer in WORKLOADS[name]})


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected arguments: {shlex.join(argv[1:])}", exitcode=2)
    if _JSON.value and not Path(_JSON.value).parent.is_dir():
        raise app.UsageError(f"--json: no folder {Path(_JSON.value).parent}", exitcode=2)
    workloads, peers = _selection()
    peers_dir = Path(_PEERS_DIR.value or ROOT / ".peers").expanduser().resolve()
    results: Results = {}
    try:
        interpreters = {peer: ensure_installed(peer, peers_dir) for peer in peers}
        for _ in range(_REPEATS.value):
            run_round(workloads, interpreters, results)
    except subprocess.CalledProcessError as error:
        sys.exit(f"{error.stderr or ''}Failed: {shlex.join(map(str, error.cmd))}")
    finally:
        # A failure or an interrupt keeps what was measured before it.
        if results:
            print(format_table(results))
            if _JSON.value:
                Path(_JSON.value).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    app.run(main)
