"""What all agents that learn from their latest rollout have in common."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents.agent import Agent, AgentState, LearnerOutput, Memory, Metrics
from agents.components import control
from agents.components.metrics import Metric, collect, merge
from agents.errors import InputError
from agents.settings import Count, Fixed, Multiplier, Size
from replay_memory import Ring, RingState, Step, sampling, views
from replay_memory.devices import BY_COLUMN, BY_ROW, WHOLE, Devices
from replay_memory.records import Tree

# The order of all the epochs is drawn at once, with 32-bit positions.
_MOST_VISITS = 1_000_000_000
_STEPS_VALUED_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnPolicyAgent(Agent):
    """Collects `rollout_length` steps in each environment, then makes `num_epochs` passes.

    A pass is over shuffled minibatches of `minibatch_size` steps, or all steps if that is None. It
    leaves out the steps that do not fill a minibatch.
    """

    rollout_length: Fixed[Size] = 128
    minibatch_size: Count | None = None
    num_epochs: Multiplier = 1

    @property
    def memory(self) -> Memory:
        return Rollout(self.rollout_length)

    @abc.abstractmethod
    def prepare(self, state: AgentState, rollout: Step) -> tuple[AgentState, Tree]:
        """Turns a [time, env] rollout into examples of equally many steps, on the first axis."""

    def rollout_in(self, steps: Step) -> Step:
        """Returns the rollout, given it with the memory's `earlier_steps` in front."""
        return steps

    def should_stop_early(self, metrics: Metrics) -> jax.Array | None:
        """Returns whether to drop the update with these metrics, and the rest of its rollout."""
        return None


