"""Gymnasium environments that each step in a process of their own."""

import functools
import multiprocessing
import signal
from collections.abc import Callable, Sequence
from typing import Any

import gin
import gymnasium
from gymnasium.spaces import Discrete

from runners.environments.host import Env, HostEnvironment, HostEnvironments


class WorkerEnvironments(HostEnvironments):
    """Gymnasium's vector environment runs the processes and relays their exceptions."""

    def __init__(self, factory: Callable[[], Env], num_envs: int, max_steps: int | None) -> None:
        self.num_envs = num_envs
        recipe = (factory, max_steps, gin.config_str(), gin.current_scope())
        # Forking a process that runs JAX can deadlock.
        self._vector = gymnasium.vector.AsyncVectorEnv(
            [functools.partial(_Worker, index, *recipe) for index in range(num_envs)],
            shared_memory=False,
            context="spawn",
        )
        self.call("open", [()] * num_envs)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Sequence[Any]:
        return self._vector.call("dispatch", method, arguments)

    def close(self) -> None:
        self._vector.close(terminate=False)


class _Worker(Env):
    """Opens its environment on request, because the vector also builds one in the main process."""

    observation_space = action_space = Discrete(1)

    def __init__(
        self,
        index: int,
        factory: Callable[[], Env],
        max_steps: int | None,
        config: str,
        scope: list[str],
    ) -> None:
        self._index, self._recipe = index, (factory, max_steps, config, scope)
        self._member: HostEnvironment | None = None

    def dispatch(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Any:
        if method != "open":
            return getattr(self._member, method)(*arguments[self._index])
        assert multiprocessing.parent_process() is not None
        # A signal to the whole group must leave the workers alive for the final save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        factory, max_steps, config, scope = self._recipe
        gin.parse_config(config, skip_unknown=True)
        with gin.config_scope(scope):
            self._member = HostEnvironment(factory(), max_steps)
        return None

    def close(self) -> None:
        if self._member is not None:
            self._member.env.close()
