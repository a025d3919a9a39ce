"""Puts reward signals, cloning and demonstrations around an agent."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from agents import spaces
from agents.actor_critic.actor_critic import ActorCritic
from agents.agent import Agent, AgentState, LearnerOutput, Memory, Metrics
from agents.components.metrics import Mean, Metric, collect, repeat
from agents.components.precision import in_compute_dtype
from agents.components.schedules import final_value
from agents.errors import InputError
from agents.imitation.cloning import Cloning
from agents.imitation.demonstrations import Demonstrations
from agents.imitation.signal import Experience, Extrinsic, RewardSignal
from agents.networks.observations import preprocess
from agents.off_policy import OffPolicyAgent
from agents.on_policy import OnPolicyAgent
from agents.replay import Replay
from agents.settings import Fixed
from replay_memory import Ring, RingState, Step, sampling, views
from replay_memory.records import Tree

# What follows an ending counts for this many steps at most, since gamma may be 1.
_LONGEST_HORIZON = 1_000


class WrapperState(NamedTuple):
    """The inner agent's `AgentState`, field by field, and then what is learnt beside it."""

    params: Tree
    target_params: Tree
    optimizer_state: Tree
    counters: Tree
    signals: dict[str, Tree]
    cloning_optimizer: Tree
    demonstrations: RingState | None

    @property
    def inner(self) -> AgentState:
        return AgentState(self.params, self.target_params, self.optimizer_state, self.counters)

    def with_inner(self, inner: AgentState) -> "WrapperState":
        return self._replace(**inner._asdict())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wrapper(Agent):
    """Acts as `agent` does, with its parameters, and has it learn from the sum of the signals.

    All else that is learnt lies beside the parameters, so a policy file holds only the agent.
    With no signal it only clones. The last three fields describe what `demonstrations` held.
    """

    agent: Agent
    reward_signals: tuple[RewardSignal, ...]
    cloning: Cloning | None = None
    demonstrations: Demonstrations | None = None
    expert_steps: Fixed[int] = 0
    expert_episodes: Fixed[int] = 0
    expert_checksum: Fixed[str] = ""

    observation_space: Any = dataclasses.field(init=False, hash=False)
    action_space: Any = dataclasses.field(init=False, hash=False)
    stack_size: int = dataclasses.field(init=False)
    gamma: Any = dataclasses.field(init=False)
    max_gradient_norm: float | None = dataclasses.field(init=False)
    compute_dtype: Any = dataclasses.field(init=False)
    info_keys: Any = dataclasses.field(init=False)
    frozen: Any = dataclasses.field(init=False)
    learning_rate_scales: Any = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(Agent):
            self.set_field(field.name, getattr(self.agent, field.name))
        super().__post_init__()
        if problem := self._problem():
            raise InputError(problem)

    def __getattr__(self, name: str) -> Any:
        """The agent's settings read as the wrapper's own."""
        if name == "agent" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.agent, name)

    @property
    def unwrapped(self) -> Agent:
        return self.agent

    @property
    def notices(self) -> list[str]:
        return self.agent.notices

    @property
    def reads_rewards(self) -> bool:
        return self.agent.reads_rewards

    @property
    def memory(self) -> Memory:
        return WrapperMemory(self.agent.memory)

    @property
    def expert_ring(self) -> Ring:
        return Ring(length=self.expert_steps + self.expert_episodes, stack_size=self.stack_size)

    def replay_ring(self, num_envs: int) -> Ring:
        """Returns the ring that `prefills` fills."""
        memory = self.agent.memory
        assert isinstance(memory, Replay)
        return memory.buffer(num_envs, self.stack_size)

    @property
    def imitates(self) -> bool:
        return bool(self.cloning) or any(s.needs_demonstrations for s in self.reward_signals)

    @property
    def prefills(self) -> bool:
        return self.demonstrations is not None and self.demonstrations.prefill_replay

    def init_params(self, key: jax.Array) -> Tree:
        return self.agent.init_params(key)

    def init_state(self, params: Tree) -> Any:
        return self.init(jax.random.key(0), params)

    def init(self, key: jax.Array, params: Tree = None) -> Any:
        """Returns a `WrapperState`, whose ring of demonstrations is still empty."""
        inner = self.agent.init(key, params)
        example = self.experience(inner.params, self._blank_step(self.stack_size))
        signals = {
            signal.name: signal.init(jax.random.fold_in(key, 1 << 31 | index), example)
            for index, signal in enumerate(self.reward_signals)
        }
        cloning_optimizer = None
        if self.cloning:
            assert isinstance(self.agent, ActorCritic)
            cloning_optimizer = self.cloning.init(self.agent, inner.params)
        demonstrations = self.expert_ring.init(self._blank_step(1)) if self.imitates else None
        return WrapperState(*inner, signals, cloning_optimizer, demonstrations)

    def init_carry(self, num_envs: int) -> Tree:
        return self.agent.init_carry(num_envs)

    def act(self, *arguments: Any, **keywords: Any) -> tuple[Tree, Tree, Tree]:
        return self.agent.act(*arguments, **keywords)

    def observe(self, carry: Tree, reward: jax.Array) -> Tree:
        if self.reads_rewards:
            return self.agent.observe(carry, reward)
        strength = sum(s.strength for s in self.reward_signals if isinstance(s, Extrinsic))
        return self.agent.observe(carry, strength * reward)

    def update(self, state: Any, batch: Any, key: jax.Array, step: jax.Array) -> Any:
        inner, priorities, metrics = self.agent.update(state.inner, batch, key, step)
        return state.with_inner(inner), priorities, metrics

    def experience(self, params: Tree, steps: Step) -> Experience:
        def read(observation: Tree) -> Tree:
            scaled = self.agent.normalize(params, observation)
            return preprocess(self.observation_space, self.stack_size, scaled)

        # An agent's own draw may lie outside the bounds, which no expert's does.
        space, layout = self.action_space, self.layout
        taken = spaces.from_environment(space, spaces.to_environment(space, steps.action))
        continuous, discrete = layout.split(taken)
        action = jnp.hstack([continuous, layout.one_hot(discrete)])
        now, after = read(steps.observation), read(steps.next_observation)
        return Experience(now, action, after, steps.reward, steps.terminated)

    @in_compute_dtype
    def rewards(self, state: WrapperState, steps: Step) -> jax.Array:
        """Returns the reward to learn from. A termination is paid all that would follow it."""
        batch, total = self.experience(state.params, steps), jnp.zeros_like(steps.reward)
        gamma = final_value(self.agent.gamma)
        horizon = gamma / jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)
        for signal in self.reward_signals:
            own = state.signals[signal.name]
            rewards = signal.reward(own, batch)
            later = horizon * signal.reward_after_ending(own, batch, rewards)
            total += signal.strength * (rewards + steps.terminated * later)
        return total

    def _blank_step(self, stack_size: int) -> Step:
        seen, flag = spaces.zeros(self.observation_space, 1, stack_size), jnp.zeros(1, bool)
        action = spaces.from_environment(self.action_space, spaces.zeros(self.action_space, 1))
        return Step(seen, action, jnp.zeros(1), flag, flag, seen)

    def _problem(self) -> str | None:
        name, names = type(self.agent).__name__, [signal.name for signal in self.reward_signals]
        if len(set(names)) < len(names):
            return f"create_agent.reward_signals is {', '.join(names)}. List each kind once."
        if not names and not self.cloning:
            return "create_agent.reward_signals is empty. List one, or bind create_agent.cloning."
        if self.cloning and not isinstance(self.agent, ActorCritic):
            return (
                f"Cloning trains an actor that reads observations, and {name} has none. Choose "
                "ppo, a2c, sac, td3, ddpg or tqc, or use Demonstrations.prefill_replay."
            )
        if not names and getattr(self.agent, "normalize_observations", False):
            return f"Cloning alone gathers no statistics. Unbind {name}.normalize_observations."
        if self.reads_rewards and isinstance(self.agent, OnPolicyAgent):
            return f"{name}.previous_reward would be replayed as the signals' sum. Set it to False."
        has_hindsight = isinstance(self.agent, OffPolicyAgent) and self.agent.replay.hindsight
        if has_hindsight and any(
            not isinstance(s, Extrinsic) or s.strength != 1 for s in self.reward_signals
        ):
            return (
                "ReplayBuffer.hindsight recomputes only the task's reward. Unbind reward_signals."
            )
        if self.prefills and not isinstance(self.agent.memory, Replay):
            return f"{name} has no replay for Demonstrations.prefill_replay. Use GAIL or Cloning."
        if (self.imitates or self.prefills) and not self.expert_steps:
            return (
                "There are no demonstrations to learn from. Bind Demonstrations.source to a "
                "dataset or a .demo file with one step or more."
            )
        if self.demonstrations and not (self.imitates or self.prefills):
            return (
                "Nothing learns from Demonstrations.source. Bind create_agent.cloning, add @GAIL() "
                "to create_agent.reward_signals, or set Demonstrations.prefill_replay."
            )
        return None


