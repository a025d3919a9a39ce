"""Gymnasium environments that step in other processes."""

import contextlib
import pickle
import signal
import traceback
from collections.abc import Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from agents.errors import InputError
from runners.environments import petting_zoo
from runners.environments.compiled.protocol import JaxEnvironment
from runners.environments.host import adapter, inspection, worker_config
from runners.environments.host.adapter import HostEnvironment, SeparateEnvironments
from runners.environments.host.goals import GoalMethods
from runners.environments.spec import EnvironmentSpec, Spaces
from runners.support.children import Answer, Child
from runners.support.errors import Aborted, RunError
from runners.support.signals import stop_signals


class Worker:
    """Stands for the first environment of another process, which starts to open it at once."""

    spec: EnvironmentSpec

    def __init__(self, config: worker_config.WorkerConfig) -> None:
        self._child = Child(_set_up)
        self.send("open", config)

    def wait_until_open(self) -> None:
        self.spec, calls = self.receive()
        self.observation_space, self.action_space = self.spec[:2]
        worker_config.record(calls)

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


class WorkerEnvironments(SeparateEnvironments):
    """Workers step at the same time, and each steps its share of the environments in turn."""

    def __init__(
        self,
        workers: Sequence[Worker],
        shares: Sequence[range],
        max_steps: int | None,
        wanted: Spaces,
    ) -> None:
        self._shares = list(zip(workers, shares, strict=True))
        self.num_envs = shares[-1].stop
        for worker, share in self._shares:
            worker.send("fill", len(share), max_steps, wanted)
        for worker in workers:
            worker.receive()

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
        for worker, share in self._shares:
            worker.send("call", method, [arguments[env] for env in share])
        return [result for worker, _ in self._shares for result in worker.receive()]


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

    def __init__(self, closing: contextlib.ExitStack) -> None:
        self._closing = closing
        self._opened, self._envs = adapter.Opened(), list[adapter.Env]()

    def open(
        self, config: worker_config.WorkerConfig
    ) -> tuple[EnvironmentSpec, list[worker_config.Call]]:
        self._config = config
        calls, env = self._open_another(), self._envs[0]
        return inspection.with_seed_checked(env, inspection.read_spec(env)), calls

    def fill(self, count: int, max_steps: int | None, wanted: Spaces) -> None:
        while len(self._envs) < count:
            self._open_another()
        members = [HostEnvironment(env, max_steps, wanted) for env in self._envs]
        self.call = SeparateEnvironments(members).call

    def find_goal_methods(self) -> list[str]:
        methods = GoalMethods(self._envs[0])
        self.call_goal_method = methods.call
        return methods.names

    def _open_another(self) -> list[worker_config.Call]:
        env, calls = worker_config.build_environment(self._config)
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
