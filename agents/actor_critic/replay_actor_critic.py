"""The base of the actor-critics that learn from a replay."""

import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete, Space

from agents.actor_critic.actor_critic import ROLES, ActorCritic, Role
from agents.agent import AgentState, Metrics, Mode
from agents.components import statistics
from agents.components.actions import Action, ActionDistribution, ActionLayout
from agents.components.metrics import is_metric
from agents.components.noise import Noise
from agents.components.optimizers import Adam, Optimizer
from agents.network_agent import ReplayNetworkAgent
from agents.networks import MLP, Network, ValueNetwork, choose_network
from agents.networks.encoder import unroll
from agents.networks.heads import Critics
from agents.networks.modes import differentiate
from agents.networks.torsos import has_own_layers, layer_fields
from agents.replay import ReplayBuffer
from agents.settings import (
    Count,
    Count32,
    Fixed,
    Fraction,
    Limit,
    Natural,
    Positive,
    Traced,
    with_defaults,
)
from replay_memory.records import History, Transitions, Tree
from replay_memory.views import zero_where


class ReplayActorCarry(NamedTuple):
    memories: Tree  # The hidden states, under the name that stored runs and ONNX models have.
    noise: jax.Array


def critics_squared_error(q: jax.Array, target: jax.Array) -> jax.Array:
    """Sums (Q_i - y)^2 over one example's [critic, 1] values. `target` is [1]."""
    return jnp.asarray(optax.squared_error(q[:, 0], target[0].repeat(len(q))).sum())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayActorCritic(ReplayNetworkAgent, ActorCritic):
    """Fits an ensemble of critics to `next_value`, then moves the actor down `actor_loss`.

    `trunk` is the dense layers of the actor and of each critic. It is `network` itself if that is
    an MLP; any other `network` is the encoder below it. Only the critics' loss trains a shared
    encoder (Yarats et al. 2021). The actor moves every `policy_delay` updates, and so do the
    targets with `delay_targets`. The critics learn rewards times `reward_scale`. Warm-up actions
    are uniform.
    """

    trunk: Fixed[MLP | None] = None
    optimizer: Optimizer = dataclasses.field(default_factory=Adam)
    replay: ReplayBuffer = dataclasses.field(
        default_factory=with_defaults(ReplayBuffer, batch_size=256)
    )
    min_replay_history: Natural = 100
    update_period: Count = 1
    tau: Traced[Fraction] = 0.005
    num_critics: Fixed[Annotated[Count, Limit(100)]] = 2
    policy_delay: Count32 = 1
    noise: Noise | None = None
    delay_targets: bool = True
    reward_scale: Traced[Positive] = 1.0

    hidden_sizes: ClassVar[tuple[int, ...]] = (256, 256)
    default_initializer: ClassVar[str] = "fan_in_uniform"
    takes_discrete_actions: ClassVar[bool] = False
    roles_with_targets: ClassVar[tuple[Role, ...]] = ("critic",)

    def __post_init__(self) -> None:
        super().__post_init__()

        def default(cls: type[Any]) -> Any:
            own = {"hidden_sizes": self.hidden_sizes} if cls is MLP else {}
            return with_defaults(cls, initializer=self.default_initializer, **own)()

        network = choose_network(self.network, self.observation_space, default)
        self._resolve("network", network)
        self._resolve("trunk", self.trunk or (None if isinstance(network, MLP) else default(MLP)))
        self._resolve("share_features_extractor", bool(self.share_features_extractor))

    @classmethod
    def misfit(cls, action_space: Space[Any]) -> str | None:
        layout = ActionLayout(action_space)
        if layout.branches and not cls.takes_discrete_actions:
            return "needs Box actions"
        return None if layout.is_bounded else "needs finite bounds on its actions"

    @property
    def notices(self) -> list[str]:
        return [*super().notices, *self.unused_bounds("trunk", self.trunk)]

    @property
    def torso(self) -> Network:
        assert self.network is not None
        # Only the built-in layers can be taken off the encoder.
        if self.trunk or has_own_layers(self.network):
            return self.network
        return self.network.clone(hidden_sizes=())

    @property
    def layers(self) -> ValueNetwork:
        if self.trunk:
            return ValueNetwork.like(self.trunk)
        return ValueNetwork(**layer_fields(self.network))

    @property
    def critic(self) -> Critics:
        layers = self.layers_of("critic", self.layers)
        return Critics(layers=layers, action_space=self.action_space, count=self.num_critics)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        """Returns [batch, sample] values of the next observations."""
        raise NotImplementedError

    def critic_values(
        self, params: Tree, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the [batch, critic, output] values that are trained, and the `next_value`."""
        features, _ = self.features(params, "critic", batch)
        q = self.apply_critic(params, features, *self.critic_action(batch.action))
        return q, self.next_value(state, batch, key)

    def critic_action(self, action: Tree) -> tuple[jax.Array, jax.Array]:
        """Returns a stored action as the critics read it."""
        continuous, discrete = self.layout.split(action)
        return continuous, self.layout.one_hot(discrete)

    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        """Returns the loss of one example, from its [critic, output] values."""
        return critics_squared_error(q, target)

    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Returns each example's loss. `features` are the critics'."""
        raise NotImplementedError

    def actor_loss_on(
        self,
        params: Tree,
        state: AgentState,
        batch: Transitions,
        policy: ActionDistribution,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        """Is `actor_loss`. An agent whose loss reads the batch's actions overrides this instead."""
        features, _ = self.features(params, "critic", batch)
        return self.actor_loss(params, policy, features, key)

    def temperature_loss(
        self, params: Tree, policy: ActionDistribution, key: jax.Array
    ) -> jax.Array | float:
        """Returns each example's loss for an entropy temperature, if the agent learns one."""
        return 0.0

    def init_params(self, key: jax.Array) -> Tree:
        continuous = jnp.zeros((1, self.layout.num_continuous))
        weights = jnp.zeros((1, self.layout.num_logits))
        return self.init_networks(key, continuous, weights)

    def weights_of(self, role: str, params: Tree) -> Tree:
        """Returns what a role's optimizer trains. The actor's has any temperature too."""
        of_critic = "critic", self.encoder_of("critic"), "auxiliary"
        weights = statistics.weights_of(params)
        return {n: part for n, part in weights.items() if (n in of_critic) == (role == "critic")}

    def optimizer_of(self, role: str) -> Optimizer:
        return self.actor_optimizer if role == "actor" and self.actor_optimizer else self.optimizer

    def init_state(self, params: Tree) -> AgentState:
        weights = {role: self.weights_of(role, params) for role in ROLES}
        targets = {n: part for r in self.roles_with_targets for n, part in weights[r].items()}
        return AgentState(
            params=params,
            target_params=jax.tree.map(jnp.copy, targets and targets | statistics.part_of(params)),
            optimizer_state={r: self.optimizer_of(r).init(own) for r, own in weights.items()},
            counters={"actor_age": jnp.zeros((), jnp.int32)},
        )

    def target_policy(self, state: AgentState) -> Tree:
        if "actor" not in state.target_params:
            return state.params
        return {**state.params, **state.target_params}

    def squash(self, continuous: jax.Array) -> jax.Array:
        return jnp.tanh(continuous)

    def init_carry(self, num_envs: int) -> ReplayActorCarry:
        noise = jnp.zeros((num_envs, self.layout.num_continuous))
        return ReplayActorCarry(self.initial_hidden_states(num_envs), noise)

    def act(
        self,
        params: Tree,
        carry: ReplayActorCarry,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        before, noise = zero_where(is_first, carry)
        features, _, hidden_states = self.encode_both(params, observation, before)
        policy = self.distribution(params, features, observation)
        sample_key, noise_key, uniform_key = jax.random.split(key, 3)
        action = policy.sample(sample_key) if mode in (Mode.TRAIN, Mode.SAMPLE) else policy.mode()
        action = action._replace(continuous=self.squash(action.continuous))
        if mode is Mode.TRAIN:
            noise = self.noise(noise, noise_key, step) if self.noise else jnp.zeros_like(noise)
            action = action._replace(continuous=jnp.clip(action.continuous + noise, -1.0, 1.0))
            uniform = policy.sample_uniform(uniform_key)
            is_warm = step >= float(self.min_replay_history)
            action = Action(
                *(jnp.where(is_warm, *pair) for pair in zip(action, uniform, strict=True))
            )
        return self.layout.join(action), ReplayActorCarry(hidden_states, noise), before

    def readouts(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> dict[str, Tree]:
        for_actor, for_critic, _ = self.encode_both(params, observation, carry.memories)
        policy = self.distribution(params, for_actor, observation)

        def q(discrete: jax.Array) -> jax.Array:
            inputs = for_critic, self.squash(policy.mean), self.layout.one_hot(discrete)
            return self.apply_critic(params, *inputs).mean(-1).min(-1)

        readouts = {"value": q(policy.mode().discrete)}
        if self.layout.branches:
            readouts["probabilities"] = self.probabilities(policy)
        if isinstance(self.action_space, Discrete):
            discrete = jnp.tile(jnp.arange(self.action_space.n), (len(for_critic), 1, 1))
            readouts["q_values"] = jax.vmap(q, -1, -1)(discrete)
        return readouts

    def features(self, params: Tree, role: Role, batch: Transitions) -> tuple[jax.Array, jax.Array]:
        """Returns the features of the observations and of the next ones."""
        if (history := batch.history) is None:
            no_hidden_states = self.initial_hidden_states(0)
            now, hidden = self.encode(params, role, batch.observation, no_hidden_states)
        else:
            now, hidden = self._unroll(params, role, history)
        name = self.encoder_of(role)
        after, _ = self.encode(params, role, batch.next_observation, {name: hidden})
        return now, after

    def _unroll(self, params: Tree, role: Role, history: History) -> Tree:
        name = self.encoder_of(role)

        def encode(steps: slice, hidden: jax.Array) -> Tree:
            observation = jax.tree.map(lambda leaf: leaf[:, steps], history.observation)
            return self.encode(
                params, role, observation, {name: hidden}, history.is_first[:, steps]
            )

        return unroll(encode, history, history.extras[name], self.burn_in)

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        target_key, actor_key = jax.random.split(key)
        discount = self.zero_if_stuck(batch.discount, batch.next_observation)

        def objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
            q, after = self.critic_values(params, state, batch, target_key)
            target = self.reward_scale * batch.reward[:, None] + discount[:, None] * after
            losses = jax.vmap(self.critic_loss)(q, jax.lax.stop_gradient(target))
            loss = (batch.weight * losses).mean()
            auxiliary, metrics = self.weighted_auxiliary_loss(params, state, batch, key)
            return loss + auxiliary, (losses, {"critic_loss": loss, "mean_q": q.mean(), **metrics})

        moved, (losses, metrics), norm = self.gradient_step(state, "critic", objective, key, step)
        moved = self._move_targets(moved, is_actors_turn=False)
        moved, of_actor = self._update_actor_if_due(moved, batch, actor_key, step)
        return moved, losses, {**metrics, "gradient_norm": norm, **of_actor}

    def _move_targets(self, state: AgentState, is_actors_turn: bool) -> AgentState:
        is_due = statistics.weights_of(state.target_params) and is_actors_turn == self.delay_targets
        return state.with_targets_moved(self.tau) if is_due else state

    def _update_actor_if_due(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, Metrics]:
        @jax.jit(inline=True)
        def update(state: AgentState) -> tuple[AgentState, Metrics]:
            def objective(params: Tree) -> tuple[jax.Array, Metrics]:
                for_actor, _ = self.features(params, "actor", batch)
                policy = self.distribution(params, for_actor, batch.observation)
                losses, metrics = self.actor_loss_on(params, state, batch, policy, key)
                total = losses + self.temperature_loss(params, policy, key)
                auxiliary, _ = self.weighted_auxiliary_loss(params, state, batch, key)
                metrics = {"actor_loss": (batch.weight * losses).mean(), **metrics}
                return (batch.weight * total).mean() + auxiliary, metrics

            moved, metrics, _ = self.gradient_step(state, "actor", objective, key, step)
            # Means are over all updates, including those that skip the actor.
            metrics = {
                name: value if is_metric(value) else value * self.policy_delay
                for name, value in metrics.items()
            }
            return self._move_targets(moved, is_actors_turn=True), metrics

        if self.policy_delay == 1:
            return update(state)
        age = (state.counters["actor_age"] + 1) % self.policy_delay
        state = state._replace(counters={**state.counters, "actor_age": age})
        _, metrics = update.eval_shape(state)
        zeros = jax.tree.map(jnp.zeros_like, metrics)
        return jax.lax.cond(age == 0, update, lambda state: (state, zeros), state)

    def gradient_step(
        self, state: AgentState, role: str, objective: Any, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, Any, jax.Array]:
        """Takes one step of a role's weights. Returns the state, the extra outputs and the norm."""
        weights = self.weights_of(role, state.params)
        (_, outputs), gradients, params = differentiate(
            objective, state.params, key, list(weights), with_dropout=["critic"]
        )
        weights, own_state, norm = self.optimizer_of(role).apply(
            weights, gradients, state.optimizer_state[role], step, self.max_gradient_norm
        )
        optimizer_state = {**state.optimizer_state, role: own_state}
        state = state._replace(params={**params, **weights}, optimizer_state=optimizer_state)
        return state, outputs, norm
