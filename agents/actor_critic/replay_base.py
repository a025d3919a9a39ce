"""The base of the actor-critics that learn from a replay."""

import abc
import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete, Space

from agents.actor_critic.base import ActorCritic, Role
from agents.agent import AgentState, Memory, Metrics, Mode
from agents.components.actions import Action, ActionDistribution, ActionLayout
from agents.components.metrics import is_metric
from agents.components.noise import Noise
from agents.components.optimizers import Adam, Optimizer
from agents.networks import MLP, Network, ValueNetwork, choose_network
from agents.networks.heads import Critics, ignored_bounds
from agents.networks.torsos import has_own_layers, layer_fields
from agents.off_policy import OffPolicyAgent, Replay, ReplayBuffer
from agents.settings import Count, Count32, Fixed, Fraction, Limit, Natural, Traced, with_defaults
from replay_memory.records import History, Transitions, Tree
from replay_memory.views import zero_where


class Carry(NamedTuple):
    memories: Tree  # The hidden states, under the name that stored runs and ONNX models have.
    noise: jax.Array


def critics_squared_error(q: jax.Array, target: jax.Array) -> jax.Array:
    """Sums (Q_i - y)^2 over one example's [critic, 1] values. `target` is [1]."""
    return jnp.asarray(optax.squared_error(q[:, 0], target[0].repeat(len(q))).sum())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayActorCritic(OffPolicyAgent, ActorCritic):
    """Fits an ensemble of critics to `next_value`, then moves the actor down `actor_loss`.

    `trunk` is the dense layers of the actor and of each critic. It is `network` itself if that is
    an MLP; any other `network` is the encoder below it. Only the critics' loss trains a shared
    encoder (Yarats et al. 2021). The actor and the targets move every `policy_delay` updates. A
    sequence follows `burn_in` steps that only refresh the hidden state.
    Warm-up actions are uniform.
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
    burn_in: Fixed[Annotated[Natural, Limit(100_000)]] = 0

    hidden_sizes: ClassVar[tuple[int, ...]] = (256, 256)
    takes_discrete_actions: ClassVar[bool] = False
    roles_with_targets: ClassVar[tuple[Role, ...]] = ("critic",)

    def __post_init__(self) -> None:
        super().__post_init__()

        def default(cls: type[Any]) -> Any:
            own = {"hidden_sizes": self.hidden_sizes} if cls is MLP else {}
            return with_defaults(cls, initializer="fan_in_uniform", **own)()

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
        # A binding on `MLP` reaches `network` as well, where the bounds do apply.
        if not self.trunk or self.trunk.input_low == getattr(self.network, "input_low", ()):
            return []
        return ignored_bounds(f"{type(self).__name__}.trunk", self.trunk)

    @property
    def memory(self) -> Memory:
        memory = super().memory
        assert isinstance(memory, Replay)
        if not self.recurrent:
            return memory
        return dataclasses.replace(
            memory, sequence_length=self.sequence_length, burn_in=self.burn_in
        )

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
        return Critics(layers=self.layers, action_space=self.action_space, count=self.num_critics)

    @abc.abstractmethod
    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> jax.Array:
        """Returns [batch, sample] values of the next observations."""

    @abc.abstractmethod
    def critic_loss(self, q: jax.Array, target: jax.Array) -> jax.Array:
        """Returns the loss of one example, from its [critic, output] values."""

    @abc.abstractmethod
    def actor_loss(
        self, params: Tree, policy: ActionDistribution, features: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Returns each example's loss. `features` are the critics'."""

    def temperature_loss(
        self, params: Tree, policy: ActionDistribution, key: jax.Array
    ) -> jax.Array | float:
        """Returns each example's loss for an entropy temperature, if the agent learns one."""
        return 0.0

    def init_params(self, key: jax.Array) -> Tree:
        continuous = jnp.zeros((1, self.layout.num_continuous))
        weights = jnp.zeros((1, self.layout.num_logits))
        return self.init_networks(key, continuous, weights)

    def weights_of(self, role: Role, params: Tree) -> Tree:
        """Returns what a role's optimizer trains. The actor's has any temperature too."""
        of_critic = ("critic", self.encoder_of("critic"))
        return {n: part for n, part in params.items() if (n in of_critic) == (role == "critic")}

    def init_state(self, params: Tree) -> AgentState:
        weights = {
            "actor": self.weights_of("actor", params),
            "critic": self.weights_of("critic", params),
        }
        targets = {n: part for r in self.roles_with_targets for n, part in weights[r].items()}
        return AgentState(
            params=params,
            target_params=jax.tree.map(jnp.copy, targets),
            optimizer_state={role: self.optimizer.init(own) for role, own in weights.items()},
            counters={"actor_age": jnp.zeros((), jnp.int32)},
        )

    def target_policy(self, state: AgentState) -> Tree:
        if "actor" not in state.target_params:
            return state.params
        return {**state.params, **state.target_params}

    def squash(self, continuous: jax.Array) -> jax.Array:
        return jnp.tanh(continuous)

    def init_carry(self, num_envs: int) -> Carry:
        noise = jnp.zeros((num_envs, self.layout.num_continuous))
        return Carry(self.initial_hidden_states(num_envs), noise)

    def act(
        self,
        params: Tree,
        carry: Carry,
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
        return self.layout.join(action), Carry(hidden_states, noise), before

    def readouts(self, params: Tree, carry: Carry, observation: Tree) -> dict[str, Tree]:
        for_actor, for_critic, _ = self.encode_both(params, observation, carry.memories)
        policy = self.distribution(params, for_actor, observation)

        def q(discrete: jax.Array) -> jax.Array:
            inputs = for_critic, jnp.tanh(policy.mean), self.layout.one_hot(discrete)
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
            sequences = self._unroll(params, role, history)
            features, hidden_states = (jax.lax.collapse(leaf, 0, 2) for leaf in sequences)
            now, hidden = features[history.first], hidden_states[history.last]
        name = self.encoder_of(role)
        after, _ = self.encode(params, role, batch.next_observation, {name: hidden})
        return now, after

    def _unroll(self, params: Tree, role: Role, history: History) -> Tree:
        """Returns each step's features and hidden state. No gradient flows through the burn-in."""

        def encode(steps: slice, hidden_states: Tree) -> Tree:
            observation = jax.tree.map(lambda leaf: leaf[:, steps], history.observation)
            return self.encode(params, role, observation, hidden_states, history.is_first[:, steps])

        if not self.burn_in:
            return encode(slice(None), history.extras)
        features, hidden_states = jax.lax.stop_gradient(encode(slice(self.burn_in), history.extras))
        learnt = encode(slice(self.burn_in, None), {self.encoder_of(role): hidden_states[:, -1]})
        return jax.tree.map(
            lambda *parts: jnp.concatenate(parts, 1), (features, hidden_states), learnt
        )

    def update(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array, Metrics]:
        target_key, actor_key = jax.random.split(key)
        after = self.next_value(state, batch, target_key)
        discount = self.zero_if_stuck(batch.discount, batch.next_observation)
        target = batch.reward[:, None] + discount[:, None] * after
        continuous, discrete = self.layout.split(batch.action)

        def objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            features, _ = self.features(params, "critic", batch)
            q = self.apply_critic(params, features, continuous, self.layout.one_hot(discrete))
            losses = jax.vmap(self.critic_loss)(q, target)
            return (batch.weight * losses).mean(), (losses, q.mean())

        state, loss, (losses, q), norm = self._gradient_step(state, "critic", objective, step)
        state, metrics = self._update_actor_if_due(state, batch, actor_key, step)
        return state, losses, {"critic_loss": loss, "mean_q": q, "gradient_norm": norm, **metrics}

    def _update_actor_if_due(
        self, state: AgentState, batch: Transitions, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, Metrics]:
        def objective(params: Tree) -> tuple[jax.Array, Metrics]:
            for_actor, _ = self.features(params, "actor", batch)
            for_critic, _ = self.features(params, "critic", batch)
            policy = self.distribution(params, for_actor, batch.observation)
            losses, metrics = self.actor_loss(params, policy, for_critic, key)
            total = losses + self.temperature_loss(params, policy, key)
            metrics = {"actor_loss": (batch.weight * losses).mean(), **metrics}
            return (batch.weight * total).mean(), metrics

        @jax.jit(inline=True)
        def update(state: AgentState) -> tuple[AgentState, Metrics]:
            state, _, metrics, _ = self._gradient_step(state, "actor", objective, step)
            # Means are over all updates, including those that skip the actor.
            metrics = {
                name: value if is_metric(value) else value * self.policy_delay
                for name, value in metrics.items()
            }
            return state.with_targets_moved(self.tau), metrics

        if self.policy_delay == 1:
            return update(state)
        age = (state.counters["actor_age"] + 1) % self.policy_delay
        state = state._replace(counters={**state.counters, "actor_age": age})
        _, metrics = update.eval_shape(state)
        zeros = jax.tree.map(jnp.zeros_like, metrics)
        return jax.lax.cond(age == 0, update, lambda state: (state, zeros), state)

    def _gradient_step(self, state: AgentState, role: Role, objective: Any, step: jax.Array) -> Any:
        """Takes one step of a role's weights. Returns the state, loss, extra outputs and norm."""
        weights = self.weights_of(role, state.params)
        differentiate = jax.value_and_grad(lambda w: objective({**state.params, **w}), has_aux=True)
        (loss, outputs), gradients = differentiate(weights)
        weights, own_state, norm = self.optimizer.apply(
            weights, gradients, state.optimizer_state[role], step, self.max_gradient_norm
        )
        optimizer_state = {**state.optimizer_state, role: own_state}
        state = state._replace(params={**state.params, **weights}, optimizer_state=optimizer_state)
        return state, loss, outputs, norm
