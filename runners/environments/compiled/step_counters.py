"""Finds where a gymnax-style environment counts its steps, if it does not name its time limit.

An ending that comes from a count which the agent cannot see is a time limit (Pardo et al. 2018).
One that comes from a count in the observation is a part of the task.
"""

import contextvars
import copy
import functools
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Space
from numpy.typing import NDArray

from replay_memory.records import Tree, cast_like

# What each step adds to the counters, by the position of a state's leaf. All else in it is 0.
Ticks = dict[int, NDArray[Any]]
_COPIES = 32


def find_hidden(env: Any, params: Any, action_space: Space[Any]) -> Ticks:
    """Tries two steps of some copies, with random actions.

    A counter moves by the same amount at each step of each copy. It is hidden if it has no effect
    on the observation, or on anything in the state but other counters.
    """
    # A loop is being traced, and another thread is outside that trace.
    with futures.ThreadPoolExecutor(1) as thread:
        find = functools.partial(_find_hidden, env, params, copy.deepcopy(action_space))
        return thread.submit(contextvars.copy_context().run, find).result()


def wound_back(state: Tree, ticks: Ticks) -> Tree:
    leaves, structure = jax.tree.flatten(state)
    for position, tick in ticks.items():
        leaves[position] = leaves[position] - tick
    return jax.tree.unflatten(structure, leaves)


def _find_hidden(env: Any, params: Any, action_space: Space[Any]) -> Ticks:
    action_space.seed(0)
    keys = jax.random.split(jax.random.key(0), (3, _COPIES))

    def actions() -> Tree:
        samples = (action_space.sample() for _ in range(_COPIES))
        return jax.tree.map(lambda *each: np.stack(each), *samples)

    @jax.jit
    @jax.vmap
    def step(key: jax.Array, state: Tree, action: Tree) -> Tree:
        observation, after, _, done, _ = env.step(key, state, action, params)
        return observation, cast_like(state, after), jnp.asarray(done, bool).reshape(())

    first = jax.jit(jax.vmap(lambda key: env.reset(key, params)[1]))(keys[0])
    _, second, done = step(keys[1], first, actions())
    observation, third, done_next = step(keys[2], second, last_actions := actions())
    goes_on = ~np.asarray(done | done_next)
    if not goes_on.any():
        return {}

    def numbers(tree: Tree) -> dict[int, NDArray[Any]]:
        leaves = enumerate(jax.tree.leaves(tree))
        return {i: np.asarray(x)[goes_on] for i, x in leaves if jnp.issubdtype(x.dtype, jnp.number)}

    states, ticks = [numbers(state) for state in (first, second, third)], Ticks()
    for position in states[0]:
        changes = np.diff([state[position] for state in states], axis=0)
        ticks[position] = changes[0, 0] * np.isclose(changes, changes[0, 0]).all((0, 1))

    def apart_from_counters(observation: Tree, state: Tree) -> list[NDArray[Any]]:
        rest = (leaf[:, ticks[position] == 0] for position, leaf in numbers(state).items())
        return [*(np.asarray(leaf)[goes_on] for leaf in jax.tree.leaves(observation)), *rest]

    expected, hidden = apart_from_counters(observation, third), Ticks()
    for position, tick in ticks.items():
        # A counter may lie in one array with what is observed, so each element is tried alone.
        for place in map(tuple, np.argwhere(tick)):
            alone = np.zeros_like(tick)
            alone[place] = tick[place]
            found = step(keys[2], wound_back(second, {position: alone}), last_actions)[:2]
            if all(map(np.array_equal, apart_from_counters(*found), expected)):
                hidden[position] = hidden.get(position, 0) + alone
    return hidden
