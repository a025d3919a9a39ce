"""The bases of the learners that see the other players' moves.

As in the papers, `o` is a player's observation, `a` its move, `b` all the others' moves and `x`
all the others' observations. `mu` and `pi` are its policy, `rho` its model of the others, and `y`
the target of its critic.
"""

import abc
import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from gymnasium.spaces import Space

from agents import spaces
from agents.agent import Agent, AgentState, Metrics, Mode
from agents.components import statistics
from agents.components.actions import ActionLayout
from agents.components.noise import Noise, OrnsteinUhlenbeckNoise
from agents.components.optimizers import Adam, OfOneEntry, Optimizer
from agents.components.schedules import ExponentialSchedule, Schedule, value_at
from agents.errors import InputError
from agents.multi_agent.learners import moves
from agents.multi_agent.learners.parts import (
    Batch,
    Nets,
    Observations,
    Part,
    flatten,
    measure_inputs,
    standardize_batch,
    standardize_observations,
    with_input_moments,
)
from agents.networks import MLP, Network, ValueNetwork
from agents.networks.heads import PolicyHead, ignored_bounds
from agents.networks.modes import init_params
from agents.networks.torsos import ImageTorso
from agents.replay import Replay, ReplayBuffer
from agents.resets.resets import Resets
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Real,
    Stateful,
    Traced,
    configurable,
    with_defaults,
)
from replay_memory.records import Tree

Head = Literal["deterministic", "gaussian", "gumbel"]


