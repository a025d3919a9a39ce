"""Runs several compiled runs as one program, by vmapping their chunk."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval
from numpy.typing import NDArray

from agents.agent import Mode
from agents.components.unknown_categories import UnknownCategories
from agents.settings import traced
from replay_memory.records import Tree
from runners.core.loop import Loop
from runners.core.metric_sums import NOTHING, MetricSums
from runners.drivers import endings
from runners.drivers.chunk import Chunk, for_each_run
from runners.drivers.compiled import ChunkDriver, CompiledDriver, States
from runners.drivers.endings import Endings
from runners.drivers.pacing import Pacer
from runners.drivers.stretches import Stretch
from runners.drivers.vmapped_acting import VmappedActing


class Stacked(NamedTuple):
    """The states of a batch's runs at one step. Each leaf leads with an axis of runs."""

    states: Tree
    step: int

    def lend(self, index: int, driver: ChunkDriver) -> None:
        """Gives a driver a copy of its run's states."""
        driver.take_over(_read(self.states, index), self.step)


class VmappedRuns:
    """Its states lead with an axis of runs. They share a clock, so learning is never a `select`.

    A run's results do not depend on what the others hold. One that is not loaded runs idle.
    The program takes as arguments the agents' numbers at `paths`, by default those that differ.
    """

    def __init__(
        self, drivers: Sequence[ChunkDriver], paths: Collection[str] | None = None
    ) -> None:
        first = drivers[0]
        self.loop, self._shared, self._chunk_of_one = first.loop, first.shared, first.pure_chunk()
        self.step, self._count = 0, len(drivers)
        self._states: Tree = None
        self._pacer = Pacer(self.loop, self._count)
        self._unknown_categories = UnknownCategories(self.loop.agent.observation_space)
        self._numbers = {
            path: np.array(column, np.float32)
            for path, column in _columns(drivers).items()
            if (len(set(column)) > 1 if paths is None else path in paths)
        }
        self._chunk = jax.jit(self._chunk_of_all, donate_argnums=0, static_argnums=5)
        self._acting: VmappedActing | None = None

    def __len__(self) -> int:
        return self._count

    @contextlib.contextmanager
    def reused_for(self, drivers: Sequence[ChunkDriver]) -> Iterator[None]:
        """Gives its first places to other runs of this program, and then frees their states."""
        columns = _columns([*drivers, *[drivers[0]] * (self._count - len(drivers))])
        self._numbers = {path: np.array(columns[path], np.float32) for path in self._numbers}
        try:
            yield
        finally:
            self._states = None

    def can_trace(self) -> bool:
        """Returns whether the agent's code accepts arrays for the numbers that differ."""
        agent_state, state = self.loop.shapes

        def learner_step(numbers: Tree, *states: Tree) -> Tree:
            agent_state, buffer_state = states
            buffer_state = self.loop.readable(buffer_state)
            key, step = jax.random.key(0), jnp.zeros(())
            return self._loop_with(numbers).learner_step(agent_state, buffer_state, key, step)

        try:
            jax.eval_shape(learner_step, self._first_numbers(), agent_state, state.buffer_state)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return False
        return True

    def acting_reads_numbers(self) -> bool:
        """Returns whether a run's first state or its evaluations may depend on those numbers."""
        num_envs, key = self.loop.num_envs, jax.random.key(0)

        def start_and_act(numbers: Tree, stack: Tree) -> Tree:
            agent = traced.with_numbers(self.loop.agent, numbers)
            state, reward = agent.init(key), jnp.zeros((num_envs, *agent.reward_shape))
            carry = agent.init_carry(num_envs)
            # Neither a start nor an evaluation shows a reward to any other agent.
            carry = agent.observe(carry, reward) if agent.reads_rewards else carry
            inputs = state.params, carry, stack, jnp.ones(num_envs, bool), key, jnp.zeros(())
            return state, [agent.act(*inputs, mode) for mode in Mode]

        if not self._numbers:
            return False
        _, state = self.loop.shapes
        jaxpr = jax.make_jaxpr(start_and_act)(self._first_numbers(), state.pending.stack).jaxpr
        _, is_used = partial_eval.dce_jaxpr(jaxpr, True)
        return any(is_used[: len(self._numbers)])

    def load(self, index: int, driver: ChunkDriver) -> None:
        """Takes over a driver's states, and its clock."""
        own = driver.hand_over()
        if self._states is None:
            self._states = _repeat(own, self._count)
        self._states, self.step = _write(self._states, index, own), driver.step

    @property
    def present(self) -> Stacked:
        """It is valid until the batch next runs or loads."""
        return Stacked(self._states, self.step)

    def clear_metrics(self, indices: Sequence[int]) -> None:
        agent_state, state, world = self._states
        sums, nothing = state.metric_sums, MetricSums.from_host(self.loop.reductions, NOTHING)
        sums = _write(jax.tree.map(jnp.copy, sums), np.array(indices), nothing)
        self._states = agent_state, state._replace(metric_sums=sums), world

    def expect_iterations_of(self, steps: int) -> None:
        self._pacer.expect_iterations_of(steps)

    def start_acting(self, driver: CompiledDriver, seeds: Sequence[Sequence[int]]) -> VmappedActing:
        """Lets every run act from its own seed, in copies of this driver's environments."""

        def loop_with(numbers: Tree) -> Loop:
            return driver.loop.with_agent(self._loop_with(numbers).agent.unwrapped)

        self._acting = self._acting or VmappedActing(loop_with, driver.environments, self._count)
        agent_state, *_ = self._states
        self._acting.start(agent_state.params, self._numbers, seeds)
        return self._acting

    def run(self, steps: int, rooms: Sequence[float | None]) -> list[Endings]:
        """Takes up to `steps` steps in each run, and returns the episodes that ended in each."""
        num_envs = self.loop.num_envs
        counters, length, stretch = self._pacer.begin(self.step, -(-steps // num_envs))
        chunk = self._chunk(self._states, self._numbers, self._shared, counters, length, stretch)
        self._states = chunk.agent_state, chunk.state, chunk.world
        self._unknown_categories.tell(chunk.unknown_categories)
        by_run = endings.read(chunk.report, length, self.step, num_envs, rooms)
        self.step += length * num_envs
        self._pacer.end(length)
        return by_run

    def error_flags(self) -> NDArray[np.uint32]:
        _, state, _ = self._states
        return np.array(state.error_flag)

    def _first_numbers(self) -> Tree:
        return {path: column[0] for path, column in self._numbers.items()}

    def _loop_with(self, numbers: Tree) -> Loop:
        if not numbers:
            return self.loop
        return self.loop.with_agent(traced.with_numbers(self.loop.agent, numbers))

    def _chunk_of_all(
        self,
        states: States,
        all_numbers: Tree,
        shared: Tree,
        counters: jax.Array,
        length: jax.Array,
        stretch: Stretch | None,
    ) -> Chunk:
        def of_one(numbers: Tree, own: States) -> Chunk:
            loop = self._loop_with(numbers)
            return self._chunk_of_one(loop, shared, *own, counters, length, None, stretch)

        return for_each_run(of_one, all_numbers, states)


def _columns(drivers: Sequence[ChunkDriver]) -> dict[str, list[float]]:
    own = [traced.numbers(driver.loop.agent) for driver in drivers]
    return {path: [numbers[path] for numbers in own] for path in own[0]}


@functools.partial(jax.jit, static_argnums=1)
def _repeat(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _write(whole: Tree, index: jax.Array, own: Tree) -> Tree:
    return jax.tree.map(lambda all_, one: all_.at[index].set(one), whole, own)


@jax.jit
def _read(whole: Tree, index: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], whole)
