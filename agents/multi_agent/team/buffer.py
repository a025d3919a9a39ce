"""Deals a game's steps out to the rings that its learners read.

Joint learners share one ring of whole steps. Any other learner has the ring that it would have
alone, with a column for each of its players in each environment. In self-play it has one column in
each, for the seat that it has drawn.
"""

import dataclasses
from typing import ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from agents.errors import InputError
from agents.multi_agent import game
from agents.multi_agent.team.players import Players, by_seat, of_seat
from agents.multi_agent.team.self_play import SELF_PLAY, Results
from agents.on_policy import steps_of
from replay_memory import Ring, RingState, Step
from replay_memory.records import Tree
from replay_memory.ring import WRITABLE
from replay_memory.views import where_rows


class OpenStep(NamedTuple):
    """A player's last action. It collects rewards until that player's next turn or its ending."""

    observation: Tree
    action: Tree
    extras: Tree
    reward: jax.Array
    exists: jax.Array


class TeamBufferState(NamedTuple):
    """The solo rings' writable parts lie apart, since they are all that a learner step changes."""

    joint: RingState | None
    solo: dict[str, RingState]
    priorities: dict[str, Tree]
    annotations: dict[str, Tree]
    queued: dict[str, Tree]
    open_steps: dict[str, OpenStep]
    self_play_results: Results | None = None

    def of(self, owner: str) -> RingState:
        return self.solo[owner]._replace(**{name: getattr(self, name)[owner] for name in WRITABLE})

    def with_ring(self, owner: str, ring: RingState) -> "TeamBufferState":
        return self._replace(
            solo={
                **self.solo,
                owner: ring._replace(priorities=None, annotations=None, queued=None),
            },
            priorities={**self.priorities, owner: ring.priorities},
            annotations={**self.annotations, owner: ring.annotations},
            queued={**self.queued, owner: ring.queued},
        )


@dataclasses.dataclass(frozen=True)
class TeamBuffer:
    """A `Buffer` in which a step's reward is [env, player]."""

    players: Players
    num_envs: int
    joint: Ring | None
    solo: dict[str, Ring]

    can_use_host_memory: ClassVar[bool] = False

    def with_observations_on_host(self) -> NoReturn:
        raise InputError("A team's replay stays on the device. Unbind Runner.replay_on_host.")

    def init(self, example: Step) -> TeamBufferState:
        joint = self.joint.init(self._whole(example)) if self.joint else None
        state = TeamBufferState(joint, {}, {}, {}, {}, {}, self._results(example))
        for owner, ring in self.solo.items():
            step, acted, _ = self._columns(owner, example)
            state = state.with_ring(owner, ring.init(step))
            state.open_steps[owner] = jax.tree.map(jnp.zeros_like, _opened(step, acted))
        return state

    def add(self, state: TeamBufferState, step: Step) -> TeamBufferState:
        state = state._replace(self_play_results=self._results(step))
        if self.joint and state.joint:
            state = state._replace(joint=self.joint.add(state.joint, self._whole(step)))
        for owner, ring in self.solo.items():
            closed, closes, last = self._advance(owner, state, step)
            state = state.with_ring(owner, ring.add(state.of(owner), closed, closes))
            last = last._replace(exists=last.exists & ~closes)
            state = state._replace(open_steps={**state.open_steps, owner: last})
        return state

    def by_learner(self, state: TeamBufferState, step: Step) -> dict[str, tuple[Step, jax.Array]]:
        return {owner: self._advance(owner, state, step)[:2] for owner in self.solo}

    def truncate(self, state: TeamBufferState, mask: jax.Array) -> TeamBufferState:
        """An open step is dropped, since nothing is known of what followed it."""
        if self.joint and state.joint:
            state = state._replace(joint=self.joint.truncate(state.joint, mask))
        for owner, ring in self.solo.items():
            columns, last = jnp.tile(mask, ring.columns // self.num_envs), state.open_steps[owner]
            state = state.with_ring(owner, ring.truncate(state.of(owner), columns))
            last = last._replace(exists=last.exists & ~columns)
            state = state._replace(open_steps={**state.open_steps, owner: last})
        return state

    def _advance(
        self, owner: str, state: TeamBufferState, step: Step
    ) -> tuple[Step, jax.Array, OpenStep]:
        """Returns a learner's open steps as they would be stored, where they close, and them."""
        own, acted, acts_next = self._columns(owner, step)
        last = where_rows(acted, _opened(own, acted), state.open_steps[owner])
        last = last._replace(reward=last.reward + own.reward)
        closes = last.exists & (acts_next | own.terminated | own.truncated)
        closed = own._replace(
            observation=last.observation, action=last.action, extras=last.extras, reward=last.reward
        )
        return closed, closes, last

    def _whole(self, step: Step) -> Step:
        """An absent player's move is all zeros."""
        acted = step.observation[game.ACTS]
        moves = {
            name: acted[:, i, None] * self.players.move(name, step.action[name], step.extras[name])
            for i, name in enumerate(self.players.names)
        }
        return step._replace(action=moves, reward=step.reward.mean(-1), extras=step.reward)

    def _columns(self, owner: str, step: Step) -> tuple[Step, jax.Array, jax.Array]:
        """Returns a learner's part of a step, where it acted, and where it acts next."""
        now, after, players = step.observation, step.next_observation, self.players
        names, places = players.sharers(owner), np.array(players.places(owner))
        own = Step(
            observation=players.seen_by(owner, now),
            action=by_seat(step.action[name] for name in names),
            reward=step.reward.T[places],
            terminated=after[game.TERMINATED].T[places] > 0,
            truncated=(after[game.TRUNCATED].T[places] > 0) | step.ended,
            next_observation=players.seen_by(owner, after),
            extras=by_seat(step.extras[name] for name in names),
        )
        parts = own, now[game.ACTS].T[places] > 0, after[game.ACTS].T[places] > 0
        columns: tuple[Step, jax.Array, jax.Array] = (
            of_seat(step.extras[SELF_PLAY].seat, parts) if players.self_play else steps_of(parts)
        )
        return columns

    def _results(self, step: Step) -> Results | None:
        if not self.players.self_play:
            return None
        return Results(step.extras[SELF_PLAY].after(step.reward), step.ended)


def _opened(step: Step, acted: jax.Array) -> OpenStep:
    return OpenStep(step.observation, step.action, step.extras, jnp.zeros_like(step.reward), acted)
