"""What every adapter tells of its environment, and of each finished episode."""

import collections
import inspect
import json
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, Space, Tuple

from agents import spaces
from agents.errors import InputError, shorten
from agents.multi_agent import game
from agents.settings import credentials, gin_internals

Spaces = tuple[Space[Any], Space[Any]]  # Of observations, and of actions.
# Arguments that differ among the instances of one task.
_OF_ONE_INSTANCE = ("render_mode", "seed", "port", "worker_id", "rank", "verbose")


class EnvironmentSpec(NamedTuple):
    """What an agent and the runner need to know about an environment.

    Attributes:
        others: For a player of a game, the other players' observation and action spaces.
        game_space: For a player of a game, the observation space of the whole.
        declared_spaces: The observation and action spaces without the mask of `action_masks()`,
            and with huge bounds as the environment wrote them. An agent may be built on those.
        wrapper_hiding_bounds: The name of one, such as ClipAction, that unbounds the actions.
        reward_scalers: The wrappers that scale the rewards by running statistics.
        identity: Its name and arguments, as far as they can be read off it, each as text.
        arguments: Those of its own class and its wrappers that `identity` lacks.
        notices: What else the user should know.
        refusals: Why nothing may train or be scored on it. A stored run may still be looked at.
        critic_only: Keys of the observation that an actor should not see.
        has_opponents: Whether it plays all of a game's seats but one itself.
        why_no_search: What rules out a `Simulator` of it, if anything does.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    stack_size: int
    time_limit: int | None
    takes_turns: bool = False
    others: Spaces | None = None
    game_space: Space[Any] | None = None
    declared_spaces: Spaces | None = None
    wrapper_hiding_bounds: str | None = None
    reward_scalers: tuple[str, ...] = ()
    identity: tuple[tuple[str, str], ...] = ()
    notices: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    critic_only: tuple[str, ...] = ()
    arguments: tuple[tuple[str, Any], ...] = ()
    is_zero_sum: bool = False
    has_opponents: bool = False
    why_no_search: str | None = "this is not a compiled game, such as Pgx's or a JaxGame"

    def of_player(self, name: str) -> "EnvironmentSpec":
        """Returns a game's spec with one player's spaces."""
        of_game: Any = self.observation_space
        actions: Any = self.action_space
        views, others = of_game[game.PLAYERS], [own for own in sorted(actions) if own != name]
        return self._replace(
            observation_space=views[name],
            action_space=actions[name],
            declared_spaces=None,
            others=(Tuple(views[own] for own in others), Tuple(actions[own] for own in others)),
            game_space=of_game,
        )

    def check_fit(self, wanted: Spaces, name: str) -> None:
        """Refuses an environment whose values an agent would misread, or actions misjudge."""
        own = self.observation_space, self.action_space
        is_declared = list(map(spaces.form, wanted)) == list(
            map(spaces.form, self.declared_spaces or own)
        )
        for role, given, known in zip(("observation", "action"), own, wanted, strict=True):
            if not is_declared and spaces.form(given) != spaces.form(known):
                raise InputError(
                    f"The {name}'s {role}_space is {given}, but the agent's is {known}. Bind an "
                    "environment with the same spaces."
                )
        if not fits_bounds(wanted[1], self.action_space):
            raise InputError(
                f"The {name}'s action_space is {self.action_space}, but the agent scales its "
                f"actions to {wanted[1]}. Give both the same bounds, with Gymnasium's "
                "RescaleAction if need be."
            )


def fits_bounds(known: Space[Any], space: Space[Any]) -> bool:
    """Returns whether actions that are scaled to `known` span the bounds that `space` has."""

    def of_leaf(own: Any, other: Any) -> bool:
        if not isinstance(other, Box):
            return True
        if not isinstance(own, Box):
            return False
        are_equal = np.isclose((own.low, own.high), (other.low, other.high), 1e-6, 0).all(0)
        return bool((are_equal | ~spaces.has_bounds(other)).all())

    return all(map(of_leaf, spaces.leaves(known), spaces.leaves(space)))


def check_bounds_kept(before: Space[Any], now: Space[Any]) -> None:
    is_alike = spaces.form(before) == spaces.form(now)
    if not (is_alike and fits_bounds(before, now) and fits_bounds(now, before)):
        raise InputError(
            f"The environment's action_space changed from {before} to {now}, but an agent's "
            "actions are scaled to fixed bounds. Keep one space, and scale or clip the actions "
            "inside the environment."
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
