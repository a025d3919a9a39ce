"""The suites of games with several players: Pgx's and JaxMARL's."""

import contextlib
import inspect
import io
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from agents.errors import InputError
from agents.settings import normalise
from agents.spaces import MASK
from replay_memory.records import Tree
from runners.environments.compiled.protocol import JaxGame, StepResult, as_gymnasium
from runners.environments.suites.arguments import check_name, check_options, parameters_of
from runners.support import extras

_PGX_WITH_OPEN_STATE = (
    *("animal_shogi", "backgammon", "chess", "connect_four", "gardner_chess", "go_9x9"),
    *("go_19x19", "hex", "othello", "shogi", "tic_tac_toe"),
)
_WORLD_STATE = "world_state"
_NOT_SUPPORTED = {
    **dict.fromkeys(
        ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"),
        "the suite has deprecated its Brax tasks. The backend 'brax' has their bodies",
    ),
    **dict.fromkeys(
        ("storm", "storm_2p", "storm_np"),
        "its steps are no dicts by player. Adapt it as a JaxGame of your own",
    ),
}


class PgxState(NamedTuple):
    pgx: Any
    first: jax.Array  # Pgx's number for the player who began.


class PgxGame(JaxGame):
    """Pgx's board and card games (Koyamada et al. 2023). Pgx draws who begins: that is player_0.

    `with_seat` adds the key 'seat' to each observation. Kuhn poker's own does not tell who began.
    """

    takes_turns = True

    def __init__(self, name: str, env: Any, with_seat: bool = False) -> None:
        self.name, self.env = name, env
        self._with_seat = normalise("create_gym_environment.with_seat", bool, with_seat)
        self.has_hidden_information = name not in _PGX_WITH_OPEN_STATE
        self.is_zero_sum = env.num_players == 2
        self._players = [f"player_{seat}" for seat in range(env.num_players)]
        first = jax.eval_shape(env.init, jax.random.key(0))
        (num_actions,) = first.legal_action_mask.shape
        parts = {"observation": _space_like(first.observation), MASK: MultiBinary(num_actions)}
        parts |= {"seat": Discrete(env.num_players)} if with_seat else {}
        self.observation_spaces = dict.fromkeys(self._players, Dict(parts))
        self.action_spaces = dict.fromkeys(self._players, Discrete(num_actions))

    def reset(self, key: jax.Array) -> tuple[Tree, PgxState]:
        start = self.env.init(key)
        state = PgxState(start, start.current_player)
        return self._observe(state), state

    def step(self, key: jax.Array, state: PgxState, action: Tree) -> StepResult:
        state = state._replace(pgx=(after := self.env.step(state.pgx, action, key)))
        rewards = dict(zip(self._players, after.rewards[self._numbers(state)], strict=True))
        return self._observe(state), state, rewards, after.terminated, after.truncated, {}

    def current_player(self, state: PgxState) -> jax.Array:
        return jnp.asarray((state.pgx.current_player - state.first) % len(self._players))

    def _numbers(self, state: PgxState) -> jax.Array:
        return (state.first + jnp.arange(len(self._players), dtype=jnp.int32)) % len(self._players)

    def _observe(self, state: PgxState) -> Tree:
        """A time limit bootstraps from the view of a player who is not to move, too."""
        return {
            name: {
                "observation": self.env._observe(state.pgx, number),
                MASK: state.pgx.legal_action_mask,
                **({"seat": seat} if self._with_seat else {}),
            }
            for seat, (name, number) in enumerate(
                zip(self._players, self._numbers(state), strict=True)
            )
        }


class JaxMARLState(NamedTuple):
    env: Any
    steps: jax.Array
    world_state: jax.Array | None


