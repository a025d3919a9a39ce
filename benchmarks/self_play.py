"""Trains the presets for games, judges each run by an oracle, and prints a Markdown table.

python -m benchmarks.self_play --checks=alpha_zero_tic_tac_toe,kuhn_poker --seeds=5
"""

import dataclasses
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import flags

import agents
from benchmarks import game_oracles, learning
from runners import run_experiment
from runners.evaluate import evaluate
from runners.match import match
from runners.support import command

SIMULATIONS = 64


def losing_lines(folder: Path) -> str:
    seen = game_oracles.observations(game_oracles.unfinished())
    moves = agents.load_policy(folder)["player_0"].act(seen).tolist()
    lost = sum(game_oracles.num_losing_lines(moves, seat) for seat in (0, 1))
    return f"{lost} ({game_oracles.num_optimal(moves) / len(moves):.1%})"


def kuhn_strategy(path: Path) -> np.ndarray:
    """Pgx's action 0 is to bet."""
    policy = agents.load_policy(path)["player_0"]
    return policy.probabilities(game_oracles.kuhn_observations())[:, 0].reshape(2, 2, 3)


def exploitability(folder: Path) -> str:
    kept = map(kuhn_strategy, folder.glob("policies/step_*.safetensors"))
    average, last = game_oracles.kuhn_average(list(kept)), kuhn_strategy(folder)
    return "{:.3f} ({:.3f})".format(*map(game_oracles.kuhn_exploitability, (average, last)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeSearch(agents.Agent):
    """Plays Connect Four by `game_oracles.uct_move`, and never learns."""

    memory = agents.Rollout(1)

    def init_params(self, key):
        return {}

    def init_state(self, params):
        return agents.AgentState(params)

    def update(self, state, batch, key, step):
        return state, None, {}

    def act(self, params, carry, observation, is_first, key, step, mode=agents.Mode.TRAIN):
        def search(boards, seed):
            positions = map(game_oracles.connect_four_position, np.asarray(boards))
            rng = random.Random(int(seed))
            return np.int32([game_oracles.uct_move(own, SIMULATIONS, rng) for own in positions])

        moves = jax.ShapeDtypeStruct(is_first.shape, jnp.int32)
        return (
            jax.pure_callback(search, moves, observation["observation"], jax.random.bits(key)),
            (),
            (),
        )


def connect_four_wins(folder: Path) -> str:
    own = agents.load_policy(folder)["player_0"].agent
    search = TreeSearch(observation_space=own.observation_space, action_space=own.action_space)
    shares = []
    for simulations in (SIMULATIONS, 0):
        for opponent in ("random", agents.Policy(search, {})):
            (pair,) = match([folder, opponent], 1_000, simulations=simulations)["pairs"]
            shares.append(pair["wins"] / 1_000)
    return "{:.1%}, {:.1%} ({:.1%}, {:.1%})".format(*shares)


def spread_return(folder: Path) -> str:
    """JaxMARL adds up the three players' returns, and draws its actions."""
    drawn, greedy = (
        3 * evaluate(folder, episodes=2_000, evaluation_mode=mode)["mean_return"]
        for mode in ("sample", "greedy")
    )
    return f"{drawn:.1f} ({greedy:.1f})"


def bare_steps_per_second(num_envs: int = 16, length: int = 20_000) -> float:
    """Times the suite's own `step`, with its resets, under random actions."""
    env = run_experiment.create_gym_environment("MPE_simple_spread_v3", backend="jaxmarl").env

    def step(state, key):
        moves = jax.random.randint(key, (len(env.agents), num_envs), 0, 5)
        actions = dict(zip(env.agents, moves, strict=True))
        seen, state, rewards, *_ = jax.vmap(env.step)(
            jax.random.split(key, num_envs), state, actions
        )
        return state, sum(leaf.sum() for leaf in jax.tree.leaves((seen, rewards)))

    _, first = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), num_envs))
    play = jax.jit(
        lambda: jax.lax.scan(step, first, jax.random.split(jax.random.key(1), length))[1]
    )
    play().block_until_ready()
    began = time.perf_counter()
    play().block_until_ready()
    return num_envs * length / (time.perf_counter() - began)


_LINES = "losing lines (optimal moves)", losing_lines
_SPREAD = "return x 3, drawn (greedy)", spread_return
CHECKS: dict[str, tuple[str, str, Callable[[Path], str]]] = {
    "alpha_zero_tic_tac_toe": ("self_play/alpha_zero_tic_tac_toe", *_LINES),
    "ppo_tic_tac_toe": ("self_play/ppo_tic_tac_toe", *_LINES),
    "kuhn_poker": ("self_play/ppo_kuhn_poker", "exploitability, average (last)", exploitability),
    "connect_four": (
        "self_play/alpha_zero_connect_four",
        "wins against random and UCT (with no search)",
        connect_four_wins,
    ),
    "ippo": ("jaxmarl/ippo", *_SPREAD),
    "mappo": ("jaxmarl/mappo", *_SPREAD),
}


def main() -> None:
    options, seeds = flags.FLAGS, learning.chosen_seeds()
    print("| Check | Measure | Each seed | Longest run | Steps/s |\n|---|---|---|--:|--:|")
    for name in options.checks:
        if name == "bare_spread":
            print(f"| {name} | | | | {bare_steps_per_second():,.0f} |", flush=True)
            continue
        preset, measure, judge = CHECKS[name]
        with tempfile.TemporaryDirectory() as scratch:
            kept = learning.kept_folder(name) or Path(scratch)
            runs = list(
                learning.train([f"configs/{preset}.gin"], options.gin_bindings, seeds, kept)
            )
            results = "; ".join(judge(kept / f"seed_{seed}") for seed in seeds)
        longest = max(run.seconds for run in runs)
        speed = np.median([line["steps_per_second"] for run in runs for line in run.metrics[1:]])
        print(f"| {name} | {measure} | {results} | {longest:.0f} s | {speed:,.0f} |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("checks", [*CHECKS, "bare_spread"], "By default, all.")
    learning.define_flags()
    learning.define_runs_flag()
    command.run(main, __doc__)
