"""A run in its folder, which can be looked at and trained further."""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import signal
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agents import Agent, AgentState, InputError, Policy, load_policy
from agents.errors import notice
from agents.policy import description, tensor_file
from agents.policy.loading import params_from
from agents.policy.policy import POLICY_FILE, create_policy
from agents.policy.tensor_file import Contents
from agents.settings import Count, gin_internals, normalise
from replay_memory.ring import BufferState
from runners.core.loop import Loop
from runners.environments.factories import Factory
from runners.experiment import display, trainer
from runners.experiment.building.build import build
from runners.experiment.experiment import Experiment
from runners.experiment.python import arguments
from runners.experiment.run import Run
from runners.gin_config import frozen, parsing
from runners.run_spec.spec import RunSpec
from runners.storage import folder, logs, records
from runners.storage.checkpoints import CHECKPOINTS, Checkpoints
from runners.support.errors import Interrupted, OutOfTime

_FACTORY = "create_environment_fn"


def load_run(
    base_dir: str | os.PathLike[str],
    environment: Factory | None = None,
    imports: Sequence[str] = (),
    credentials: Mapping[str, Any] | None = None,
) -> Run:
    """Opens a run's folder, whether Python or a command trained it. It writes nothing.

    Args:
        base_dir: The folder.
        environment: The run's factory again, if gin cannot name it, as it cannot a lambda.
        imports: Modules of your own that the run needs. It imports no others.
        credentials: Those that no file of the run holds, by their gin names.
    """
    path = folder.local(os.fspath(base_dir))
    if not (path / folder.RECORD).is_file():
        raise InputError(f"{path} is not a run's folder. Give one that has {folder.RECORD}.")
    parsing.import_all(imports)
    spec = _read_spec(path)
    if environment is not None:
        arguments.check_environment(environment)
    if spec.has_unnamed_factory and not callable(environment):
        raise InputError(
            f"The run in {path} made its environment with a Python function that gin cannot name. "
            "Pass it again, as in load_run(folder, environment=lambda: MyEnvironment())."
        )
    if environment is not None and not spec.has_unnamed_factory:
        raise InputError(
            f"The run in {path} names its own environment, so leave out `environment`. To play its "
            "policy in another, use runners.evaluate with gin_bindings."
        )
    if unknown := sorted(set(credentials or ()) - set(spec.config.left_out)):
        raise InputError(
            f"The run in {path} lacks no credential {unknown[0]!r}. See its config.gin."
        )
    for name in ("hooks", "callbacks"):
        if spec.runner[name] and not any(
            key.endswith(f"Runner.{name}") for key in spec.config.texts
        ):
            notice(f"gin cannot name this run's {name}, so it trains further without them.")
    for key, kind in spec.config.left_out.items():
        if kind == frozen.CREDENTIAL and key not in (credentials or ()):
            notice(f"this run's files lack {key}. If it is needed, pass it in `credentials`.")
    secrets = {key: repr(value) for key, value in (credentials or {}).items()}
    config = dataclasses.replace(spec.config, secrets=secrets)
    objects = {_FACTORY: environment} if environment else {}
    return StoredRun(path, dataclasses.replace(spec, config=config, objects=objects), importable=())


