"""The protocol that every agent follows, and the registry of agents' names."""

import abc
import contextvars
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium.spaces import Space
from numpy.typing import NDArray

from agents import spaces
from agents.components import statistics
from agents.components.actions import ActionLayout
from agents.components.metrics import Metric
from agents.components.optimizers import Optimizer
from agents.components.precision import ComputeDtype, in_compute_dtype
from agents.components.schedules import Schedule, check_range, value_at
from agents.components.statistics import STATISTICS
from agents.errors import InputError
from agents.gradient_step import Objective, WeightRules, descend
from agents.settings import (
    Count,
    Fixed,
    Fraction,
    Limit,
    NonNegative,
    Positive,
    Settings,
    Traced,
    configurable,
)
from agents.settings.traced import with_numbers
from replay_memory.records import Step, Tree
from replay_memory.ring import Buffer, BufferState

# Numbers, which are averaged, or a `Max`, `Min` or `Histogram`.
Metrics = dict[str, Any]
# An entry that `AgentState.counters` has only while a learner step lasts.
RUNNING_STATISTICS = "running_statistics"


class Mode(enum.Enum):
    """Why an action is wanted."""

    TRAIN = "explore"
    EVALUATE = "as in evaluation: the best action, apart from epsilon_eval"
    SAMPLE = "a draw from the learnt policy"
    GREEDY = "the best action"


class AgentState(NamedTuple):
    """`params` is all that acting needs, and all that a policy file holds."""

    params: Tree
    target_params: Tree = None
    optimizer_state: Tree = None
    counters: Tree = None

    @property
    def running_statistics(self) -> dict[str, dict[str, jax.Array]]:
        """In a learner step, the count, mean, variance, min and max of all `Agent.measure` gave."""
        return self.counters[RUNNING_STATISTICS]

    def with_targets_moved(self, tau: float) -> "AgentState":
        """Moves each target network the share `tau` of the way to its online one.

        Statistics are averages already, so they are copied.
        """
        names = self.params.keys() & self.target_params.keys() - {STATISTICS}
        online, targets = ({n: own[n] for n in names} for own in (self.params, self.target_params))
        moved = {**self.target_params, **optax.incremental_update(online, targets, tau)}
        for name in self.target_params.get(STATISTICS, ()):
            moved = statistics.put(moved, name, statistics.get(self.params, name))
        return self._replace(target_params=moved)


class Lookahead(NamedTuple):
    """The discount and the n of n-step returns. A `horizon` of None is the replay's whole one."""

    gamma: jax.Array | float
    horizon: jax.Array | int | None = None


_gradient_steps = contextvars.ContextVar[list[str | None]]("gradient_steps")


def _fine_tuned(update: Callable[..., Any]) -> Any:
    """Holds any agent's `update` to its `frozen` and `learning_rate_scales`."""

    @functools.wraps(update)
    def call(agent: "Agent", state: AgentState, *arguments: Any, **keywords: Any) -> Any:
        if not (agent.frozen or agent.learning_rate_scales):
            return update(agent, state, *arguments, **keywords)
        token = _gradient_steps.set(taken := _gradient_steps.get([]))
        try:
            after, *results = update(agent, state, *arguments, **keywords)
        finally:
            _gradient_steps.reset(token)
        if not taken:
            raise InputError(
                f"{type(agent).__name__}.update never calls self.gradient_step, which is what "
                "follows frozen and learning_rate_scales. Take its step with that, or unbind them."
            )
        return agent.keep_frozen(state, after), *results

    return call


