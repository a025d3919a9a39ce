"""The one loop body: store the step, learn if it is due, choose the next action.

Everything here is pure. The next action is part of the state, so it makes no difference where a
driver pauses.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents import spaces
from agents.agent import Agent, AgentState, LearnerOutput, Mode
from agents.errors import InputError
from replay_memory import Ring, RingState, Step
from replay_memory.host_rows import HostStore
from replay_memory.records import Tree, cast_like
from replay_memory.views import push_frame
from runners.core import error_flags
from runners.core.clock import (
    LEARNER_STEPS,
    StepCounter,
    Stream,
    key_at,
    step_at,
    step_counters,
    stream_keys,
)
from runners.core.time_step import TimeStep


class Pending(NamedTuple):
    """The action that the environments are about to take, and what went with choosing it."""

    stack: Tree
    carry: Tree
    action: Tree
    extras: Tree


class MetricSums(NamedTuple):
    """The sums of an iteration's metrics, in the order of `Loop.metric_names`."""

    sums: jax.Array
    updates: jax.Array


class LoopState(NamedTuple):
    keys: jax.Array
    pending: Pending
    fault: jax.Array
    ring: RingState | None = None
    metric_sums: MetricSums | None = None
    last_result: TimeStep | None = None


class Loop:
    """Trains in `Mode.TRAIN`, and otherwise only acts. If `watched`, it keeps the last result."""

    def __init__(
        self,
        agent: Agent,
        num_envs: int,
        mode: Mode,
        clip_rewards: bool = False,
        watched: bool = False,
        observations_on_host: bool = False,
    ) -> None:
        self.agent, self.num_envs, self.mode = agent, num_envs, mode
        self.clip_rewards, self._watched = clip_rewards, watched
        self.learns = mode is Mode.TRAIN
        self.ring = agent.memory.ring(num_envs, agent.stack_size) if self.learns else None
        if observations_on_host:
            if not isinstance(self.ring, Ring):
                raise InputError(
                    "A team's replay stays on the device. Unbind Runner.replay_on_host."
                )
            self.ring = dataclasses.replace(self.ring, host_store=HostStore())
        # Finding the metrics' names traces an update, and `jit` keeps that trace for the loop.
        self._learner_step = jax.jit(self._learner_step_of, inline=True)
        self.init_agent = jax.jit(agent.init)

    def with_agent(self, agent: Agent) -> "Loop":
        """Returns this loop for an agent that differs only in its traced numbers."""
        twin = Loop(agent, self.num_envs, self.mode, self.clip_rewards)
        twin.metric_names = self.metric_names
        return twin

    @functools.cached_property
    def shapes(self) -> tuple[AgentState, LoopState]:
        """The shapes of the whole state, apart from the metric_sums. Nothing is allocated."""

        def build() -> tuple[AgentState, LoopState]:
            agent_state = self.agent.init(jax.random.key(0))
            frame = spaces.zeros(self.agent.observation_space, self.num_envs)
            keys = jnp.asarray(stream_keys([0]))
            return agent_state, self._begin(agent_state.params, keys, frame)

        shapes: tuple[AgentState, LoopState] = jax.eval_shape(build)
        return shapes

    @functools.cached_property
    def metric_names(self) -> list[str]:
        if not self.learns:
            return []
        agent_state, state = self.shapes
        key, step = jax.eval_shape(lambda: (jax.random.key(0), jnp.zeros(())))
        metrics = self._learner_step.eval_shape(agent_state, state.ring, key, step).metrics
        # A fault names the first that is not finite, and a loss explains the others.
        return sorted(metrics, key=lambda name: ("loss" not in name, name))

    @property
    def error_names(self) -> Sequence[str]:
        return [*error_flags.input_names(self.agent), *self.metric_names]

    def step_counters(self, step: int, vector_steps: int) -> NDArray[np.uint32]:
        """Returns the step_counters of the vector_steps that follow `step`."""
        steps = step + self.num_envs * np.arange(vector_steps + 1, dtype=np.int64)
        learner_steps = self.agent.memory.learner_steps_by(steps, self.num_envs) * self.learns
        return step_counters(steps[1:], np.diff(learner_steps))

    def begin(self, params: Tree, keys: jax.Array, frame: Tree) -> tuple[LoopState, Tree]:
        """Returns the first state, and the first action in the environments' units."""
        state = self._begin(params, keys, frame)
        if self.learns:
            metric_sums = MetricSums(jnp.zeros(len(self.metric_names)), jnp.zeros((), jnp.int32))
            state = state._replace(metric_sums=metric_sums)
        return state, self.action(state)

    def action(self, state: LoopState) -> Tree:
        return spaces.to_environment(self.agent.action_space, state.pending.action)

    def advance(
        self,
        agent_state: AgentState,
        state: LoopState,
        timestep: TimeStep,
        counter: StepCounter,
        learn: bool,
    ) -> tuple[AgentState, LoopState]:
        """Takes in the result of the pending action. Without `learn`, none may be due."""
        before, flags = state, error_flags.input_errors(self.agent, timestep)
        state = state._replace(fault=error_flags.note(state.fault, flags, counter))
        if self.ring is not None and state.ring is not None:
            step = self._step(state.pending, timestep)
            carry = self.agent.observe(state.pending.carry, step.reward)
            state = state._replace(
                ring=self.ring.add(state.ring, step), pending=state.pending._replace(carry=carry)
            )
            if learn:
                agent_state, state = self._learn(agent_state, state, counter)
        is_first = timestep.terminated | timestep.truncated
        pending = self._choose(
            agent_state.params, state.keys, state.pending, timestep.observation, is_first, counter
        )
        last_result = timestep if self._watched else None
        return agent_state, cast_like(
            before, state._replace(pending=pending, last_result=last_result)
        )

    def restart(
        self,
        params: Tree,
        state: LoopState,
        frame: Tree,
        restarted: jax.Array,
        counter: StepCounter,
    ) -> LoopState:
        """Truncates the episodes of the `restarted` environments, which now show `frame`."""
        assert self.ring is not None and state.ring is not None
        fresh = self._choose(params, state.keys, state.pending, frame, restarted, counter)
        pending = jax.tree.map(
            functools.partial(jax.vmap(jnp.where), restarted), fresh, state.pending
        )
        return state._replace(pending=pending, ring=self.ring.truncate(state.ring, restarted))

    def _begin(self, params: Tree, keys: jax.Array, frame: Tree) -> LoopState:
        agent, counter = self.agent, jnp.zeros(3, jnp.uint32)
        stack = spaces.zeros(agent.observation_space, self.num_envs, agent.stack_size)
        nothing = Pending(stack, agent.init_carry(self.num_envs), None, None)
        is_first = jnp.ones(self.num_envs, bool)
        pending = self._choose(params, keys, nothing, frame, is_first, counter)
        timestep = TimeStep(jnp.zeros(self.num_envs), is_first, is_first, frame, frame)
        fault = error_flags.note(
            error_flags.none(), error_flags.input_errors(agent, timestep), counter
        )
        ring = self.ring.init(self._step(pending, timestep)) if self.ring else None
        return LoopState(
            keys, pending, fault, ring, last_result=timestep if self._watched else None
        )

    def _choose(
        self,
        params: Tree,
        keys: jax.Array,
        last: Pending,
        frame: Tree,
        is_first: Tree,
        counter: StepCounter,
    ) -> Pending:
        agent = self.agent
        stack = push_frame(last.stack, frame, is_first) if agent.stack_size > 1 else frame
        key = key_at(keys, Stream.ACTING, counter)
        action, carry, extras = agent.act(
            params, last.carry, stack, is_first, key, step_at(counter), self.mode
        )
        return Pending(stack, carry, action, extras)

    def _step(self, pending: Pending, timestep: TimeStep) -> Step:
        frame = pending.stack
        reward = self.agent.reward_of(timestep.reward, timestep.next_observation)
        if self.agent.stack_size > 1:
            frame = jax.tree.map(lambda stack: stack[..., -1], frame)
        return Step(
            observation=frame,
            action=pending.action,
            reward=jnp.clip(reward, -1.0, 1.0) if self.clip_rewards else reward,
            terminated=timestep.terminated,
            truncated=timestep.truncated,
            next_observation=timestep.next_observation,
            extras=pending.extras,
        )

    def _learner_step_of(
        self, agent_state: AgentState, ring_state: RingState, key: jax.Array, step: jax.Array
    ) -> LearnerOutput:
        assert self.ring is not None
        return self.agent.memory.learn(self.agent, agent_state, self.ring, ring_state, key, step)

    def _learn(
        self, agent_state: AgentState, state: LoopState, counter: StepCounter
    ) -> tuple[AgentState, LoopState]:
        assert state.ring is not None
        ring = state.ring

        def learner_step(index: jax.Array, carry: tuple[AgentState, Tree, MetricSums]) -> Tree:
            agent_state, priorities, metric_sums = carry
            key = key_at(state.keys, Stream.LEARNING, counter, index)
            # Otherwise XLA moves the reading of a rollout out of this loop, into every vector step.
            _, ring_state = jax.lax.optimization_barrier(
                (index, ring._replace(priorities=priorities))
            )
            result = self._learner_step(agent_state, ring_state, key, step_at(counter))
            sums = jnp.array([result.metrics[name] for name in self.metric_names], jnp.float32)
            metric_sums = MetricSums(metric_sums.sums + sums, metric_sums.updates + result.updates)
            return cast_like(carry, (result.state, result.ring_state.priorities, metric_sums))

        agent_state, priorities, metric_sums = jax.lax.fori_loop(
            jnp.uint32(0),
            counter[LEARNER_STEPS],
            learner_step,
            (agent_state, ring.priorities, state.metric_sums),
        )
        offset = len(error_flags.input_names(self.agent))
        return agent_state, state._replace(
            ring=ring._replace(priorities=priorities),
            metric_sums=metric_sums,
            fault=error_flags.note(state.fault, ~jnp.isfinite(metric_sums.sums), counter, offset),
        )
