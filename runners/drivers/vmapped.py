"""Runs several compiled runs as one vmapped program, each in a lane of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.settings import traced
from replay_memory.records import Tree
from runners.drivers.compiled import CompiledDriver, longest_chunk
from runners.environments.spec import Episode


class VmappedRuns(CompiledDriver):
    """Its state has a leading axis of runs, and one clock, so learning never becomes a `select`.

    A lane's results do not depend on what the others hold. One that is not loaded runs idle.
    """

    def __init__(self, drivers: Sequence[CompiledDriver]) -> None:
        self._first, self._count = drivers[0], len(drivers)
        vars(self).update(vars(self._first.with_loop(self._first.loop)))
        own = [traced.numbers(driver.loop.agent) for driver in drivers]
        columns = {path: [numbers[path] for numbers in own] for path in own[0]}
        self._numbers = {p: np.array(c, np.float32) for p, c in columns.items() if len(set(c)) > 1}
        self._longest_chunk = longest_chunk(self._count * self.loop.num_envs)
        self._chunk = jax.jit(self._chunk_of_all, donate_argnums=(0, 1, 2))

    def can_trace(self) -> bool:
        """Returns whether the agent's code accepts arrays for the numbers that differ."""
        agent_state, state = self.loop.shapes

        def learner_step(numbers: Tree, agent_state: Tree, ring: Tree) -> Tree:
            agent = traced.with_numbers(self.loop.agent, numbers)
            key, step = jax.random.key(0), jnp.zeros(())
            return agent.memory.learn(agent, agent_state, self.loop.ring, ring, key, step)  # type: ignore[arg-type]

        numbers = {path: column[0] for path, column in self._numbers.items()}
        try:
            jax.eval_shape(learner_step, numbers, agent_state, state.ring)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            return False
        return True

    def load(self, lane: int, driver: CompiledDriver) -> None:
        """Takes over a driver's state, and its clock."""
        own = driver.agent_state, driver.state, driver.world
        if not hasattr(self, "state"):
            self.agent_state, self.state, self.world = _repeat(own, self._count)
        self.agent_state, self.state, self.world = _write(self._whole, lane, own)
        self.step = driver.step
        del driver.agent_state, driver.state, driver.world

    def unload(self, lane: int, driver: CompiledDriver) -> None:
        """Gives a driver a copy of its lane."""
        driver.agent_state, driver.state, driver.world = _read(self._whole, lane)
        driver.step = self.step

    def run_all(self, steps: int) -> list[list[Episode]]:
        """Takes up to `steps` steps in each lane. Faults are left in `state.fault`."""
        by_run: list[list[Episode]] = [[] for _ in range(self._count)]
        for episode in self._run(-(-steps // self.loop.num_envs), until_ending=False):
            lane, env = divmod(episode.env, self.loop.num_envs)
            by_run[lane].append(episode._replace(env=env))
        return by_run

    @property
    def _whole(self) -> Tree:
        return self.agent_state, self.state, self.world

    def _chunk_of_all(self, *arguments: Any) -> Tree:
        def one(numbers: Tree, *own: Tree) -> Tree:
            driver = self._first
            if numbers:
                agent = traced.with_numbers(self.loop.agent, numbers)
                driver = driver.with_loop(self.loop.with_agent(agent))
            return driver._chunk_of(*own, *arguments[3:])

        *states, endings, done = jax.vmap(one, out_axes=(0, 0, 0, 1, None))(
            self._numbers, *arguments[:3]
        )
        return *states, jax.lax.collapse(endings, 1, 3), done


@functools.partial(jax.jit, static_argnums=1)
def _repeat(tree: Tree, count: int) -> Tree:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), tree)


@functools.partial(jax.jit, donate_argnums=0)
def _write(whole: Tree, lane: jax.Array, own: Tree) -> Tree:
    return jax.tree.map(lambda all_, one: all_.at[lane].set(one), whole, own)


@jax.jit
def _read(whole: Tree, lane: jax.Array) -> Tree:
    return jax.tree.map(lambda leaf: leaf[lane], whole)
