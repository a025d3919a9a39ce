"""Three ways to answer a host environment's step with the next action, for one chunk."""

from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np

from agents.agent import AgentState
from replay_memory.records import Tree
from runners.core.loop import LoopState
from runners.drivers.host_programs import Programs, shaped

_MOST_DEFERRED_STEPS = 16


class Steps:
    """Stores each step, learns if that is due, and acts, in one call."""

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
        return shaped(agent_state, self._learner), shaped(state, self._own)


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