@dataclasses.dataclass(frozen=True, kw_only=True)
class Agent(Settings, abc.ABC):
    """A learning rule. It holds hyperparameters and no arrays, and its methods are pure.

    Arrays lead with a batch axis. `step` counts environment steps, summed over environments.
    `compute_dtype` is that of the inputs of products and convolutions. All else stays float32.
    `info_keys` are the entries of each step's `info` that are stored with it.
    The parts of the parameters that are `frozen` never move. `learning_rate_scales` multiplies the
    learning rates of others. Both name the parts by their paths.
    """

    observation_space: Fixed[Space] = dataclasses.field(hash=False)  # type: ignore[type-arg]
    action_space: Fixed[Space] = dataclasses.field(hash=False)  # type: ignore[type-arg]
    stack_size: Fixed[Annotated[Count, Limit(1_024)]] = 1
    gamma: Traced[Fraction | Schedule] = 0.99
    max_gradient_norm: Traced[Positive | None] = None
    compute_dtype: ComputeDtype = "float32"
    info_keys: Fixed[tuple[str, ...]] = ()
    frozen: tuple[str, ...] = ()
    learning_rate_scales: Mapping[str, NonNegative] | None = None

    needs_others: ClassVar[bool] = False
    # The entries of `params` that lie below the heads. A reset may keep more of them.
    encoder_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in vars(cls).keys() & {"act", "prepare", "update", "readouts"}:
            setattr(cls, name, in_compute_dtype(getattr(cls, name)))
        if "update" in vars(cls):
            cls.update = _fine_tuned(cls.update)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(f"{type(self).__name__}.gamma", self.gamma, 0, 1)
        spaces.check_supported(self.observation_space, "observation")
        spaces.check_supported(self.action_space, "action")
        if need := self.unmet_need(self.action_space):
            others = ", ".join(agents_that_fit(self.action_space)) or "none"
            raise InputError(
                f"{type(self).__name__} {need}, but the action space is {self.action_space}.\n"
                f"Agents that fit it: {others}."
            )
        if spaces.has_mask(self.observation_space):
            self._check_mask()

    @classmethod
    def unmet_need(cls, action_space: Space[Any]) -> str | None:
        """Returns what the agent needs, if it cannot act in this space."""
        return None

    @property
    def notices(self) -> list[str]:
        """What the user should know of these settings."""
        return []

    @property
    def player_names(self) -> list[str]:
        """Those that it acts for, if there are several."""
        return []

    @property
    def learners(self) -> Mapping[str, "Agent"]:
        """The agents in it that learn, by the player that owns each. A single one is under ''."""
        return {"": self.unwrapped}

    @property
    def frozen_players(self) -> list[str]:
        return []

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """The shape of one step's reward, which has an axis of players if there are several."""
        return (len(self.player_names),) if self.player_names else ()

    @property
    def reads_rewards(self) -> bool:
        """Whether its actions depend on what `observe` is given."""
        return False

    def uses_simulator(self, mode: Mode) -> bool:
        """Whether `act` is to get the keyword `simulator` in this mode. See `Simulator`."""
        return False

    @property
    def actor_observation_space(self) -> Space[Any]:
        """The part of the observation that its actions depend on."""
        return self.observation_space

    @property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action_space)

    @property
    @abc.abstractmethod
    def memory(self) -> "Memory":
        """What the agent learns from, and how often."""

    def blank_observation(self) -> Tree:
        """Returns a batch of one observation of zeros, to initialise networks on."""
        return spaces.zeros(self.observation_space, 1, self.stack_size)

    @abc.abstractmethod
    def init_params(self, key: jax.Array) -> Tree: ...

    @abc.abstractmethod
    def init_state(self, params: Tree) -> AgentState:
        """Returns the state in which learning starts from these parameters."""

    def init(self, key: jax.Array, params: Tree = None) -> AgentState:
        state = self.init_state(self.init_params(key) if params is None else params)
        added = self.memory.init_counters(state.params)
        return state._replace(counters={**(state.counters or {}), **added}) if added else state

    def policy_params(self, params: Tree) -> Tree:
        """Returns a state's parameters without any that only training acts with."""
        return params

    def adopt_params(self, params: Tree) -> None:
        """Has this instance's `init_params` return these, for a policy whose own cannot run."""
        vars(self)["init_params"] = lambda key: jax.tree.map(jnp.asarray, params)

    def lookahead(self, state: AgentState, step: jax.Array) -> Lookahead:
        """Returns how far the returns of this learner step look ahead."""
        return Lookahead(value_at(self.gamma, step))

    def with_gamma(self, gamma: jax.Array | float) -> Self:
        """Returns the agent as a learner step uses it, with a number in the place of a schedule."""
        return self if gamma is self.gamma else with_numbers(self, {"gamma": gamma})

    @property
    def unwrapped(self) -> "Agent":
        """The agent that acts, and that a policy file describes."""
        return self

    def init_carry(self, num_envs: int) -> Tree:
        """Returns what acting hands from one step to the next, such as a recurrent state."""
        return ()

    @abc.abstractmethod
    def act(
        self,
        params: Tree,
        carry: Tree,
        observation: Tree,
        is_first: jax.Array,
        key: jax.Array,
        step: jax.Array,
        mode: Mode = Mode.TRAIN,
    ) -> tuple[Tree, Tree, Tree]:
        """Returns the action, the next carry, and extras to store with the step."""

    def normalize(self, params: Tree, observation: Tree) -> Tree:
        """Returns observations on the scale at which the agent's networks read them."""
        return observation

    def with_action(self, carry: Tree, action: Tree) -> Tree:
        """Returns the carry from `act` as it would be had that chosen this action."""
        return carry

    def observe(self, carry: Tree, reward: jax.Array) -> Tree:
        """Returns the carry once the action's reward is known.

        Only training calls it, unless the agent `reads_rewards`.
        """
        return carry

    def measure(self, before: Mapping[str, jax.Array], step: Step) -> dict[str, jax.Array]:
        """Returns, by name, [env, ...] numbers of one training step to keep statistics of.

        `before` is what it returned for the episode's last step, and has zeros at the first.
        """
        return {}

    @abc.abstractmethod
    def update(
        self, state: AgentState, batch: Any, key: jax.Array, step: jax.Array
    ) -> tuple[AgentState, jax.Array | None, Metrics]:
        """Takes one gradient step. Returns the state, each example's priority, and metrics."""

    def gradient_step(
        self,
        state: AgentState,
        objective: Objective,
        optimizer: Optimizer,
        key: jax.Array,
        step: jax.Array,
        role: str | None = None,
        names: Collection[str] | None = None,
        with_dropout: Collection[str] = (),
    ) -> tuple[AgentState, Any, jax.Array]:
        """Moves the weights down `objective(params)`, which returns a loss and other outputs.

        Returns the state, those outputs and the gradient's norm. With a `role`, the optimizer's
        state is that entry of `state.optimizer_state`. `names` are the entries that it trains.
        """
        _gradient_steps.get([]).append(role)
        before = state.optimizer_state
        params, after, outputs, norm = descend(
            *(objective, state.params, optimizer, before[role] if role else before, key, step),
            names=names,
            with_dropout=with_dropout,
            max_gradient_norm=self.max_gradient_norm,
            rules=self.weight_rules(state.params),
        )
        optimizer_state = {**before, role: after} if role else after
        return state._replace(params=params, optimizer_state=optimizer_state), outputs, norm

    def after_optimizer(self, weights: Tree) -> Tree:
        """Returns the entries of the parameters that a gradient step has just moved, changed."""
        return weights

    def weight_rules(self, params: Tree) -> WeightRules:
        scales = self.learning_rate_scales or {}
        rules = WeightRules.find(type(self).__name__, params, self.frozen, scales)
        return rules._replace(after_optimizer=self.after_optimizer)

    def keep_frozen(self, before: AgentState, after: AgentState) -> AgentState:
        """Undoes what has moved a frozen part or its target, such as a reset or an average."""
        keep = self.weight_rules(before.params).keep_frozen
        targets = keep(before.target_params, after.target_params)
        return after._replace(params=keep(before.params, after.params), target_params=targets)

    def target_policy(self, state: AgentState) -> Tree:
        """Returns parameters to act with that are the target networks', where there are any."""
        return state.params

    def readouts(self, params: Tree, carry: Tree, observation: Tree) -> dict[str, Tree]:
        """Returns those of `q_values`, `value` and `probabilities` that the agent has."""
        return {}

    def run_networks(self, params: Tree, batch: Any) -> Tree:
        """Runs each online network on a batch, so that `ReDo` can see its layers."""
        carry = self.init_carry(spaces.batch_size(batch.observation))
        return self.readouts(params, carry, batch.observation)

    def networks(self, params: Tree) -> dict[str, tuple[Any, Tree]]:
        """Returns the Flax modules that can be used alone, each with its parameters."""
        return {}

    def legal_actions(self, observation: Tree) -> jax.Array | None:
        """Returns the observation's action mask, if it has one."""
        return spaces.legal_actions(self.observation_space, self.stack_size, observation)

    def is_stuck(self, frame: Tree) -> jax.Array:
        """Returns whether each of a batch of single frames leaves no legal action."""
        if (legal := spaces.legal_actions(self.observation_space, 1, frame)) is None:
            return jnp.zeros(spaces.batch_size(frame), bool)
        return ~self.layout.can_act(legal)

    def zero_if_stuck(self, value: jax.Array, observation: Tree) -> jax.Array:
        """A time limit may leave no action legal, and so no value to bootstrap from."""
        if (legal := self.legal_actions(observation)) is None:
            return value
        return jnp.where(self.layout.can_act(legal), value, 0.0)

    def _check_mask(self) -> None:
        space: Any = self.observation_space
        size = sum(math.prod(leaf.shape) for leaf in spaces.leaves(space[spaces.MASK]))
        wanted = self.layout.num_logits
        if size != wanted or space[spaces.MASK].shape is None:
            raise InputError(
                f"The action_mask is {space[spaces.MASK]}, but {self.action_space} needs one array "
                f"of {wanted} flags: one for each choice, with the branches one after another."
            )


