"""The protocol of a reward signal, and the task's own reward as one."""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from agents.agent import Metrics
from agents.components.actions import ActionLayout
from agents.components.optimizers import PlainAdam
from agents.errors import InputError
from agents.gradient_step import descend
from agents.settings import Fixed, NonNegative, Settings, Traced, Widths, configurable
from replay_memory.records import Tree


class Experience(NamedTuple):
    """Single steps as networks read them. `action` has the continuous part, then one-hot ones."""

    inputs: Tree
    action: jax.Array
    next_inputs: Tree
    reward: jax.Array
    terminated: jax.Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewardSignal(Settings, abc.ABC):
    """One term of the reward that an agent learns from. Its state is a dict of arrays."""

    strength: Traced[NonNegative] = 1.0

    needs_demonstrations: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def init(self, key: jax.Array, example: Experience) -> Tree:
        return {}

    @abc.abstractmethod
    def reward(self, state: Tree, batch: Experience) -> jax.Array:
        """Returns each step's reward, before `strength`."""

    def reward_after_ending(self, state: Tree, batch: Experience, rewards: jax.Array) -> jax.Array:
        """Returns the reward of each of the endless steps that follow a termination."""
        return jnp.zeros(())

    def update(
        self,
        state: Tree,
        batch: Experience,
        expert: Experience,
        layout: ActionLayout,
        key: jax.Array,
    ) -> tuple[Tree, Metrics]:
        """Takes one gradient step. Without demonstrations, `expert` is `batch`."""
        return state, {}


@configurable
class Extrinsic(RewardSignal):
    """The task's own reward."""

    def reward(self, state: Tree, batch: Experience) -> jax.Array:
        return batch.reward


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearntSignal(RewardSignal):
    """A signal with a network, whose encoder has `hidden_sizes`, and an Adam of its own."""

    hidden_sizes: Fixed[Widths] = (128, 128)
    learning_rate: Traced[NonNegative] = 3e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden_sizes:
            raise InputError(f"{type(self).__name__}.hidden_sizes needs one layer or more.")

    def with_optimizer(self, params: Tree) -> Tree:
        return {"params": params, "optimizer": PlainAdam().init(params)}

    def gradient_step(
        self, state: Tree, loss: Callable[[Tree], tuple[jax.Array, Metrics]]
    ) -> tuple[Tree, Metrics]:
        def objective(params: Tree) -> tuple[jax.Array, Metrics]:
            value, metrics = loss(params)
            return value, {"loss": value, **metrics}

        # These networks have no dropout, and the rate no schedule.
        adam, key, step = PlainAdam(self.learning_rate), jax.random.key(0), jnp.zeros(())
        moved = descend(objective, state["params"], adam, state["optimizer"], key, step)
        return {**state, "params": moved.params, "optimizer": moved.optimizer_state}, moved.outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoveltySignal(LearntSignal):
    """Novelty does not end with an episode, so an ending is followed by the batch's mean reward."""

    def reward_after_ending(self, state: Tree, batch: Experience, rewards: jax.Array) -> jax.Array:
        return rewards.mean()
