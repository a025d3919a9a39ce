"""Learning from the goals that an episode reached, in place of the one that it was set."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Dict, Space

from agents import spaces
from agents.errors import InputError
from agents.settings import ByName, Fixed, Fraction, Settings, Traced, configurable
from replay_memory import Ring, RingState, Selection, Transitions, goals
from replay_memory.goals import ACHIEVED, DESIRED, Strategy
from replay_memory.records import GoalFunctions, Tree


@configurable
class Hindsight(Settings):
    """Hindsight experience replay (Andrychowicz et al. 2017), applied when a batch is drawn.

        desired_goal = g, in both observations;  r = reward(next achieved_goal, g)

    Attributes:
        strategy: g is what a step of the same episode achieved: this one or a later one
            ('future'), the last ('final'), or any ('episode').
        ratio: The share of each batch that is relabelled. The paper's k = 4 is 0.8.
        reward_fn: A JAX function of one achieved goal and one desired goal. By default, the
            environment's `compute_reward` is called on the host.
        terminated_fn: The same for whether reaching the goal ends the episode. Without
            `reward_fn`, the default is the environment's `compute_terminated`, if it has one.
    """

    strategy: Strategy = "future"
    ratio: Traced[Fraction] = 0.8
    reward_fn: Fixed[ByName[Callable[..., Any] | None]] = None
    terminated_fn: Fixed[ByName[Callable[..., Any] | None]] = None

    def check_space(self, space: Space[Any]) -> None:
        if not (isinstance(space, Dict) and {ACHIEVED, DESIRED} <= set(space)):
            raise InputError(
                f"ReplayBuffer.hindsight needs a Dict observation with the keys {ACHIEVED!r} and "
                f"{DESIRED!r}, but it is {space}. Choose a goal environment, or unbind it."
            )
        shapes = [spaces.map_leaves(lambda s: s.shape, space[key]) for key in (ACHIEVED, DESIRED)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"ReplayBuffer.hindsight puts an achieved goal, of shape {shapes[0]}, in the place "
                f"of a desired one, of shape {shapes[1]}. Give both the same space."
            )

    def functions(self, of_environment: GoalFunctions | None) -> GoalFunctions:
        """Its own come before those of the environment."""
        known = GoalFunctions(_batched("reward_fn", self.reward_fn, jnp.float32))
        known = known if self.reward_fn else of_environment or known
        if self.terminated_fn:
            return known._replace(terminated=_batched("terminated_fn", self.terminated_fn, bool))
        return known

    def relabel(
        self,
        ring: Ring,
        state: RingState,
        selection: Selection,
        batch: Transitions,
        gamma: jax.Array | float,
        key: jax.Array,
    ) -> Transitions:
        goal_key, choice_key = jax.random.split(key)
        drawn = goals.draw_goals(ring, state, selection, self.strategy, goal_key)
        is_chosen = jax.random.uniform(choice_key, selection.row.shape) < self.ratio
        return goals.relabel(batch, drawn, is_chosen, ring.goals or self.functions(None), gamma)


def _batched(name: str, function: Any, dtype: Any) -> Callable[[Tree, Tree], jax.Array]:
    def call(achieved: Tree, desired: Tree) -> jax.Array:
        if function is None:
            raise InputError(
                "Hindsight has no compute_reward to call, which only a Gymnasium environment on "
                "the host can give. Bind Hindsight.reward_fn to a JAX function of one achieved "
                "goal and one desired goal."
            )
        try:
            result = jax.vmap(function)(achieved, desired)
        except jax.errors.JAXTypeError:
            raise InputError(
                f"JAX cannot trace Hindsight.{name}. Write it with jax.numpy, and with jnp.where "
                "in the place of `if`."
            ) from None
        if result.ndim != 1:
            raise InputError(
                f"Hindsight.{name} gave an array of shape {result.shape[1:]} for one pair of "
                "goals. Return one number."
            )
        return jnp.asarray(result, dtype)

    return call
