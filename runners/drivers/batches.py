"""What a trainer or an evaluation moves on: one run alone, or several as one vmapped program."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import partial_eval

from agents.agent import AgentState, Mode
from agents.settings import traced
from replay_memory.records import Tree
from runners.core import clock, error_flags
from runners.core.metric_sums import NOTHING, MetricSums
from runners.drivers.compiled import ChunkDriver, CompiledDriver
from runners.drivers.driver import Driver
from runners.drivers.endings import ChunkResult
from runners.support import machine
from runners.support.errors import RunError

_FIRST_ACTING_CHUNK = 64


class Alone:
    """Has the members of `VmappedRuns`, for one run that keeps its state in its own driver.

    A run that only acts takes no step after its room for episodes is full.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def step(self) -> int:
        return self._driver.step

    def __len__(self) -> int:
        return 1

    def expect_iterations_of(self, steps: int) -> None:
        self._driver.chunks.expect_iterations_of(steps)

    def run(self, steps: int, rooms: Sequence[float | None]) -> list[ChunkResult]:
        driver = self._driver
        endings = driver.run(steps, until_ending=not driver.loop.learns, room=rooms[0] or 0)
        if driver.loop.learns:
            error_flags.check_params(driver.params, driver.step)
        return [endings]

    def metrics(self) -> tuple[dict[str, object], int]:
        return self._driver.metrics()

    def load(self, index: int, driver: Driver) -> None:
        pass

    def lent(self, index: int, driver: Driver) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def iteration_ended(
        self, indices: Sequence[int], would_go_on: bool
    ) -> contextlib.nullcontext[bool]:
        return contextlib.nullcontext(False)

    def acting(self, driver: Driver, seeds: Mapping[int, Sequence[int]]) -> None:
        return None


class VmappedRuns:
    """Its states lead with an axis of runs. They share a clock, so learning is never a `select`.

    A run's results do not depend on what the others hold. One that is not loaded runs idle.
    The program takes as arguments the loop's own `numbers`, and the agents' numbers at `paths`. By
    default those are the ones that differ.
    """

    def __init__(self, drivers: Sequence[Driver], paths: Collection[str] | None = None) -> None:
        first = drivers[0]
        self._first, self.loop, self._count = first, first.loop, len(drivers)
        self._chunks, self._shared = first.chunk_runner(self._count), first.shared_by(drivers)
        self.step = 0
        self._states: Tree = None
        self._ended: tuple[Tree, int] | None = None
        self._numbers = {
            path: np.array(column, np.float32)
            for path, column in _columns(drivers).items()
            if path in self.loop.numbers
            or (len(set(column)) > 1 if paths is None else path in paths)
        }
        self._acting: VmappedRuns | None = None

    def __len__(self) -> int:
        return self._count

    @property
    def paths(self) -> Collection[str]:
        return self._numbers.keys()

    @contextlib.contextmanager
    def reused_for(self, drivers: Sequence[Driver]) -> Iterator[None]:
        """Gives its first places to other runs of this program, and then frees their states."""
        columns = _columns([*drivers, *[drivers[0]] * (self._count - len(drivers))])
        self._numbers = {path: np.array(columns[path], np.float32) for path in self._numbers}
        self._shared = self._first.shared_by(drivers)
        try:
            yield
        finally:
            self._states = None

    def can_trace(self) -> bool:
        """Returns whether the agent's code accepts arrays for the numbers that differ."""

        def learner_step(numbers: Tree, *arguments: Tree) -> Tree:
            return self.loop.with_numbers(numbers).learner_step(*arguments)

        try:
            jax.eval_shape(learner_step, self._first_numbers(), *self.loop.learner_step_shapes())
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

    def expect_iterations_of(self, steps: int) -> None:
        self._chunks.expect_iterations_of(steps)

    def run(self, steps: int, rooms: Sequence[float | None]) -> list[ChunkResult]:
        """Takes up to `steps` steps in each run. `rooms` are those of `endings.read`."""
        if not self.loop.learns:
            # Chunks grow, so that they are few and yet go little beyond the last episode.
            steps = min(steps, max(self.step // 2, _FIRST_ACTING_CHUNK * self.loop.num_envs))
        self._states, self.step, endings = self._chunks.run(
            self._states, self.step, steps, rooms, self._shared, self._numbers
        )

        def outcome(own: ChunkResult, flag: Tree) -> ChunkResult:
            try:
                self.loop.check_error_flag(flag)
            except RunError as error:
                return error
            return own

        return list(map(outcome, endings, np.array(self._states[1].error_flag)))

    def metrics(self) -> tuple[dict[str, object], int]:
        """Returns the metrics and updates for a progress bar, which shows none of a batch's."""
        return {}, 1

    def load(self, index: int, driver: Driver) -> None:
        """Takes over a driver's states, and its clock."""
        own = driver.hand_over()
        if self._states is None:
            self._states = _repeat(own, self._count)
        self._states, self.step = _write(self._states, index, own), driver.step

    @contextlib.contextmanager
    def lent(self, index: int, driver: Driver) -> Iterator[None]:
        """Inside the block, the driver has its run's states."""
        states, step = self._ended or (self._states, self.step)
        driver.take_over(_read(states, index), step)
        yield
        driver.hand_over()

    @contextlib.contextmanager
    def iteration_ended(self, indices: Sequence[int], would_go_on: bool) -> Iterator[bool]:
        """In the block, these runs log and save. It yields whether `run` may go on meanwhile."""
        agent_state, state, world = ended = self._states
        # Environments on the host have to stand still, and must stay on this thread.
        goes_on = would_go_on and isinstance(self._first, ChunkDriver)
        goes_on = goes_on and machine.can_copy_to_host(ended)
        self._ended = machine.copy_to_host(ended) if goes_on else ended, self.step
        sums, nothing = state.metric_sums, MetricSums.from_host(self.loop.reductions, NOTHING)
        sums = _write(jax.tree.map(jnp.copy, sums), np.array(indices), nothing)
        self._states = agent_state, state._replace(metric_sums=sums), world
        try:
            yield goes_on
        finally:
            self._ended = None

    def acting(self, driver: Driver, seeds: Mapping[int, Sequence[int]]) -> "VmappedRuns | None":
        """Starts its runs on copies of this driver's environments, if they can act as one."""
        if not isinstance(driver, CompiledDriver):
            return None
        own = self._acting = self._acting or VmappedRuns([driver] * self._count, ())
        # Evaluation has the agent without its wrapper.
        prefix = "" if self.loop.agent is self.loop.agent.unwrapped else "agent/"
        own._numbers |= {
            path.removeprefix(prefix): column
            for path, column in self._numbers.items()
            if path.startswith(prefix)
        }
        params = self._states[0].params
        keys = np.stack([clock.stream_keys(seeds.get(i, [0])) for i in range(self._count)])
        assert isinstance(own._first, CompiledDriver)
        own._states = AgentState(params), *own._first.begin(own._numbers, params, keys)
        own.step = 0
        return own

    def _first_numbers(self) -> Tree:
        return {path: column[0] for path, column in self._numbers.items()}


RunBatch = Alone | VmappedRuns


def _columns(drivers: Sequence[Driver]) -> dict[str, list[float]]:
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
