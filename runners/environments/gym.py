"""Creates a registered Gymnasium or gymnax environment by its name."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

import gin
import gymnasium
from gymnasium.envs import registration

from agents.errors import InputError, suggest
from agents.settings import Range, checked, normalise
from runners.environments.compiled.adapter import NO_TIME_LIMIT, JaxEnvironment
from runners.environments.host import conventions
from runners.environments.host.adapter import Env
from runners.gin_config import parsing
from runners.support import extras

_OWN_PARAMETERS = ("environment_name", "version", "backend", "wrappers", "max_episode_steps")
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
    backend: Literal["gymnasium", "gymnax"] = "gymnasium",
    wrappers: tuple[Callable[..., Any], ...] = (),
    **kwargs: Any,
) -> Env | JaxEnvironment:
    """Creates an environment.

    Args:
        environment_name: A registered id, or 'module:Name-v0' to import the module first.
        version: A suffix such as 'v1', for a name that has none.
        backend: 'gymnax' runs the environment inside the compiled loop.
        wrappers: Called on the environment in order.
        **kwargs: The environment's own arguments or gymnax parameters, and `max_episode_steps`.
    """
    if environment_name is None:
        _check_arguments("create_gym_environment", kwargs, [])
        raise InputError(
            "No environment is chosen. Give a preset with --gin_files, or bind "
            "create_gym_environment.environment_name or create_atari_environment.game_name."
        )
    if (limit := kwargs.get("max_episode_steps")) is not None:
        label = "create_gym_environment.max_episode_steps"
        kwargs["max_episode_steps"] = normalise(label, _Limit, limit)
    module, _, name = environment_name.rpartition(":")
    if module:
        parsing.import_module(module)
    if version and not re.search(r"-v\d+$", name):
        name = f"{name}-{version}"
    env, params = _make_gymnax(name, kwargs) if backend == "gymnax" else (_make(name, kwargs), None)
    for wrapper in wrappers:
        env = _wrap(env, wrapper)
    return JaxEnvironment(env, params) if backend == "gymnax" else env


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
            _check_arguments(name, kwargs, parameters)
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


def _make_gymnax(name: str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    # These take longer to import than JAX, and gymnax uses them only to draw.
    plotting = ["seaborn", "matplotlib.pyplot"]
    gymnax = extras.require("gymnax", "gymnax", "The compiled loop on gymnax", plotting)
    if name not in gymnax.registered_envs:
        cure = suggest(name, gymnax.registered_envs)
        if name in gymnasium.registry:
            cure = "It runs with create_gym_environment.backend = 'gymnasium'."
        raise InputError(f"gymnax has no environment {name!r}. {cure}")
    if name.startswith("MNIST"):
        raise InputError(
            f"{name} downloads its data, which a name alone must not cause. To allow that, return "
            f"gymnax.make({name!r}) from Runner.create_environment_fn."
        )
    if (limit := kwargs.pop("max_episode_steps", None)) is not None:
        kwargs["max_steps_in_episode"] = limit if 0 < limit < NO_TIME_LIMIT else NO_TIME_LIMIT
    env, params = gymnax.make(name)
    fields = [field.name for field in dataclasses.fields(params)]
    _check_arguments(name, kwargs, [*fields, *inspect.signature(type(env)).parameters])
    if arguments := {key: kwargs.pop(key) for key in list(kwargs) if key not in fields}:
        env, params = gymnax.make(name, **arguments)
    return env, dataclasses.replace(params, **kwargs)


def _check_arguments(owner: str, given: dict[str, Any], accepted: Iterable[str]) -> None:
    accepted = [*accepted, *_OWN_PARAMETERS]
    # A video asks every environment for pictures, and has other ways to get them.
    if "render_mode" not in accepted and given.get("render_mode") == "rgb_array":
        del given["render_mode"]
    for name in given:
        if name not in accepted:
            raise InputError(
                f"create_gym_environment.{name} is bound, but {owner} has no such argument. "
                f"{suggest(name, accepted)}"
            )
