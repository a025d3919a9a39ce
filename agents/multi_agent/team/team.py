"""The agent that plays a whole game: one agent for each player, side by side."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent, AgentState, Memory, Metrics, Mode
from agents.multi_agent import game
from agents.multi_agent.simulator import Simulator
from agents.multi_agent.team import batches
from agents.multi_agent.team.memory import TeamMemory
from agents.multi_agent.team.players import (
    Players,
    Seat,
    by_name,
    by_seat,
    of_seat,
    own_state,
    with_own_state,
)
from agents.multi_agent.team.self_play import SELF_PLAY, Pairing
from agents.on_policy import steps_of
from replay_memory.records import Transitions, Tree
from replay_memory.views import push_frame, where_rows


class PlayerState(NamedTuple):
    """What a player keeps between its turns. `reward` has come in since the last one."""

    carry: Tree
    stack: Tree
    is_first: jax.Array
    reward: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Team(Agent):
    """Its parameters are a dict by player, without the players that share another's.

    In self-play, its state's parameters, its carry and its extras each have an entry `SELF_PLAY`.
    """

    seats: tuple[Seat, ...]

    @property
    def players(self) -> Players:
        return Players(self.seats, self.observation_space)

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

    def uses_simulator(self, mode: Mode) -> bool:
        owners = self.players.owners.items()
        return any(agent.uses_simulator(self._mode_of(name, mode)) for name, agent in owners)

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
        if self_play := self.players.self_play:
            (owner,) = self.players.learners
            state = state._replace(
                params={**state.params, SELF_PLAY: self_play.init_pool(params[owner])},
                counters={**state.counters, SELF_PLAY: self_play.init_ladder()},
            )
        return state

    def policy_params(self, params: Tree) -> Tree:
        return {name: params[name] for name in self.players.owners}

    def init_carry(self, num_envs: int) -> dict[str, Any]:
        def initial(agent: Agent) -> PlayerState:
            stack = spaces.zeros(agent.observation_space, num_envs, agent.stack_size)
            carry, stack = agent.init_carry(num_envs), stack if agent.stack_size > 1 else ()
            return PlayerState(carry, stack, jnp.ones(num_envs, bool), jnp.zeros(num_envs))

        players = self.players
        of_owners = {name: initial(agent) for name, agent in players.owners.items()}
        carry: dict[str, Any] = {name: of_owners[players.owner(name)] for name in players.names}
        return carry | ({SELF_PLAY: Pairing.blank(num_envs)} if players.self_play else {})

    def act(
        self,
        params: Tree,
        carry: dict[str, Any],
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
        simulator: Simulator | None = None,
    ) -> tuple[Tree, Tree, Tree]:
        """Every player gives an action, which the game ignores unless it is that player's turn.

        Players that share parameters act in one call.
        """
        players, states = self.players, dict(carry)
        actions, extras = dict[str, Tree](), dict[str, Tree]()
        keys = jax.random.split(key, len(players.names))
        mover, pairing = observation.get(game.MOVER), None
        if players.self_play and mode is Mode.TRAIN:
            draw_key = jax.random.fold_in(key, len(players.names))
            fresh = players.self_play.draw(params[SELF_PLAY], draw_key, len(keys), len(is_first))
            pairing = where_rows(is_first, fresh, carry[SELF_PLAY])
            states[SELF_PLAY] = extras[SELF_PLAY] = pairing
        has_left = (observation[game.TERMINATED] | observation[game.TRUNCATED]).T > 0
        for owner, agent in players.owners.items():
            names, places = players.sharers(owner), np.array(players.places(owner))
            # From here on, leaves lead with [seat, env].
            own, seen = by_seat(carry[name] for name in names), players.seen_by(owner, observation)
            own = own._replace(is_first=own.is_first | is_first | has_left[places])
            stack: Tree = ()
            if agent.stack_size > 1:
                seen = stack = jax.vmap(push_frame)(own.stack, seen, own.is_first)
            inputs = jax.vmap(agent.observe)(own.carry, own.reward), seen, own.is_first
            action, after, own_extras = self._act_together(
                owner, params, inputs, keys[places], step, mode, mover, pairing, simulator
            )
            played = PlayerState(after, stack, *map(jnp.zeros_like, (own.is_first, own.reward)))
            kept = jax.vmap(where_rows)(observation[game.ACTS].T[places], played, own)
            actions |= by_name(names, action)
            states |= by_name(names, kept)
            extras |= by_name(names, own_extras)
        return actions, states, extras

    def observe(self, carry: dict[str, Any], reward: jax.Array) -> dict[str, Any]:
        after = {
            name: carry[name]._replace(reward=carry[name].reward + reward[:, index])
            for index, name in enumerate(self.players.names)
        }
        return after | ({SELF_PLAY: carry[SELF_PLAY].after(reward)} if SELF_PLAY in carry else {})

    def is_stuck(self, frame: Tree) -> jax.Array:
        players, acts = self.players, frame[game.ACTS].T > 0
        stuck = [
            jax.vmap(agent.is_stuck)(players.seen_by(name, frame))
            & acts[np.array(players.places(name))]
            for name, agent in players.owners.items()
        ]
        return jnp.concatenate(stuck).any(0)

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

    def _mode_of(self, owner: str, mode: Mode) -> Mode:
        return Mode.EVALUATE if mode is Mode.TRAIN and self.players.is_frozen(owner) else mode

    def _act_together(
        self,
        owner: str,
        params: Tree,
        inputs: tuple[Tree, Tree, jax.Array],
        keys: jax.Array,
        step: jax.Array,
        mode: Mode,
        mover: jax.Array | None,
        pairing: Pairing | None,
        simulator: Simulator | None,
    ) -> Tree:
        """Calls an agent on its [seat, env] carry, observation and `is_first`."""
        players, mode = self.players, self._mode_of(owner, mode)
        agent, places = players.owners[owner], jnp.array(players.places(owner))
        seats, num_envs = inputs[-1].shape

        def act(params: Tree, rows: Tree, key: jax.Array) -> Tree:
            (carry, seen, is_first), simulator = rows
            to_search: Any = {}
            if agent.uses_simulator(mode):
                to_search = {"simulator": simulator or Simulator.stand_in(seen)}
            return agent.act(params, carry, seen, is_first, key, step, mode, **to_search)

        places = places[:, None]
        if mover is not None:
            # Only one seat's action counts, so the others get a copy.
            inputs = by_seat([of_seat((places == mover).argmax(0), inputs)])
            places = mover[None]
        rows = steps_of(inputs), simulator
        if pairing and players.self_play:
            pool, members = params[SELF_PLAY], pairing.members_at(places).ravel()
            results = players.self_play.act(act, params[owner], pool, members, rows, keys[0])
        elif len(places) == 1:
            results = act(params[owner], rows, keys[0])
        else:
            results = steps_of(jax.vmap(act, (None, 0, 0))(params[owner], (inputs, None), keys))

        def to_seats(leaf: jax.Array) -> jax.Array:
            shape = num_envs, *leaf.shape[1:]
            return jnp.broadcast_to(leaf.reshape(len(places), *shape), (seats, *shape))

        return jax.tree.map(to_seats, results)
