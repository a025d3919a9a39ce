"""The agent that plays a whole game: one agent for each player, side by side."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import Agent, AgentState, Memory, Metrics, Mode
from agents.multi_agent import game
from agents.multi_agent.team import batches
from agents.multi_agent.team.memory import TeamMemory
from agents.multi_agent.team.players import Players, Seat, own_state, with_own_state
from replay_memory.records import Transitions, Tree
from replay_memory.views import push_frame


class PlayerState(NamedTuple):
    """What a player keeps between its turns. `reward` has come in since the last one."""

    carry: Tree
    stack: Tree
    is_first: jax.Array
    reward: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Team(Agent):
    """Its parameters are a dict by player, without the players that share another's."""

    seats: tuple[Seat, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.players.check()

    @property
    def players(self) -> Players:
        return Players(self.seats)

    @property
    def player_names(self) -> list[str]:
        return self.players.names

    @property
    def notices(self) -> list[str]:
        return [text for agent in self.players.learners.values() for text in agent.notices]

    @property
    def learners(self) -> dict[str, Agent]:
        return self.players.learners

    @property
    def frozen_players(self) -> list[str]:
        return list(filter(self.players.is_frozen, self.player_names))

    @property
    def reads_rewards(self) -> bool:
        return any(agent.reads_rewards for agent in self.players.owners.values())

    @property
    def memory(self) -> Memory:
        return TeamMemory(self.players)

    def init_params(self, key: jax.Array) -> Tree:
        owners = self.players.owners
        keys = jax.random.split(key, len(owners))
        return {name: agent.init_params(keys[i]) for i, (name, agent) in enumerate(owners.items())}

    def adopt_params(self, params: Tree) -> None:
        for name, agent in self.players.owners.items():
            agent.adopt_params(params[name])

    def init_state(self, params: Tree) -> AgentState:
        clocks = TeamMemory(self.players).init_clocks()
        state = AgentState(params, {}, {}, {game.PLAYERS: {}, "clocks": clocks})
        for name, agent in self.players.learners.items():
            state = with_own_state(state, name, agent.init(jax.random.key(0), params[name]))
        return state

    def init_carry(self, num_envs: int) -> dict[str, PlayerState]:
        def initial(agent: Agent) -> PlayerState:
            stack = spaces.zeros(agent.observation_space, num_envs, agent.stack_size)
            carry, stack = agent.init_carry(num_envs), stack if agent.stack_size > 1 else ()
            return PlayerState(carry, stack, jnp.ones(num_envs, bool), jnp.zeros(num_envs))

        return {name: initial(self.players.agent(name)) for name in self.players.names}

    def act(
        self,
        params: Tree,
        carry: dict[str, PlayerState],
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        """Every player gives an action, which the game ignores unless it is that player's turn."""
        players, actions, states, extras = self.players, {}, {}, {}
        keys = jax.random.split(key, len(players.names))
        has_left = (observation[game.TERMINATED] | observation[game.TRUNCATED]) > 0
        for index, name in enumerate(players.names):
            agent, own, seen = players.agent(name), carry[name], observation[game.PLAYERS][name]
            own = own._replace(is_first=own.is_first | is_first | has_left[:, index])
            stack = push_frame(own.stack, seen, own.is_first) if agent.stack_size > 1 else ()
            actions[name], after, extras[name] = agent.act(
                params[players.owner(name)],
                agent.observe(own.carry, own.reward),
                stack if agent.stack_size > 1 else seen,
                own.is_first,
                keys[index],
                step,
                Mode.EVALUATE if mode is Mode.TRAIN and players.is_frozen(name) else mode,
            )
            played = PlayerState(after, stack, jnp.zeros_like(is_first), jnp.zeros_like(own.reward))
            where_it_acts = functools.partial(jax.vmap(jnp.where), observation[game.ACTS][:, index])
            states[name] = jax.tree.map(where_it_acts, played, own)
        return actions, states, extras

    def observe(self, carry: dict[str, PlayerState], reward: jax.Array) -> dict[str, PlayerState]:
        return {
            name: carry[name]._replace(reward=carry[name].reward + reward[:, index])
            for index, name in enumerate(self.players.names)
        }

    def is_stuck(self, frame: Tree) -> jax.Array:
        stuck = [self.players.agent(n).is_stuck(frame[game.PLAYERS][n]) for n in self.players.names]
        return (jnp.stack(stuck, -1) & (frame[game.ACTS] > 0)).any(-1)

    def update(
        self,
        state: AgentState,
        batch: tuple[Transitions, Transitions],
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, None, Metrics]:
        """Updates every joint learner on the same rows: random ones, and the newest."""
        players, metrics = self.players, dict[str, Any]()
        peers_key, *keys = jax.random.split(key, 1 + len(players.joint_learners))
        next_moves = batches.target_moves(players, state, batch[0], peers_key, step)
        for (name, learner), own_key in zip(players.joint_learners.items(), keys, strict=True):
            before = own_state(state, name)
            gamma = learner.lookahead(before, step).gamma
            own = (
                batches.of_learner(players, name, batch[0], next_moves, gamma),
                batches.of_learner(players, name, batch[1], None, gamma),
            )
            learnt, _, metrics[name] = learner.with_gamma(gamma).update(before, own, own_key, step)
            state = with_own_state(state, name, learnt)
        return state, None, metrics
