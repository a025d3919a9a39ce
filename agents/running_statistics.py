"""Statistics of what `Agent.measure` gives for each step, which acting keeps and learning reads."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import RUNNING_STATISTICS, Agent
from agents.components.schedules import value_at
from agents.errors import InputError
from replay_memory import Step, moments
from replay_memory.records import Tree
from replay_memory.views import where_rows, zero_where

State = TypeVar("State", bound=Any)
# Recorded episodes are measured in this many lanes side by side, as if each were an environment.
_LANES = 64


class RunningStatistics(NamedTuple):
    """By name, each environment's `latest` value in its episode, and the `totals` over all."""

    latest: dict[str, jax.Array]
    totals: dict[str, dict[str, jax.Array]]

    @classmethod
    def empty(cls, agent: Agent, example: Step) -> "RunningStatistics":
        def no_totals(shape: tuple[int, ...]) -> dict[str, jax.Array]:
            extremes = {"min": jnp.full(shape, jnp.inf), "max": jnp.full(shape, -jnp.inf)}
            return jax.tree.map(jnp.float32, moments.no_moments(shape) | extremes)

        latest = jax.tree.map(jnp.zeros_like, _shapes(agent, example))
        return cls(latest, {name: no_totals(own.shape[1:]) for name, own in latest.items()})

    def add(
        self, agent: Agent, step: Step, took_step: jax.Array, env_steps: jax.Array | float
    ) -> "RunningStatistics":
        values, totals = _measure(agent, self.latest, step, env_steps), {}
        for name, before in self.totals.items():
            rows = values[name]
            counts = jnp.expand_dims(took_step, tuple(range(1, rows.ndim)))
            totals[name] = moments.merge(before, moments.of_rows(rows, took_step)) | {
                "min": jnp.minimum(before["min"], rows.min(0, where=counts, initial=jnp.inf)),
                "max": jnp.maximum(before["max"], rows.max(0, where=counts, initial=-jnp.inf)),
            }
        latest = {
            name: where_rows(took_step, zero_where(step.ended, values[name]), old)
            for name, old in self.latest.items()
        }
        return RunningStatistics(latest, totals)

    def add_recorded(
        self, agent: Agent, read: Callable[[jax.Array], Step], lanes: jax.Array
    ) -> "RunningStatistics":
        """Takes in whole episodes, which `split_into_lanes` has dealt. `read` takes their rows."""
        starts, ends = lanes.T

        def add_row(offset: jax.Array, own: RunningStatistics) -> RunningStatistics:
            rows = starts + offset
            return own.add(agent, read(jnp.minimum(rows, ends - 1)), rows < ends, 0.0)

        zeros = {
            n: jnp.zeros_like(x, shape=(len(lanes), *x.shape[1:])) for n, x in self.latest.items()
        }
        end = jax.lax.fori_loop(0, (ends - starts).max(), add_row, self._replace(latest=zeros))
        return self._replace(totals=end.totals)

    def restart(self, restarted: jax.Array) -> "RunningStatistics":
        """Players that share a learner have their environments one after another."""
        latest = {
            n: zero_where(jnp.resize(restarted, x.shape[:1]), x) for n, x in self.latest.items()
        }
        return self._replace(latest=latest)


def split_into_lanes(ended: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Cuts consecutive episodes into about equal parts. Returns the [lane, 2] starts and ends."""
    bounds = np.append(0, np.flatnonzero(ended) + 1)
    cuts = bounds[np.searchsorted(bounds, np.linspace(0, len(ended), _LANES + 1))]
    return np.stack([cuts[:-1], cuts[1:]], -1).astype(np.int32)


def with_statistics(state: State, totals: Tree) -> State:
    """Returns an agent's state as a learner step gets it."""
    if not totals:
        return state
    return state._replace(counters={**(state.counters or {}), RUNNING_STATISTICS: totals})


def without_statistics(state: State, before: State) -> State:
    """Undoes `with_statistics`, which was given `before`."""
    if not (isinstance(state.counters, dict) and RUNNING_STATISTICS in state.counters):
        return state
    counters = {name: own for name, own in state.counters.items() if name != RUNNING_STATISTICS}
    return state._replace(counters=counters or before.counters)


def overrides_measure(agent: Agent) -> bool:
    return type(agent).measure is not Agent.measure


def _measure(
    agent: Agent, before: Mapping[str, jax.Array], step: Step, env_steps: jax.Array | float
) -> dict[str, jax.Array]:
    present = agent.with_gamma(value_at(agent.gamma, jnp.float32(env_steps)))
    values = present.measure(before, step)
    if not isinstance(values, Mapping):
        raise InputError(f"{type(agent).__name__}.measure must return a dict of arrays, by name.")
    return {name: jnp.asarray(own, jnp.float32) for name, own in values.items()}


def _shapes(agent: Agent, example: Step) -> dict[str, jax.ShapeDtypeStruct]:
    owner, num_envs, read = f"{type(agent).__name__}.measure", len(example.reward), set[str]()

    def from_zeros(shape: tuple[int, ...]) -> dict[str, jax.Array]:
        before = collections.defaultdict[str, jax.Array](lambda: jnp.zeros(shape))
        values = _measure(agent, before, example, 0.0)
        read.update(before)
        return values

    try:
        shapes = jax.eval_shape(lambda: from_zeros((num_envs,)))
    except (TypeError, ValueError):
        # A value with more axes does not broadcast with [env] zeros.
        shapes = jax.eval_shape(lambda: from_zeros(()))
    if unknown := sorted(read - shapes.keys()):
        raise InputError(
            f"{owner} reads before[{unknown[0]!r}], but returns only {list(shapes)}. Return that "
            "entry too."
        )
    for name, like in shapes.items():
        if like.shape[:1] != (num_envs,):
            raise InputError(
                f"{owner} gives {name!r} the shape {like.shape}. Give it a first axis with an "
                f"entry for each of the {num_envs:,} environments."
            )
    return dict(shapes)
