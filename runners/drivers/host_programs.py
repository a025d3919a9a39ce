"""The compiled calls of a loop whose environments step on the host.

A call costs time for each array that it takes or returns. So states pass as flat lists, acting gets
only the parameters, and small arrays travel as one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space

from agents import spaces
from replay_memory.records import Tree
from runners.core import error_flags
from runners.core.clock import StepCounter, at_start
from runners.core.loop import Loop, LoopState
from runners.core.metric_sums import NOTHING, MetricSums
from runners.core.time_step import TimeStep
from runners.drivers.packing import Packing

Leaves = list[jax.Array]
_LARGE_IMAGE_PIXELS = 36
_MOST_DEFERRED_WORDS = 2048


def shaped(like: Tree, leaves: Leaves) -> Tree:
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
        state = loop.store(shaped(self._state_like, own), timestep, counter, took_step)
        state = loop.act(shaped(self._agent_like.params, params), state, timestep, counter)
        return jax.tree.leaves(state), loop.action(state)

    def _store_learn_and_act(self, learner: Leaves, own: Leaves, inputs: Tree) -> Tree:
        loop, (timestep, counter, took_step) = self._loop, self.inputs.unpack(inputs)
        state = loop.store(shaped(self._state_like, own), timestep, counter, took_step)
        agent_state, state = loop.learn(shaped(self._agent_like, learner), state, counter)
        state = loop.act(agent_state.params, state, timestep, counter)
        return jax.tree.leaves(agent_state), jax.tree.leaves(state), loop.action(state)

    def _learn(self, learner: Leaves, own: Leaves, counter: StepCounter) -> Tree:
        states = shaped(self._agent_like, learner), shaped(self._state_like, own)
        return tuple(map(jax.tree.leaves, self._loop.learn(*states, counter)))

    def _act_on_row(self, params: Leaves, keys: jax.Array, row: jax.Array) -> jax.Array:
        loop = self._loop.without_buffer()
        pending, timestep, counter, _ = self._read(row)
        state = loop.store(LoopState(keys, pending, error_flags.none()), timestep, counter)
        state = loop.act(shaped(self._agent_like.params, params), state, timestep, counter)
        return self._choice(state)

    def _store_rows_learn_and_act(self, learner: Leaves, own: Leaves, rows: jax.Array) -> Tree:
        """The first word of `rows` is the number of those that follow it."""
        loop, count = self._loop, rows[0, 0].astype(jnp.int32)

        def store(index: jax.Array, state: LoopState) -> LoopState:
            pending, *step = self._read(rows[index + 1])
            return loop.store(state._replace(pending=pending), *step)

        state = jax.lax.fori_loop(0, count, store, shaped(self._state_like, own))
        _, timestep, counter, _ = self._read(rows[count])
        agent_state, state = loop.learn(shaped(self._agent_like, learner), state, counter)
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
    small to hand to other threads, and this scheduler runs them in turn. Both options may change,
    so only the JAX release that they were measured on gets them.
    """
    if jax.default_backend() != "cpu" or jax.__version__ != "0.10.2":
        return None
    sides = [spaces.image_size(leaf) or 0 for leaf in spaces.leaves(observation_space)]
    if max(sides) < _LARGE_IMAGE_PIXELS:
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    return (
        {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"} if learns else None
    )
