"""The one loop body, in three parts: `store` the step, `learn` if it is due, and `act`.

Everything here is pure. The next action is part of the state, so it makes no difference where a
driver pauses.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents import spaces
from agents.agent import Agent, AgentState, LearnerOutput, Mode
from agents.components.metrics import Metric
from agents.errors import InputError
from agents.lost_writes import refuse_lost_writes
from agents.multi_agent.simulator import Simulator
from agents.running_statistics import (
    RunningStatistics,
    overrides_measure,
    split_into_lanes,
    with_statistics,
    without_statistics,
)
from agents.settings import traced
from replay_memory import Ring, Step
from replay_memory.dataset import fill
from replay_memory.devices import BY_ROW, ONE_DEVICE, WHOLE, Devices
from replay_memory.records import GoalFunctions, InfoShapes, Tree, cast_like
from replay_memory.ring import Buffer, BufferState, writable
from replay_memory.views import push_frame, where_rows
from runners.core import clock, error_flags
from runners.core.clock import LEARNER_STEPS, StepCounter, Stream
from runners.core.metric_sums import NOTHING, MetricSums, name_of_each_total
from runners.core.time_step import TimeStep
from runners.core.trail import Trail

T = TypeVar("T")
_MOST_KEPT = 32


class Pending(NamedTuple):
    """The action that the environments are about to take, and what went with choosing it."""

    stack: Tree
    carry: Tree
    action: Tree
    extras: Tree


class LoopState(NamedTuple):
    keys: jax.Array
    pending: Pending
    error_flag: jax.Array
    buffer_state: BufferState = None
    metric_sums: MetricSums | None = None
    trail: Trail | None = None
    # By the names of `Agent.learners`, for those that measure anything.
    running_statistics: dict[str, RunningStatistics] | None = None

    def lend_statistics(self, agent_state: AgentState) -> AgentState:
        """Returns the agent's state as a learner step gets it. A team's has each learner's."""
        totals = {owner: own.totals for owner, own in (self.running_statistics or {}).items()}
        return with_statistics(agent_state, totals.get("", totals))


