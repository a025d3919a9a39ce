"""Compares what hindsight says that a step earns with what real steps have earned."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from agents.errors import InputError
from replay_memory.goals import ACHIEVED, DESIRED
from replay_memory.records import GoalFunctions, Tree

# Batches of one size share a compiled program.
_BLOCK = 256
# Goals are stored in 32 bits, which may move one across a threshold.
_ROUNDING, _TOLERANCE = 8, 1e-5


class GoalSteps(NamedTuple):
    """`former` is the goal before the step. An environment may set a new one during it."""

    achieved: Tree
    desired: Tree
    former: Tree
    reward: Any
    terminated: Any

    @classmethod
    def of(cls, observation: Tree, step: Any) -> "GoalSteps":
        """`step` is a `Step` or a `TimeStep` that was taken from `observation`."""
        after = step.next_observation
        goals = after[ACHIEVED], after[DESIRED], observation[DESIRED]
        return cls(*goals, step.reward, step.terminated)

    def rows(self, chosen: Any) -> "GoalSteps":
        own: GoalSteps = jax.tree.map(lambda leaf: leaf[chosen], self)
        return own


class GoalCheck:
    def __init__(self, functions: GoalFunctions, clip_rewards: bool) -> None:
        def outcome(*goals: Tree) -> tuple[jax.Array, jax.Array]:
            reward = functions.reward(*goals)
            ends = functions.terminated(*goals) if functions.terminated else reward > np.inf
            return reward, ends

        self._outcome, self._clip_rewards = jax.jit(outcome), clip_rewards

    def __call__(self, batches: Sequence[GoalSteps]) -> None:
        if not batches:
            return
        steps: GoalSteps = jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)
        if self._clip_rewards:
            steps = steps._replace(reward=steps.reward.clip(-1, 1))
        # A NaN has an error of its own.
        usable = np.flatnonzero(np.isfinite(steps.reward))
        for start in range(0, len(usable), _BLOCK):
            self._check(steps.rows(np.resize(usable[start : start + _BLOCK], _BLOCK)))

    def _check(self, steps: GoalSteps) -> None:
        rewards, ends = jax.device_get(self._outcome(steps.achieved, steps.desired))
        is_wrong = _is_outside(steps.reward, rewards[None])
        goes_on = ends & ~steps.terminated
        if not (is_wrong | goes_on).any():
            return
        for goal in (steps.desired, steps.former):
            near = (self._outcome(_moved(steps.achieved, goal, by), goal) for by in (-1, 0, 1))
            near_rewards, near_ends = map(np.stack, zip(*near, strict=True))
            is_wrong &= _is_outside(steps.reward, near_rewards)
            goes_on &= near_ends.all(0)
        if is_wrong.any():
            row = is_wrong.argmax()
            raise InputError(
                f"A real step earned {steps.reward[row]:g}, but compute_reward or "
                f"Hindsight.reward_fn gives {rewards[row]:g} for its goals, so hindsight would "
                "learn from wrong rewards. The reward must follow from the two goals alone, with "
                "an empty info. Remove the wrapper or the cost that changes it, bind a "
                "Hindsight.reward_fn that agrees, or unbind ReplayBuffer.hindsight."
            )
        if goes_on.any():
            raise InputError(
                "An episode went on after a step for which compute_terminated or "
                "Hindsight.terminated_fn is true, so hindsight would end returns too soon. Bind a "
                "Hindsight.terminated_fn that agrees with the real steps."
            )


def _is_outside(rewards: NDArray[Any], candidates: NDArray[Any]) -> NDArray[np.bool_]:
    slack = _TOLERANCE * (np.abs(rewards) + 0.1)
    return ~((candidates.min(0) - slack <= rewards) & (rewards <= candidates.max(0) + slack))


def _moved(achieved: Tree, desired: Tree, direction: int) -> Tree:
    """Moves a goal away from the desired one, or towards it, by as much as rounding may have."""

    def of_leaf(own: NDArray[Any], goal: NDArray[Any]) -> NDArray[Any]:
        if own.dtype.kind != "f":
            return own
        error = _ROUNDING * np.spacing(np.maximum(np.abs(own), np.abs(goal)))
        return np.asarray(own + direction * np.sign(own - goal) * error, own.dtype)

    return jax.tree.map(of_leaf, achieved, desired)
