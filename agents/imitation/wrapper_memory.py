"""A wrapped agent's lesson: its own on the signals' rewards, then the signals', then cloning."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import AgentState, Metrics
from agents.memory import Lesson, Memory, repeat
from replay_memory import Ring, RingState, Step, sampling, views
from replay_memory.records import Tree

if TYPE_CHECKING:
    from agents.imitation.wrapper import Wrapper


@dataclasses.dataclass(frozen=True)
class WrapperMemory(Memory):
    inner: Any

    def ring(self, num_envs: int, stack_size: int) -> Ring:
        return self.inner.ring(num_envs, stack_size)

    def lessons_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return self.inner.lessons_by(steps, num_envs)

    def round_size(self, num_envs: int) -> int:
        return self.inner.round_size(num_envs)

    def learn(
        self,
        agent: Any,
        state: AgentState,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
    ) -> Lesson:
        own_key, signal_key, cloning_key = jax.random.split(key, 3)
        batch_size = self.inner.batch_size(agent.agent, ring)
        lesson = Lesson(state, ring_state, {}, jnp.zeros((), jnp.int32))
        if agent.reward_signals:
            rewards = functools.partial(agent.rewards, state)
            own = self.inner.learn(
                agent.agent, agent.inner(state), ring, ring_state, own_key, step, rewards
            )

            def train(signals: Tree, key: jax.Array) -> tuple[Tree, Metrics]:
                draw_key, key = jax.random.split(key)
                chosen = self.inner.draw(ring, ring_state, draw_key, batch_size)
                steps = views.steps(ring, ring_state, chosen.row, chosen.column)
                return _train_signals(agent, state, signals, steps, key)

            signals, sums = repeat(train, own.updates, state.counters["signals"], signal_key)
            learnt = agent.with_inner(state, own.state)
            learnt = learnt._replace(counters={**learnt.counters, "signals": signals})
            lesson = own._replace(state=learnt, metrics={**own.metrics, **sums})
        return _clone(agent, lesson, batch_size, cloning_key, step) if agent.cloning else lesson


def _train_signals(
    agent: "Wrapper", state: AgentState, signals: Tree, steps: Step, key: jax.Array
) -> tuple[Tree, Metrics]:
    draw_key, key = jax.random.split(key)
    batch = expert = agent.experience(state.params, steps)
    if rows := state.counters["expert"]:
        row, column, _ = sampling.uniform(agent.expert_ring, rows, draw_key, len(steps.reward))
        expert = agent.experience(state.params, views.steps(agent.expert_ring, rows, row, column))
    updated, metrics = {}, Metrics()
    for signal in agent.reward_signals:
        name, own = signal.name, signals[signal.name]
        updated[name], numbers = signal.update(own, batch, expert, agent.layout, key)
        numbers["reward"] = signal.strength * signal.reward(own, batch).mean()
        metrics |= {f"{name}_{label}": value for label, value in numbers.items()}
    return updated, metrics


def _clone(agent: Any, lesson: Lesson, batch_size: int, key: jax.Array, step: jax.Array) -> Lesson:
    state, counters = lesson.state, lesson.state.counters
    expert = agent.expert_ring, counters["expert"], agent.expert_steps
    params, own, loss, count = agent.cloning.learn(
        agent.agent, state.params, counters["cloning"], expert, batch_size, key, step
    )
    updates = lesson.updates if agent.reward_signals else count
    # A lesson's metrics are sums over its updates.
    numbers = {"cloning_loss": loss, "cloning_rate": agent.cloning.rate(agent.agent, step)}
    return lesson._replace(
        state=state._replace(params=params, counters={**counters, "cloning": own}),
        metrics={**lesson.metrics, **{name: updates * value for name, value in numbers.items()}},
        updates=updates,
    )
