"""Creates an environment of Gymnasium or another suite by its name."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

import gin
import gymnasium
from gymnasium.envs import registration

from agents.errors import InputError, suggest
from agents.settings import Natural, Range, checked, normalise
from runners.environments.compiled import gymnax_style
from runners.environments.compiled.adapter import NO_TIME_LIMIT
from runners.environments.compiled.gymnax_style import GymnaxEnvironment
from runners.environments.compiled.protocol import JaxEnvironment, JaxGame
from runners.environments.host import conventions
from runners.environments.host.adapter import Env
from runners.environments.host.wrappers import ResetWith
from runners.environments.suites import envpool
from runners.environments.suites.arguments import check_options
from runners.environments.suites.games import JaxMARL
from runners.environments.suites.grid_games import Craftax, XMiniGrid, make_pgx
from runners.environments.suites.jumanji import Jumanji
from runners.environments.suites.physics import Brax, Playground
from runners.gin_config import parsing
from runners.support import extras

Backend = Literal[
    "gymnasium",
    "gymnax",
    "brax",
    "playground",
    "pgx",
    "jaxmarl",
    "jumanji",
    "craftax",
    "xminigrid",
    "envpool",
]
_JAX_SUITES: dict[str, Callable[..., JaxEnvironment | JaxGame]] = {
    "brax": Brax,
    "playground": Playground,
    "pgx": make_pgx,
    "jaxmarl": JaxMARL,
    "jumanji": Jumanji,
    "craftax": Craftax,
    "xminigrid": XMiniGrid,
}
_Limit = Annotated[int, Range(lambda x: x >= 1 or x == -1, "of 1 or more, or -1 for no limit")]
_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}

# Wrappers that write files or open windows are left out, since a policy file may name any of these.
for _name in [
    "ClipAction",
    "ClipReward",
    "DtypeObservation",
    "FilterObservation",
    "FlattenObservation",
    "GrayscaleObservation",
    "MaxAndSkipObservation",
    "RescaleAction",
    "RescaleObservation",
    "ReshapeObservation",
    "ResizeObservation",
    "StickyAction",
    "TimeAwareObservation",
    "TimeLimit",
    "TransformReward",
    "AddRenderObservation",
]:
    gin.external_configurable(getattr(gymnasium.wrappers, _name), module="gymnasium.wrappers")


@gin.configurable
@checked
def create_gym_environment(
    environment_name: str | None = None,
    version: str | None = None,
    backend: Backend = "gymnasium",
    wrappers: tuple[Callable[..., Any], ...] = (),
    reset_options: Any = None,
    seed_range: tuple[Natural, ...] | None = None,
    reset_pool_period: Natural | None = None,
    **kwargs: Any,
) -> Any:
    """Creates an environment.

    Args:
        environment_name: The suite's own id, or 'module:Name-v0' to import the module first.
        version: A suffix such as 'v1', for a name that has none.
        backend: The suite. All but 'gymnasium' and 'envpool' run inside the compiled loop.
        wrappers: Called on the environment in order.
        reset_options: A dict that each `reset` of a Gymnasium environment gets as `options`.
        seed_range: As (low, high), keeps the seeds of those resets at low or more and below high.
        reset_pool_period: The steps after which a JAX suite's next first states are drawn anew. 0
            computes a reset at every step. By default, the suite's own.
        **kwargs: The environment's own arguments or parameters, and `max_episode_steps`.
    """
    if environment_name is None:
        check_options("create_gym_environment", kwargs, [])
        raise InputError(
            "No environment is chosen. Bind create_gym_environment.environment_name or "
            "create_atari_environment.game_name. To train, you can also give a preset with "
            "--gin_files."
        )
    if (limit := kwargs.get("max_episode_steps")) is not None:
        label = "create_gym_environment.max_episode_steps"
        kwargs["max_episode_steps"] = normalise(label, _Limit, limit)
    environment_name = with_version(environment_name, version)
    # Gymnasium would import whatever stands before a colon, so no colon reaches it.
    module, _, name = environment_name.rpartition(":")
    if module:
        parsing.import_module(module)
    if backend != "gymnasium":
        _refuse({"reset_options": reset_options, "seed_range": seed_range}, backend)
    if backend not in _JAX_SUITES:
        _refuse({"reset_pool_period": reset_pool_period}, backend)
    env: Any
    if backend == "gymnax":
        env, params = gymnax_style.make_gymnax(name, kwargs)
        return GymnaxEnvironment(functools.reduce(_wrap, wrappers, env), params)
    if backend == "gymnasium":
        env = _make(name, kwargs)
    elif backend == "envpool":
        env = envpool.make(name, kwargs)
    else:
        env = _make_jax(backend, name, kwargs, reset_pool_period)
    env = functools.reduce(_wrap, wrappers, env)
    if reset_options is None and seed_range is None:
        return env
    return ResetWith(env, reset_options, seed_range)


def with_version(name: str, version: str | None) -> str:
    return f"{name}-{version}" if version and not re.search(r"-v\d+$", name) else name


def _wrap(env: Any, wrapper: Callable[..., Any]) -> Any:
    try:
        return wrapper(env)
    except Exception as error:
        cure = (
            f"A wrapper in create_gym_environment.wrappers does not fit {env}. Remove it, or "
            "change the environment or its backend."
        )
        conventions.explain(error, cure)
        raise


def _make(name: str, kwargs: dict[str, Any]) -> Env:
    if name.startswith("ALE/") or "NoFrameskip" in name:
        extras.require("ale_py", "atari", name)
    elif name not in gymnasium.registry:
        # Importing ALE registers its older names too, such as Pong-v4.
        with contextlib.suppress(ModuleNotFoundError):
            __import__("ale_py")
    try:
        spec = registration._find_spec(name)
    except gymnasium.error.Error:
        cure = suggest(name, gymnasium.registry)
        if "MinAtar" in name:
            cure = "MinAtar needs create_gym_environment.backend = 'gymnax'."
        raise InputError(
            f"Gymnasium has no environment {name!r}. {cure}\n"
            "One that your own module registers is named 'your_module:Name-v0'."
        ) from None
    creator: Any = spec.entry_point
    try:
        if isinstance(creator, str):
            creator = registration.load_env_creator(creator)
        parameters = inspect.signature(creator).parameters
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            check_options(name, kwargs, parameters)
        # Gymnasium's passive checker warns of forms that the adapter accepts.
        return gymnasium.make(spec, disable_env_checker=True, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError):
        for package, extra in _EXTRAS.items():
            if str(spec.entry_point).startswith(package):
                raise extras.missing_extra(extra, name) from None
        raise
    except ImportError as error:
        if not getattr(creator, "__module__", "").startswith("gymnasium."):
            raise
        raise InputError(f"Gymnasium has retired {name}. Use a newer version. {error}") from None


def _make_jax(
    backend: str, name: str, options: dict[str, Any], pool_period: int | None
) -> JaxEnvironment | JaxGame:
    limit = options.pop("max_episode_steps", None)
    env = _JAX_SUITES[backend](name, **options)
    if limit is not None:
        env.max_episode_steps = limit if 0 < limit < NO_TIME_LIMIT else None
    if pool_period is not None:
        env.reset_pool_period = pool_period or None
    return env


def _refuse(settings: dict[str, Any], backend: str) -> None:
    if bound := [name for name, value in settings.items() if value is not None]:
        raise InputError(
            f"create_gym_environment.{bound[0]} is bound, but the backend {backend!r} has no use "
            "for it. Unbind it."
        )
