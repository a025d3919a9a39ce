"""A run as Python code sees it: inside a hook, or after `train` and `load_run`."""

import abc
import collections
import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agents import Agent, AgentState, InputError, Policy
from agents.settings import Size, normalise
from replay_memory.records import Tree
from replay_memory.ring import BufferState
from runners.core.loop import Loop
from runners.experiment import display, playing
from runners.run_spec import code
from runners.run_spec.settings import by_keyword
from runners.run_spec.spec import RunSpec
from runners.storage.logs import position
from runners.support import extras

_SAMPLE_STREAM = 5


class Run(abc.ABC):
    """One seed of one agent on one task.

    Attributes:
        base_dir: Its folder.
    """

    def __init__(self, base_dir: Path, importable: Collection[str] | None = None) -> None:
        """`importable` limits what its files may import, if they are not this process's own."""
        self.base_dir, self._importable = base_dir, importable
        self._samples = collections.Counter[int]()  # By step, so that a resume changes no draw.

    @property
    @abc.abstractmethod
    def spec(self) -> RunSpec: ...

    @property
    def seed(self) -> int:
        return int(self.spec.runner["seed"])

    @property
    def settings(self) -> dict[str, Any]:
        """Plain values, by names such as 'gamma', 'num_envs' and 'optimizer.learning_rate'."""
        return by_keyword(self.spec)

    @property
    def env_steps(self) -> int:
        return 0 if self.spec.dataset else self._clock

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
        n = normalise("n", Size, n)
        self._samples[self._clock] += 1
        entropy = [self.seed, _SAMPLE_STREAM, self._clock, self._samples[self._clock]]
        return self._sample(int(np.random.default_rng(entropy).integers(2**31)), n)

    def evaluate(self, episodes: int = 10, seed: int = 0) -> dict[str, Any]:
        """Plays the present policy on new episodes. Returns what `runners.evaluate` does."""
        with self.reopened() as reopened:
            return playing.play(reopened, episodes, seed, self.spec.runner["evaluation_mode"])

    def reopened(
        self, renders: bool = False
    ) -> contextlib.AbstractContextManager[playing.Reopened]:
        """Opens the present policy's environment, with what no policy file could hold of it."""
        spec = self.spec
        factory = spec.objects.get("create_environment_fn") if spec.has_unnamed_factory else None
        unstored = dataclasses.replace(spec.config, texts=spec.own_bindings, imports=())
        return playing.reopen(self.policy, (), (), renders, factory, unstored, self._importable)

    def plot(self, axes: Any = None, label: str | None = None) -> Any:
        """Returns a Matplotlib figure of the returns. Give another figure's axes to compare."""
        settings = self.settings
        return _plot(self.metrics, settings["environment"], label or settings["agent"], axes)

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

    def _sample(self, seed: int, size: int) -> Tree:
        loop, _, buffer_state = self._states()
        return loop.sample(buffer_state, seed, size)

    @property
    @abc.abstractmethod
    def _clock(self) -> int:
        """The environment steps or, in an offline run, the updates."""

    @abc.abstractmethod
    def _states(self) -> tuple[Loop, AgentState, BufferState]: ...


def _plot(metrics: list[dict[str, Any]], title: str, label: str, axes: Any = None) -> Any:
    """Draws the evaluation returns, and the training ones more faintly."""
    pyplot = extras.require("matplotlib.pyplot", "report", "Run.plot")
    if axes is None:
        figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
        if display.is_in_notebook():
            # A cell shows the figure that it returns, and would show an open one again.
            pyplot.close(figure)
    style: dict[str, Any] = {"marker": "o", "markersize": 3}
    for key, phase in (("eval_return", "evaluation"), ("train_return", "training")):
        if lines := [line for line in metrics if line.get(key) is not None]:
            steps, returns = list(map(position, lines)), [line[key] for line in lines]
            (curve,) = axes.plot(steps, returns, label=_as_text(f"{label}, {phase}"), **style)
            style = {"color": curve.get_color(), "alpha": 0.4, "linestyle": "--"}
    xlabel = "Updates" if metrics and not metrics[-1]["env_steps"] else "Environment steps"
    axes.set(title=_as_text(title), xlabel=xlabel, ylabel="Return")
    if axes.lines:
        axes.legend()
    return axes.figure


def _as_text(text: str) -> str:
    """Matplotlib reads dollar signs as the bounds of a formula."""
    return text.replace("$", r"\$")


class Hook:
    """Watches a run. Define any of these methods, and list it in `Runner.hooks`.

    A hook that only looks changes no bit of the run.
    """

    def on_start(self, run: Run) -> None:
        """Is called each time the run starts or resumes, before it trains."""

    def on_iteration(self, run: Run) -> None:
        """Is called after each evaluation. `run.metrics[-1]` is the line about to be written."""

    def on_end(self, run: Run) -> None:
        """Is called when the run has finished, has been stopped or has failed."""

    def _check_agent(self, agent: Agent) -> None:
        """Is called as the run is built, before anything is written."""

    def _on_saved(self, run: Run) -> None:
        """Is called once a checkpoint holds the iteration's line, with all that hooks logged."""


def check_hook(hook: Hook) -> None:
    """Refuses a method that looks like an event's, as other libraries name them, but is none."""
    members, events = code.members_of(type(hook)), [n for n in vars(Hook) if n.startswith("on_")]
    for name, member in [*members, *vars(hook).items()]:
        if name.lstrip("_").startswith("on_") and not hasattr(Hook, name) and callable(member):
            # It may be a helper, which another method calls by name or by its prefix.
            used = code.names_in(own for other, own in members if other != name)
            if not used & {name, "on_", "_on_"}:
                raise InputError(
                    f"{type(hook).__name__}.{name} would never be called. A hook's methods are "
                    f"{', '.join(events)}. To see each step, wrap the environment. If other code "
                    "calls it, give it a name that does not start with on_."
                )
