"""Trains the multi-agent presets that a return alone does not judge, and prints a Markdown table.

python -m benchmarks.games --checks=tictactoe --seeds=3
"""

import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

from absl import flags

from benchmarks import learning
from runners import run_experiment
from runners.support import command


def last_three(key: str, run: learning.Run) -> float:
    return statistics.mean(line[key] for line in run.metrics[-3:])


def share_lost(run: learning.Run) -> float:
    first = run.metrics[-3]["env_steps"]
    games = [e for e in run.episodes if e["phase"] == "eval" and e["step"] >= first]
    return statistics.mean(game["return"] < 0 for game in games)


class Check(NamedTuple):
    preset: str
    measure: str
    read: Callable[[learning.Run], float]
    bindings: tuple[str, ...] = ()


_GUESS = "mean guess", functools.partial(last_three, "eval_mean_guess")
_RETURN = "return", functools.partial(last_three, "eval_return")
CHECKS = {
    "beauty_2": Check("pr2_k_beauty_contest", *_GUESS),
    "beauty_10": Check("pr2_k_beauty_contest", *_GUESS, ("BeautyContest.num_players = 10",)),
    "dilemma": Check("maddpg_prisoners_dilemma", *_RETURN),
    "spread_maddpg": Check("maddpg_simple_spread", *_RETURN),
    "spread_ppo": Check("ppo_simple_spread", *_RETURN),
    "tictactoe": Check("dqn_tictactoe", "share of games lost", share_lost),
}


def random_spread_return(episodes: int = 200) -> float:
    run_experiment.load_gin_configs([], [])
    env, total = run_experiment.create_pettingzoo_environment("mpe/simple_spread-v4"), 0.0
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        is_over = False
        while not is_over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, is_over = total + reward, terminated or truncated
    return total / episodes


def main() -> None:
    options = flags.FLAGS
    print("| Check | Measure | Each seed | Longest run |\n|---|---|---|--:|")
    for name in options.checks:
        if name == "spread_random":
            print(f"| {name} | return | {random_spread_return():.3g} | |", flush=True)
            continue
        preset, measure, read, bindings = CHECKS[name]
        files, bindings = [f"configs/multi_agent/{preset}.gin"], (*bindings, *options.gin_bindings)
        runs = list(learning.train(files, bindings, learning.chosen_seeds()))
        results = ", ".join(f"{read(run):.3g}" for run in runs)
        longest = max(run.seconds for run in runs)
        print(f"| {name} | {measure} | {results} | {longest:.0f} s |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("checks", [*CHECKS, "spread_random"], "By default, all.")
    learning.define_flags()
    command.run(main, __doc__)
