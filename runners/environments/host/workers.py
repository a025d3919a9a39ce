"""Gymnasium environments that step in other processes, under this one's gin config.

The run's folder and its policy files record those bindings, as if the factory had run here.
"""

import contextlib
import dataclasses
import importlib
import operator
import pickle
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gin
import gymnasium
import jax
import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from agents.errors import InputError
from agents.settings import gin_internals, inheritance
from replay_memory.records import Tree
from runners.core.time_step import TimeStep
from runners.environments import petting_zoo
from runners.environments.compiled.protocol import JaxEnvironment
from runners.environments.curricula import Upcoming, Values
from runners.environments.host import adapter, conventions, info_survey, inspection, wrappers
from runners.environments.host.adapter import HostEnvironment, SeparateEnvironments
from runners.environments.host.goals import GoalMethods
from runners.environments.spec import EnvironmentSpec, Episode, Spaces
from runners.environments.step_info import InfoReader, InfoSurvey
from runners.gin_config import bindings, frozen, parsing
from runners.support.children import Answer, Child
from runners.support.errors import Aborted, RunError
from runners.support.signals import stop_signals

_CURE = "Define it at the top level of a module, or bind Runner.worker_processes = False."


class WorkerConfig(NamedTuple):
    gin_config: frozen.FrozenConfig
    scope: list[str]
    factory: bytes | str  # A pickle, or a gin reference.
    importable: list[str] | None
    registered: dict[str, bytes]  # Pickles of Gymnasium's specs, by id.


class Call(NamedTuple):
    """A configurable that the factory called, with its arguments as gin values."""

    module: str
    scope: str
    selector: str
    arguments: dict[str, str]


def config_for(factory: Callable[[], Any]) -> WorkerConfig:
    # The worker has imported less than this process, even of what is built in.
    own = gin_internals.find_configurable(factory)
    modules = bindings.modules_of(
        {**gin_internals.BINDINGS, **({("", own.selector): {}} if own else {})}
    )
    config = frozen.freeze()
    imports = (*config.imports, *sorted(modules & sys.modules.keys()))
    config = dataclasses.replace(config, imports=imports, objects={})
    try:
        sent = bindings.reference_to(factory) or cloudpickle.dumps(factory)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"Runner.create_environment_fn cannot be sent to a worker process ({error}). {_CURE}"
        ) from None
    allowed = parsing.importable.get()
    importable = None if allowed is None else [*allowed, *sys.modules]
    return WorkerConfig(config, gin.current_scope(), sent, importable, _registered())


def _registered() -> dict[str, bytes]:
    """A notebook, or a script under its guard, registers ids that a new process would lack."""
    found = {}
    for name, spec in gymnasium.registry.items():
        with contextlib.suppress(TypeError, pickle.PicklingError):
            found[name] = cloudpickle.dumps(spec)
    return found


def build_environment(config: WorkerConfig) -> tuple[Any, list[Call]]:
    """Calls the factory, in the worker."""
    # What a notebook defines is unknown here. That matters only if the factory is among it.
    config.gin_config.bind(skips_unknown=True)
    for name in config.registered.keys() - gymnasium.registry.keys():
        with contextlib.suppress(ImportError, AttributeError):
            gymnasium.registry[name] = pickle.loads(config.registered[name])
    # A package registers its ids again once it is imported here.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    if isinstance(config.factory, bytes):
        factory = pickle.loads(config.factory)
    elif gin_internals.CONFIGURABLES.matching_selectors(config.factory[1:]):
        factory = gin.get_configurable(config.factory[1:])
    else:
        raise InputError(f"A worker process cannot import {config.factory}. {_CURE}")
    with (
        parsing.only_importing(config.importable),
        gin.config_scope(config.scope),
        inheritance.recording() as called,
    ):
        env = conventions.build(factory)
    return env, [
        _describe(target) for target in called if target in gin_internals.OPERATIVE_BINDINGS
    ]


