"""Trains PPO and SAC on the 1-D goal and memory tasks, and prints a Markdown table.

A run passes if its last five training episodes average more than 0.9, of about 1.02 at best.
Tasks, budgets and settings follow the tests of Unity ML-Agents, but for the two with a comment.

    python -m benchmarks.goal_tasks --agents=ppo --tasks=memory
"""

import statistics
from typing import NamedTuple

from absl import flags

from benchmarks import learning
from runners.support import command

PASS_MARK = 0.9

BASE = {
    "ppo": [
        "Adam.learning_rate = 5e-3",
        "PPOAgent.rollout_length = 64",
        "PPOAgent.minibatch_size = 16",
        "PPOAgent.num_epochs = 3",
        "PPOAgent.entropy_coefficient = 5e-3",
    ],
    "sac": [
        "Adam.learning_rate = 5e-3",
        "MLP.hidden_sizes = (16,)",
        "MLP.activation = 'swish'",
        "ReplayBuffer.batch_size = 8",
        "ReplayBuffer.replay_capacity = 5_000",
        "SACAgent.tau = 0.01",
        "SACAgent.initial_temperature = 0.01",
    ],
}


def _ppo(rate: float, batch: int, rollout: int) -> list[str]:
    return [
        f"Adam.learning_rate = {rate}",
        f"PPOAgent.minibatch_size = {batch}",
        f"PPOAgent.rollout_length = {rollout}",
    ]


def _sac(rate: float, batch: int, warm_up: int, capacity: int = 5_000) -> list[str]:
    return [
        f"Adam.learning_rate = {rate}",
        f"ReplayBuffer.batch_size = {batch}",
        f"SACAgent.min_replay_history = {warm_up}",
        f"ReplayBuffer.replay_capacity = {capacity}",
    ]


_PPO_LAYERS = ["MLP.hidden_sizes = (32,)", "MLP.activation = 'swish'"]
_PPO_MEMORY = ["PPOAgent.memory_size = 8", "PPOAgent.sequence_length = 64"]
_SAC_MEMORY = ["SACAgent.memory_size = 8", "SACAgent.update_period = 2", *_sac(3e-4, 256, 1_000)]


class Task(NamedTuple):
    """`actions` lists (continuous, discrete) pairs. An agent has its steps and its bindings."""

    actions: list[tuple[int, int]]
    step_size: float
    ppo: tuple[int, list[str]]
    sac: tuple[int, list[str]]


_SINGLE = [(1, 0), (0, 1)]
_MEMORY = Task(_SINGLE, 0.2, (6_000, _PPO_MEMORY + _ppo(1e-3, 64, 128)), (4_000, _SAC_MEMORY))
TASKS = {
    "simple": Task(_SINGLE, 0.2, (3_000, []), (1_000, [])),
    "two_axes": Task(
        [(2, 0), (0, 2)], 0.8, (10_000, _ppo(5e-3, 64, 640)), (3_000, _sac(5e-3, 8, 2_000))
    ),
    "hybrid": Task(
        [(1, 1), (2, 2), (1, 2), (2, 1)],
        0.8,
        # Three epochs on ten rollouts are too few for four actions.
        (10_000, [*_ppo(1e-3, 64, 1_024), "PPOAgent.num_epochs = 10"]),
        # From a low temperature, some runs settle on a wrong wall before the critics know better.
        (4_000, [*_sac(5e-3, 256, 0, 50_000), "SACAgent.initial_temperature = 1.0"]),
    ),
    "image": Task(_SINGLE, 0.2, (3_000, _ppo(3e-4, 16, 64)), (1_000, _sac(3e-4, 16, 100))),
    "memory": _MEMORY,
    "memory_control": _MEMORY,
}


def bindings(agent: str, name: str, actions: tuple[int, int]) -> list[str]:
    """The task 'memory_control' is 'memory' for the same agent without its recurrent cell."""
    task = TASKS[name]
    steps, own = getattr(task, agent)
    arguments = {
        "environment_name": "Memory1D-v0" if name.startswith("memory") else "Goal1D-v0",
        "continuous": actions[0],
        "discrete": actions[1],
        "step_size": task.step_size,
        "image": name == "image",
    }
    return [
        f"create_agent.agent_name = {agent!r}",
        "create_runner.schedule = 'continuous_train'",
        "Runner.num_iterations = 1",
        f"Runner.training_steps = {steps}",
        *(f"create_gym_environment.{key} = {value!r}" for key, value in arguments.items()),
        *BASE[agent],
        # On images, PPO's heads read the convolutional network directly.
        *(_PPO_LAYERS if agent == "ppo" and name != "image" else ()),
        *own,
        *([f"{agent.upper()}Agent.recurrent = 'lstm'"] if name == "memory" else []),
    ]


def score(run: learning.Run, episodes: int = 5) -> float:
    returns = [episode["return"] for episode in run.episodes[-episodes:]]
    return statistics.mean(returns) if returns else float("nan")


def main() -> None:
    options = flags.FLAGS
    print("| Agent | Task | Actions | Passed | Each seed | Last 50, median |")
    print("|---|---|---|--:|---|--:|")
    for agent in options.agents:
        for name in options.tasks:
            for actions in TASKS[name].actions:
                own = [*bindings(agent, name, actions), *options.gin_bindings]
                runs = list(learning.train([], own, learning.chosen_seeds()))
                scores = [score(run) for run in runs]
                print(
                    f"| {agent} | {name} | {actions} | {sum(s > PASS_MARK for s in scores)} "
                    f"| {', '.join(f'{s:.2f}' for s in scores)} "
                    f"| {statistics.median(score(run, 50) for run in runs):.2f} |",
                    flush=True,
                )


if __name__ == "__main__":
    flags.DEFINE_list("agents", list(BASE), "Any of ppo, sac.")
    flags.DEFINE_list("tasks", list(TASKS), f"Any of {', '.join(TASKS)}.")
    learning.define_flags()
    command.run(main, __doc__)
