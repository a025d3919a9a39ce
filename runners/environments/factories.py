"""Opens a run's environments from its factory, in this process or in workers."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gin
import gymnasium
import jax

from agents.errors import InputError, notice
from agents.policy import tensor_file
from replay_memory.records import NO_INFO, InfoShapes
from runners.environments import petting_zoo
from runners.environments.atari import create_atari_environment
from runners.environments.compiled.adapter import CompiledEnvironment
from runners.environments.compiled.game_adapter import GameEnvironment
from runners.environments.compiled.gymnax_style import GymnaxEnvironment
from runners.environments.compiled.protocol import JaxEnvironment, JaxGame
from runners.environments.games import create_game
from runners.environments.gym import create_gym_environment
from runners.environments.host import (
    adapter,
    conventions,
    info_survey,
    inspection,
    reward_aids,
    spawning,
    workers,
)
from runners.environments.host.adapter import HostEnvironment, SeparateEnvironments
from runners.environments.host.protocol import HostEnvironments
from runners.environments.host.vector import VectorEnvironments
from runners.environments.host.vector_view import Vector
from runners.environments.host.workers import Worker, WorkerEnvironments
from runners.environments.spec import EnvironmentSpec, Spaces
from runners.environments.step_info import InfoReader, describe_absence
from runners.environments.suites import envpool
from runners.support import hosts, machine

Environment = adapter.Env | CompiledEnvironment | Worker
Factory = Callable[..., Any]


_CHOOSERS: list[tuple[Factory, str]] = [
    (create_atari_environment, "game_name"),
    (create_game, "game_name"),
    (petting_zoo.create_pettingzoo_environment, "environment_name"),
]
# Each host environment has its own arrays in a checkpoint, and each worker its own copy of JAX.
MOST_HOST_ENVIRONMENTS, MOST_WORKERS = 65_536, 1_024


def default_factory() -> Factory:
    """Returns the first factory that has a name bound, and otherwise Gymnasium's."""
    return _chosen() or create_gym_environment


def is_chosen() -> bool:
    of_gymnasium = gin.get_bindings(create_gym_environment, resolve_references=False)
    return bool(_chosen() or of_gymnasium.get("environment_name"))


def _chosen() -> Factory | None:
    return next((own for own, name in _CHOOSERS if gin.get_bindings(own).get(name)), None)


def adapt(env: Any) -> Environment:
    """Accepts a Gymnasium, vector, PettingZoo or JAX environment, or gymnax's with parameters."""
    env = petting_zoo.adapt(env)
    if isinstance(env, JaxEnvironment):
        return CompiledEnvironment(env)
    if isinstance(env, JaxGame):
        return GameEnvironment(env)
    if isinstance(env, tuple) and len(env) == 2:
        return GymnaxEnvironment(*env)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return Vector(envpool.EnvPool(env) if envpool.is_pool(env) else env)
    if callable(getattr(env, "observation_space", None)) and not isinstance(env, type):
        return GymnaxEnvironment(env)
    if not (isinstance(env, CompiledEnvironment | Worker) or inspection.is_environment(env)):
        raise InputError(
            f"{env!r} is not an environment. Runner.create_environment_fn must return a "
            "gymnasium.Env with an observation_space and an action_space, or a JaxEnvironment."
        )
    return env


def build(factory: Factory) -> Environment:
    with spawning.in_place_of_forking():
        return adapt(conventions.build(factory))


def inspect(env: Environment) -> EnvironmentSpec:
    """Returns the spec with all that further trials of the environment show."""
    if isinstance(env, GymnaxEnvironment) and _has_running_moments(env):
        refusal = (
            f"The state of {type(env.env).__name__} has a running mean, var and count. No policy "
            "file would hold them, and logged returns would be scaled ones. Remove the wrapper, "
            "and bind the agent's normalize_observations or normalize_rewards."
        )
        return env.spec._replace(refusals=(refusal,))
    if isinstance(env, CompiledEnvironment | Worker):
        return env.spec
    return inspection.with_seed_checked(env, inspection.read_spec(env))


def _has_running_moments(env: GymnaxEnvironment) -> bool:
    """Only an environment that resets itself can carry them from one episode to the next."""
    start = jax.eval_shape(lambda: env.reset(jax.random.key(0)))
    paths = tensor_file.flatten(start.episode.env)
    return {"mean", "var", "count"} <= {path.rpartition("/")[2] for path in paths}


def read_spec(env: Environment) -> EnvironmentSpec:
    return env.spec if isinstance(env, CompiledEnvironment | Worker) else inspection.read_spec(env)


def find_info_shapes(env: Environment, keys: Sequence[str], are_needed: bool) -> InfoShapes:
    """Unless they `are_needed`, keys that the environment lacks are left out with a notice."""
    if not keys:
        return {}
    survey = (
        env.survey_info(keys)
        if isinstance(env, CompiledEnvironment | Worker)
        else info_survey.survey(env, keys)
    )
    for key in survey.missing:
        if not are_needed:
            notice(f"the evaluation environment gives no info[{key!r}], so that has no sum there.")
        elif isinstance(env, CompiledEnvironment):
            raise InputError(describe_absence(key, survey.seen, "the environment's steps"))
        else:
            raise InputError(
                describe_absence(key, survey.seen, "any step that was tried with random actions")
                + " If only rare steps have it, make the others give 0.0."
            )
    return survey.found


