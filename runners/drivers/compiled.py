"""Runs the loop wholly compiled, with JAX environments inside."""

import abc
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import AgentState
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.core import clock
from runners.core.loop import Loop, LoopState
from runners.drivers import endings, placement
from runners.drivers.base import Driver
from runners.drivers.chunk import Chunk, run_chunk
from runners.drivers.endings import Endings
from runners.drivers.pacing import Pacer
from runners.environments.compiled.vector import JaxEnvironments, World
from runners.environments.curricula.curricula import Curricula, CurriculaState

States = tuple[AgentState, LoopState, World]


class ChunkDriver(Driver):
    """Makes one compiled call for each chunk. A sweep can vmap that call over runs."""

    world: World
    # What a chunk reads and never changes, and all the runs of a batch share.
    shared: Tree = ()

    def __init__(self, loop: Loop, curricula: Curricula | None) -> None:
        super().__init__(loop, curricula)
        self._pacer, pure_chunk = Pacer(loop), self.pure_chunk()

        def chunk(shared: Tree, states: Tree, *arguments: Tree) -> Chunk:
            done = pure_chunk(loop, shared, *states, *arguments)
            agent_state, state, world = placement.place(loop, done[:3])
            return done._replace(agent_state=agent_state, state=state, world=world)

        def without_agent(agent_state: AgentState, own: Tree, *arguments: Tree) -> Chunk:
            """Evaluation only borrows the parameters, and returning them would copy them."""
            return chunk((), (agent_state, *own), *arguments)._replace(agent_state=AgentState(None))

        self.chunk = jax.jit(chunk, donate_argnums=1, static_argnums=5)
        self._acting_chunk = jax.jit(without_agent, donate_argnums=1)

    def expect_iterations_of(self, steps: int) -> None:
        self._pacer.expect_iterations_of(steps)

    @abc.abstractmethod
    def pure_chunk(self) -> Callable[..., Chunk]:
        """Returns a function like `run_chunk`, with `shared` in the place of the environments."""

    def hand_over(self) -> States:
        """Gives up the states, for a batch of runs to hold."""
        states = self.agent_state, self.state, self.world
        del self.agent_state, self.state, self.world
        return states

    def take_over(self, states: States, step: int) -> None:
        (self.agent_state, self.state, self.world), self.step = states, step

    def _run(self, length: int, until_ending: bool, room: float) -> Endings:
        counters, length, stretch = self._pacer.begin(self.step, length)
        if self.loop.learns:
            states = placement.place(self.loop, (self.agent_state, self.state, self.world))
            chunk = self.chunk(self.shared, states, counters, length, None, stretch)
            self.agent_state = chunk.agent_state
        else:
            own = self.state, self.world
            chunk = self._acting_chunk(self.agent_state, own, counters, length, until_ending)
        self.state, self.world, length = chunk.state, chunk.world, int(chunk.length)
        if self.loop.learns:
            self._unknown_categories.tell(chunk.unknown_categories)
        (ended,) = endings.read(chunk.report, length, self.step, self.loop.num_envs, [room])
        self.step += length * self.loop.num_envs
        self._pacer.end(length)
        return ended


class CompiledDriver(ChunkDriver):
    """Has JAX environments inside its chunks."""

    def __init__(self, loop: Loop, environments: JaxEnvironments) -> None:
        self.environments = environments
        super().__init__(loop, environments.curricula)

        def begin(params: Tree, keys: jax.Array) -> tuple[LoopState, World]:
            world, frame = environments.reset(keys)
            state, _ = loop.begin(params, keys, frame)
            _, state, world = placement.place(loop, (None, state, world))
            return state, world

        self._begin = jax.jit(begin)

    def pure_chunk(self) -> Callable[..., Chunk]:
        environments = self.environments
        return lambda loop, _, *arguments: run_chunk(loop, environments, *arguments)

    @property
    def curricula_state(self) -> CurriculaState | None:
        return self.world.curricula_state

    def start(self, agent_state: AgentState, seed: Sequence[int]) -> None:
        self.agent_state, self.step = agent_state, 0
        self.state, self.world = self._begin(agent_state.params, clock.stream_keys(seed))

    def trace(self) -> None:
        super().trace()
        _, state = self.loop.shapes
        world, _ = jax.eval_shape(self.environments.reset, state.keys)
        action, counter = jax.eval_shape(self.loop.action, state), jax.eval_shape(clock.at_start)
        self.environments.step.eval_shape(state.keys, world, action, counter)

    def _snapshot_environments(self) -> Arrays:
        return tensor_file.flatten(jax.tree.map(_as_array, self.world))

    def _restore_environments(self, seed: Sequence[int], saved: Arrays) -> None:
        template, _ = jax.eval_shape(self.environments.reset, self.state.keys)
        self.world = jax.tree.map(_from_array, template, tensor_file.unflatten(template, saved))


def _is_key(leaf: Tree) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _as_array(leaf: jax.Array) -> Tree:
    return np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _from_array(like: Tree, array: Tree) -> jax.Array:
    return jax.random.wrap_key_data(array) if _is_key(like) else jnp.array(array, like.dtype)
