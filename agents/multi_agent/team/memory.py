"""When each of a team's learners learns.

Only the device knows how many steps a player has taken. So once any learner may start, every vector
step has a learner step, in which each learner takes the updates that are due to it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import RUNNING_STATISTICS, Agent, AgentState, LearnerOutput, Memory
from agents.components.metrics import Mean, Metric, Sum, collect, repeat
from agents.errors import InputError
from agents.lost_writes import refuse_lost_writes
from agents.multi_agent import game
from agents.multi_agent.team.buffer import TeamBuffer, TeamBufferState
from agents.multi_agent.team.players import Players, own_state, with_own_state
from agents.multi_agent.team.self_play import RATING, SELF_PLAY
from agents.on_policy import Rollout
from agents.replay import Replay
from agents.running_statistics import with_statistics, without_statistics
from replay_memory import RingState, sampling, views
from replay_memory.records import Tree
from replay_memory.ring import writable
from replay_memory.track import Track

# The metric that counts one learner's updates.
OWN_UPDATES = "new_updates"


@dataclasses.dataclass(frozen=True)
class TeamMemory(Memory):
    players: Players

    @property
    def _joint(self) -> Replay | None:
        return next((learner.memory for learner in self.players.joint_learners.values()), None)

    def buffer(self, num_envs: int, stack_size: int) -> TeamBuffer:
        memories = [agent.memory for agent in self.players.learners.values()]
        if any(isinstance(own, Replay) and own.settings.hindsight for own in memories):
            raise InputError("ReplayBuffer.hindsight is for one agent, not a team. Unbind it.")
        solo: dict[str, Any] = {}
        for owner, agent in self.players.solo_learners.items():
            seats = 1 if self.players.self_play else len(self.players.sharers(owner))
            solo[owner] = agent.memory.buffer(num_envs * seats, agent.stack_size)
        joint = self._joint.buffer(num_envs, 1) if self._joint else None
        return TeamBuffer(self.players, num_envs, joint, solo)

    def init_clocks(self) -> dict[str, jax.Array]:
        """A replay's clock counts steps towards its next update; a rollout's is its last start."""
        return {name: jnp.zeros((), jnp.int32) for name in self.players.learners}

    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        memories = [agent.memory for agent in self.players.learners.values()]
        start = min(m.start(num_envs) if isinstance(m, Replay) else 0 for m in memories)
        # Self-play rates each step's finished games.
        start = 0 if self.players.self_play else start
        return np.maximum(steps // num_envs - start // num_envs, 0)

    def learn(
        self,
        agent: Agent,
        state: AgentState,
        buffer: TeamBuffer,
        buffer_state: TeamBufferState,
        key: jax.Array,
        step: jax.Array,
    ) -> LearnerOutput:
        joint_key, *keys = jax.random.split(key, 1 + len(buffer.solo))
        by_learner: dict[str, dict[str, Metric]] = {}
        if self._joint:
            state, by_learner = self._learn_jointly(
                agent, state, buffer, buffer_state, joint_key, step
            )
        for owner, own_key in zip(buffer.solo, keys, strict=True):
            state, buffer_state, by_learner[owner] = self._learn_alone(
                owner, state, buffer, buffer_state, own_key, step
            )
        metrics = {
            game.keyed(name, owner): value
            for owner, own in by_learner.items()
            for name, value in own.items()
        }
        updates = jnp.array(
            [own[OWN_UPDATES].value for own in by_learner.values()], jnp.int32
        ).sum()
        if (self_play := self.players.self_play) and (results := buffer_state.self_play_results):
            (owner,) = self.players.learners
            pool, ladder = self_play.advance(
                state.params[owner], state.params[SELF_PLAY], state.counters[SELF_PLAY], results
            )
            state = state._replace(
                params={**state.params, SELF_PLAY: pool},
                counters={**state.counters, SELF_PLAY: ladder},
            )
            metrics |= collect({RATING: Mean(ladder.rating)})
        return LearnerOutput(state, buffer_state, metrics, updates)

    def sample(
        self, agent: Agent, buffer: TeamBuffer, state: TeamBufferState, key: jax.Array, size: int
    ) -> dict[str, Tree]:
        """Returns each learner's batch. Joint learners get steps of the whole game."""

        def of_learner(name: str, learner: Agent) -> Tree:
            if name in buffer.solo:
                return learner.memory.sample(learner, buffer.solo[name], state.of(name), key, size)
            return learner.memory.sample(learner, buffer.joint, state.joint, key, size)

        return {name: of_learner(name, own) for name, own in self.players.learners.items()}

    def _learn_jointly(
        self,
        team: Agent,
        state: AgentState,
        buffer: TeamBuffer,
        buffer_state: TeamBufferState,
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, dict[str, dict[str, Metric]]]:
        memory, ring, rows = self._joint, buffer.joint, buffer_state.joint
        assert memory and ring and rows

        def update(state: AgentState, key: jax.Array) -> tuple[AgentState, Tree]:
            sample_key, update_key = jax.random.split(key)
            size = memory.settings.batch_size
            chosen = (
                sampling.uniform(ring, rows, sample_key, size),
                sampling.newest(ring, rows, size),
            )
            batch = tuple(views.transitions(ring, rows, selection, 1.0) for selection in chosen)
            state, _, metrics = team.update(state, batch, update_key, step)
            return state, {name: collect(own) for name, own in metrics.items()}

        first = next(iter(self.players.joint_learners))
        clock, due = _replay_due(memory, state.counters["clocks"][first], step, buffer.num_envs)
        state, sums = repeat(update, due, _with_clock(state, first, clock), key)
        return state, {name: _counted(own, due) for name, own in sums.items()}

    def _learn_alone(
        self,
        owner: str,
        state: AgentState,
        buffer: TeamBuffer,
        buffer_state: TeamBufferState,
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, TeamBufferState, dict[str, Metric]]:
        agent, ring, rows = self.players.learners[owner], buffer.solo[owner], buffer_state.of(owner)
        memory, clock = agent.memory, state.counters["clocks"][owner]
        if isinstance(memory, Rollout):
            clock, due, columns = _rollout_due(memory, clock, rows)
        else:
            assert isinstance(memory, Replay)
            clock, due = _replay_due(memory, clock, step, buffer.num_envs)
            due *= (rows.size >= ring.span).any()

        def learn(own: AgentState, read: RingState, key: jax.Array, step: jax.Array) -> Tree:
            return memory.learn(agent, own, ring, read, key, step)

        def learner_step(carry: tuple[AgentState, Tree], key: jax.Array) -> Tree:
            own, written = carry
            read = rows
            if isinstance(memory, Rollout):
                # Otherwise XLA moves the reading out of this loop, into every vector step.
                key, chosen = jax.lax.optimization_barrier((key, columns))
                read = _select(rows, chosen)
            if type(memory) not in (Replay, Rollout):
                refuse_lost_writes(jax.jit(learn), own, read._replace(**written), key, step)
            output = learn(own, read._replace(**written), key, step)
            carry = output.state, writable(output.buffer_state)
            return carry, _counted(output.metrics, output.updates)

        before, totals = own_state(state, owner), state.counters.get(RUNNING_STATISTICS, {})
        carry = with_statistics(before, totals.get(owner)), writable(rows)
        (learnt, written), sums = repeat(learner_step, due, carry, key)
        learnt = without_statistics(learnt, before)
        state = _with_clock(with_own_state(state, owner, learnt), owner, clock)
        return state, buffer_state.with_ring(owner, rows._replace(**written)), sums