@dataclasses.dataclass(frozen=True)
class Rollout(Memory):
    """Learns from the newest `length` steps of each environment, as soon as they are there."""

    length: int
    earlier_steps: int = 0

    def buffer(self, num_envs: int, stack_size: int) -> Ring:
        # In the worst case every step ends an episode, and so takes two observations.
        length = 2 * self.length + self.earlier_steps
        return Ring(length=length, columns=num_envs, stack_size=stack_size)

    @property
    def fresh_steps(self) -> int:
        return self.length

    def iteration_unit(self, num_envs: int) -> int:
        return self.length * num_envs

    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return steps // self.iteration_unit(num_envs)

    def batch_size(self, agent: OnPolicyAgent, ring: Ring) -> int:
        steps = self.iteration_unit(ring.columns)
        return min(agent.minibatch_size or steps, steps)

    def draw(self, ring: Ring, state: RingState, key: jax.Array, size: int) -> sampling.Selection:
        """Picks steps evenly from the rollout."""
        rollout = state._replace(size=jnp.minimum(state.size, self.length))
        return sampling.uniform(ring, rollout, key, size)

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
        assert isinstance(agent, OnPolicyAgent)
        agent = agent.with_gamma(agent.lookahead(state, step).gamma)

        def read(ring: Ring, own: RingState) -> Step:
            steps = agent.rollout_in(views.newest(ring, own, self.earlier_steps + self.length))
            if not rewards:
                return steps
            return steps._replace(reward=views.relabel(steps._replace(extras=()), rewards))

        rollout = ring.on_each_device(read, ring_state, result=BY_COLUMN)
        state, examples = agent.prepare(state, rollout)
        shuffle_key, update_key = jax.random.split(key)
        shuffle = functools.partial(self._minibatches, agent, ring)
        minibatches = ring.devices.map(shuffle, (BY_ROW, WHOLE), BY_COLUMN)(examples, shuffle_key)

        end = run_epochs(agent, state, examples, minibatches, update_key, step, ring.devices)
        return LearnerOutput(end.state, ring_state, end.metrics, end.updates)

    def sample(self, agent: Agent, ring: Ring, state: RingState, key: jax.Array, size: int) -> Step:
        if not state.size.any():
            raise InputError("The rollout holds no step yet. Train for longer first.")
        chosen = self.draw(ring, state, key, size)
        return views.steps(ring, state, chosen.row, chosen.column)

    def _minibatches(
        self, agent: OnPolicyAgent, ring: Ring, examples: Tree, key: jax.Array
    ) -> jax.Array:
        """Returns the examples' positions in each minibatch, one epoch after another."""
        count, steps = len(jax.tree.leaves(examples)[0]), self.iteration_unit(ring.columns)
        if agent.num_epochs * count > _MOST_VISITS:
            raise InputError(
                f"num_epochs = {agent.num_epochs:,} over a rollout of {steps:,} steps does not fit "
                f"in the limit of {_MOST_VISITS:,} in all. Lower it, or rollout_length."
            )
        whole = max(self.batch_size(agent, ring) * count * ring.devices.count // steps, 1)
        size, key = ring.devices.share(whole, "A minibatch"), ring.devices.own_key(key)
        order = jnp.tile(jnp.arange(count, dtype=jnp.uint32), (agent.num_epochs, 1))
        if size < count:
            # Positions go in the low bits of random numbers, as one array sorts faster than two.
            low = np.uint32(2 ** (count - 1).bit_length() - 1)
            order = jnp.sort(jax.random.bits(key, order.shape) & ~low | order, stable=False) & low
        return order[:, : count - count % size].reshape(-1, size)


class Epochs(NamedTuple):
    """How far the updates on one rollout have come."""

    state: AgentState
    metrics: dict[str, Metric]
    updates: jax.Array


def run_epochs(
    agent: OnPolicyAgent,
    state: AgentState,
    examples: Tree,
    minibatches: jax.Array,
    key: jax.Array,
    step: jax.Array,
    devices: Devices,
) -> Epochs:
    """Updates on each minibatch of each epoch in turn, unless the agent stops early."""

    def take(examples: Tree, positions: jax.Array) -> Tree:
        return jax.tree.map(lambda leaf: leaf[positions], examples)

    # Traced once, for its metrics' names and for the loop.
    @jax.jit(inline=True)
    def update(state: AgentState, index: jax.Array) -> tuple[AgentState, Metrics]:
        batch = devices.map(take, (BY_ROW, BY_ROW), BY_ROW)(examples, minibatches[index])
        state, _, metrics = agent.update(state, batch, jax.random.fold_in(key, index), step)
        return state, metrics

    def next_minibatch(carry: tuple[Epochs, jax.Array]) -> tuple[Epochs, jax.Array]:
        before, has_more = carry
        state, metrics = update(before.state, before.updates)
        after = Epochs(state, merge(before.metrics, collect(metrics)), before.updates + 1)
        if (stop := agent.should_stop_early(metrics)) is None:
            return after, after.updates < len(minibatches)
        stop |= ~has_more
        kept = jax.tree.map(functools.partial(jnp.where, stop), before, after)
        return kept, (after.updates < len(minibatches)) & ~stop

    def goes_on(carry: tuple[Epochs, jax.Array]) -> jax.Array:
        _, has_more = carry
        return has_more

    none = jnp.zeros((), jnp.int32)
    metrics = jax.eval_shape(lambda: collect(update(state, none)[1]))
    start = Epochs(state, jax.tree.map(jnp.zeros_like, metrics), none), jnp.array(True)
    if control.on_accelerator():
        end, _ = jax.lax.fori_loop(0, len(minibatches), lambda _, own: next_minibatch(own), start)
    else:
        end, _ = jax.lax.while_loop(goes_on, next_minibatch, start)
    return end


def next_values(rollout: Step, values: Tree, value_after: Callable[[Step], Tree]) -> Tree:
    """Returns the values of each step's true next observation, or 0 after a termination.

    Those are mostly the next step's entries in `values`. So on a CPU `value_after`, which takes one
    row of the rollout, runs only for the last row and for rows with a truncation.
    """
    unknown = rollout.truncated.at[-1].set(True) & ~rollout.terminated

    def where(condition: jax.Array, chosen: Tree, other: Tree) -> Tree:
        return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)

    def fill(row: tuple[Step, jax.Array, Tree]) -> Tree:
        step, unknown, known = row
        return jax.lax.cond(
            unknown.any(), lambda: where(unknown, value_after(step), known), lambda: known
        )

    known = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), values)
    if control.on_accelerator():
        rows = max(_STEPS_VALUED_AT_ONCE // unknown.shape[1], 1)
        filled = where(unknown, jax.lax.map(value_after, rollout, batch_size=rows), known)
    else:
        filled = jax.lax.map(fill, (rollout, unknown, known))
    return jax.tree.map(lambda leaf: jnp.where(rollout.terminated, 0.0, leaf), filled)


def starts_episode(rollout: Step) -> jax.Array:
    """Marks the steps that follow an ending. The first row's stored carry is already fresh."""
    return jnp.roll(rollout.ended, 1, 0).at[0].set(False)


def steps_of(tree: Tree) -> Tree:
    """Joins the two leading axes of every leaf."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)
