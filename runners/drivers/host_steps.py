"""Answers a host environment's step with the next action: the compiled calls, and their order.

A call costs time for each array that it takes or returns. So states pass as flat lists, acting gets
only the parameters, and small arrays travel as one.
"""

import functools
import math
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space

from agents import spaces
from agents.agent import AgentState
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.clock import StepCounter, at_start
from runners.core.loop import Loop, LoopState
from runners.core.metric_sums import NOTHING, MetricSums
from runners.core.time_step import TimeStep

Leaves = list[jax.Array]
_LARGE_IMAGE_PIXELS = 36
_MOST_DEFERRED_WORDS = 2048
_MOST_DEFERRED_STEPS = 16
_KERNELS_IN_TURN = "xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_PRODUCTS_BY_EIGEN = "xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_REDUCE"


class Packing:
    """Joins the flags and 32-bit leaves of trees like `template`. Other leaves pass as they are."""

    def __init__(self, template: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(template)
        self._words = [_word(leaf.dtype) for leaf in self._leaves]
        pairs = zip(self._leaves, self._words, strict=True)
        self.size = sum(math.prod(leaf.shape) for leaf, word in pairs if word is not None)
        self.joins_all = all(word is not None for word in self._words)

    def pack(self, tree: Tree) -> Tree:
        joined, others = [], []
        for leaf, word in zip(jax.tree.leaves(tree), self._words, strict=True):
            if word is None:
                others.append(leaf)
            else:
                joined.append(np.asarray(leaf, word).tobytes())
        return np.frombuffer(b"".join(joined), np.uint32), others

    def join(self, tree: Tree) -> jax.Array:
        """Is `pack` in compiled code, for a tree whose leaves are all joined."""
        pairs = zip(jax.tree.leaves(tree), self._words, strict=True)
        return jnp.concatenate([leaf.astype(word).view(np.uint32).ravel() for leaf, word in pairs])

    def unpack(self, packed: Tree) -> Tree:
        joined, others, leaves, end = packed[0], iter(packed[1]), [], 0
        for like, word in zip(self._leaves, self._words, strict=True):
            if word is None:
                leaves.append(next(others))
            else:
                start, end = end, end + math.prod(like.shape)
                leaves.append(joined[start:end].view(word).astype(like.dtype).reshape(like.shape))
        return jax.tree.unflatten(self._structure, leaves)


def _word(dtype: np.dtype[np.generic]) -> np.dtype[np.generic] | None:
    if dtype == np.bool_:
        return np.dtype(np.uint32)
    return dtype if dtype.itemsize == 4 else None


def _shaped(like: Tree, leaves: Leaves) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


class Programs:
    """`inputs` are a time step, its counter and which environments took it, packed.

    A `row` is the packed pending action, and then the packed inputs that it led to.
    """

    def __init__(self, loop: Loop, has_reset_steps: bool = False) -> None:
        def example() -> tuple[TimeStep, StepCounter, jax.Array | None]:
            frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
            timestep = loop.first_timestep(frame)
            return timestep, at_start(), timestep.terminated if has_reset_steps else None

        self._loop, (self._agent_like, self._state_like) = loop, loop.shapes
        if loop.learns:
            sums = jax.eval_shape(lambda: MetricSums.from_host(loop.reductions, NOTHING))
            self._state_like = self._state_like._replace(metric_sums=sums)
        self.inputs = Packing(jax.eval_shape(example))
        self.pending = Packing(self._state_like.pending)
        self.action = Packing(jax.eval_shape(loop.action, self._state_like))

        options = functools.partial(_compiler_options, loop.agent.observation_space)
        acting = functools.partial(jax.jit, compiler_options=options(learns=False))
        learning = functools.partial(
            jax.jit, donate_argnums=(0, 1), compiler_options=options(learns=True)
        )
        self.begin = jax.jit(loop.begin)
        self.store_and_act = acting(self._store_and_act, donate_argnums=1)
        self.store_learn_and_act = learning(self._store_learn_and_act)
        self.learn = learning(self._learn)
        self.act_on_row = acting(self._act_on_row)
        self.store_rows_learn_and_act = learning(self._store_rows_learn_and_act)

    @property
    def has_small_rows(self) -> bool:
        parts = self.inputs, self.pending, self.action
        is_small = sum(part.size for part in parts) <= _MOST_DEFERRED_WORDS
        return is_small and all(part.joins_all for part in parts)

    def _store_and_act(self, params: Leaves, own: Leaves, inputs: Tree) -> Tree:
        loop, (timestep, counter, took_step) = self._loop, self.inputs.unpack(inputs)
        state = loop.store(_shaped(self._state_like, own), timestep, counter, took_step)
        state = loop.act(_shaped(self._agent_like.params, params), state, timestep, counter)
        return jax.tree.leaves(state), loop.action(state)

    def _store_learn_and_act(self, learner: Leaves, own: Leaves, inputs: Tree) -> Tree:
        loop, (timestep, counter, took_step) = self._loop, self.inputs.unpack(inputs)
        state = loop.store(_shaped(self._state_like, own), timestep, counter, took_step)
        agent_state, state = loop.learn(_shaped(self._agent_like, learner), state, counter)
        state = loop.act(agent_state.params, state, timestep, counter)
        return jax.tree.leaves(agent_state), jax.tree.leaves(state), loop.action(state)

    def _learn(self, learner: Leaves, own: Leaves, counter: StepCounter) -> Tree:
        states = _shaped(self._agent_like, learner), _shaped(self._state_like, own)
        return tuple(map(jax.tree.leaves, self._loop.learn(*states, counter)))

    def _act_on_row(self, params: Leaves, keys: jax.Array, row: jax.Array) -> jax.Array:
        loop = self._loop.without_buffer()
        pending, timestep, counter, _ = self._read(row)
        state = loop.store(LoopState(keys, pending, error_flags.none()), timestep, counter)
        state = loop.act(_shaped(self._agent_like.params, params), state, timestep, counter)
        return self._choice(state)

    def _store_rows_learn_and_act(self, learner: Leaves, own: Leaves, rows: jax.Array) -> Tree:
        """The first word of `rows` is the number of those that follow it."""
        loop, count = self._loop, rows[0, 0].astype(jnp.int32)

        def store(index: jax.Array, state: LoopState) -> LoopState:
            pending, *step = self._read(rows[index + 1])
            return loop.store(state._replace(pending=pending), *step)

        state = jax.lax.fori_loop(0, count, store, _shaped(self._state_like, own))
        _, timestep, counter, _ = self._read(rows[count])
        agent_state, state = loop.learn(_shaped(self._agent_like, learner), state, counter)
        state = loop.act(agent_state.params, state, timestep, counter)
        return jax.tree.leaves(agent_state), jax.tree.leaves(state), self._choice(state)

    def _read(self, row: jax.Array) -> Tree:
        pending, inputs = row[: self.pending.size], row[self.pending.size :]
        return self.pending.unpack((pending, [])), *self.inputs.unpack((inputs, []))

    def _choice(self, state: LoopState) -> jax.Array:
        """Returns the packed pending action, and then the same in the environments' units."""
        action = self._loop.action(state)
        return jnp.concatenate([self.pending.join(state.pending), self.action.join(action)])


def _compiler_options(observation_space: Space[Any], learns: bool) -> dict[str, Any] | None:
    """Returns the compiler options under which the host driver's calls are fastest.

    On large images, updates leave products and convolutions to Eigen. On all else, kernels are too
    small to hand to other threads, and the scheduler runs them in turn.
    """
    if jax.default_backend() != "cpu":
        return None
    sides = [spaces.image_size(leaf) or 0 for leaf in spaces.leaves(observation_space)]
    if max(sides) < _LARGE_IMAGE_PIXELS:
        return _if_accepted(*_KERNELS_IN_TURN)
    return _if_accepted(*_PRODUCTS_BY_EIGEN) if learns else None


@functools.cache
def _if_accepted(name: str, value: str) -> dict[str, Any] | None:
    """XLA drops options from one release to the next, and then refuses to compile with them."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return {name: value}


class Steps:
    """Stores each step, learns if that is due, and acts, in one call. Lasts for one chunk."""

    # The fewest vector steps in a chunk.
    fewest = 1

    def __init__(self, programs: Programs, agent_state: AgentState, state: LoopState) -> None:
        self._programs, self._states = programs, (agent_state, state)
        self._learner, self._own = jax.tree.leaves(agent_state), jax.tree.leaves(state)
        self._num_params = len(jax.tree.leaves(agent_state.params))

    def answer(self, inputs: Tree, counter: Tree, is_due: bool) -> Tree:
        programs = self._programs
        if is_due:
            result = programs.store_learn_and_act(self._learner, self._own, inputs)
            self._learner, self._own, action = result
        else:
            params = self._learner[: self._num_params]
            self._own, action = programs.store_and_act(params, self._own, inputs)
        return action

    def finish(self) -> tuple[AgentState, LoopState]:
        agent_state, state = self._states
        return _shaped(agent_state, self._learner), _shaped(state, self._own)


class OverlappedSteps(Steps):
    """Acts before it learns, and learns in a thread while the environments step."""

    # Nothing overlaps a chunk's first step or its last update.
    fewest = 16

    def __init__(self, programs: Programs, agent_state: AgentState, state: LoopState) -> None:
        super().__init__(programs, agent_state, state)
        self._thread = futures.ThreadPoolExecutor(1)
        self._learning: futures.Future[Tree] | None = None

    def answer(self, inputs: Tree, counter: Tree, is_due: bool) -> Tree:
        self._wait()
        action = super().answer(inputs, counter, is_due=False)
        if is_due:
            states = self._learner, self._own
            self._learning = self._thread.submit(self._programs.learn, *states, counter)
        return action

    def finish(self) -> tuple[AgentState, LoopState]:
        self._thread.shutdown()
        self._wait()
        return super().finish()

    def _wait(self) -> None:
        learning, self._learning = self._learning, None
        if learning:
            self._learner, self._own = learning.result()


class DeferredSteps(Steps):
    """Keeps small steps in NumPy, and stores them together when a learner step is due."""

    def __init__(self, programs: Programs, agent_state: AgentState, state: LoopState) -> None:
        super().__init__(programs, agent_state, state)
        self._pending, _ = programs.pending.pack(state.pending)
        self._keys, self._count = jnp.array(state.keys), 0
        self._row_size = programs.pending.size + programs.inputs.size
        self._rows = self._no_rows()

    def answer(self, inputs: Tree, counter: Tree, is_due: bool) -> Tree:
        programs, split = self._programs, len(self._pending)
        self._count += 1
        row = self._rows[self._count]
        row[:split], row[split:] = self._pending, inputs[0]
        if is_due:
            choice = self._store()
        else:
            choice = programs.act_on_row(self._learner[: self._num_params], self._keys, row)
        words = np.asarray(choice)
        self._pending = words[:split]
        if self._count == _MOST_DEFERRED_STEPS:
            self._store()
        return programs.action.unpack((words[split:], []))

    def finish(self) -> tuple[AgentState, LoopState]:
        """Storing also acts, but another program may round otherwise, so that is dropped."""
        if self._count:
            self._store()
        agent_state, state = super().finish()
        pending = jax.tree.map(jnp.array, self._programs.pending.unpack((self._pending, [])))
        return agent_state, state._replace(pending=pending)

    def _store(self) -> Tree:
        rows, self._rows = self._rows, self._no_rows()
        rows[0, 0], self._count = self._count, 0
        result = self._programs.store_rows_learn_and_act(self._learner, self._own, rows)
        self._learner, self._own, choice = result
        return choice

    def _no_rows(self) -> Tree:
        return np.zeros((1 + _MOST_DEFERRED_STEPS, self._row_size), np.uint32)