class StoredRun(Run):
    """All that it shows is of the folder's newest checkpoint, whoever saved that."""

    def __init__(
        self,
        base_dir: Path,
        spec: RunSpec,
        importable: Collection[str] | None = None,
        agent: Agent | None = None,
    ) -> None:
        """`spec` and `agent` may hold what no file does, such as hooks and credentials."""
        super().__init__(base_dir.absolute(), importable)
        self._given, self._given_agent = spec, agent
        self._moment: _Moment | None = None

    @property
    def spec(self) -> RunSpec:
        return self._now().spec

    @property
    def _clock(self) -> int:
        saved = self._now().checkpoint
        return int(saved.header["env_steps"]) if saved else 0

    @property
    def metrics(self) -> list[dict[str, Any]]:
        saved, path = self._now().checkpoint, self.base_dir / logs.METRICS
        own = saved and tensor_file.section(saved.arrays, "logs/metrics")
        return logs.read_lines(path, own)

    @property
    def agent(self) -> Agent:
        return self._agent()

    @property
    def policy(self) -> Policy:
        """The same object until the run moves on, so it keeps its hidden state between calls."""
        now = self._now()
        if now.policy is None:
            with gin_internals.using():
                has_file = (self.base_dir / POLICY_FILE).exists()
                now.policy = load_policy(self.base_dir) if has_file or not now.checkpoint else None
            # A kill can leave the file an iteration ahead of the checkpoint.
            if saved := now.checkpoint:
                agent = now.policy.agent if now.policy else self.agent.unwrapped
                arrays = tensor_file.section(saved.arrays, "state/agent/params")
                params = params_from(saved._replace(arrays=arrays), agent, "The saved parameters")
                origin = now.policy.origin if now.policy else {}
                origin |= {"env_steps": self.env_steps, "environment": now.spec.policy_environment}
                now.policy = create_policy(agent, params, origin)
        assert now.policy is not None
        return now.policy

    def train(self, steps: int | None = None) -> Run:
        steps = normalise("steps", Count | None, steps)
        with self._built() as experiment:
            if steps is not None:
                experiment = until(experiment, self._clock + steps)
            self._moment = None
            run_until_ctrl_c(dataclasses.replace(experiment, lifts_stop=True))
        return self

    def _states(self) -> tuple[Loop, AgentState, BufferState]:
        now = self._now()
        if now.states is None:
            with contextlib.ExitStack() as opened:
                experiment = opened.enter_context(self._built(trains=False))
                if experiment.spec.dataset != now.spec.dataset:
                    raise InputError(f"The dataset of {self.base_dir} has changed. Restore it.")
                loop = experiment.driver.loop
                # Hindsight may ask the environment for the rewards of a sample.
                if getattr(loop.buffer, "goals", None):
                    weakref.finalize(now, opened.pop_all().close)
            store = Checkpoints(self.base_dir / CHECKPOINTS)
            template = dict(zip(("agent", "loop"), loop.shapes, strict=True))
            states = store.resume(functools.partial(store.restore, template))
            now.states = loop, states["agent"], states["loop"].buffer_state
        return now.states

    def _agent(self, functions: Mapping[str, Callable[..., Any]] | None = None) -> Agent:
        if self._given_agent and self.spec.agent == self._given.agent:
            return self._given_agent
        described = copy.deepcopy(self.spec.agent)
        for key, text in self.spec.config.secrets.items():
            *_, owner, name = re.split("[./]", key)
            for part in description.objects_in(described):
                if part["class"] == owner:
                    part["fields"][name] = frozen.parse(text)
        with gin_internals.using():
            agent: Agent = description.rebuild(described, functions)
        return agent

    def _now(self) -> "_Moment":
        store = Checkpoints(self.base_dir / CHECKPOINTS)
        files = [self.base_dir / folder.RECORD, *store.files()[-1:]]
        stamp = [(file, file.stat().st_mtime_ns) for file in files if file.exists()]
        if self._moment is None or self._moment.stamp != stamp:
            stored, given = _read_spec(self.base_dir), self._given
            # An old record gains facts when its run goes on.
            made = [
                (s.environment, s.made_by_factory, s.factory_arguments) for s in (stored, given)
            ]
            if _identity(stored) != _identity(given) or (given.is_resolved and made[0] != made[1]):
                raise InputError(f"{self.base_dir} now holds another run. Open it with load_run.")
            config = dataclasses.replace(stored.config, secrets=given.config.secrets)
            spec = dataclasses.replace(stored, config=config, objects=given.objects)
            self._moment = _Moment(stamp, spec, newest_checkpoint(self.base_dir))
        return self._moment

    @contextlib.contextmanager
    def _built(self, trains: bool = True) -> Iterator[Experiment]:
        """The agent is the recorded one, so it need not be one that gin can name."""
        spec = self.spec
        objects = {
            **spec.objects,
            "create_agent_fn": lambda _: self._agent(_hindsight_functions(spec)),
        }
        with parsing.only_importing(self._importable):
            experiment = build(
                dataclasses.replace(spec, objects=objects), self.base_dir, trains=trains
            )
        with contextlib.closing(experiment):
            yield experiment


@dataclasses.dataclass(eq=False)
class _Moment:
    """What a folder held when its files had these times. The last two are loaded on demand."""

    stamp: list[tuple[Path, int]]
    spec: RunSpec
    checkpoint: Contents | None
    policy: Policy | None = None
    states: tuple[Loop, AgentState, BufferState] | None = None


def newest_checkpoint(base_dir: Path) -> Contents | None:
    store = Checkpoints(base_dir / CHECKPOINTS)
    return store.resume(lambda saved: saved) if store.files() else None


def until(experiment: Experiment, env_steps: int) -> Experiment:
    """Returns the experiment with as many iterations as take its run to `env_steps`."""
    saved = newest_checkpoint(experiment.folder)
    progress = saved.header["progress"] if saved else {}
    left = max(env_steps - progress.get("iteration_start", 0), 0)
    iterations = progress.get("iteration", 0) + -(-left // experiment.iteration_steps)
    return experiment.with_length(num_iterations=iterations)


def run_until_ctrl_c(experiment: Experiment) -> None:
    """Ctrl-C and a time limit save. A notebook then still gets its run, and a script stops."""
    try:
        trainer.train([experiment])
    except Interrupted as stop:
        is_asked_for = isinstance(stop, OutOfTime) or stop.signal_number == signal.SIGINT
        if not (is_asked_for and display.is_in_notebook()):
            raise
        print(f"{stop} run.train() goes on.", flush=True)


def _read_spec(path: Path) -> RunSpec:
    if not (path / folder.RECORD).is_file() or (record := records.read(path)) is None:
        raise InputError(f"The run in {path} has been moved or deleted.")
    return record.spec


def _identity(spec: RunSpec) -> object:
    """No resume changes these."""
    return spec.runner["seed"], spec.agent["class"], spec.runner[_FACTORY], spec.dataset


def _hindsight_functions(spec: RunSpec) -> dict[str, Callable[..., Any]]:
    """A description has only their names. Call it under the run's gin config."""
    texts = (
        text for key, text in spec.config.texts.items() if re.search(r"Hindsight\.\w+_fn$", key)
    )
    functions = (copy.deepcopy(frozen.for_gin(frozen.parse(text))) for text in texts)
    return {getattr(own, "__name__", type(own).__name__): own for own in functions if own}
