"""Runs the loop on a dataset, wholly compiled."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import AgentState
from agents.policy.tensor_file import Arrays
from replay_memory import RingState
from replay_memory.records import Tree
from runners.core import clock
from runners.core.loop import LoopState
from runners.core.offline import OfflineLoop, only_priorities
from runners.drivers.chunk import Chunk
from runners.drivers.compiled import ChunkDriver
from runners.drivers.endings import Report
from runners.drivers.stretches import Stretch, take_steps

_NO_WORLD: Tree = ()


def learn_chunk(
    loop: OfflineLoop,
    rows: RingState,
    agent_state: AgentState,
    state: LoopState,
    world: Tree,
    counters: jax.Array,
    length: jax.Array,
    until_ending: jax.Array | None,
    stretch: Stretch | None = None,
) -> Chunk:
    """Takes an update for each of the first `length` counters. It reports no episodes."""

    def update(due: int | None, carry: tuple[AgentState, LoopState, jax.Array]) -> Tree:
        agent_state, state, index = carry
        state = state._replace(buffer_state=loop.readable(state.buffer_state, rows))
        agent_state, state = loop.learn(agent_state, state, counters[index], due)
        return (
            agent_state,
            state._replace(buffer_state=only_priorities(state.buffer_state.priorities)),
            index + 1,
        )

    def is_unfinished(carry: tuple[AgentState, LoopState, jax.Array]) -> jax.Array:
        *_, index = carry
        return index < length

    start = agent_state, state, jnp.int32(0)
    agent_state, state, _ = take_steps(update, is_unfinished, start, stretch)
    nothing = jnp.zeros((len(counters), 1))
    return Chunk(agent_state, state, world, Report(nothing, nothing, {}), jnp.int32(length))


class OfflineDriver(ChunkDriver):
    """Its `step` counts updates."""

    curricula_state = None

    def __init__(self, loop: OfflineLoop) -> None:
        super().__init__(loop, None)
        self.shared, self._begin = loop.rows, jax.jit(loop.begin)

    def pure_chunk(self) -> Callable[..., Chunk]:
        return learn_chunk

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        frame = spaces.zeros(self.loop.agent.observation_space, 1)
        if spaces.has_mask(self.loop.agent.observation_space):
            frame[spaces.MASK] = jnp.ones_like(frame[spaces.MASK])
        state, _ = self._begin(agent_state.params, clock.stream_keys(seed), frame)
        self.take_over((agent_state, state, _NO_WORLD), 0)

    def _snapshot_environments(self) -> Arrays:
        return {}

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        self.world = _NO_WORLD
