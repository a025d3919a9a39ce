"""A run as Python code sees it: inside a hook, or after `train` and `load_run`."""

import abc
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agents import Agent, AgentState, InputError, Policy
from agents.settings import Size, normalise
from replay_memory.records import Tree
from replay_memory.ring import BufferState
from runners.core.loop import Loop
from runners.environments.factories import Factory
from runners.experiment import playing, plotting
from runners.experiment.building import descriptions

_SAMPLE_STREAM = 5


class Run(abc.ABC):
    """One seed of one agent on one task.

    Attributes:
        base_dir: Its folder.
    """

    def __init__(self, base_dir: Path, factory: Factory | None) -> None:
        """`factory` makes the environment, if gin cannot name it."""
        self.base_dir, self.factory = base_dir, factory
        self._samples = 0

    @property
    def seed(self) -> int:
        return int(self._description["runner"]["fields"]["seed"])

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values, by names such as 'gamma', 'num_envs' and 'optimizer.learning_rate'."""
        return descriptions.flat_settings(self._description)

    @property
    @abc.abstractmethod
    def env_steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""

    @property
    @abc.abstractmethod
    def agent(self) -> Agent: ...

    @property
    @abc.abstractmethod
    def policy(self) -> Policy: ...

    @property
    def state(self) -> AgentState:
        """A copy of the parameters, targets and optimizer state, which training leaves alone."""
        _, agent_state, _ = self._states()
        copied: AgentState = jax.tree.map(jax.numpy.copy, agent_state)
        return copied

    def sample(self, n: int) -> Tree:
        """Returns `Transitions` from the replay, or `Step`s from the latest rollout."""
        n, (loop, _, buffer_state) = normalise("n", Size, n), self._states()
        self._samples += 1
        entropy = [self.seed, _SAMPLE_STREAM, self.env_steps, self._samples]
        key = jax.random.key(int(np.random.default_rng(entropy).integers(2**31)))
        batch = loop.agent.memory.sample(
            loop.agent, loop.buffer, loop.readable(buffer_state), key, n
        )
        return jax.tree.map(np.array, batch)

    def evaluate(self, episodes: int = 10, seed: int = 0) -> dict[str, Any]:
        """Plays the present policy on new episodes. Returns what `runners.evaluate` does."""
        mode = self.settings.get("evaluation_mode", "greedy")
        return playing.play(self.policy, episodes, seed, mode=mode, factory=self.factory)

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Returns a Matplotlib figure of the returns. Give another figure's axes to compare."""
        settings = self.settings
        return plotting.plot(
            self.metrics, settings["environment"], label or settings["agent"], axes
        )

    def train(self, steps: int | None = None) -> "Run":
        """Goes on for `steps` more, in whole iterations, or without them to the planned end."""
        raise InputError("A hook cannot call run.train, since its run is training already.")

    def log(self, name: str, value: float) -> None:
        """Adds a number to this iteration's line. It is for hooks."""
        raise InputError("Only a hook can call run.log, from on_start or on_iteration.")

    def stop(self) -> None:
        """Ends the run after this iteration. It is for hooks."""
        raise InputError("Only a hook can call run.stop. This run is not training.")

    def __repr__(self) -> str:
        settings, last = self.settings, (self.metrics or [{}])[-1]
        scores = [key for key in ("eval_return", "train_return") if last.get(key) is not None]
        score = f", {scores[0]} {last[scores[0]]:.2f}" if scores else ""
        is_offline = "dataset" in settings
        length = (
            f"{last.get('updates', 0):,} updates" if is_offline else f"{self.env_steps:,} steps"
        )
        return (
            f"<Run of {settings['agent']} on {settings['environment']}: seed {self.seed}, "
            f"{length}{score}, in {self.base_dir}>"
        )

    @property
    @abc.abstractmethod
    def _description(self) -> dict[str, Any]:
        """The `settings` of run.json."""

    @abc.abstractmethod
    def _states(self) -> tuple[Loop, AgentState, BufferState]: ...
