"""What every adapter tells of its environment, and of each finished episode."""

import collections
import inspect
import json
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium.spaces import Space

from agents import spaces
from agents.errors import InputError, shorten
from agents.settings import credentials, gin_internals

Spaces = tuple[Space[Any], Space[Any]]  # Of observations, and of actions.
# Arguments that differ among the instances of one task.
_OF_ONE_INSTANCE = ("render_mode", "seed", "port", "worker_id", "rank", "verbose")


class StatefulWrapper(NamedTuple):
    name: str
    changes_observations: bool


class EnvironmentSpec(NamedTuple):
    """What an agent and the runner need to know about an environment.

    Attributes:
        others: For a player of a game, the other players' observation and action spaces.
        declared_spaces: The observation and action spaces without the mask of `action_masks()`,
            and with huge bounds as the environment wrote them. An agent may be built on those.
        wrapper_hiding_bounds: The name of one, such as ClipAction, that unbounds the actions.
        wrappers_with_statistics: Those whose state no checkpoint holds.
        identity: Its name and arguments, as far as they can be read off it, each as text.
        arguments: Those of its own class and its wrappers that `identity` lacks.
        notices: What else the user should know.
        critic_only: Keys of the observation that an actor should not see.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    stack_size: int
    time_limit: int | None
    takes_turns: bool = False
    others: Spaces | None = None
    declared_spaces: Spaces | None = None
    wrapper_hiding_bounds: str | None = None
    wrappers_with_statistics: tuple[StatefulWrapper, ...] = ()
    identity: tuple[tuple[str, str], ...] = ()
    notices: tuple[str, ...] = ()
    critic_only: tuple[str, ...] = ()
    arguments: tuple[tuple[str, Any], ...] = ()

    def check_fit(self, wanted: Spaces, name: str) -> None:
        """Refuses an environment whose values differ in form from those that an agent knows."""
        own = self.observation_space, self.action_space
        if list(map(spaces.form, wanted)) == list(map(spaces.form, self.declared_spaces or own)):
            return
        for role, given, known in zip(("observation", "action"), own, wanted, strict=True):
            if spaces.form(given) != spaces.form(known):
                raise InputError(
                    f"The {name}'s {role}_space is {given}, but the agent's is {known}. Bind an "
                    "environment with the same spaces."
                )


def identity_of(name: str, arguments: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """An argument that is no plain data counts by its type, since its text may hold an address."""

    def as_text(value: Any) -> str:
        try:
            return shorten(json.dumps(value, default=lambda array: array.tolist(), sort_keys=True))
        except (AttributeError, TypeError, ValueError):
            return type(value).__name__

    public = credentials.removed_from(dict(arguments))
    own = {key: as_text(value) for key, value in public.items() if key != "render_mode"}
    return ("name", name), *((f"argument {key}", text) for key, text in own.items())


def constructor_arguments(made: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the plain values that an object keeps under its constructor's parameters' names.

    Defaults are left out, and so are lists and dicts, which may be its state.
    """
    # Gymnasium's wrappers keep their arguments apart, and a subclass may pass on its `**kwargs`.
    found, attributes = {}, getattr(made, "__dict__", {}) | getattr(made, "_saved_kwargs", {})
    constructors = (vars(base).get("__init__") for base in type(made).__mro__)
    signatures = (inspect.signature(own) for own in constructors if inspect.isfunction(own))
    parameters = collections.ChainMap(*(dict(own.parameters) for own in signatures))
    for name, parameter in parameters.items():
        value = attributes.get(name, attributes.get(f"_{name}"))
        is_plain = isinstance(value, numbers.Real | str | tuple) and gin_internals.is_literal(value)
        if is_plain and name not in _OF_ONE_INSTANCE and repr(value) != repr(parameter.default):
            found[prefix + name] = value
    return found


class Episode(NamedTuple):
    """A finished episode. `step` is the run's step count when it ended."""

    step: int
    env: int
    total_reward: float
    length: int
    info: dict[str, float]
