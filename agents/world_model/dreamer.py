"""DreamerV3."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Space
from jax.lax import collapse

from agents import spaces
from agents.agent import AgentState, Memory, Metrics, Mode, register_agent
from agents.components.actions import ActionLayout
from agents.components.optimizers import LaProp, Optimizer
from agents.components.schedules import Schedule
from agents.components.two_hot import TwoHot
from agents.errors import InputError
from agents.off_policy import OffPolicyAgent
from agents.replay import ReplayBuffer
from agents.resets.resets import Resets
from agents.settings import (
    MOST_LAYERS,
    Count,
    Fixed,
    Fraction,
    Limit,
    Multiplier,
    Natural,
    NonNegative,
    Range,
    Size,
    Traced,
    no_setting,
    with_defaults,
)
from agents.trajectory_replay import TrajectoryReplay
from agents.world_model import imagination
from agents.world_model.imagination import Behaviour
from agents.world_model.model import Latent, WorldModel
from replay_memory.records import Trajectories, Tree

_TwoOrMore = Annotated[int, Range(lambda x: x >= 2, "of 2 or more"), Limit(100_000)]
_RETURN_RANGE = "return_range"


class DreamerCarry(NamedTuple):
    latent: Latent
    action: jax.Array


@register_agent("dreamer")
class DreamerAgent(OffPolicyAgent):
    """DreamerV3 (Hafner et al. 2023, "Mastering Diverse Domains through World Models").

    One optimizer minimises the sum of these, with CE the cross-entropy to a two-hot target:

        model = |decoded - observation|^2 + CE(reward) + BCE(continuation, gamma * (1 - terminal))
                + max(1, KL(sg q || p)) + 0.1 * max(1, KL(q || sg p))
        actor = -w * (log pi(a) * sg(R - v) / max(1, the range of R) + 3e-4 * entropy)
        critic = w * (CE(R) + CE(slow v)),  and 0.3 times the like on the replayed rewards

    q is the posterior and p the prior. R is the lambda-return of a trajectory that is imagined
    from a replayed row, and w the discounted chance that it has not ended.

    Attributes:
        width: That of all hidden layers. The paper's sizes 1M, 12M and 200M have 64, 256 and 1,024.
        num_layers: The hidden layers of the actor and the critic, and for vectors those of the
            encoder and the decoder.
        memory_size: The recurrent state's size. By default, 8 times `width`.
        num_blocks: The blocks of the recurrent matrices.
        num_latents: The categorical variables of the stochastic state.
        num_classes: The classes of each. By default, `width` / 16.
        channels: The convolutions have 2, 3, 4 and 4 times as many. By default, `width` / 16.
        num_bins: The bins of the reward and of the value.
        sequence_length: The rows of a replayed trajectory that are learnt from.
        imagination_horizon: The steps of an imagined trajectory.
        imagination_starts: Imagines only from this many of each replayed trajectory's last rows.
        return_lambda: The lambda of the returns.
        free_nats: A divergence below this has no gradient.
        dynamics_weight: The weight of the divergence that trains the prior.
        representation_weight: The weight of the one that trains the posterior.
        entropy_weight: The weight of the actor's entropy.
        replay_critic_weight: The weight of the critic's loss on replayed rewards.
        tau: The share of the way that the slow critic moves to the critic in each update.
    """

    gamma: Traced[Fraction | Schedule] = 1 - 1 / 333
    replay: ReplayBuffer = dataclasses.field(
        default_factory=with_defaults(ReplayBuffer, batch_size=1_024)
    )
    optimizer: Optimizer = dataclasses.field(default_factory=LaProp)
    min_replay_history: Natural = 1_024
    update_period: Count = 2
    width: Fixed[Size] = 64
    num_layers: Fixed[Annotated[Count, MOST_LAYERS]] = 3
    memory_size: Fixed[Size | None] = None
    num_blocks: Fixed[Size] = 8
    num_latents: Fixed[Size] = 32
    num_classes: Fixed[Annotated[_TwoOrMore, Limit(256)] | None] = None
    channels: Fixed[Size | None] = None
    num_bins: Fixed[_TwoOrMore] = 255
    sequence_length: Fixed[_TwoOrMore] = 64
    imagination_horizon: Multiplier = 15
    imagination_starts: _TwoOrMore | None = None
    return_lambda: Traced[Fraction] = 0.95
    free_nats: Traced[NonNegative] = 1.0
    dynamics_weight: Traced[NonNegative] = 1.0
    representation_weight: Traced[NonNegative] = 0.1
    entropy_weight: Traced[NonNegative] = 3e-4
    replay_critic_weight: Traced[NonNegative] = 0.3
    tau: Traced[Fraction] = 0.02

    replay_scheme: Literal["uniform"] = no_setting("uniform")
    update_horizon: int = no_setting(1)
    data_augmentation: bool = no_setting(False)
    resets: Resets | None = no_setting(None)

    batch_settings: ClassVar[str] = (
        "ReplayBuffer.batch_size, or the agent's imagination_horizon, imagination_starts or width"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        if (size := self.model.memory_size) % self.num_blocks:
            raise InputError(
                f"{name}.memory_size = {size} must be a multiple of {name}.num_blocks = "
                f"{self.num_blocks}."
            )
        if (self.imagination_starts or 0) > self.sequence_length:
            raise InputError(
                f"{name}.imagination_starts = {self.imagination_starts} must be at most "
                f"{name}.sequence_length = {self.sequence_length}."
            )

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        return None if ActionLayout(action_space).is_bounded else "needs actions with finite bounds"

    @property
    def model(self) -> WorldModel:
        sixteenth = self.width // 16
        return WorldModel(
            observation_space=self.observation_space,
            layout=self.layout,
            stack_size=self.stack_size,
            width=self.width,
            num_layers=self.num_layers,
            channels=self.channels or max(sixteenth, 1),
            memory_size=self.memory_size or 8 * self.width,
            num_blocks=self.num_blocks,
            num_latents=self.num_latents,
            num_classes=self.num_classes or min(max(sixteenth, 2), 256),
            two_hot=TwoHot(self.num_bins),
        )

    @property
    def behaviour(self) -> Behaviour:
        return Behaviour(self.model)

    @property
    def batch_bytes(self) -> int:
        model, trajectories = self.model, self.replay.batch_size // self.sequence_length
        starts = trajectories * (self.imagination_starts or self.sequence_length)
        kept = model.memory_size + model.num_latents * model.num_classes + 2 * self.num_bins
        return super().batch_bytes + 4 * starts * self.imagination_horizon * kept

    @property
    def memory(self) -> Memory:
        stored = {
            "hidden": jax.ShapeDtypeStruct((self.model.memory_size,), jnp.float32),
            "classes": jax.ShapeDtypeStruct((self.num_latents,), jnp.uint8),
        }
        own = {"sequence_length": self.sequence_length, "stored": stored}
        return TrajectoryReplay(**{**vars(super().memory), **own})

    def init_params(self, key: jax.Array) -> Tree:
        model_key, behaviour_key = jax.random.split(key)
        return {**self.model.init(model_key), **self.behaviour.init(behaviour_key)}

    def init_state(self, params: Tree) -> AgentState:
        slow = jax.tree.map(jnp.copy, {"critic": params["critic"]})
        return AgentState(params, slow, self.optimizer.init(params), {_RETURN_RANGE: jnp.zeros(2)})

    def init_carry(self, num_envs: int) -> DreamerCarry:
        return DreamerCarry(*self.model.start(num_envs))

    def act(
        self,
        params: Tree,
        carry: DreamerCarry,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        """As in the paper, evaluation draws its latents and its actions too."""
        model, is_greedy = self.model, mode is Mode.GREEDY
        latent_key, action_key = (None, key) if is_greedy else jax.random.split(key)
        embedding = model.embed(params, observation)
        latent, _ = model.observe(params, *carry, embedding, is_first, latent_key)
        policy = self.behaviour.policy(params, latent.features, self.legal_actions(observation))
        action = policy.mode() if is_greedy else policy.sample(action_key)
        carry = DreamerCarry(latent, model.as_vector(action))
        return self.layout.join(action), carry, model.stored(latent)

    def with_action(self, carry: DreamerCarry, action: Tree) -> DreamerCarry:
        return carry._replace(action=self.model.as_vector(self.layout.split(action)))

    def readouts(self, params: Tree, carry: DreamerCarry, observation: Tree) -> dict[str, Tree]:
        is_first = jnp.zeros(spaces.batch_size(observation), bool)
        embedding = self.model.embed(params, observation)
        features = self.model.observe(params, *carry, embedding, is_first, None)[0].features
        readouts = {"value": self.behaviour.value(params, features)}
        if self.layout.branches:
            policy = self.behaviour.policy(params, features, self.legal_actions(observation))
            readouts["probabilities"] = self.layout.flat(jnp.exp(policy.log_p))
        return readouts

    def update(
        self, state: AgentState, batch: Trajectories, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, Tree, Metrics]:
        """Also returns the fresh latents of the rows that it has learnt from."""
        model_key, imagination_key = jax.random.split(key)
        rows = self._learnt_rows(batch)

        def objective(params: Tree) -> tuple[jax.Array, Any]:
            latents, posterior = self.posterior_states(params, batch, model_key)
            losses, metrics = self.model_losses(params, rows, latents, posterior)
            of_behaviour, return_range, more = self.behaviour_losses(
                params, state, rows, latents, imagination_key
            )
            means = {f"{name}_loss": x.mean() for name, x in (losses | of_behaviour).items()}
            loss = jnp.asarray(sum(means.values()))
            return loss, (latents, return_range, {"loss": loss, **means, **metrics, **more})

        state, (latents, return_range, metrics), norm = self.gradient_step(
            state, objective, self.optimizer, key, step
        )
        state = state._replace(counters={**state.counters, _RETURN_RANGE: return_range})
        metrics["gradient_norm"] = norm
        return state.with_targets_moved(self.tau), self.model.stored(latents), metrics

    def posterior_states(
        self, params: Tree, batch: Trajectories, key: jax.Array
    ) -> tuple[Latent, jax.Array]:
        """Returns the [batch, time] latents and posteriors of the rows after the context."""
        model, (size, length) = self.model, batch.reward[:, 1:].shape
        observation = jax.tree.map(lambda x: _joined(x[:, 1:]), batch.observation)
        action = self.layout.split(jax.tree.map(lambda x: _joined(x[:, :-1]), batch.action))
        vectors = model.as_vector(action), model.embed(params, observation)
        by_time = [x.reshape(size, length, -1).swapaxes(0, 1) for x in vectors]

        def step(before: Latent, row: Tree) -> tuple[Latent, tuple[Latent, jax.Array]]:
            latent, posterior = model.observe(params, before, *row)
            return latent, (latent, posterior)

        inputs = *by_time, batch.is_first[:, 1:].T, jax.random.split(key, length)
        _, states = jax.lax.scan(step, model.restored(batch.context), inputs)
        latents, posterior = jax.tree.map(lambda x: x.swapaxes(0, 1), states)
        return latents, posterior

    def model_losses(
        self, params: Tree, rows: Trajectories, latents: Latent, posterior: jax.Array
    ) -> tuple[dict[str, jax.Array], Metrics]:
        rows, latents, posterior = jax.tree.map(_joined, (rows, latents, posterior))
        continuation = self.gamma * ~rows.is_terminal
        losses = self.model.prediction_losses(
            params, latents, rows.observation, rows.reward, continuation
        )
        of_prior, of_posterior = self.model.divergences(params, latents.hidden, posterior)
        losses["dynamics"] = self.dynamics_weight * jnp.maximum(of_prior, self.free_nats)
        of_posterior = jnp.maximum(of_posterior, self.free_nats)
        losses["representation"] = self.representation_weight * of_posterior
        return losses, {"divergence": of_prior.mean()}

    def behaviour_losses(
        self, params: Tree, state: AgentState, rows: Trajectories, latents: Latent, key: jax.Array
    ) -> tuple[dict[str, jax.Array], jax.Array, Metrics]:
        """Also returns the returns' new range. Only the replay critic's loss trains the model."""
        behaviour, two_hot = self.behaviour, self.model.two_hot
        first = -(self.imagination_starts or self.sequence_length)
        rows, latents = jax.tree.map(lambda x: x[:, first:], (rows, latents))
        starts, horizon = jax.tree.map(_joined, latents), self.imagination_horizon
        imagined = behaviour.imagine(params, state.target_params, starts, horizon, key)
        returns = imagined.returns(self.return_lambda)
        return_range = imagination.moved_range(state.counters[_RETURN_RANGE], returns)

        from_row, slow_value = (
            x[0].reshape(rows.reward.shape) for x in (returns, imagined.slow_value)
        )
        replayed = imagination.replay_returns(rows, from_row, self.gamma, self.return_lambda)
        logits = behaviour.value_logits(params, latents.features[:, :-1])
        on_replay = ~rows.is_last[:, :-1] * two_hot.loss(logits, replayed, slow_value[:, :-1])
        losses = {
            "actor": imagination.actor_loss(imagined, returns, return_range, self.entropy_weight),
            "critic": imagination.critic_loss(two_hot, imagined, returns),
            "replay_critic": self.replay_critic_weight * on_replay,
        }
        metrics = {
            "entropy": imagined.entropy.mean(),
            "imagined_return": returns.mean(),
            "return_range": return_range[1] - return_range[0],
        }
        return losses, return_range, metrics

    def _learnt_rows(self, batch: Trajectories) -> Trajectories:
        """Leaves out the context. A time limit that leaves no action legal counts as terminal."""
        rows: Trajectories = jax.tree.map(lambda x: x[:, 1:], batch._replace(context=None))
        goes_on = self.zero_if_stuck(
            _joined(~rows.is_terminal), jax.tree.map(_joined, rows.observation)
        )
        return rows._replace(
            reward=jnp.where(rows.is_first, 0.0, self.learnt_reward(rows.reward)),
            is_terminal=goes_on.reshape(rows.reward.shape) == 0,
        )


_joined = functools.partial(collapse, start_dimension=0, stop_dimension=2)
