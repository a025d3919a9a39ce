"""Reruns the results of record, and fails if one has fallen below its recorded range.

    python -m benchmarks.presets --checks='classic/dqn_*,pgx/dqn'

A seed gives another run on another processor, so the comparison has some slack. The new median
must reach the worst recorded run, less a tenth of what the recorded median gained by learning.
"""

import fnmatch
import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple, TypedDict

from absl import app, flags

from benchmarks import learning
from runners.support import command

RECORD = Path(__file__).with_suffix(".json")
_CLASSIC = sorted(Path(__file__).resolve().parent.parent.glob("configs/classic/*.gin"))
# Those published scores are training returns, and a run with no evaluation ends at its own.
_NO_EVALUATION = "Runner.evaluation_episodes = 0"
_FIRST_EPISODES = 5
_SLACK = 0.1


class Check(NamedTuple):
    preset: str
    bindings: tuple[str, ...] = ()
    # The score is the mean over this many of the last iterations.
    iterations: int = 3


class Result(TypedDict):
    steps: int
    first_return: float
    seeds: list[int]
    returns: list[float]


CHECKS = {
    **{
        f"mujoco/ppo:{task}": Check(
            "mujoco/ppo", (f"create_gym_environment.environment_name = '{task}'", _NO_EVALUATION)
        )
        for task in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
    },
    "mujoco/sac": Check("mujoco/sac", ("Runner.num_iterations = 5",), iterations=1),
    **{
        f"pgx/{agent}": Check(f"pgx/{agent}", (_NO_EVALUATION,), iterations=1)
        for agent in ("dqn", "rainbow", "quantile", "implicit_quantile")
    },
    **{f"classic/{file.stem}": Check(f"classic/{file.stem}") for file in _CLASSIC},
}


def measure(name: str, seeds: range) -> Result:
    check = CHECKS[name]
    bindings = [*check.bindings, *flags.FLAGS.gin_bindings]
    folder = learning.kept_folder(name.replace(":", "_"))
    runs = list(learning.train([f"configs/{check.preset}.gin"], bindings, seeds, folder))
    if flags.FLAGS.curves:
        for run in runs:
            print(f"{name}:", *(f"{score:.4g}" for score in run.curve), flush=True)
    first = [episode["return"] for run in runs for episode in run.episodes[:_FIRST_EPISODES]]
    return Result(
        steps=runs[0].metrics[-1]["env_steps"],
        first_return=round(statistics.mean(first), 1),
        seeds=list(seeds),
        returns=[round(statistics.mean(run.curve[-check.iterations :]), 1) for run in runs],
    )


def holds(result: Result, recorded: Result) -> bool:
    gain = statistics.median(recorded["returns"]) - recorded["first_return"]
    return statistics.median(result["returns"]) >= min(recorded["returns"]) - _SLACK * gain


def read_record() -> dict[str, Result]:
    record: dict[str, Result] = json.loads(RECORD.read_text())
    return record


def add_to_record(name: str, result: Result) -> None:
    record = sorted((read_record() | {name: result}).items())
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def spread(result: Result) -> str:
    returns = result["returns"]
    return f"{statistics.median(returns):,g} ({min(returns):,g} to {max(returns):,g})"


def chosen_checks() -> list[str]:
    matches = {pattern: fnmatch.filter(CHECKS, pattern) for pattern in flags.FLAGS.checks}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        message = f"No check matches {', '.join(unknown)}. Known: {', '.join(CHECKS)}."
        raise app.UsageError(message, exitcode=2)
    return list(dict.fromkeys(name for names in matches.values() for name in names))


def main() -> None:
    names, fallen = chosen_checks(), []
    print("| Check | Steps | First episodes | Return | Recorded |\n|---|--:|--:|--:|--:|")
    for name in names:
        result, recorded = measure(name, learning.chosen_seeds()), read_record().get(name)
        print(
            f"| `{name}` | {result['steps']:,} | {result['first_return']:,g} | {spread(result)} "
            f"| {spread(recorded) if recorded else 'None'} |",
            flush=True,
        )
        if flags.FLAGS.record:
            add_to_record(name, result)
        elif recorded and not holds(result, recorded):
            fallen.append(name)
    if fallen:
        sys.exit(f"Below the recorded range: {', '.join(fallen)}")


if __name__ == "__main__":
    flags.DEFINE_list("checks", ["*"], "Names or patterns, such as 'classic/*'. By default, all.")
    flags.DEFINE_bool("record", False, f"Write the results to {RECORD.name} instead of comparing.")
    learning.define_runs_flag()
    learning.define_flags()
    flags.FLAGS.set_default("seeds", 3)
    flags.FLAGS.set_default("first_seed", 1000)
    command.run(main, __doc__)
