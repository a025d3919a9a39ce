"""A team against a fixed opponent. It takes one seat in each episode, and each seat in turn."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent, Mode
from agents.multi_agent.simulator import Simulator
from agents.multi_agent.team.players import by_name
from agents.multi_agent.team.team import Team
from replay_memory.records import Tree
from replay_memory.views import where_rows


class MatchCarry(NamedTuple):
    ours: Tree
    theirs: Tree
    episodes: jax.Array  # That each environment has begun.
    moves: jax.Array  # Of its episode.


def seat_in(env: Any, episode: Any, num_players: int) -> Any:
    """Returns the team's place among the players in an environment's episode, counted from 0."""
    return (env + episode) % num_players


@dataclasses.dataclass(frozen=True, kw_only=True)
class Match(Team):
    """It only acts, with the team's parameters.

    Attributes:
        opponent: A `TeamPolicy` for all the other seats. None takes uniformly random legal actions.
        opening_moves: So many steps of each episode are random for all.
    """

    opponent: Any = None
    opening_moves: int = 0

    @property
    def unwrapped(self) -> Agent:
        return Team(
            observation_space=self.observation_space,
            action_space=self.action_space,
            seats=self.seats,
        )

    @property
    def reads_rewards(self) -> bool:
        return super().reads_rewards or bool(self.opponent and self.opponent.agent.reads_rewards)

    def uses_simulator(self, mode: Mode) -> bool:
        by_opponent = self.opponent and self.opponent.agent.uses_simulator(mode)
        return super().uses_simulator(mode) or bool(by_opponent)

    def init_carry(self, num_envs: int) -> Any:
        theirs = self.opponent and self.opponent.agent.init_carry(num_envs)
        none = jnp.zeros(num_envs, jnp.int32)
        return MatchCarry(super().init_carry(num_envs), theirs, none, none)

    def act(
        self,
        params: Tree,
        carry: Any,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.EVALUATE,
        simulator: Simulator | None = None,
    ) -> tuple[Tree, Tree, Tree]:
        our_key, their_key, random_key = jax.random.split(key, 3)
        episodes, moves = carry.episodes + is_first, jnp.where(is_first, 0, carry.moves)
        ours, our_carry, _ = super().act(
            params, carry.ours, observation, is_first, our_key, step, mode, simulator
        )
        theirs = random = self._random_actions(observation, random_key)
        their_carry = None
        if self.opponent:
            theirs, their_carry, _ = self.opponent.agent.act(
                *(self.opponent.params, carry.theirs, observation, is_first),
                *(their_key, step, mode, simulator),
            )
        names = self.player_names
        seat = seat_in(jnp.arange(len(is_first)), episodes - 1, len(names))
        actions = {
            n: where_rows(seat == place, ours[n], theirs[n]) for place, n in enumerate(names)
        }
        if self.opening_moves:
            actions = where_rows(moves < self.opening_moves, random, actions)
        return actions, MatchCarry(our_carry, their_carry, episodes, moves + 1), ()

    def observe(self, carry: Any, reward: jax.Array) -> Any:
        theirs = self.opponent and self.opponent.agent.observe(carry.theirs, reward)
        return carry._replace(ours=super().observe(carry.ours, reward), theirs=theirs)

    def _random_actions(self, observation: Tree, key: jax.Array) -> dict[str, Tree]:
        players, actions = self.players, dict[str, Tree]()
        keys = jax.random.split(key, len(players.owners))
        for (owner, agent), own_key in zip(players.owners.items(), keys, strict=True):
            names, draw = players.sharers(owner), functools.partial(_random_action, agent)
            drawn = jax.vmap(draw)(
                players.seen_by(owner, observation), jax.random.split(own_key, len(names))
            )
            actions |= by_name(names, drawn)
        return actions


def _random_action(agent: Agent, frame: Tree, key: jax.Array) -> Tree:
    layout, size = agent.layout, spaces.batch_size(frame)
    mean, logits = jnp.zeros((size, layout.num_continuous)), jnp.zeros((size, layout.num_logits))
    legal = spaces.legal_actions(agent.observation_space, 1, frame)
    return layout.join(layout.distribution(mean, mean, logits, legal).sample_uniform(key))
