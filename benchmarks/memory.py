"""Compares the recurrent cells under PPO, and prints Markdown tables.

    python -m benchmarks.memory --tasks=t_maze_10,t_maze_50 --seeds=5
    python -m benchmarks.memory --tasks=repeat_previous --seeds=3
    python -m benchmarks.memory --tasks=scans

`repeat_previous` needs `pip install popgym`.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

from agents.networks import linear_cells
from benchmarks import learning
from benchmarks.modern_agents import SCRATCH, quietly
from runners.support import command

LONG = {"rollout_length": 128, "sequence_length": 128, "minibatch_size": 1_024}
MARK, MOST_SECONDS = 0.95, 300


def t_maze(length: int, cell: str, seed: int) -> str:
    """Returns the seconds to the mark, with compiling, or else the last return."""
    began = time.perf_counter()
    run = quietly(
        *("ppo", "TMaze-v0", "base/t_maze"),
        **(LONG if length > 10 else {}),
        environment_options={"length": length},
        steps=40_960 * length,
        training_steps=40_960,
        target_return=MARK,
        recurrent=cell,
        seed=seed,
    )
    seconds, last = time.perf_counter() - began, run.metrics[-1]["eval_return"]
    has_passed = last >= MARK and seconds <= MOST_SECONDS
    return f"{seconds:.0f} s, {run.env_steps / 1e3:,.0f}k" if has_passed else f"no, {last:.2f}"


def repeat_previous(cell: str, seed: int) -> str:
    """Returns the last return, where guessing gets -0.5 and the best is 1, and the speed."""
    run = quietly(
        *("ppo", "popgym:popgym-RepeatPreviousMedium-v0", "base/t_maze"),
        **LONG,
        gamma=0.0,
        memory_size=64,
        steps=1_024_000,
        recurrent=cell,
        seed=seed,
    )
    speed = np.median([line["steps_per_second"] for line in run.metrics])
    return f"{run.metrics[-1]['eval_return']:.2f} at {speed:,.0f} steps/s"


def time_scans() -> None:
    print("| [batch, time, size] | Product | Plain | Associative |\n|---|---|--:|--:|")
    for shape in ((8, 128, 64), (64, 80, 512), (8, 1_024, 256)):
        for times in (jnp.multiply, linear_cells.complex_product):
            scans = linear_cells.plain_scan, linear_cells.associative_scan
            cells = " | ".join(f"{_milliseconds(scan, shape, times):.2f} ms" for scan in scans)
            print(f"| {list(shape)} | {times.__name__} | {cells} |", flush=True)


def _milliseconds(scan: Callable[..., jax.Array], shape: tuple[int, ...], times: Any) -> float:
    """Times the value with its gradient."""
    a, b = jax.random.uniform(jax.random.key(0), (2, *shape), maxval=0.7)
    run = jax.jit(jax.grad(lambda a, b: jnp.square(scan(a, b, b[:, 0], times)).sum(), (0, 1)))
    seconds = []
    for _ in range(20):
        began = time.perf_counter()
        jax.block_until_ready(run(a, b))
        seconds.append(time.perf_counter() - began)
    return 1e3 * float(np.median(seconds))


TASKS: dict[str, Callable[[str, int], str]] = {
    "t_maze_10": functools.partial(t_maze, 10),
    "t_maze_50": functools.partial(t_maze, 50),
    "repeat_previous": repeat_previous,
}


def main() -> None:
    with SCRATCH:
        for task in flags.FLAGS.tasks:
            if task == "scans":
                time_scans()
                continue
            print(f"| Cell | {task}, by seed |\n|---|---|")
            for cell in flags.FLAGS.cells:
                figures = [TASKS[task](cell, seed) for seed in learning.chosen_seeds()]
                print(f"| {cell} | {'; '.join(figures)} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("tasks", ["t_maze_10"], f"Some of: {', '.join(TASKS)}, scans.")
    flags.DEFINE_list("cells", ["s5", "min_gru", "gtrxl", "gru"], "Values of `recurrent`.")
    flags.DEFINE_integer("seeds", 5, "How many seeds to run.", lower_bound=1)
    flags.DEFINE_integer("first_seed", 200, "Settings were tuned on seeds below 200.")
    command.run(main, __doc__)
