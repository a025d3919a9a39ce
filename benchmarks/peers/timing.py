"""The command line and the clock that every peer's script shares. Standard library only."""

import argparse
import json
import time
from collections.abc import Callable

from benchmarks.workloads import WORKLOADS, Settings, read_settings

# Trains a little further and, once that work has finished, returns the totals so far of
# environment steps and of gradient steps.
Advance = Callable[[], tuple[int, int]]


def main(start: Callable[[Settings], Advance]) -> None:
    """Times the learner that `start` builds, and prints the result as one line of JSON."""
    parser = argparse.ArgumentParser()
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, help="timed work (default: 5, or 10 on Atari)")
    arguments = parser.parse_args()
    settings = read_settings(arguments.workload)
    duration = arguments.seconds or (10 if "game_name" in settings else 5)

    advance = start(settings)
    while advance()[1] == 0:
        pass
    # JAX may compile again when it is first given the outputs of an update as inputs.
    steps, updates = first_steps, first_updates = advance()

    began = time.perf_counter()
    while (seconds := time.perf_counter() - began) < duration:
        steps, updates = advance()
    result = {
        "steps_per_second": (steps - first_steps) / seconds,
        "env_steps": steps - first_steps,
        "updates": updates - first_updates,
        "seconds": seconds,
    }
    print(json.dumps(result))


def chunk_steps(settings: Settings) -> int:
    """Steps between looks at the clock: enough to hide the cost of re-entering a host loop."""
    if "rollout_length" in settings:
        return int(settings["num_envs"] * settings["rollout_length"])
    return int(settings["update_period"] * (10 if "game_name" in settings else 50))