class Loop:
    """Trains in `Mode.TRAIN`, and otherwise only acts. If `watched`, it keeps a `Trail`.

    Attributes:
        info_shapes: Those of the entries of `info` that each time step brings.
        numbers: Those of the agent's traced numbers that programs take as arguments, by path.
    """

    is_offline: ClassVar[bool] = False

    def __init__(
        self,
        agent: Agent,
        num_envs: int,
        mode: Mode,
        clip_rewards: bool = False,
        watched: bool = False,
        observations_on_host: bool = False,
        goals: GoalFunctions | None = None,
        devices: Devices = ONE_DEVICE,
        info_shapes: InfoShapes | None = None,
    ) -> None:
        if clip_rewards and agent.reads_rewards:
            raise InputError(
                "With Runner.clip_rewards, the agent would read clipped rewards in training and "
                "whole ones afterwards. Set that or the agent's previous_reward to False."
            )
        self.agent, self.num_envs, self.mode = agent, num_envs, mode
        self.clip_rewards, self._watched, self.devices = clip_rewards, watched, devices
        self.learns, self.info_shapes = (
            mode is Mode.TRAIN,
            dict(sorted((info_shapes or {}).items())),
        )
        if self.learns and self.info_shapes.keys() != set(agent.info_keys):
            raise InputError("An agent with info_keys needs an environment or a dataset with them.")
        self.buffer = self._create_buffer() if self.learns else None
        if goals or devices.count > 1:
            self.buffer = dataclasses.replace(cast(Ring, self.buffer), goals=goals, devices=devices)
        if self.buffer and observations_on_host:
            self.buffer = self.buffer.with_observations_on_host()
        self.numbers: Mapping[str, Tree] = {}
        self._original, self._kept = self, dict[Hashable, Any]()
        # Finding the metrics' names traces an update, and `jit` keeps that trace for the loop.
        self._learner_step = self.jit(type(self).learner_step, inline=True)
        self._init_agent = self.jit(lambda loop, *arguments: loop.agent.init(*arguments))

    def init_agent(self, key: jax.Array, *params: Tree) -> AgentState:
        """Starts from `params`, if they are given."""
        return cast(AgentState, self._init_agent(self.numbers, key, *params))

    def begin(
        self, params: Tree, keys: jax.Array, frame: Tree, simulator: Simulator | None = None
    ) -> tuple[LoopState, Tree]:
        """Returns the first state, and the first action in the environments' units."""
        state = self._begin(params, keys, frame, simulator)
        if self.learns:
            state = state._replace(metric_sums=MetricSums.from_host(self.reductions, NOTHING))
        return state, self.action(state)

    def action(self, state: LoopState) -> Tree:
        """Returns the pending action in the environments' units."""
        return spaces.to_environment(self.agent.action_space, state.pending.action)

    def store(
        self,
        state: LoopState,
        timestep: TimeStep,
        counter: StepCounter,
        took_step: jax.Array | None = None,
    ) -> LoopState:
        """Takes in the result of the pending action. In training it goes into the buffer.

        Where `took_step` is false an environment was only reset, and nothing is stored.
        """

        def check(flag: jax.Array, timestep: TimeStep, counter: StepCounter) -> jax.Array:
            return error_flags.note(flag, error_flags.input_errors(self.agent, timestep), counter)

        has_flag_for_each_device = state.error_flag.ndim == 2
        if has_flag_for_each_device:
            check = self.devices.map(check, (BY_ROW, BY_ROW, WHOLE), BY_ROW)
        step = self._step(state.pending, timestep)
        new = state._replace(
            error_flag=check(state.error_flag, timestep, counter),
            trail=state.trail.add(step) if state.trail else None,
        )
        if self.learns or self.agent.reads_rewards:
            carry = self.agent.observe(state.pending.carry, step.reward)
            new = new._replace(pending=state.pending._replace(carry=carry))
        if state.running_statistics:
            new = new._replace(running_statistics=self._measure(state, step, took_step, counter))
        if self.buffer and took_step is None:
            new = new._replace(buffer_state=self.buffer.add(state.buffer_state, step))
        elif self.buffer:
            new = new._replace(
                buffer_state=cast(Ring, self.buffer).add(state.buffer_state, step, took_step)
            )
        return _in_dtypes_of(state, new)

    def learn(
        self,
        agent_state: AgentState,
        state: LoopState,
        counter: StepCounter,
        due: int | None = None,
    ) -> tuple[AgentState, LoopState]:
        """Takes the learner steps that `counter` says are due, which may be none.

        A caller that knows their number while it is traced passes it as `due`.
        """
        if due == 0:
            return agent_state, state

        def learner_step(index: jax.Array, carry: tuple[AgentState, Tree, MetricSums]) -> Tree:
            agent_state, written, sums = carry
            key = clock.key_at(state.keys, Stream.LEARNING, counter, index)
            buffer_state = state.buffer_state._replace(**written)
            # Otherwise XLA moves the reading of a rollout out of this loop, into every vector step.
            _, buffer_state = jax.lax.optimization_barrier((index, buffer_state))
            step = clock.step_at(counter)
            output = self._learner_step(self.numbers, agent_state, buffer_state, key, step)
            sums = sums.add(self.reductions, output)
            learnt = self.devices.place(output.state, WHOLE)
            return cast_like(carry, (learnt, writable(output.buffer_state), sums))

        carry = state.lend_statistics(agent_state), writable(state.buffer_state), state.metric_sums
        learnt, written, sums = jax.lax.fori_loop(
            np.uint32(0),
            counter[LEARNER_STEPS] if due is None else np.uint32(due),
            learner_step,
            carry,
        )
        # Any other metric is a diagnostic, which may be NaN while learning goes well.
        is_loss = np.array(["loss" in name for name in name_of_each_total(self.reductions)], bool)
        diverged = ~jnp.isfinite(sums.totals) & is_loss
        offset = len(error_flags.input_names(self.agent))
        new = state._replace(
            buffer_state=state.buffer_state._replace(**written),
            metric_sums=sums,
            error_flag=error_flags.note(state.error_flag, diverged, counter, offset),
        )
        return without_statistics(learnt, agent_state), _in_dtypes_of(state, new)

    def step(
        self,
        agent_state: AgentState,
        state: LoopState,
        timestep: TimeStep,
        counter: StepCounter,
        due: int | None = None,
        took_step: jax.Array | None = None,
        simulator: Simulator | None = None,
    ) -> tuple[AgentState, LoopState]:
        """The whole body, which follows each step of the environments.

        A `simulator` holds the games that the time step's `observation` shows.
        """
        state = self.store(state, timestep, counter, took_step)
        if self.learns:
            agent_state, state = self.learn(agent_state, state, counter, due)
        return agent_state, self.act(agent_state.params, state, timestep, counter, simulator)

    def act(
        self,
        params: Tree,
        state: LoopState,
        timestep: TimeStep,
        counter: StepCounter,
        simulator: Simulator | None = None,
    ) -> LoopState:
        """Chooses the next pending action."""
        frame, is_first = timestep.observation, timestep.terminated | timestep.truncated
        pending = self._choose(
            params, state.keys, state.pending, frame, is_first, counter, simulator
        )
        return _in_dtypes_of(state, state._replace(pending=pending))

    def learner_step(
        self, agent_state: AgentState, buffer_state: BufferState, key: jax.Array, step: jax.Array
    ) -> LearnerOutput:
        memory = self.agent.memory
        return memory.learn(self.agent, agent_state, self.buffer, buffer_state, key, step)

    def restart(
        self,
        params: Tree,
        state: LoopState,
        frame: Tree,
        restarted: jax.Array,
        counter: StepCounter,
    ) -> LoopState:
        """Truncates the episodes of the `restarted` environments, which now show `frame`."""
        assert self.buffer is not None
        fresh = self._choose(params, state.keys, state.pending, frame, restarted, counter)
        pending = where_rows(restarted, fresh, state.pending)
        if statistics := state.running_statistics:
            statistics = {owner: own.restart(restarted) for owner, own in statistics.items()}
        return state._replace(
            pending=pending,
            buffer_state=self.buffer.truncate(state.buffer_state, restarted),
            running_statistics=statistics,
        )

    def prefill(self, state: LoopState, steps: Step) -> LoopState:
        """Puts recorded steps into a ring. They get zeros for the extras of acting."""
        extras = jax.tree.map(
            lambda leaf: np.zeros((len(steps.reward), *leaf.shape[1:]), leaf.dtype),
            state.pending.extras,
        )
        steps = steps._replace(extras=extras)
        if state.running_statistics:
            lanes = split_into_lanes(np.asarray(steps.ended))
            state = self.measure_recorded(state, Loop._read_recorded, steps, lanes)
        return state._replace(buffer_state=fill(cast(Ring, self.buffer), state.buffer_state, steps))

    def measure_recorded(
        self, state: LoopState, read: Callable[..., Step], source: Tree, lanes: NDArray[np.int32]
    ) -> LoopState:
        """Adds whole episodes to the statistics. `read(loop, source, rows)` gives their steps."""

        def add(loop: Loop, statistics: Tree, source: Tree, lanes: jax.Array) -> Tree:
            read_rows = functools.partial(read, loop, source)
            return {"": statistics[""].add_recorded(loop.agent.unwrapped, read_rows, lanes)}

        program = self.kept(read, lambda loop: loop.jit(add))
        added = program(self.numbers, state.running_statistics, source, lanes)
        return state._replace(running_statistics=added)

    def step_counters(self, step: int, length: int) -> NDArray[np.uint32]:
        """Returns the counters of the `length` vector steps that follow `step`."""
        steps = step + self.num_envs * np.arange(length + 1, dtype=np.int64)
        if not self.learns:
            return clock.step_counters(steps[1:], np.zeros(length, np.int64))
        return clock.step_counters(steps[1:], np.diff(self.learner_steps_by(steps)))

    def learner_steps_by(self, steps: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.agent.memory.learner_steps_by(steps, self.num_envs)

    @property
    def iteration_unit(self) -> int:
        return self.agent.memory.iteration_unit(self.num_envs)

    def readable(self, buffer_state: BufferState) -> BufferState:
        """Returns all that a learner step reads, given the part of it that a `LoopState` holds."""
        return buffer_state

    def sample(self, buffer_state: BufferState, seed: int, size: int) -> Tree:
        """Returns steps to look at, as NumPy arrays."""
        rows, key = self.readable(buffer_state), jax.random.key(seed)
        batch = self.agent.memory.sample(self.agent, self.buffer, rows, key, size)
        return jax.tree.map(np.array, self.devices.gathered(batch))

    def with_numbers(self, numbers: Mapping[str, Tree]) -> Self:
        """Returns this loop with other values, or arrays, for its agent's traced numbers."""
        agent = traced.with_numbers(self.agent, numbers)
        return self.for_agent(agent, {**self.numbers, **numbers}) if numbers else self

    def for_agent(self, agent: Agent, numbers: Mapping[str, Tree]) -> Self:
        """Returns a twin, which shares what is `kept`. Its agent may differ in these `numbers`."""
        twin = copy.copy(self)
        twin.agent, twin.numbers = agent, numbers
        return twin

    def kept(self, name: Hashable, make: Callable[["Loop"], T]) -> T:
        """Makes a trace or a program once for this loop and its twins, from the first of them."""
        if name not in self._kept:
            self._kept[name] = make(self._original)
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return cast(T, self._kept[name])

    def jit(self, function: Callable[..., Tree], **options: Any) -> Any:
        """Compiles `function(loop, *arguments)`, to be called with numbers in the loop's place."""

        def with_numbers(numbers: Mapping[str, Tree], *arguments: Tree) -> Tree:
            return function(self._original.with_numbers(numbers), *arguments)

        with_numbers.__name__ = function.__name__
        return jax.jit(with_numbers, **options)

    @property
    def form(self) -> tuple[Hashable, ...]:
        """All that its programs depend on beside the agent, unless the buffer calls the host."""
        options = self.mode, self.clip_rewards, self._watched
        return self.num_envs, *options, self.devices.count, *self.info_shapes.items()

    @property
    def shapes(self) -> tuple[AgentState, LoopState]:
        """The shapes of the whole state, apart from the metric sums. Nothing is allocated."""
        return self.kept("shapes", lambda loop: jax.eval_shape(loop._blank_states))

    def learner_step_shapes(self) -> tuple[AgentState, BufferState, jax.Array, jax.Array]:
        """Returns the shapes of the arguments of `learner_step`."""
        agent_state, state = self.shapes
        key, step = jax.eval_shape(lambda: (jax.random.key(0), jnp.zeros(())))
        buffer_state = jax.eval_shape(self.readable, state.buffer_state)
        return state.lend_statistics(agent_state), buffer_state, key, step

    @property
    def reductions(self) -> dict[str, type[Metric]]:
        """The kind of each metric, such as `Mean`, by name."""

        def find(loop: Loop) -> dict[str, type[Metric]]:
            shapes = self.numbers, *loop.learner_step_shapes()
            metrics = refuse_lost_writes(loop._learner_step, *shapes).metrics
            names = sorted(metrics, key=lambda name: ("loss" not in name, name))
            return {name: type(metrics[name]) for name in names}

        return self.kept("reductions", find) if self.learns else {}

    @property
    def metric_names(self) -> list[str]:
        return list(self.reductions)

    def check_error_flag(self, flag: jax.Array) -> None:
        names = [*error_flags.input_names(self.agent), *name_of_each_total(self.reductions)]
        error_flags.report(flag, names, "training" if self.learns else "evaluation")

    def first_timestep(self, frame: Tree) -> TimeStep:
        """Returns what the environments would give had they just ended, with no reward."""
        ended = jnp.ones(self.num_envs, bool)
        reward = jnp.zeros((self.num_envs, *self.agent.reward_shape))
        info = {
            key: jnp.zeros((self.num_envs, *shape), jnp.float32)
            for key, shape in self.info_shapes.items()
        }
        return TimeStep(reward, ended, ended, frame, frame, info)

    def _create_buffer(self) -> Buffer:
        return self.agent.memory.buffer(self.num_envs, self.agent.stack_size)

    def _blank_states(self) -> tuple[AgentState, LoopState]:
        agent_state = self.init_agent(jax.random.key(0))
        if not self.learns:
            agent_state = agent_state._replace(params=self.agent.policy_params(agent_state.params))
        frame = spaces.zeros(self.agent.observation_space, self.num_envs)
        return agent_state, self._begin(
            agent_state.params, jnp.asarray(clock.stream_keys([0])), frame
        )

    def _empty_buffer(self, example: Step) -> BufferState:
        return self.buffer.init(example) if self.buffer else None

    def _begin(
        self, params: Tree, keys: jax.Array, frame: Tree, simulator: Simulator | None = None
    ) -> LoopState:
        agent, counter, timestep = self.agent, clock.at_start(), self.first_timestep(frame)
        stack = spaces.zeros(agent.observation_space, self.num_envs, agent.stack_size)
        nothing = Pending(stack, agent.init_carry(self.num_envs), None, None)
        pending = self._choose(
            params, keys, nothing, frame, timestep.terminated, counter, simulator
        )
        errors, example = error_flags.input_errors(agent, timestep), self._step(pending, timestep)
        state = LoopState(
            keys=keys,
            pending=pending,
            error_flag=error_flags.note(error_flags.none(), errors, counter),
            buffer_state=self._empty_buffer(example),
            trail=Trail.empty(example) if self._watched else None,
        )
        statistics = self._empty_statistics(state.buffer_state, example)
        return state._replace(running_statistics=statistics)

    def _empty_statistics(
        self, buffer_state: BufferState, example: Step
    ) -> dict[str, RunningStatistics] | None:
        measuring = {n: own for n, own in self.agent.learners.items() if overrides_measure(own)}
        if not (self.buffer and measuring):
            return None
        steps = self.buffer.by_learner(buffer_state, example)
        found = {n: RunningStatistics.empty(own, steps[n][0]) for n, own in measuring.items()}
        return {owner: own for owner, own in found.items() if own.totals} or None

    def _measure(
        self, state: LoopState, step: Step, took_step: jax.Array | None, counter: StepCounter
    ) -> dict[str, RunningStatistics]:
        assert self.buffer and state.running_statistics
        steps, added = self.buffer.by_learner(state.buffer_state, step), {}
        for owner, before in state.running_statistics.items():
            own, is_stored = steps[owner]
            is_stored = is_stored if took_step is None else took_step
            learner = self.agent.learners[owner]
            added[owner] = before.add(learner, own, is_stored, clock.step_at(counter))
        return added

    def _read_recorded(self, steps: Step, rows: jax.Array) -> Step:
        return cast(Step, jax.tree.map(lambda leaf: leaf[rows], steps))

    def _choose(
        self,
        params: Tree,
        keys: jax.Array,
        last: Pending,
        frame: Tree,
        is_first: Tree,
        counter: StepCounter,
        simulator: Simulator | None = None,
    ) -> Pending:
        agent = self.agent
        stack = push_frame(last.stack, frame, is_first) if agent.stack_size > 1 else frame
        key, step = clock.key_at(keys, Stream.ACTING, counter), clock.step_at(counter)
        inputs: Any = params, last.carry, stack, is_first, key, step, self.mode
        to_search: dict[str, Any] = (
            {"simulator": simulator} if agent.uses_simulator(self.mode) else {}
        )
        action, carry, extras = agent.act(*inputs, **to_search)
        return Pending(stack, carry, action, extras)

    def _step(self, pending: Pending, timestep: TimeStep) -> Step:
        frame, reward = pending.stack, timestep.reward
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
            info=timestep.info,
        )


def _in_dtypes_of(old: LoopState, new: LoopState) -> LoopState:
    return cast(LoopState, cast_like(old, new))
