"""The replay as an agent describes it, and the learner step that draws from it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import Agent, AgentState, LearnerOutput, Lookahead, Memory, Metrics
from agents.components import statistics
from agents.components.augmentation import augment_batch
from agents.components.metrics import collect
from agents.components.schedules import Schedule, final_value, value_at
from agents.components.statistics import OBSERVATIONS
from agents.errors import InputError
from agents.hindsight import Hindsight
from agents.networks.normalizers import VectorNormalizer
from agents.resets.resets import UPDATES_SINCE_RESET, Resets
from agents.settings import (
    Count,
    Count32,
    Fixed,
    Fraction,
    Limit,
    NonNegative,
    Settings,
    Size,
    configurable,
)
from replay_memory import Ring, RingState, Transitions, sampling, views
from replay_memory.annotations import Declared
from replay_memory.records import Tree

# Keeps a step with zero loss in the draw, and its importance weight finite.
_SMALLEST_PRIORITY = 1e-10
# The observations' statistics as the run began, such as those of an initial policy.
_FIRST_MOMENTS = "first_moments"


@configurable
class ReplayBuffer(Settings):
    """The size of a replay and of its batches.

    Attributes:
        replay_capacity: Observations kept, over all environments. An episode holds one more
            observation than it has steps.
        batch_size: Examples in one update.
        priority_exponent: A prioritized step is drawn in proportion to its loss to this power.
        importance_exponent: Its weight is its probability to minus this power.
        max_priority_weight: A sequence's loss is this share of its steps' largest, plus the rest
            of their mean.
        hindsight: Relabels the goals of drawn steps.
        sequence_period: With priorities, a sequence starts only every so many steps, or every
            `sequence_length` if that is fewer.
    """

    replay_capacity: Fixed[Count32] = 1_000_000
    batch_size: Size = 32
    priority_exponent: NonNegative | Schedule = 0.5
    importance_exponent: NonNegative | Schedule = 0.5
    max_priority_weight: Fraction = 0.0
    hindsight: Hindsight | None = None
    sequence_period: Fixed[Annotated[Count, Limit(10_000)]] = 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Replay(Memory):
    """Learns from n-step `Transitions`, drawn from all the steps that are still stored.

    Attributes:
        settings: The sizes of the replay and of its batches.
        horizon: The largest n.
        prioritized: Whether steps are drawn by the priorities that `Agent.update` returns.
        warm_up: The environment steps before the first period starts.
        period: The environment steps from one round of updates to the next.
        repeats: The updates in a round.
        augments: Whether replayed images are shifted and brightened at random.
        sequence_length: Makes a batch of sequences, which together hold `batch_size` steps.
        burn_in: The steps before a sequence that its `history` holds too.
        future_steps: The length of a batch's `future`.
        measured: The leaves of the observation whose running statistics the agent needs.
        resets: What redraws the agent's weights from time to time.
    """

    settings: ReplayBuffer
    horizon: int = 1
    prioritized: bool = False
    warm_up: int
    period: int = 1
    repeats: int = 1
    augments: bool = False
    sequence_length: int | None = None
    burn_in: int = 0
    future_steps: int = 0
    measured: tuple[int, ...] = ()
    resets: Resets | None = None

    @property
    def span(self) -> int:
        return self.burn_in + (self.sequence_length or 1) + max(self.horizon, self.future_steps) - 1

    @property
    def annotations(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        """By name, one step's share of the arrays that `learn` may write back to the ring."""
        return {}

    def buffer(self, num_envs: int, stack_size: int) -> Ring:
        self._check_hindsight(stack_size)
        period = min(self.settings.sequence_period, self.sequence_length or 1)
        stride = period if self.prioritized else 1
        # In the worst case every step ends an episode, and so takes two observations.
        if self.settings.replay_capacity < (least := 2 * (self.span + stride - 1) * num_envs):
            raise InputError(
                f"ReplayBuffer.replay_capacity = {self.settings.replay_capacity} is too small for "
                f"samples of {self.span} steps from {num_envs} environments. Make it {least} or "
                "more."
            )
        return Ring(
            length=self.settings.replay_capacity // num_envs,
            columns=num_envs,
            span=self.span,
            stack_size=stack_size,
            prioritized=self.prioritized,
            stride=stride,
            measured=self.measured,
            annotations=self._checked_annotations(),
        )

    def init_counters(self, params: Tree) -> dict[str, Tree]:
        counters = {UPDATES_SINCE_RESET: jnp.zeros((), jnp.int32)} if self.resets else {}
        if self.measured:
            counters[_FIRST_MOMENTS] = jax.tree.map(jnp.copy, statistics.get(params, OBSERVATIONS))
        return counters

    def start(self, num_envs: int) -> int:
        """Returns the step from which periods count."""
        return max(self.warm_up, (self.span - 1) * num_envs)

    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return np.maximum(steps - self.start(num_envs), 0) // self.period * self.repeats

    def batch_size(self, agent: Agent, ring: Ring) -> int:
        return self.settings.batch_size

    def draw(self, ring: Ring, state: RingState, key: jax.Array, size: int) -> sampling.Selection:
        """Picks steps evenly from those that a learner step learns from."""
        return sampling.uniform(ring, state, key, size)

    def learn(
        self,
        agent: Agent,
        state: AgentState,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
        rewards: views.Rewards | None = None,
    ) -> LearnerOutput:
        sample_key, update_key = jax.random.split(key)
        batch_size = max(self.settings.batch_size // (self.sequence_length or 1), 1)
        gamma, horizon = agent.lookahead(state, step)
        agent, hindsight = agent.with_gamma(gamma), self.settings.hindsight
        if hindsight:
            update_key, goal_key = jax.random.split(update_key)

        def draw_batch(ring: Ring, own: RingState) -> tuple[sampling.Selection, Transitions]:
            if self.prioritized:
                exponent = value_at(self.settings.importance_exponent, step)
                selection = sampling.prioritized(ring, own, sample_key, batch_size, exponent)
            else:
                selection = sampling.uniform(ring, own, sample_key, batch_size)
            batch = self._read(ring, own, selection, Lookahead(gamma, horizon), rewards)
            if hindsight:
                own_key = ring.devices.own_key(goal_key)
                batch = hindsight.relabel(ring, own, selection, batch, gamma, own_key)
            return selection, batch

        selection, batch = ring.on_each_device(draw_batch, ring_state)
        if self.augments:
            update_key, augment_key = jax.random.split(update_key)
            batch = augment_batch(agent.observation_space, batch, augment_key)
        if self.measured:
            state = _with_moments(agent, state, ring_state)
        state, losses, metrics = agent.update(state, batch, update_key, step)
        if self.resets:
            state, of_resets = self.resets.after_update(agent, state, batch, update_key, step)
            metrics = {**metrics, **of_resets}
        if self.prioritized and losses is not None:
            priority = self._priority(jnp.abs(losses).reshape(batch_size, -1), step)
            ring_state = ring.on_each_device(
                sampling.set_priorities, ring_state, selection, priority, result=ring_state.specs
            )
        return self.output(state, ring_state, metrics)

    def output(self, state: AgentState, ring_state: RingState, metrics: Metrics) -> LearnerOutput:
        """Returns the result of a learner step of one update, which gave these metrics."""
        return LearnerOutput(state, ring_state, collect(metrics), updates=jnp.ones((), jnp.int32))

    def sample(
        self, agent: Agent, ring: Ring, state: RingState, key: jax.Array, size: int
    ) -> Transitions:
        """A schedule of `gamma` counts at its last value, and one of the horizon at its most."""
        single = dataclasses.replace(self, sequence_length=None, burn_in=0)
        ring = dataclasses.replace(ring, span=single.span)
        if not (state.size >= ring.span).any():
            raise InputError("The replay holds no whole transition yet. Train for longer first.")
        selection = sampling.uniform(ring, state, key, size)
        gamma = final_value(agent.gamma)
        batch = single._read(ring, state, selection, Lookahead(gamma), None)
        if (hindsight := self.settings.hindsight) is None:
            return batch
        if ring.goals:
            ring = dataclasses.replace(ring, goals=jax.tree.map(_on_host_arrays, ring.goals))
        return hindsight.relabel(ring, state, selection, batch, gamma, jax.random.fold_in(key, 1))

    def _checked_annotations(self) -> Declared:
        declared = self.annotations
        if not isinstance(declared, Mapping) or not all(
            isinstance(name, str) and isinstance(own, jax.ShapeDtypeStruct)
            for name, own in declared.items()
        ):
            raise InputError(
                f"{type(self).__name__}.annotations must be a property that gives a dict such as "
                "{'visits': jax.ShapeDtypeStruct((), jnp.int32)}."
            )
        return tuple(declared.items())

    def _check_hindsight(self, stack_size: int) -> None:
        """Each of these would go on describing the old goal."""
        cures = {
            "update_horizon = 1": self.horizon > 1,
            "replay_scheme = 'uniform'": self.prioritized,
            "recurrent = None": self.sequence_length is not None,
            "stack_size = 1": stack_size > 1,
        }
        if self.settings.hindsight and any(cures.values()):
            raise InputError(
                "ReplayBuffer.hindsight relabels single steps, whose later rewards, priorities and "
                "past would still be those of the old goal. Bind the agent's "
                f"{' and '.join(cure for cure, is_needed in cures.items() if is_needed)}."
            )

    def _read(
        self,
        ring: Ring,
        state: RingState,
        selection: sampling.Selection,
        lookahead: Lookahead,
        rewards: views.Rewards | None,
    ) -> Transitions:
        gamma, horizon = lookahead
        if horizon is None and self.future_steps > self.horizon:
            horizon = self.horizon
        options = rewards, horizon, self.future_steps
        if self.sequence_length is None:
            return views.transitions(ring, state, selection, gamma, *options)
        length, burn_in = self.sequence_length, self.burn_in
        return views.sequences(ring, state, selection, gamma, length, burn_in, *options)

    def _priority(self, losses: jax.Array, step: jax.Array) -> jax.Array:
        """`losses` are [sample, step]."""
        size = losses.mean(-1)
        if weight := self.settings.max_priority_weight:
            size += weight * (losses.max(-1) - size)
        exponent = value_at(self.settings.priority_exponent, step)
        return jnp.maximum(size, _SMALLEST_PRIORITY) ** exponent


def _on_host_arrays(function: Callable[..., jax.Array]) -> Callable[..., NDArray[Any]]:
    """Outside compiled code, a callback cannot take arrays that lie on several devices."""
    return lambda *arrays: np.asarray(function(*jax.device_get(arrays)))


def _with_moments(agent: Agent, state: AgentState, ring_state: RingState) -> AgentState:
    """Gives the online and the target networks the statistics of all the steps so far."""
    moments = VectorNormalizer().merge(
        agent.observation_space,
        agent.stack_size,
        state.counters[_FIRST_MOMENTS],
        ring_state.moments,
    )
    params, targets = (
        own and statistics.put(own, OBSERVATIONS, moments)
        for own in (state.params, state.target_params)
    )
    return state._replace(params=params, target_params=targets)