class LearnerOutput(NamedTuple):
    """The result of one learner step."""

    state: AgentState
    buffer_state: BufferState
    metrics: dict[str, Metric]
    updates: jax.Array


class Memory(abc.ABC):
    """An agent's replay or rollout: where its steps are stored, and when and how it learns.

    A learner step is one update from a replay, or all the epochs on a rollout.
    """

    @abc.abstractmethod
    def buffer(self, num_envs: int, stack_size: int) -> Buffer: ...

    @abc.abstractmethod
    def learner_steps_by(self, steps: NDArray[np.int64], num_envs: int) -> NDArray[np.int64]:
        """Returns how many learner steps are due within the first `steps` environment steps."""

    def init_counters(self, params: Tree) -> dict[str, Tree]:
        """Returns the entries that its learner steps keep in the agent's `counters`."""
        return {}

    @property
    def fresh_steps(self) -> int:
        """The new steps that a learner step needs from each environment."""
        return 0

    def iteration_unit(self, num_envs: int) -> int:
        """Returns the number of steps of which an iteration is a multiple."""
        return num_envs

    @abc.abstractmethod
    def learn(
        self,
        agent: Agent,
        state: AgentState,
        buffer: Any,
        buffer_state: BufferState,
        key: jax.Array,
        step: jax.Array,
        /,
    ) -> LearnerOutput:
        """Takes one learner step. `buffer` is the one that this memory made."""

    @abc.abstractmethod
    def sample(
        self, agent: Agent, buffer: Any, buffer_state: BufferState, key: jax.Array, size: int, /
    ) -> Tree:
        """Returns a uniform batch for a user to look at. It is not traced."""


AGENTS: dict[str, type[Agent]] = {}
LEARNERS: dict[str, type[Agent]] = {}  # Those that need a game with several players.
A = TypeVar("A", bound=Agent)


@dataclass_transform(
    kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,)
)
def register_agent(agent_name: str) -> Callable[[type[A]], type[A]]:
    """Makes an `Agent` subclass a configurable dataclass that `agent_name` selects."""

    def register(cls: type[A]) -> type[A]:
        (LEARNERS if cls.needs_others else AGENTS)[agent_name] = cls = configurable(cls)
        return cls

    return register


def agents_that_fit(action_space: Space[Any]) -> list[str]:
    return sorted(name for name, cls in AGENTS.items() if cls.unmet_need(action_space) is None)
