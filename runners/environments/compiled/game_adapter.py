"""A `JaxGame` as one environment, in the form that `agents/multi_agent/game.py` describes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Discrete

from agents import spaces
from agents.errors import InputError
from agents.multi_agent import game
from agents.multi_agent.simulator import Outcome, Simulator
from agents.multi_agent.team.players import by_seat, of_seat
from agents.settings import Settings
from replay_memory.records import Tree, cast_like
from runners.core.time_step import PLAYER_REWARDS
from runners.environments.compiled.adapter import (
    CompiledEnvironment,
    EpisodeState,
    full_precision,
    scalar,
    with_fields,
)
from runners.environments.compiled.protocol import JaxGame, StepResult, as_gymnasium
from runners.environments.conversions import ends_in_info
from runners.environments.curricula import Values, check_parameter_names
from runners.environments.spec import EnvironmentSpec, identity_of


class GameState(NamedTuple):
    game: Tree
    returns: jax.Array


class GameEnvironment(CompiledEnvironment):
    """Its reward is the mean over the players. Vectors by player have the order of `_ids`."""

    def __init__(self, env: JaxGame) -> None:
        name = type(env).__name__
        for role in ("observation_spaces", "action_spaces"):
            if not isinstance(getattr(env, role, None), Mapping):
                raise InputError(f"{name} needs the attribute {role}: a dict of spaces by player.")
        self.env, self._order = env, list(env.action_spaces)
        self._ids = {game.player_name(id_): id_ for id_ in self._order}
        self._ids = dict(sorted(self._ids.items()))
        if not 2 <= len(self._ids) == len(self._order):
            raise InputError(
                f"{name} needs two or more players, whose names differ in their letters or digits, "
                f"but it has {self._order}."
            )
        seen, actions = (
            {name: as_gymnasium(own) for name, own in self._by_name("spaces", given).items()}
            for given in (env.observation_spaces, env.action_spaces)
        )
        optional: dict[str, Any] = {}
        if env.state_space is not None:
            optional[game.STATE] = as_gymnasium(env.state_space)
        if env.takes_turns:
            optional[game.MOVER] = Discrete(len(actions))
            first, *others = actions.values()
            if any(other != first for other in others):
                raise InputError(
                    f"{name} takes turns, so its players need one action space. Give all the "
                    "largest, and leave out the rest with an 'action_mask' in the observation."
                )
        self._adopt_spaces(game.observation_space(seen, **optional), Dict(actions))
        self._adopt_limits()

    @property
    def spec(self) -> EnvironmentSpec:
        spec = super().spec
        return spec._replace(
            identity=identity_of(dict(spec.identity)["name"], {}),
            takes_turns=self.env.takes_turns,
            is_zero_sum=self.env.is_zero_sum,
            why_no_search=self._why_no_search(),
        )

    def check_parameters(self, names: Sequence[str]) -> None:
        known = self._arguments().keys() - JaxGame.__annotations__.keys()
        # Checked settings cannot hold arrays.
        check_parameter_names(names, () if isinstance(self.env, Settings) else known)

    def render(self, state: Tree) -> Any:
        return self.env.render(state.game)

    def simulator(self, episodes: EpisodeState) -> Simulator | None:
        return None if self._why_no_search() else Simulator(episodes, self._simulate)

    def _why_no_search(self) -> str | None:
        env, name = self.env, dict(super().spec.identity)["name"]
        if env.has_hidden_information:
            return f"{name}.has_hidden_information is True, and a search of its state would cheat"
        if not (env.takes_turns and env.is_zero_sum and len(self._ids) == 2):
            return f"{name} is not a game of two players that takes_turns and is_zero_sum"
        views: Any = self.observation_space
        first, second = map(spaces.form, views[game.PLAYERS].values())
        return None if first == second else f"the players of {name} see different spaces"

    def _simulate(self, key: jax.Array, episodes: EpisodeState, action: Tree) -> Outcome:
        def move(key: jax.Array, before: EpisodeState, action: Tree) -> Tree:
            action = dict.fromkeys(self._ids, action)
            with full_precision():
                seen, state, _, terminated, _, info = self._step(key, before, action)
            mover, seen = self._mover(self._with(before.parameters), before.env), self._read(seen)
            discount = jnp.where(terminated, 0.0, jnp.where(seen[game.MOVER] == mover, 1.0, -1.0))
            after = before._replace(env=cast_like(before.env, state))
            return after, seen, info[PLAYER_REWARDS][mover], discount.astype(jnp.float32)

        actions: Any = self.action_space
        action = spaces.to_environment(actions[next(iter(self._ids))], action)
        keys = jax.random.split(key, len(episodes.length))
        after, seen, reward, discount = jax.vmap(move)(keys, episodes, action)
        views = by_seat(seen[game.PLAYERS][name] for name in self._ids)
        return Outcome(after, of_seat(seen[game.MOVER], views), reward, discount)

    def _reset(self, key: jax.Array, parameters: Values) -> Any:
        env = self._with(parameters)
        if not (isinstance(result := env.reset(key), tuple | list) and len(result) == 2):
            raise InputError("A JaxGame's reset must return (observations, state).")
        state, no = GameState(result[1], jnp.zeros(len(self._ids), jnp.float32)), jnp.array(False)
        return self._observe(env, result[0], state, no, no), state

    def _play(self, key: jax.Array, state: EpisodeState, action: Tree) -> StepResult:
        env, before = self._with(state.parameters), state.env
        if env.takes_turns:
            stacked = by_seat(action[name] for name in self._ids)
            action = jax.tree.map(lambda leaf: leaf[self._mover(env, before)], stacked)
        else:
            action = {id_: action[name] for name, id_ in self._ids.items()}
        if not ends_in_info(result := env.step(key, before.game, action), 6):
            raise InputError(
                "A JaxGame's step must return (observations, state, rewards, terminated, "
                "truncated, info), with a dict as info."
            )
        seen, own, rewards, terminated, truncated, info = result
        rewards = self._by_name("rewards", rewards).values()
        rewards = jnp.stack([scalar("reward", reward, jnp.float32) for reward in rewards])
        terminated = scalar("terminated flag", terminated, bool)
        truncated = scalar("truncated flag", truncated, bool) & ~terminated
        after = GameState(own, before.returns + rewards)
        returns = {game.keyed("return", name): after.returns[i] for i, name in enumerate(self._ids)}
        observation = self._observe(env, seen, after, terminated, truncated)
        info = {**info, **returns, PLAYER_REWARDS: rewards}
        return observation, after, rewards.mean(), terminated, truncated, info

    def _observe(
        self, env: Any, seen: Any, state: GameState, terminated: jax.Array, truncated: jax.Array
    ) -> Tree:
        everyone = jnp.ones(len(self._ids), bool)
        observation: dict[str, Any] = {
            game.PLAYERS: self._by_name("observations", seen),
            game.ACTS: everyone & ~(terminated | truncated),
            game.TERMINATED: everyone & terminated,
            game.TRUNCATED: everyone & truncated,
        }
        if env.state_space is not None:
            observation[game.STATE] = whole = env.global_state(state.game)
            shape = getattr(env.state_space, "shape", None)
            if shape is not None and jnp.size(whole) != np.prod(shape):
                raise InputError(
                    f"{type(env).__name__}.global_state has the shape {jnp.shape(whole)}, but its "
                    f"state_space says {shape}. Make the two agree."
                )
        if env.takes_turns:
            observation[game.MOVER] = mover = self._mover(env, state)
            observation[game.ACTS] &= jnp.arange(len(self._ids)) == mover
        return observation

    def _mover(self, env: Any, state: GameState) -> jax.Array:
        places = np.argsort(np.argsort([game.player_name(id_) for id_ in self._order]))
        index = scalar("current_player", env.current_player(state.game), jnp.int32)
        # An index that is no player's stays as it is, for the check of observations to refuse.
        is_known = (index >= 0) & (index < len(places))
        return jnp.where(is_known, jnp.asarray(places, jnp.int32)[index], index)

    def _by_name(self, what: str, by_id: Any) -> dict[str, Any]:
        if not (isinstance(by_id, Mapping) and all(id_ in by_id for id_ in self._order)):
            raise InputError(
                f"The {what} of {type(self.env).__name__} must be a dict with an entry for each of "
                f"its players: {', '.join(map(repr, self._order))}."
            )
        return {name: by_id[id_] for name, id_ in self._ids.items()}

    def _with(self, parameters: Values) -> Any:
        return with_fields(self.env, **parameters)
