"""Lets the runs of a batch act side by side, without learning."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from agents.agent import AgentState
from replay_memory.records import Tree
from runners.core import clock
from runners.core.loop import Loop
from runners.drivers import endings
from runners.drivers.chunk import Chunk, for_each_run, run_chunk
from runners.drivers.endings import Endings
from runners.drivers.pacing import Pacer
from runners.environments.compiled.vector import JaxEnvironments


class VmappedActing:
    """`loop_with` gives the loop of a run from its agent's traced numbers."""

    def __init__(
        self, loop_with: Callable[[Tree], Loop], environments: JaxEnvironments, num_runs: int
    ) -> None:
        self._num_envs, self._pacer = environments.num_envs, Pacer(loop_with({}), num_runs)

        def begin(params: Tree, numbers: Tree, keys: jax.Array) -> Tree:
            world, frame = environments.reset(keys)
            state, _ = loop_with(numbers).begin(params, keys, frame)
            return state, world

        def chunk(agents: Tree, states: Tree, counters: jax.Array, length: jax.Array) -> Chunk:
            def of_one(params: Tree, numbers: Tree, own: Tree) -> Chunk:
                loop, (state, world) = loop_with(numbers), own
                states = AgentState(params), state, world
                done = run_chunk(loop, environments, *states, counters, length, None)
                return done._replace(agent_state=AgentState(None))

            return for_each_run(of_one, *agents, states)

        self._begin, self._chunk = jax.jit(jax.vmap(begin)), jax.jit(chunk, donate_argnums=1)

    def start(self, params: Tree, numbers: Tree, seeds: Sequence[Sequence[int]]) -> None:
        keys = np.stack([clock.stream_keys(seed) for seed in seeds])
        self._agents, self.step = (params, numbers), 0
        self._states = self._begin(params, numbers, keys)

    def run(self, length: int, rooms: Sequence[float | None]) -> list[Endings]:
        """Takes up to `length` vector steps, and returns the episodes that ended in each run."""
        counters, length, _ = self._pacer.begin(self.step, length)
        chunk = self._chunk(self._agents, self._states, counters, length)
        self._states = chunk.state, chunk.world
        by_run = endings.read(chunk.report, length, self.step, self._num_envs, rooms)
        self.step += length * self._num_envs
        self._pacer.end(length)
        return by_run

    def error_flags(self) -> NDArray[np.uint32]:
        state, _ = self._states
        return np.array(state.error_flag)