@dataclasses.dataclass(frozen=True)
class WrapperMemory(Memory):
    inner: Any

    def buffer(self, num_envs: int, stack_size: int) -> Ring:
        return self.inner.buffer(num_envs, stack_size)

    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        return self.inner.learner_steps_by(steps, num_envs)

    @property
    def fresh_steps(self) -> int:
        return self.inner.fresh_steps

    def iteration_unit(self, num_envs: int) -> int:
        return self.inner.iteration_unit(num_envs)

    def sample(self, agent: Any, ring: Ring, state: RingState, key: jax.Array, size: int) -> Tree:
        return self.inner.sample(agent.agent, ring, state, key, size)

    def learn(
        self,
        agent: Any,
        state: Any,
        ring: Ring,
        ring_state: RingState,
        key: jax.Array,
        step: jax.Array,
    ) -> LearnerOutput:
        own_key, signal_key, cloning_key = jax.random.split(key, 3)
        batch_size = self.inner.batch_size(agent.agent, ring)
        output = LearnerOutput(state, ring_state, {}, jnp.zeros((), jnp.int32))
        if agent.reward_signals:
            rewards = functools.partial(agent.rewards, state)
            own = self.inner.learn(
                agent.agent, state.inner, ring, ring_state, own_key, step, rewards
            )

            def train(signals: Tree, key: jax.Array) -> tuple[Tree, dict[str, Metric]]:
                draw_key, key = jax.random.split(key)

                def draw(ring: Ring, own: RingState) -> Step:
                    chosen = self.inner.draw(ring, own, draw_key, batch_size)
                    return views.steps(ring, own, chosen.row, chosen.column)

                steps = ring.on_each_device(draw, ring_state)
                return _train_signals(agent, state, signals, steps, key)

            signals, of_signals = repeat(train, own.updates, state.signals, signal_key)
            learnt = state.with_inner(own.state)._replace(signals=signals)
            output = own._replace(state=learnt, metrics=own.metrics | of_signals)
        return _clone(agent, output, batch_size, cloning_key, step) if agent.cloning else output


