"""Records experts, imitates them, and tries the sparse tasks. Prints a Markdown table.

A check named *_control is the same agent without the feature. Datasets go to a temporary folder.

    python -m benchmarks.imitation --checks=gail_cartpole,rnd_corridor --seeds=5
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from absl import flags

from benchmarks import goal_tasks, learning
from runners import record, run_experiment
from runners.formats import minari_files
from runners.formats.recordings import Trajectory
from runners.support import command

_COMPILED = "create_gym_environment.backend = 'gymnax'"


class Check(NamedTuple):
    files: list[str]
    bindings: list[str]
    read: Callable[[learning.Run], float] = lambda run: run.ending


def _preset(name: str, *bindings: str) -> Check:
    return Check([f"configs/imitation/{name}.gin"], list(bindings))


def _goal(agent: str, actions: tuple[int, int]) -> Check:
    own = [
        "Runner.training_steps = 500",
        "create_agent.reward_signals = [@GAIL()]",
        "create_agent.cloning = @Cloning()",
        "Cloning.steps = 1_000",
        f"Demonstrations.source = 'goal/expert{actions[0]}-v0'",
    ]
    return Check([], [*goal_tasks.bindings(agent, "simple", actions), *own], goal_tasks.score)


CHECKS = {
    **{
        f"goal_{agent}_{kind}": _goal(agent, actions)
        for agent in ("ppo", "sac")
        for kind, actions in (("continuous", (1, 0)), ("discrete", (0, 1)))
    },
    "cloning_cartpole": _preset("cloning_cartpole", _COMPILED),
    "gail_cartpole": _preset("gail_cartpole", _COMPILED),
    "gail_left": _preset("gail_cartpole", _COMPILED, "Demonstrations.source = 'cartpole/left-v0'"),
    "curiosity_corridor": _preset("curiosity_corridor"),
    "rnd_corridor": _preset("rnd_corridor"),
    "corridor_control": _preset("rnd_corridor", "create_agent.reward_signals = None"),
    "curriculum_darts": _preset("curriculum_darts"),
    "darts_control": _preset("curriculum_darts", "environment_parameters.tolerance = 0.1"),
}


def record_script(dataset_id: str, env: Any, policy: Callable[[Any], Any], episodes: int) -> None:
    """Writes the episodes of a policy that is a plain function of the observation."""

    def play(seed: int) -> Trajectory:
        observations, actions, rewards, is_over = [env.reset(seed=seed)[0]], [], [], False
        while not is_over:
            actions.append(policy(observations[-1]))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward)
            is_over = terminated or truncated
        return Trajectory(*map(np.array, (observations, actions, rewards)), terminated)

    spaces = env.observation_space, env.action_space
    folder = minari_files.root() / dataset_id
    minari_files.write(folder, dataset_id, *spaces, map(play, range(episodes)))


def record_experts(folder: Path, trains_one: bool) -> None:
    for reals, policy in enumerate([lambda g: int(g[0] > 0), lambda g: g]):
        env = gymnasium.make("Goal1D-v0", continuous=reals, discrete=1 - reals)
        record_script(f"goal/expert{reals}-v0", env, policy, episodes=20)
    record_script("cartpole/left-v0", gymnasium.make("CartPole-v1"), lambda _: 0, episodes=10)
    if trains_one:
        run_experiment.load_gin_configs(["configs/classic/ppo_cartpole.gin"], [_COMPILED])
        with contextlib.redirect_stdout(io.StringIO()):
            run_experiment.create_runner(folder / "expert").run_experiment()
        _, returns = record.record(folder / "expert", "cartpole/expert-v0", episodes=10)
        print(f"The recorded CartPole expert's mean return is {np.mean(returns):.1f}.\n")


def main() -> None:
    options = flags.FLAGS
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        record_experts(Path(folder), any(name.endswith("cartpole") for name in options.checks))
        print("| Check | Each seed | Longest run |\n|---|---|--:|")
        for name in options.checks:
            files, bindings, read = CHECKS[name]
            bindings = [*bindings, *options.gin_bindings]
            runs = list(learning.train(files, bindings, learning.chosen_seeds()))
            for run in runs * options.curves:
                print(f"{name}:", *(f"{score:.4g}" for score in run.curve))
            results = ", ".join(f"{read(run):.4g}" for run in runs)
            print(f"| {name} | {results} | {max(run.seconds for run in runs):.0f} s |", flush=True)


if __name__ == "__main__":
    flags.DEFINE_list("checks", list(CHECKS), "By default, all.")
    learning.define_flags()
    command.run(main, __doc__)
