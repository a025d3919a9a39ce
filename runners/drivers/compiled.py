"""Runs the loop wholly compiled, with JAX environments inside."""

import abc
import functools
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
from runners.drivers import placement
from runners.drivers.chunk import Chunk, ChunkRunner, States, run_chunk
from runners.drivers.driver import Driver
from runners.drivers.endings import Endings
from runners.environments.compiled.vector import JaxEnvironments, World
from runners.environments.curricula.curricula import Curricula, CurriculaState


class ChunkDriver(Driver):
    """Makes one compiled call for each chunk. A sweep can vmap that call over runs."""

    world: World
    # What a chunk reads and never changes, and all the runs of a batch share.
    shared: Tree = ()

    def __init__(self, loop: Loop, curricula: Curricula | None) -> None:
        super().__init__(loop, curricula)
        self.chunks = ChunkRunner(loop, self.pure_chunk())

    def expect_iterations_of(self, steps: int) -> None:
        self.chunks.pacer.expect_iterations_of(steps)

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
        states, steps = (self.agent_state, self.state, self.world), length * self.loop.num_envs
        stops = None if self.loop.learns else until_ending
        states, step, (ended,) = self.chunks.run(
            states, self.step, steps, [room], self.shared, None, stops
        )
        self.take_over(states, step)
        return ended


class CompiledDriver(ChunkDriver):
    """Has JAX environments inside its chunks."""

    def __init__(self, loop: Loop, environments: JaxEnvironments) -> None:
        self.environments = environments
        super().__init__(loop, environments.curricula)
        self._begin = jax.jit(functools.partial(self.begin, loop))

    def begin(self, loop: Loop, params: Tree, keys: jax.Array) -> tuple[LoopState, World]:
        """It is pure, and `loop` may differ from its own in traced numbers."""
        world, frame = self.environments.reset(keys)
        state, _ = loop.begin(params, keys, frame)
        _, state, world = placement.place(loop, (None, state, world))
        return state, world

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
