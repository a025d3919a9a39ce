"""Who plays: each player's agent, whose parameters it uses, and whether it learns."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from agents.agent import Agent, AgentState, Mode
from agents.components.actions import ActionLayout
from agents.errors import InputError
from agents.multi_agent import central, game
from agents.multi_agent.learners import moves
from agents.multi_agent.learners.joint_learner import JointLearner
from agents.multi_agent.team.self_play import SelfPlay
from agents.running_statistics import overrides_measure
from agents.settings import Fixed, Settings, Stateful
from replay_memory.records import Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seat(Settings):
    """A player has its own `agent`, or `shares_with` one that has. A frozen one names its file."""

    name: Fixed[str]
    agent: Agent | None = None
    shares_with: Fixed[str | None] = None
    frozen_policy: Fixed[str | None] = None
    self_play: Stateful[SelfPlay | None] = None

    @property
    def binding_prefix(self) -> str:
        """The gin scope that messages put in front of this player's settings."""
        return f"{self.name}/"


class Players:
    """`space` is the game's observation space. With `self_play`, all share one learner."""

    def __init__(self, seats: tuple[Seat, ...], space: Any) -> None:
        self._seats, self.space = {seat.name: seat for seat in seats}, space
        self.self_play = next((seat.self_play for seat in seats if seat.self_play), None)
        self.names = sorted(self._seats)
        self.owners = {seat.name: seat.agent for seat in seats if seat.agent is not None}
        self.learners = {n: agent for n, agent in self.owners.items() if not self.is_frozen(n)}
        self.joint_learners = {
            n: a for n, a in self.learners.items() if isinstance(a, JointLearner)
        }
        self.solo_learners = {
            n: a for n, a in self.learners.items() if n not in self.joint_learners
        }

    def owner(self, name: str) -> str:
        """Returns the player under whose name this one's parameters are kept."""
        return self._seats[name].shares_with or name

    def agent(self, name: str) -> Agent:
        return self.owners[self.owner(name)]

    def sharers(self, owner: str) -> list[str]:
        return [name for name in self.names if self.owner(name) == owner]

    def places(self, owner: str) -> list[int]:
        """Returns where the sharers' entries are in a vector of all the players'."""
        return [place for place, name in enumerate(self.names) if self.owner(name) == owner]

    def seen_by(self, owner: str, observation: Tree) -> Tree:
        """Returns the sharers' [seat, env] observations, as their agent takes them."""
        own = by_seat(observation[game.PLAYERS][name] for name in self.sharers(owner))
        if not central.is_used_by(self.owners[owner]):
            return own
        return central.widen(own, self.space, observation)

    def is_frozen(self, name: str) -> bool:
        return self._seats[self.owner(name)].frozen_policy is not None

    def layout(self, name: str) -> ActionLayout:
        return ActionLayout(self.agent(name).action_space)

    def move(self, name: str, action: Tree, extras: Any) -> jax.Array:
        """Returns the result of a player's `act` as a move."""
        if isinstance(self.agent(name), JointLearner):
            return extras
        return moves.as_move(self.layout(name), self.layout(name).split(action))

    def check(self) -> None:
        if not self.learners:
            raise InputError("Every player is frozen. Leave one without a Player.frozen_policy.")
        joint = self.joint_learners.values()
        if len({learner.memory for learner in joint}) > 1:
            raise InputError(
                f"{', '.join(self.joint_learners)} learn from the same rows of one replay, so they "
                "need the same ReplayBuffer, min_replay_history and update_period. Bind those "
                "without a player's scope."
            )
        for name, learner in self.learners.items():
            if learner.uses_simulator(Mode.TRAIN) and len(self.owners) > 1:
                raise InputError(
                    f"{name}'s {type(learner).__name__} searches both sides' moves, so it must "
                    "learn in every seat. Give no player its own agent or frozen_policy. To "
                    "evaluate against a policy, bind Opponent.policy."
                )
            if learner.info_keys:
                raise InputError(
                    f"{name}'s {type(learner).__name__}.info_keys is for one agent, not a team: a "
                    "player's step may last many of the game's. Unbind it."
                )
        for name, learner in self.joint_learners.items():
            if overrides_measure(learner):
                raise InputError(
                    f"{type(learner).__name__}.measure needs {name}'s own steps, but a joint "
                    "learner reads those of the whole game. Remove that method, or choose a "
                    "single-agent algorithm, such as sac or ppo."
                )
        peering = next((type(learner).__name__ for learner in joint if learner.sees_peers), None)
        for name, agent in self.owners.items():
            if peering and central.is_used_by(agent):
                raise InputError(
                    f"{peering} asks what {name} would do from its own observation. Unbind "
                    f"{name}'s central_critic, or use ddpg_om."
                )
            if peering and (agent.stack_size > 1 or getattr(agent, "recurrent", None)):
                raise InputError(
                    f"{peering} asks what {name} would do at a single observation, but {name} "
                    "stacks frames or is recurrent. Unbind that, or use ddpg_om."
                )


def by_seat(trees: Iterable[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def by_name(names: Iterable[str], tree: Tree) -> dict[str, Tree]:
    """Inverts `by_seat`."""
    return {name: jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i, name in enumerate(names)}


def of_seat(seat: jax.Array, tree: Tree) -> Tree:
    """Takes each environment's entry of [seat, env] leaves from its own `seat`."""

    def pick(leaf: jax.Array) -> jax.Array:
        which = jnp.broadcast_to(seat.reshape(-1, *[1] * (leaf.ndim - 2)), leaf.shape[1:])
        return jax.lax.select_n(which.astype(jnp.int32), *leaf)

    return jax.tree.map(pick, tree)


def own_state(state: AgentState, name: str) -> AgentState:
    """Returns one learner's part of a team's state."""
    parts = state._replace(counters=state.counters[game.PLAYERS])
    return AgentState(*(part[name] for part in parts))


def with_own_state(state: AgentState, name: str, own: AgentState) -> AgentState:
    parts = state._replace(counters=state.counters[game.PLAYERS])
    parts = AgentState(*({**part, name: new} for part, new in zip(parts, own, strict=True)))
    return parts._replace(counters={**state.counters, game.PLAYERS: parts.counters})