def record_calls(calls: list[Call]) -> None:
    """Enters a worker's calls in this process's operative config."""
    for module, scope, selector, arguments in calls:
        importlib.import_module(module)
        if selector not in gin_internals.CONFIGURABLES:
            continue
        for name, value in inheritance.look_up(selector, scope.split("/")).items():
            if not gin_internals.is_literal(value):
                raise InputError(
                    f"{bindings.short_name((scope, selector))}.{name} is bound to a Python object, "
                    "which a worker process cannot see. Bind a literal or an @reference."
                )
        values = {name: frozen.for_gin(frozen.parse(text)) for name, text in arguments.items()}
        gin_internals.OPERATIVE_BINDINGS.setdefault((scope, selector), {}).update(values)


def _describe(target: gin_internals.Target) -> Call:
    scope, selector = target
    arguments = {
        name: repr(value)
        for name, value in gin_internals.OPERATIVE_BINDINGS[target].items()
        if gin_internals.is_literal(value)
    }
    module = gin_internals.CONFIGURABLES[selector].wrapped.__module__
    # A worker imports the user's script under another name.
    module, selector = (name.replace("__mp_main__", "__main__") for name in (module, selector))
    return Call(module, scope, selector, arguments)


class Worker:
    """Stands for the first environment of another process, which starts to open it at once."""

    spec: EnvironmentSpec

    def __init__(self, config: WorkerConfig) -> None:
        # An environment or a script that uses JAX must not claim the learner's device.
        self._child = Child(_set_up, {"JAX_PLATFORMS": "cpu"})
        self.send("open", config)

    def wait_until_open(self) -> None:
        self.spec, calls, self.is_gymnasiums = self.receive()
        self.observation_space, self.action_space = self.spec[:2]
        record_calls(calls)

    def survey_info(self, keys: Sequence[str]) -> InfoSurvey:
        self.send("survey_info", keys)
        found: InfoSurvey = self.receive()
        return found

    def send(self, method: str, *arguments: Any) -> None:
        self._child.send((method, arguments))

    def receive(self) -> Any:
        try:
            result, error = self._child.receive()
        except EOFError:
            self.close()
            raise RunError(
                "An environment's worker process ended with exit code "
                f"{self._child.process.exitcode}. Its simulator crashed or ended the process, or "
                "your script starts the run outside `if __name__ == '__main__':`."
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._child.close()


class OwnShare:
    """Stands for a worker in this process, which would otherwise only wait. It must come last."""

    def __init__(self, envs: Sequence[adapter.Env]) -> None:
        self._server = _Server(contextlib.ExitStack(), envs)
        self.is_gymnasiums = all(map(wrappers.is_gymnasiums, envs))

    def send(self, method: str, *arguments: Any) -> None:
        self._result = getattr(self._server, method)(*arguments)

    def receive(self) -> Any:
        return self._result


class WorkerEnvironments(SeparateEnvironments):
    """Workers step at the same time, and each steps its share of the environments in turn."""

    def __init__(
        self,
        workers: Sequence[Worker | OwnShare],
        shares: Sequence[range],
        max_steps: int | None,
        wanted: Spaces,
        info_reader: InfoReader | None,
    ) -> None:
        self._shares = list(zip(workers, shares, strict=True))
        self.num_envs, self._sent_dtypes = shares[-1].stop, list[Any]()
        self.is_gymnasiums = all(worker.is_gymnasiums for worker in workers)
        for worker, share in self._shares:
            worker.send("fill", len(share), max_steps, wanted, info_reader)
        for worker in workers:
            worker.receive()

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
        for worker, share in self._shares:
            worker.send("call", method, [arguments[env] for env in share])
        return [result for worker, _ in self._shares for result in worker.receive()]

    def step_into(
        self, result: TimeStep, actions: Tree, upcoming: Upcoming = None, cut: bool = False
    ) -> list[Episode]:
        """Arrays travel as bytes, which are far quicker to pickle."""
        given, wanted = jax.tree.leaves(actions), jax.tree.leaves(result)
        if (dtypes := [leaf.dtype for leaf in given]) != self._sent_dtypes:
            self._sent_dtypes = dtypes
            for worker, share in self._shares:
                own = operator.itemgetter(slice(share.start, share.stop))
                worker.send("expect", *jax.tree.map(own, (result, actions)))
            for worker, _ in self._shares:
                worker.receive()
        for worker, share in self._shares:
            rows = slice(share.start, share.stop)
            values = upcoming()[rows] if upcoming else ()
            worker.send("step", [leaf[rows].tobytes() for leaf in given], values, cut)
        episodes = []
        for worker, share in self._shares:
            parts, ended = worker.receive()
            _fill([leaf[share.start : share.stop] for leaf in wanted], parts)
            episodes += [episode._replace(env=share[episode.env]) for episode in ended]
        return episodes


def _fill(arrays: Sequence[NDArray[Any]], parts: Sequence[bytes]) -> None:
    for array, part in zip(arrays, parts, strict=True):
        if part:
            array.data.cast("B")[:] = part


class WorkerGoalMethods:
    """The `GoalMethods` of a worker's first environment."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        worker.send("find_goal_methods")
        self.names: list[str] = worker.receive()

    def call(self, *arguments: Any) -> Any:
        self._worker.send("call_goal_method", *arguments)
        return self._worker.receive()


class _Server:
    """The worker's side."""

    def __init__(self, closing: contextlib.ExitStack, envs: Sequence[adapter.Env] = ()) -> None:
        self._closing, self._opened, self._envs = closing, adapter.Opened(), list(envs)

    def open(self, config: WorkerConfig) -> tuple[EnvironmentSpec, list[Call], bool]:
        # Starting this process ran the top level of the user's script, which may load a config.
        gin_internals.store().clear()
        self._config = config
        calls, env = self._open_another(), self._envs[0]
        spec = inspection.with_seed_checked(env, inspection.read_spec(env))
        return spec, calls, wrappers.is_gymnasiums(env)

    def survey_info(self, keys: Sequence[str]) -> InfoSurvey:
        return info_survey.survey(self._envs[0], keys)

    def fill(
        self, count: int, max_steps: int | None, wanted: Spaces, info_reader: InfoReader | None
    ) -> None:
        while len(self._envs) < count:
            self._open_another()
            inspection.check_beside(self._envs[0], self._envs[-1])
        members = [HostEnvironment(env, max_steps, wanted, info_reader) for env in self._envs]
        self._members = SeparateEnvironments(members)
        self.call = self._members.call

    def expect(self, result: TimeStep, actions: Tree) -> None:
        """Takes arrays like those of each step, to write into."""
        self._arrays = jax.tree.map(np.array, (result, actions))
        self._result_leaves, self._action_leaves = map(jax.tree.leaves, self._arrays)

    def step(
        self, actions: Sequence[bytes], values: Sequence[Values], cut: bool
    ) -> tuple[list[bytes], list[Episode]]:
        _fill(self._action_leaves, actions)
        upcoming = (lambda: values) if values else None
        episodes = self._members.step_into(self._arrays[0], self._arrays[1], upcoming, cut)
        return [leaf.tobytes() for leaf in self._result_leaves], episodes

    def find_goal_methods(self) -> list[str]:
        methods = GoalMethods(self._envs[0])
        self.call_goal_method = methods.call
        return methods.names

    def _open_another(self) -> list[Call]:
        env, calls = build_environment(self._config)
        env = petting_zoo.adapt(env)
        if isinstance(env, VectorEnv):
            raise InputError(
                "Runner.worker_processes steps single environments, but the factory returns a "
                "vector, which has its own way to step them together. Set it to False."
            )
        if isinstance(env, JaxEnvironment) or not inspection.is_environment(env):
            raise InputError(
                f"Runner.worker_processes needs a gymnasium.Env, not {type(env).__name__}. "
                "A JAX environment steps inside the compiled loop: raise Runner.num_envs alone."
            )
        self._opened.add(env)
        self._envs.append(env)
        self._closing.callback(adapter.close, env)
        return calls


def _set_up(closing: contextlib.ExitStack) -> Answer:
    # A signal to the whole group must leave the workers alive for the final save. Unlike SIG_IGN,
    # a handler is not inherited by a simulator's own processes.
    for number in stop_signals():
        signal.signal(number, lambda *_: None)
    server = _Server(closing)

    def answer(request: tuple[str, tuple[Any, ...]]) -> tuple[Any, BaseException | None]:
        method, arguments = request
        try:
            return getattr(server, method)(*arguments), None
        except Aborted:
            raise
        except BaseException as error:
            return None, _portable(error)

    return answer


def _portable(error: BaseException) -> BaseException:
    """Returns an exception that survives the pipe, with its traceback as a note."""
    if isinstance(error, InputError):
        return InputError(error.message)
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip())
    return copy
