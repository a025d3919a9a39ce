"""A run in its folder, which can be looked at and trained further."""

import dataclasses
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agents import Agent, AgentState, InputError, Policy, load_policy
from agents.errors import notice
from agents.policy import description, upgrade
from agents.settings import Count, inheritance, normalise
from replay_memory.ring import BufferState
from runners.core.loop import Loop
from runners.environments.factories import Factory
from runners.experiment import opening
from runners.experiment.building import from_python
from runners.experiment.offline_runner import OfflineRunner
from runners.experiment.parts import Experiment
from runners.experiment.python import arguments
from runners.experiment.run import Run
from runners.experiment.runner import Runner, TrainRunner
from runners.gin_config import parsing, python_values
from runners.gin_config.statements import Binding, selector_of
from runners.storage import folder
from runners.storage.checkpoints import CHECKPOINTS, Checkpoints
from runners.storage.logs import METRICS, read_lines
from runners.support.errors import Interrupted

_FACTORY = "create_environment_fn"


def load_run(
    base_dir: str | os.PathLike[str],
    environment: Factory | None = None,
    imports: Sequence[str] = (),
) -> Run:
    """Opens a run's folder, whether Python or a command trained it. It writes nothing.

    Args:
        base_dir: The folder.
        environment: The run's factory again, if gin cannot name it, as it cannot a lambda.
        imports: Modules of your own that the run needs. It imports no others.
    """
    for module in imports:
        parsing.import_module(module)
    path = folder.local(os.fspath(base_dir))
    if not (path / folder.RECORD).is_file() or not (path / folder.CONFIG).is_file():
        raise InputError(f"{path} is not a run's folder. Give one that has {folder.RECORD}.")
    left_out = {key.rpartition(".")[2] for key in python_values.left_out(_config_text(path))}
    fields = (folder.read_record(path) or {})["settings"]["runner"]["fields"]
    needs_factory = fields[_FACTORY] is not None and not fields[_FACTORY].startswith("@")
    if environment is not None:
        arguments.check_environment(environment)
    if needs_factory and not callable(environment):
        raise InputError(
            f"The run in {path} made its environment with a Python function that gin cannot name. "
            "Pass it again, as in load_run(folder, environment=lambda: MyEnvironment())."
        )
    for name in sorted(left_out & {"hooks", "callbacks"}):
        notice(f"gin cannot name this run's {name}, so it trains further without them.")
    return StoredRun(path, {_FACTORY: environment} if needs_factory else {})


class StoredRun(Run):
    """Each use that needs the environment builds a `Runner` from the folder's config.gin."""

    def __init__(self, base_dir: Path, objects: dict[str, Any]) -> None:
        """`objects` are the runner's arguments that stay Python's own, such as its hooks."""
        super().__init__(base_dir.absolute(), objects.get(_FACTORY))
        self._objects = objects
        self._loaded: tuple[Loop, AgentState, BufferState] | None = None
        self._policy: Policy | None = None
        self._record()

    @property
    def env_steps(self) -> int:
        return 0 if "dataset" in self._description else self._clock

    @property
    def _clock(self) -> int:
        """The environment steps or, in an offline run, the updates."""
        return int(checkpoint_header(self.base_dir).get("env_steps", 0))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_lines(self.base_dir / METRICS)

    @property
    def agent(self) -> Agent:
        record = self._record()
        described = record["settings"]["agent"]
        if record["format_version"] == 1:
            described = upgrade.described(described)
        with inheritance.isolated():
            agent: Agent = description.rebuild(described)
        return agent

    @property
    def policy(self) -> Policy:
        """The same object until `train` is called, so it keeps its hidden state between calls."""
        if self._policy is None:
            with inheritance.isolated():
                self._policy = load_policy(self.base_dir)
        return self._policy

    def train(self, steps: int | None = None) -> Run:
        steps = normalise("steps", Count | None, steps)
        self._loaded = self._policy = None
        with inheritance.isolated():
            runner = self._build()
            if steps is not None:
                runner = until(runner, self._clock + steps)
            run_until_ctrl_c(runner, lifts_stop=True)
        return self

    @property
    def _description(self) -> dict[str, Any]:
        return dict(self._record()["settings"])

    def _states(self) -> tuple[Loop, AgentState, BufferState]:
        if self._loaded is None:
            with inheritance.isolated():
                runner = self._build()
            # Hindsight may ask the environment for the rewards of a sample.
            if getattr(runner.driver.loop.buffer, "goals", None):
                self._open_runner = runner
            else:
                runner.close()
            loop, store = runner.driver.loop, Checkpoints(self.base_dir / CHECKPOINTS)
            template = dict(zip(("agent", "loop"), loop.shapes, strict=True))
            states = store.resume(lambda saved: store.restore(template, saved))
            self._loaded = loop, states["agent"], states["loop"].buffer_state
        return self._loaded

    def _record(self) -> dict[str, Any]:
        if (record := folder.read_record(self.base_dir)) is None:
            raise InputError(f"The run in {self.base_dir} has been moved or deleted.")
        return record

    def _build(self) -> Runner:
        with parsing.only_importing(""):
            return self._load_and_build()

    def _load_and_build(self) -> Runner:
        parsing.load([self.base_dir / folder.CONFIG], [], _quietly)
        # What gin could not express of the agent is in run.json.
        for key in python_values.left_out(_config_text(self.base_dir)):
            owner, _, name = key.rpartition(".")
            if key == "create_agent.agent_name":
                arguments.bind(selector_of(owner), {name: type(self.agent.unwrapped)})
            elif name in ("reward_signals", "cloning"):
                arguments.bind(selector_of(owner), {name: getattr(self.agent, name)})
            elif "Runner" not in owner and hasattr(agent := self.agent.unwrapped, name):
                selector = str(from_python.configurable_selector(type(agent)))
                arguments.bind(selector, {name: getattr(agent, name)})
        cls = Runner if self._description["runner"]["fields"]["evaluates"] else TrainRunner
        cls = OfflineRunner if "dataset" in self._description else cls
        runner: Runner = cls(self.base_dir, **self._objects)
        return runner


def checkpoint_header(base_dir: Path) -> dict[str, Any]:
    """Returns that of the newest whole checkpoint, or nothing if the run has none."""
    store = Checkpoints(base_dir / CHECKPOINTS)
    return store.resume(lambda saved: saved.header) if store.files() else {}


def until(runner: Runner, env_steps: int) -> Runner:
    """Returns the runner with as many iterations as take its run to `env_steps`."""
    experiment = runner.as_experiment()
    progress = checkpoint_header(experiment.folder).get("progress", {})
    left = max(env_steps - progress.get("iteration_start", 0), 0)
    iterations = progress.get("iteration", 0) + -(-left // experiment.iteration_steps)
    return runner.with_settings(num_iterations=iterations)


def run_until_ctrl_c(runner: Runner, **fields: Any) -> None:
    """Ctrl-C saves and returns. `fields` are the `Experiment`'s."""
    experiment: Experiment = dataclasses.replace(runner.as_experiment(), **fields)
    try:
        with opening.opened(experiment) as training:
            if training is not None:
                training.run()
    except Interrupted as stop:
        if stop.signal_number != signal.SIGINT:
            raise
        print(f"{stop} run.train() goes on.", flush=True)
    finally:
        runner.close()


def _config_text(base_dir: Path) -> str:
    return (base_dir / folder.CONFIG).read_text(encoding="utf-8-sig", errors="replace")


def _quietly(bindings: list[Binding]) -> list[Binding]:
    return [binding._replace(is_quiet=True) for binding in bindings]