def _counted(metrics: dict[str, Metric], updates: jax.Array) -> dict[str, Metric]:
    return {**metrics, OWN_UPDATES: Sum(updates, updates)}


def _with_clock(state: AgentState, name: str, clock: jax.Array) -> AgentState:
    clocks = {**state.counters["clocks"], name: clock}
    return state._replace(counters={**state.counters, "clocks": clocks})


def _replay_due(
    memory: Replay, clock: jax.Array, step: jax.Array, num_envs: int
) -> tuple[jax.Array, jax.Array]:
    clock += jnp.clip(step - float(memory.start(num_envs)), 0, num_envs).astype(jnp.int32)
    periods, clock = jnp.divmod(clock, min(memory.period, 2**30))
    return clock, periods * memory.repeats


def _rollout_due(
    memory: Rollout, clock: jax.Array, rows: RingState
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A rollout is due once the columns have gained its length on average.

    Also returns the columns to read. One that is not yet that long is replaced by the longest.
    """
    taken = (rows.steps.laps * rows.steps.rows + rows.steps.cursor).sum()
    is_due = taken - clock >= memory.length * len(rows.size)
    columns = jnp.where(rows.size >= memory.length, jnp.arange(len(rows.size)), rows.size.argmax())
    return jnp.where(is_due, taken, clock), is_due.astype(jnp.int32), columns


def _select(rows: RingState, columns: jax.Array) -> RingState:
    def select(track: Track) -> Track:
        data = jax.tree.map(lambda leaf: leaf[:, columns], track.data)
        return Track(data, track.cursor[columns], track.laps[columns])

    return rows._replace(
        steps=select(rows.steps), observations=select(rows.observations), size=rows.size[columns]
    )