@in_compute_dtype
def _train_signals(
    agent: Wrapper, state: WrapperState, signals: Tree, steps: Step, key: jax.Array
) -> tuple[Tree, dict[str, Metric]]:
    draw_key, key = jax.random.split(key)
    batch = expert = agent.experience(state.params, steps)
    if rows := state.demonstrations:
        row, column, _ = sampling.uniform(agent.expert_ring, rows, draw_key, len(steps.reward))
        expert = agent.experience(state.params, views.steps(agent.expert_ring, rows, row, column))
    updated, metrics = {}, Metrics()
    for signal in agent.reward_signals:
        name, own = signal.name, signals[signal.name]
        updated[name], numbers = signal.update(own, batch, expert, agent.layout, key)
        numbers["reward"] = signal.strength * signal.reward(own, batch).mean()
        metrics |= {f"{name}_{label}": value for label, value in numbers.items()}
    return updated, collect(metrics)


@in_compute_dtype
def _clone(
    agent: Any, output: LearnerOutput, batch_size: int, key: jax.Array, step: jax.Array
) -> LearnerOutput:
    state: Any = output.state
    expert = agent.expert_ring, state.demonstrations, agent.expert_steps
    params, own, loss, count = agent.cloning.learn(
        agent.agent, state.params, state.cloning_optimizer, expert, batch_size, key, step
    )
    updates = output.updates if agent.reward_signals else count
    numbers = {"cloning_loss": loss, "cloning_rate": agent.cloning.rate(agent.agent, step)}
    # Each counts once for every update, as the agent's own metrics do.
    means = {name: Mean(updates * value, updates) for name, value in numbers.items()}
    return output._replace(
        state=state._replace(params=params, cloning_optimizer=own),
        metrics=output.metrics | means,
        updates=updates,
    )