class JaxMARL(JaxGame):
    """Rutherford et al. 2024. Its one `done` is a truncation once the game's steps have run out.

    A player that is out stays in the game until that ends, since it still shares the rewards.
    """

    def __init__(self, name: str, **options: Any) -> None:
        suite = _load_jaxmarl()
        check_name("JaxMARL", name, suite.registered_envs)
        if reason := _NOT_SUPPORTED.get(name):
            raise InputError(f"JaxMARL's {name} is not supported, since {reason}.")
        self.name, self.env = name, _make(suite, name, options)
        # In the switch riddle, the number of days is one of the rules.
        self._limit = None if name == "switch_riddle" else getattr(self.env, "max_steps", None)
        self.action_spaces = {id_: _action_space(self.env, id_) for id_ in self.env.agents}
        # The suite's own spaces of observations do not always match them.
        seen, state = jax.eval_shape(self.reset, jax.random.key(0))
        self.observation_spaces = {id_: _space_like(own) for id_, own in seen.items()}
        self.state_space = None if state.world_state is None else _space_like(state.world_state)

    def reset(self, key: jax.Array) -> tuple[Tree, JaxMARLState]:
        seen, own = self.env.reset(key)
        state = JaxMARLState(own, jnp.zeros((), jnp.int32), seen.get(_WORLD_STATE))
        return self._with_masks(seen, own), state

    def step(self, key: jax.Array, state: JaxMARLState, actions: Tree) -> StepResult:
        # The suite's `step` would start the next episode, and lose this one's last observation.
        seen, own, rewards, dones, info = self.env.step_env(key, state.env, actions)
        state = JaxMARLState(own, state.steps + 1, seen.get(_WORLD_STATE))
        done = jnp.asarray(dones["__all__"], bool)
        is_late = jnp.asarray(self._limit is not None and state.steps >= self._limit)
        return self._with_masks(seen, own), state, rewards, done & ~is_late, done & is_late, info

    def global_state(self, state: JaxMARLState) -> Tree:
        return state.world_state

    def _with_masks(self, seen: Tree, state: Any) -> Tree:
        env, masks = self.env, None
        if all(isinstance(space, Discrete) for space in self.action_spaces.values()):
            with contextlib.suppress(NotImplementedError):
                masks = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
        if masks is None:
            return {id_: seen[id_] for id_ in env.agents}
        return {id_: {"observation": seen[id_], MASK: masks[id_] > 0} for id_ in env.agents}


def _load_jaxmarl() -> Any:
    """As it loads, it sets both streams back to the process's own, and prints."""
    streams = {name: getattr(sys, name) for name in ("stdout", "__stdout__", "stderr")}
    vars(sys).update(stdout=io.StringIO(), __stdout__=io.StringIO())
    try:
        return extras.require("jaxmarl", "jaxmarl", "JaxMARL", ["matplotlib.pyplot"])
    finally:
        vars(sys).update(streams)


def _make(suite: Any, name: str, options: dict[str, Any]) -> Any:
    """Some games pass their arguments on to a parent, or drop those that they do not know."""
    try:
        env = suite.make(name)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"JaxMARL cannot make {name}: {error}") from None
    inner = getattr(env, "_env", env)
    classes = [cls for own in (env, inner) for cls in type(own).__mro__]
    constructors = (vars(cls).get("__init__") for cls in classes)
    known = [n for own in filter(inspect.isfunction, constructors) for n in parameters_of(own)[1:]]
    check_options(name, options, known)
    return suite.make(name, **options) if options else env


def _action_space(env: Any, id_: Any) -> Space[Any]:
    space = env.action_space(id_)
    if hasattr(space, "num_categories"):
        return MultiDiscrete(np.array(space.num_categories))
    return as_gymnasium(space)


def _space_like(shapes: Tree) -> Any:
    if isinstance(shapes, dict):
        return Dict({key: _space_like(part) for key, part in shapes.items()})
    if shapes.dtype == bool:
        return Box(0, 1, shapes.shape, np.uint8)
    return Box(-np.inf, np.inf, shapes.shape, np.float32)