@configurable
class JointLearner(Agent):
    """Takes a step for each of its `parts` in turn, then moves the targets by `tau`.

    A critic's loss is (Q - y)^2 / 2, or its Huber form. The reward in y is times `reward_scale`,
    plus `reward_shift`.

    Attributes:
        actor_network: By default, `network`.
        critic_network: For every network that gives a value. By default, `network`.
        head: How continuous actions are chosen. A deterministic head explores with `noise` times
            `noise_scale`. Discrete ones always have a Gumbel-softmax head, at `gumbel_temperature`.
        actor_optimizer: By default, `optimizer`.
        model_optimizer: For the opponent model and the priors. By default, `optimizer`.
        uniform_warm_up: Whether it moves at random for `min_replay_history` steps.
    """

    others_observation_space: Fixed[Space] = dataclasses.field(hash=False)  # type: ignore[type-arg]
    others_action_space: Fixed[Space] = dataclasses.field(hash=False)  # type: ignore[type-arg]
    gamma: Traced[Fraction | Schedule] = 0.95
    tau: Traced[Fraction] = 0.01
    network: Fixed[Network] = dataclasses.field(
        default_factory=with_defaults(MLP, hidden_sizes=(100, 100))
    )
    actor_network: Fixed[Network | None] = None
    critic_network: Fixed[Network | None] = None
    normalize_observations: Fixed[bool] = False
    resets: Stateful[Resets | None] = None
    head: Fixed[Head | None] = None
    gumbel_temperature: Positive = 0.5
    optimizer: Optimizer = dataclasses.field(
        default_factory=with_defaults(Adam, learning_rate=1e-3)
    )
    actor_optimizer: Optimizer | None = None
    model_optimizer: Optimizer | None = None
    loss_type: Literal["mse", "huber"] = "mse"
    reward_scale: Traced[Positive] = 1.0
    reward_shift: Traced[Real | None] = None
    replay: ReplayBuffer = dataclasses.field(
        default_factory=with_defaults(ReplayBuffer, replay_capacity=100_000, batch_size=128)
    )
    min_replay_history: Natural = 1_000
    update_period: Count = 1
    uniform_warm_up: bool = True
    noise: Noise = dataclasses.field(
        default_factory=with_defaults(OrnsteinUhlenbeckNoise, sigma=0.3)
    )
    noise_scale: Traced[NonNegative | Schedule] = 0.5

    needs_others: ClassVar[bool] = True
    # The first is the default.
    continuous_heads: ClassVar[tuple[Head, ...]] = ("deterministic", "gaussian")
    sees_peers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        name = type(self).__name__
        heads = self.continuous_heads if self.layout.num_continuous else ("gumbel",)
        self.set_field("head", self.head or heads[0])
        if self.head not in heads:
            raise InputError(
                f"{name}.head = {self.head!r} does not fit it in {self.action_space}. "
                f"The choices are: {', '.join(heads)}."
            )
        for setting, network in self._networks().items():
            if isinstance(network, ImageTorso):
                raise InputError(f"{name}.{setting} reads one flat array. Bind it to @MLP().")
        if self.stack_size > 1:
            raise InputError(f"{name} stacks no frames. Leave its stack_size at 1.")

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        is_bounded = ActionLayout(action_space).is_bounded
        return None if is_bounded else "needs finite bounds on its actions"

    @property
    @abc.abstractmethod
    def parts(self) -> dict[str, Part]:
        """The networks by name, in the order in which they learn."""

    @abc.abstractmethod
    def next_value(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        """Returns the [batch] values of the next observations."""

    def choose(self, nets: Nets, o: Observations, key: jax.Array | None) -> jax.Array:
        """Returns a move. Without a key, it is the greedy one."""
        return nets.moves("actor", o).pick(key)

    def critic_inputs(self, batch: Batch) -> tuple[jax.Array, ...]:
        return batch.a, batch.b

    def critic_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return self.regress(
            nets.q("critic", batch.o, *self.critic_inputs(batch)), nets, batch, key, step
        )

    def regress(
        self, q: jax.Array, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array
    ) -> jax.Array:
        after = self.next_value(nets, batch, key, step)
        reward = self.reward_scale * batch.reward
        reward = reward if self.reward_shift is None else reward + self.reward_shift
        y = jax.lax.stop_gradient(reward + batch.discount * after)
        assert q.shape == y.shape == batch.reward.shape
        return jnp.asarray((optax.huber_loss if self.loss_type == "huber" else optax.l2_loss)(q, y))

    @property
    def notices(self) -> list[str]:
        name, networks = type(self).__name__, self._networks().items()
        return [text for own, net in networks for text in ignored_bounds(f"{name}.{own}", net)]

    @property
    def memory(self) -> Replay:
        return Replay(
            settings=self.replay,
            warm_up=self.min_replay_history,
            period=self.update_period,
            resets=self.resets,
        )

    def nets(self, params: Tree, target_params: Tree = None) -> Nets:
        signatures = {name: part.signature for name, part in self.parts.items()}
        modules = {name: self._module(name) for name in signatures}
        return Nets(modules, signatures, self.gumbel_temperature, params, target_params)

    def see(self, observation: Tree) -> Observations:
        return Observations(
            flatten(self.observation_space, observation), self.legal_actions(observation)
        )

    def init_params(self, key: jax.Array) -> Tree:
        keys = jax.random.split(key, len(self.parts))
        networks = {name: self._init_network(name, keys[i]) for i, name in enumerate(self.parts)}
        params = statistics.gather(networks)
        if self.normalize_observations:
            params = with_input_moments(params, self._widths())
        return params

    def init_state(self, params: Tree) -> AgentState:
        targets = {name: params[name] for name, part in self.parts.items() if part.has_target}
        targets |= statistics.part_of(params)
        optimizer_state = {name: self._optimizer(name).init(params) for name in self.parts}
        return AgentState(params, jax.tree.map(jnp.copy, targets), optimizer_state, counters={})

    def target_policy(self, state: AgentState) -> Tree:
        return {**state.params, **state.target_params}

    def init_carry(self, num_envs: int) -> jax.Array:
        """The noise runs on across episodes, which may last one step."""
        return jnp.zeros((num_envs, self.layout.num_continuous))

    def act(
        self,
        params: Tree,
        carry: jax.Array,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        """The extras are the move, which keeps the soft weights of a choice."""
        layout, o = self.layout, standardize_observations(params, self.see(observation))
        policy_key, noise_key, uniform_key = jax.random.split(key, 3)
        is_drawn = mode in (Mode.TRAIN, Mode.SAMPLE)
        move = self.choose(self.nets(params), o, policy_key if is_drawn else None)
        if mode is Mode.TRAIN and self.head == "deterministic":
            carry = self.noise(carry, noise_key, step)
            kick = jnp.pad(carry, ((0, 0), (0, layout.num_logits)))
            move = jnp.clip(move + value_at(self.noise_scale, step) * kick, -1.0, 1.0)
        if mode is Mode.TRAIN and self.uniform_warm_up:
            flat = layout.distribution(carry, carry, move[:, layout.num_continuous :], o.legal)
            uniform = moves.as_move(layout, flat.sample_uniform(uniform_key))
            move = jnp.where(step >= float(self.min_replay_history), move, uniform)
        return moves.as_action(layout, move), carry, move

    def update(
        self, state: AgentState, batch: tuple[Batch, Batch], key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, None, Metrics]:
        """`batch` is the random steps and the newest ones."""
        params = measure_inputs(state.params, batch[0])
        batch = standardize_batch(params, batch[0]), standardize_batch(params, batch[1])
        state, metrics, norms = state._replace(params=params), Metrics(), []
        for name in self.parts:
            state, metrics[f"{name}_loss"], norm = self.train_part(state, name, batch, key, step)
            norms.append(norm)
        metrics["gradient_norm"] = jnp.linalg.norm(jnp.array(norms))
        state = state.with_targets_moved(self.tau)
        if self.resets:
            state, of_resets = self.resets.after_update(self, state, batch[0], key, step)
            metrics |= of_resets
        return state, None, metrics

    def run_networks(self, params: Tree, batch: Batch) -> Tree:
        nets, given = self.nets(params), {"x": batch.x, "a": batch.a, "b": batch.b}

        def run(name: str) -> Tree:
            inputs, output = self.parts[name].signature.split("->")
            arguments: Any = name, batch.o, *(given[letter] for letter in inputs[1:])
            return nets.q(*arguments) if output == "q" else nets.moves(*arguments).pick(None)

        return [run(name) for name in self.parts]

    def train_part(
        self,
        state: AgentState,
        name: str,
        batch: tuple[Batch, Batch],
        key: jax.Array,
        step: jax.Array,
    ) -> tuple[AgentState, jax.Array, jax.Array]:
        """Moves one network down its loss. Returns the state, the loss and the gradient's norm."""
        part = self.parts[name]
        random_rows, recent_rows = batch
        rows = recent_rows if part.on_recent else random_rows

        def objective(params: Tree) -> tuple[jax.Array, jax.Array]:
            losses = part.loss(self.nets(params, state.target_params), rows, key, step)
            assert losses.shape == rows.weight.shape
            loss = (rows.weight * losses).sum() / jnp.maximum(rows.weight.sum(), 1.0)
            return loss, loss

        critics = [own for own, its in self.parts.items() if its.signature.endswith("q")]
        optimizer = self._optimizer(name)
        return self.gradient_step(state, objective, optimizer, key, step, name, [name], critics)

    def _optimizer(self, name: str) -> Optimizer:
        own = self.actor_optimizer if name == "actor" else self.model_optimizer
        is_critic = self.parts[name].signature.endswith("q")
        return OfOneEntry(self.optimizer if is_critic else own or self.optimizer, name)

    def _networks(self) -> dict[str, Network | None]:
        return {
            name: getattr(self, name) for name in ("network", "actor_network", "critic_network")
        }

    def _module(self, name: str) -> Network:
        signature = self.parts[name].signature
        if signature.endswith("q"):
            return ValueNetwork.like(self.critic_network or self.network)
        own = self.actor_network if name == "actor" else None
        layers = ValueNetwork.like(own or self.network)
        space = self.action_space if signature.endswith("a") else self.others_action_space
        # A player with discrete actions may still have to model the others' continuous ones.
        head = self.continuous_heads[0] if self.head == "gumbel" else self.head
        std: Any = "output" if head == "gaussian" else "none"
        return PolicyHead(layers=layers, action_space=space, std=std)

    def _widths(self) -> dict[str, int]:
        def features(space: Space[Any]) -> int:
            return flatten(space, spaces.zeros(space, 1)).shape[1]

        others: Any = self.others_observation_space
        return {
            "o": features(self.observation_space),
            "x": sum(map(features, others)),
            "a": moves.width(self.layout),
            "b": moves.width(ActionLayout(self.others_action_space)),
        }

    def _init_network(self, name: str, key: jax.Array) -> Tree:
        inputs, output = self.parts[name].signature.split("->")
        widths = self._widths()
        example = jnp.zeros((1, sum(widths[letter] for letter in inputs)))
        if output == "q":
            return init_params(self._module(name), key, example)
        return init_params(self._module(name), key, example, None)


@configurable
class SoftLearner(JointLearner):
    """`temperature` weighs the policy's entropy. By default it falls from 500 in 100 steps."""

    temperature: NonNegative | Schedule = dataclasses.field(
        default_factory=with_defaults(ExponentialSchedule, start=500.1, end=0.1, steps=10, delay=10)
    )

    continuous_heads: ClassVar[tuple[Head, ...]] = ("gaussian",)

    def prior_loss(self, nets: Nets, batch: Batch, key: jax.Array, step: jax.Array) -> jax.Array:
        return -nets.moves("prior", batch.o).log_likelihood(batch.b)
