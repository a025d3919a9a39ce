"""What the actor-critics with a replay share: their networks, their acting and their two steps."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Discrete, Space

from agents.actor_critic.actor_critic import ActorCritic, Role, RoleNetworks
from agents.agent import AgentState, Metrics, Mode
from agents.components import statistics
from agents.components.actions import Action, ActionDistribution, ActionLayout
from agents.components.metrics import is_metric
from agents.components.noise import Noise
from agents.components.optimizers import Adam, Optimizer
from agents.errors import InputError
from agents.gradient_step import Objective
from agents.network_agent import ReplayNetworkAgent
from agents.networks import MLP, Network, ValueNetwork, choose_network, torsos
from agents.networks.heads import Critics, PolicyHead
from agents.networks.recurrence import unroll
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
from replay_memory.records import Transitions, Tree
from replay_memory.views import zero_where


class ReplayActorCarry(NamedTuple):
    memories: Tree  # The hidden states, under the name that stored runs and ONNX models have.
    noise: jax.Array


def critics_squared_error(q: jax.Array, target: jax.Array) -> jax.Array:
    """Sums (Q_i - y)^2 over one example's [critic, 1] values. `target` is one number."""
    if q.shape[1] != 1:
        raise InputError(
            f"The built-in critic_loss trains one output, and critic_outputs is {q.shape[1]}. "
            "Override critic_loss too."
        )
    if not isinstance(target, jax.Array) or target.size != 1:
        raise InputError(
            "The built-in critic_loss takes one number for each example, but `target` gave "
            f"{jax.tree.map(jnp.shape, target)}. Add an axis to what has only the batch's, as in "
            "batch.reward[:, None], or override critic_loss too."
        )
    return jnp.asarray(optax.squared_error(q[:, 0], target.reshape(()).repeat(len(q))).sum())


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayActorCritic(ReplayNetworkAgent, ActorCritic):
    """An actor, and an ensemble of `num_critics` critics.

    `trunk` is the dense layers of the actor and of each critic. It is `network` itself if that is
    an MLP; any other `network` is the encoder below it. Only the critics' loss trains a shared
    encoder (Yarats et al. 2021). The actor moves every `policy_delay` updates, and so do the
    targets with `delay_targets`. Warm-up actions are uniform.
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
        self.set_field("network", network)
        self.set_field("trunk", self.trunk or (None if isinstance(network, MLP) else default(MLP)))
        self.set_field("share_features_extractor", bool(self.share_features_extractor))
        if self.layout.branches and self.critic_outputs != 1:
            raise InputError(
                f"{type(self).__name__} has {self.critic_outputs} critic_outputs, which cannot be "
                f"averaged over the choices of {self.action_space}. It needs Box actions."
            )

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        layout = ActionLayout(action_space)
        if layout.branches and not cls.takes_discrete_actions:
            return "needs Box actions"
        return None if layout.is_bounded else "needs finite bounds on its actions"

    @property
    def notices(self) -> list[str]:
        return [*super().notices, *self.unused_bounds("trunk", self.trunk)]

    def default_networks(self, has_own_layers: bool) -> RoleNetworks:
        torso = self.network
        assert torso is not None
        if self.trunk:
            return RoleNetworks(torso, ValueNetwork.like(self.trunk))
        layers = ValueNetwork(**torsos.layer_fields(torso))
        # Only the built-in layers can be taken off the encoder.
        is_kept = torsos.has_own_layers(torso)
        return RoleNetworks(torso if is_kept else torso.clone(hidden_sizes=()), layers)

    @property
    def critic_outputs(self) -> int:
        """How many numbers each critic gives for an action."""
        return 1

    def critic_head(self, size: int) -> Network | None:
        """Returns a module with `size` outputs, in the place of each critic's last dense layer."""
        return None

    def actor_head(self, size: int) -> Network | None:
        return None

    def expectation(self, q: jax.Array) -> jax.Array:
        """Returns the expected return that the critics' outputs, on the last axis, stand for."""
        return q.mean(-1)

    @property
    def critic(self) -> Critics:
        head = self.critic_head(self.critic_outputs * max(self.layout.num_logits, 1))
        layers = self.networks_of("critic").layers.clone(num_outputs=self.critic_outputs, head=head)
        return Critics(layers=layers, action_space=self.action_space, count=self.num_critics)

    def policy_head(self, **options: Any) -> PolicyHead:
        layers = self.networks_of("actor").layers
        plain = PolicyHead(layers=layers, action_space=self.action_space, **options)
        return plain.clone(layers=layers.clone(head=self.actor_head(plain.num_outputs)))

    def networks(self, params: Tree) -> dict[str, tuple[Network, Tree]]:
        networks = super().networks(params)
        if "critic" in networks and not self._outputs_are_returns:
            critic, weights = networks["critic"]
            networks["critic"] = critic.clone(averages_outputs=False), weights
        return networks

    def critic_action(self, action: Tree) -> tuple[jax.Array, jax.Array]:
        """Returns a stored action as the critics read it."""
        continuous, discrete = self.layout.split(action)
        return continuous, self.layout.one_hot(discrete)

    def critic_q(self, params: Tree, batch: Transitions) -> jax.Array:
        """Returns the [batch, critic, output] values of the stored actions."""
        features, _ = self.features(params, "critic", batch)
        return self.apply_critic(params, features, *self.critic_action(batch.action))

    def critic_values(
        self, params: Tree, state: AgentState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Tree]:
        """Returns the `critic_q` that is trained, and the `next_value`."""
        return self.critic_q(params, batch), self.next_value(state, batch, key)

    def next_value(self, state: AgentState, batch: Transitions, key: jax.Array) -> Tree:
        """Returns what the critics' target needs to know of the next observations."""
        raise NotImplementedError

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
        weights = {role: self.weights_of(role, params) for role in self.roles}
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
        features, hidden_states = self.encode_all(params, observation, before)
        policy = self.distribution(params, features["actor"], observation)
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
        carry = ReplayActorCarry(hidden_states, noise)
        return self.layout.join(action), carry, self.stored_hidden_states(before)

    def readouts(self, params: Tree, carry: ReplayActorCarry, observation: Tree) -> dict[str, Tree]:
        features, _ = self.encode_all(params, observation, carry.memories)
        policy = self.distribution(params, features["actor"], observation)
        for_critic = features["critic"]

        def q(discrete: jax.Array) -> jax.Array:
            inputs = for_critic, self.squash(policy.mean), self.layout.one_hot(discrete)
            return self.expectation(self.apply_critic(params, *inputs)).min(-1)

        readouts = {"value": q(policy.mode().discrete)}
        if self.layout.branches:
            readouts["probabilities"] = self.probabilities(policy)
        if isinstance(self.action_space, Discrete):
            discrete = jnp.tile(jnp.arange(self.action_space.n), (len(for_critic), 1, 1))
            readouts["q_values"] = jax.vmap(q, -1, -1)(discrete)
        return readouts

    def features(self, params: Tree, role: Role, batch: Transitions) -> tuple[jax.Array, jax.Array]:
        """Returns the features of the observations and of the next ones."""
        name = self.encoder_of(role)

        def encode(observation: Tree, hidden: Tree, is_first: jax.Array | None = None) -> Tree:
            return self.encode(params, role, observation, {name: hidden}, is_first)

        if (history := batch.history) is None:
            features, hidden = encode(batch.observation, None)
        else:
            stored, burn_in = history.extras[name], self.burn_in_steps
            features, hidden = unroll(encode, history.observation, stored, history, burn_in)
        next_features, _ = encode(batch.next_observation, hidden)
        return features, next_features

    def critic_step(
        self,
        state: AgentState,
        batch: Transitions,
        losses_of: Callable[[Tree], tuple[jax.Array, jax.Array]],
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, jax.Array, Metrics]:
        """`losses_of(params)` gives each example's loss, and the critics' outputs."""

        def objective(params: Tree) -> tuple[jax.Array, tuple[jax.Array, Metrics]]:
            losses, q = losses_of(params)
            if losses.shape != batch.weight.shape:
                raise InputError(
                    f"{type(self).__name__}.critic_loss gave the shape {losses.shape[1:]} for one "
                    "example. Return one number, such as the sum over the critics."
                )
            loss = (batch.weight * losses).mean()
            auxiliary, metrics = self.weighted_auxiliary_loss(params, state, batch, key)
            mean_q = (q if self._outputs_are_returns else self.expectation(q)).mean()
            return loss + auxiliary, (losses, {"critic_loss": loss, "mean_q": mean_q, **metrics})

        moved, (losses, metrics), norm = self.role_step(state, "critic", objective, key, step)
        moved = self._move_targets(moved, is_actors_turn=False)
        return moved, losses, {**metrics, "gradient_norm": norm}

    def actor_step_if_due(
        self,
        state: AgentState,
        batch: Transitions,
        losses_of: Callable[[Tree, AgentState, ActionDistribution], tuple[jax.Array, Metrics]],
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, Metrics]:
        """`losses_of(params, state, policy)` gives each example's loss, and metrics."""

        @jax.jit(inline=True)
        def update(state: AgentState) -> tuple[AgentState, Metrics]:
            def objective(params: Tree) -> tuple[jax.Array, Metrics]:
                features, _ = self.features(params, "actor", batch)
                policy = self.distribution(params, features, batch.observation)
                losses, metrics = losses_of(params, state, policy)
                loss = (batch.weight * losses).mean()
                auxiliary, _ = self.weighted_auxiliary_loss(params, state, batch, key)
                return loss + auxiliary, {"actor_loss": loss, **metrics}

            moved, metrics, _ = self.role_step(state, "actor", objective, key, step)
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

    def role_step(
        self, state: AgentState, role: str, objective: Objective, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, Any, jax.Array]:
        """Is `gradient_step` for the weights of one role."""
        optimizer, names = self.optimizer_of(role), list(self.weights_of(role, state.params))
        return self.gradient_step(state, objective, optimizer, key, step, role, names, ["critic"])

    @property
    def _outputs_are_returns(self) -> bool:
        return type(self).expectation is ReplayActorCritic.expectation

    def _move_targets(self, state: AgentState, is_actors_turn: bool) -> AgentState:
        is_due = statistics.weights_of(state.target_params) and is_actors_turn == self.delay_targets
        return state.with_targets_moved(self.tau) if is_due else state
