"""The compiled side of the host driver, which answers a step of the environments with an action.

A call costs time for each array that it takes or returns. So on a CPU one call takes many steps,
and calls back for each.
"""

from typing import Any

import jax
import jax.numpy as jnp

from agents import spaces
from agents.agent import AgentState
from replay_memory.records import Tree
from runners.core.layout import Layout
from runners.core.loop import Loop, LoopState
from runners.core.metric_sums import NOTHING, MetricSums
from runners.core.time_step import TimeStep
from runners.drivers import callbacks, compiler_options

Leaves = list[jax.Array]
# A step's words are its server, its counter, and then each run's results.
COUNTER, HEADER = slice(1, 4), 4


class HostProgram:
    """Serves one run, or `num_runs` under `vmap`. States pass as flat lists, which is quicker.

    Attributes:
        results: Of one run's time step, and of which of its environments took that.
        actions: Of one run's actions, in the environments' units.
    """

    def __init__(self, loop: Loop, has_reset_steps: bool, num_runs: int | None) -> None:
        def example() -> tuple[TimeStep, jax.Array | None]:
            frame = spaces.zeros(loop.agent.observation_space, loop.num_envs)
            timestep = loop.first_timestep(frame)
            return timestep, timestep.terminated if has_reset_steps else None

        self._loop, self._num_runs = loop, num_runs
        self._agent_like, self._state_like = loop.shapes
        if loop.learns:
            sums = jax.eval_shape(lambda: MetricSums.from_host(loop.reductions, NOTHING))
            self._state_like = self._state_like._replace(metric_sums=sums)
        self.results = Layout(jax.eval_shape(example))
        self.actions = Layout(jax.eval_shape(loop.action, self._state_like))

        def compiled(function: Any, learns: bool, **options: Any) -> Any:
            own = compiler_options.of_host(loop, num_runs, learns)
            donated = (1, 2) if learns else 2
            return jax.jit(function, donate_argnums=donated, compiler_options=own, **options)

        self.take_steps = compiled(self._take_steps, loop.learns)
        self.act = compiled(self._act, learns=False)
        self.learn_and_act = compiled(self._learn_and_act, learns=True)
        self.learn = compiled(self._learn, learns=True)

    def _take_steps(self, numbers: Tree, learner: Leaves, own: Leaves, words: jax.Array) -> Tree:
        """Takes this step, and then as many as the callback gives. Acting returns no `learner`."""

        def vector_step(carry: Tree) -> Tree:
            learnt, own, _, words = carry
            if self._loop.learns:
                learnt, own, actions = self._learn_and_act(numbers, learnt, own, words)
            else:
                own, actions = self._act(numbers, learner, own, words)
            return learnt, own, actions, callbacks.next_step(words, actions)

        actions = jnp.zeros((self._num_runs or 1) * self.actions.size, words.dtype)
        start = learner if self._loop.learns else None, own, actions, words
        return jax.lax.while_loop(
            lambda carry: carry[-1][callbacks.SERVER] > 0, vector_step, start
        )[:-1]

    def _act(self, numbers: Tree, params: Leaves, own: Leaves, words: jax.Array) -> Tree:
        agent_state = AgentState(shaped(self._agent_like.params, params))
        return self._step(numbers, agent_state, own, words, due=0)[1:]

    def _learn_and_act(self, numbers: Tree, learner: Leaves, own: Leaves, words: jax.Array) -> Tree:
        return self._step(numbers, shaped(self._agent_like, learner), own, words, due=None)

    def _learn(self, numbers: Tree, learner: Leaves, own: Leaves, counter: jax.Array) -> Tree:
        states = shaped(self._agent_like, learner), shaped(self._state_like, own)
        return tuple(map(jax.tree.leaves, self._loop.with_numbers(numbers).learn(*states, counter)))

    def _step(
        self, numbers: Tree, agent_state: AgentState, own: Leaves, words: jax.Array, due: int | None
    ) -> Tree:
        def of_one(numbers: Tree, agent_state: AgentState, state: LoopState, results: Tree) -> Tree:
            loop, (timestep, took_step) = (
                self._loop.with_numbers(numbers),
                self.results.unpack(results),
            )
            states = loop.step(agent_state, state, timestep, words[COUNTER], due, took_step)
            return *map(jax.tree.leaves, states), self.actions.pack(loop.action(states[1]))

        states, results = (agent_state, shaped(self._state_like, own)), words[HEADER:]
        if self._num_runs is None:
            return of_one(numbers, *states, results)
        learner, own, actions = jax.vmap(of_one)(
            numbers, *states, results.reshape(self._num_runs, -1)
        )
        return learner, own, actions.ravel()


def shaped(like: Tree, leaves: Leaves) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