class EnvironmentBuilder:
    """Opens a run's environments, each under the gin scope of the moment, and closes them all.

    Unless it `refuses`, it also opens one that is unfit to train on, for a stored run's sake.
    """

    def __init__(
        self,
        factory: Factory,
        workers: bool = False,
        envs_per_worker: int = 1,
        refuses: bool = True,
    ) -> None:
        self._refuses, self._lost_wrappers = refuses, tuple[str, ...]()
        self.bypasses_reward_aids = False
        self._factory, self._workers, self._envs_per_worker = factory, workers, envs_per_worker
        self._opened, self._specs = adapter.Opened(), dict[int, EnvironmentSpec]()
        self._closing = contextlib.ExitStack()

    def check_count(self, num_envs: int) -> None:
        if self._workers and num_envs > MOST_WORKERS * self._envs_per_worker:
            raise InputError(
                f"Runner.num_envs = {num_envs:,} needs more worker processes than the limit of "
                f"{MOST_WORKERS:,}. Lower it, or raise Runner.envs_per_worker."
            )

    def require_wrappers_of(self, origin: Mapping[str, Any]) -> None:
        """Refuses environments that lack one whose state an earlier release's policy needs."""
        self._lost_wrappers = tuple(origin.get("unsaved_wrappers", ()))

    def open(self) -> Environment:
        """Opens the first environment of a driver, and inspects it."""
        beside_others = self._beside_others() if self._opened else contextlib.nullcontext()
        with beside_others, hosts.of_new_runs().seeming_alone():
            (env,) = self._open(1)
            spec = self._specs[id(env)] = inspect(env)
        self._refuse(spec)
        if self.bypasses_reward_aids:
            reward_aids.bypass(env)
        for name in self._lost_wrappers:
            if name not in inspection.names_of_layers(env):
                raise InputError(
                    f"This policy learnt behind the wrapper {name}, which this environment lacks, "
                    "so it would see other inputs than it learnt on. If that wrapper had running "
                    "statistics, they were not saved: train again without it, with the agent's "
                    "normalize_observations. Otherwise put it back."
                )
        return env

    def spec_of(self, env: Environment) -> EnvironmentSpec:
        """`env` came from `open`."""
        return self._specs[id(env)]

    def count_for(self, first: Environment, wanted: int) -> int:
        """Returns how many environments a loop on `first` has, since a vector has its own size."""
        if isinstance(first, Vector) and wanted <= MOST_HOST_ENVIRONMENTS:
            return first.fit(wanted)
        return wanted

    def host_environments(
        self,
        first: Environment,
        count: int,
        max_steps: int | None,
        wanted: Spaces,
        info_shapes: InfoShapes = NO_INFO,
    ) -> HostEnvironments:
        """`first` came from `open`, and the others are opened here. `wanted` are the agent's."""
        assert not isinstance(first, CompiledEnvironment)
        if count > MOST_HOST_ENVIRONMENTS:
            raise InputError(
                f"Runner.num_envs = {count:,} is above the limit of {MOST_HOST_ENVIRONMENTS:,} for "
                "environments on the host. Lower it, or use a JAX environment."
            )
        options = max_steps, wanted, InfoReader(info_shapes) if info_shapes else None
        if isinstance(first, Vector):
            return VectorEnvironments(first, *options)
        if isinstance(first, Worker):
            # Only these are known to get on with each other in one process.
            share = -(-count // machine.usable_cores()) if first.is_gymnasiums else 1
            size = max(self._envs_per_worker, share)
            shares = [range(start, min(start + size, count)) for start in range(0, count, size)]
            takes_part = share > 1 and len(shares) > 1
            with self._beside_others():
                others = self._open(len(shares) - 1 - takes_part)
                for worker in others:
                    self._refuse(worker.spec)
                if takes_part:
                    others.append(workers.OwnShare([self._open_one(False) for _ in shares[-1]]))
                return WorkerEnvironments([first, *others], shares, *options)
        members = [HostEnvironment(first, *options)]
        # A simulator may only connect when it is reset, which the adapter does.
        with self._beside_others():
            for env in self._open(count - 1):
                if self._refuses:
                    inspection.check_beside(first, env)
                members.append(HostEnvironment(env, *options))
        return SeparateEnvironments(members)

    def close(self) -> None:
        self._closing.close()

    def _refuse(self, spec: EnvironmentSpec) -> None:
        if self._refuses and spec.refusals:
            raise InputError(spec.refusals[0])

    def _open(self, count: int) -> list[Any]:
        envs = [self._open_one(self._workers) for _ in range(count)]
        for env in envs:
            if isinstance(env, Worker):
                env.wait_until_open()
        return envs

    def _open_one(self, in_worker: bool) -> Any:
        if in_worker:
            env: Environment = Worker(workers.config_for(self._factory))
        else:
            env = build(self._factory)
        # A JAX environment holds no state, so one can serve twice.
        if not isinstance(env, CompiledEnvironment):
            self._opened.add(env)
            self._closing.callback(adapter.close, env)
        return env

    @contextlib.contextmanager
    def _beside_others(self) -> Iterator[None]:
        """The factory has worked once, so its failure now is likely the simulator's limit."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            # Gin appends its call stack to the first line.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "in a worker" if self._workers else f"{frame.filename}, line {frame.lineno}"
            apart = "envs_per_worker = 1" if self._workers else "worker_processes = True"
            is_apart = self._workers and self._envs_per_worker == 1
            per_process = "" if is_apart else f" If it allows one a process, bind Runner.{apart}."
            raise InputError(
                f"The environment opened once, but another instance of it failed with\n"
                f"  {cause} ({where})\n"
                "If the simulator allows only one, use TrainRunner (create_runner.schedule = "
                "'continuous_train') with Runner.num_envs = 1." + per_process
            ) from error
