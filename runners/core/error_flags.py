"""Notices NaNs, infinities and empty action masks inside compiled code, and reports the first.

An error flag is three words: the position of the error's name plus one, or zero for no error, and
the two halves of the step count.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agents import spaces
from agents.agent import Agent
from agents.policy import tensor_file
from replay_memory.records import Tree
from runners.core.clock import HIGH, LOW, StepCounter
from runners.core.time_step import TimeStep
from runners.support.errors import RunError

_POSITION = 0
_KEPT = "The last good checkpoint stays."


class Diverged(RunError):
    """A number is NaN or out of its range. Unlike other failures, that is a result of the run."""

    @property
    def cause(self) -> str:
        """What the run's folder records."""
        return self.message


class NotFinite(Diverged):
    """A NaN or an infinity had appeared by this `step` of its `phase`."""

    def __init__(self, cause: str, step: int = 0, phase: str = "training") -> None:
        super().__init__(f"{cause} To find where it began, bind Runner.debug_nans = True.")
        self._cause, self.step, self.phase = cause, step, phase

    @property
    def cause(self) -> str:
        return self._cause

    def explain(self, finding: str) -> None:
        self.message = f"{self.cause}\n{finding}"
        self.args = (self.message,)


def none() -> jax.Array:
    return jnp.zeros(3, jnp.uint32)


def input_names(agent: Agent) -> list[str]:
    observation = spaces.map_leaves(lambda _: 0, agent.observation_space)
    return [*tensor_file.flatten({"observation": observation}), "reward", spaces.MASK]


def input_errors(agent: Agent, timestep: TimeStep) -> jax.Array:
    """Returns whether each of `input_names` is wrong."""
    observations = jax.tree.map(_not_finite, timestep.next_observation, timestep.observation)
    stuck = agent.is_stuck(timestep.observation).any()
    return jnp.stack([*jax.tree.leaves(observations), _not_finite(timestep.reward), stuck])


def note(flag: jax.Array, errors: jax.Array, counter: StepCounter, offset: int = 0) -> jax.Array:
    """Records the first of `errors` that is set, unless an error is recorded already."""
    found = (errors * np.arange(errors.size, 0, -1, dtype=np.uint32)).max(initial=0)
    new = jnp.stack([offset + 1 + errors.size - found, counter[HIGH], counter[LOW]])
    return jnp.where((flag[..., _POSITION, None] == 0) & (found > 0), new, flag)


def earliest(flags: jax.Array) -> jax.Array:
    """Returns the flag with the first error, of one flag for each device."""
    positions, highs, lows = flags.T
    is_first = positions > 0
    for words in (highs, lows, positions):
        is_first &= words == words.min(where=is_first, initial=np.uint32(2**32 - 1))
    return flags.max(0, where=is_first[:, None], initial=0)


def report(flag: jax.Array, names: Sequence[str], phase: str) -> None:
    position, high, low = np.array(flag).tolist()
    if not position:
        return
    name, step = names[position - 1], high << 32 | low
    when = f"at {phase} step {step}"
    if name == spaces.MASK:
        raise RunError(
            f"The action_mask is all false {when}, though the episode goes on. Keep one action "
            f"legal, or end the episode. {_KEPT}"
        )
    if position <= names.index(spaces.MASK):
        raise NotFinite(f"The environment's {name} is NaN or infinite {when}. {_KEPT}", step, phase)
    raise NotFinite(
        f"The agent's {name} is NaN or infinite {when}: learning has diverged. Try a lower "
        f"learning_rate, a max_gradient_norm or smaller rewards. {_KEPT}",
        step,
    )


def blame_action(error: BaseException, action: Tree, step: int, phase: str) -> BaseException:
    """Returns the better explanation, if an environment has raised `error` at a NaN action."""
    if not (isinstance(error, Exception) and np.any(_flag_leaves(action))):
        return error
    refusal = f"and the environment raised {type(error).__name__}"
    blamed = NotFinite(
        f"The agent's action is NaN or infinite at {phase} step {step}, {refusal}. {_KEPT}",
        step,
        phase,
    )
    blamed.__cause__ = error
    return blamed


def check_params(params: Tree, step: int) -> None:
    errors = np.array(_flag_leaves(params))
    if errors.any():
        name = list(tensor_file.flatten(params))[errors.argmax()]
        raise NotFinite(
            f"The parameter {name} is NaN or infinite by training step {step}. {_KEPT}", step
        )


@jax.jit
def _flag_leaves(tree: Tree) -> jax.Array:
    return jnp.array([_not_finite(leaf) for leaf in jax.tree.leaves(tree)], bool)


def _not_finite(*arrays: jax.Array) -> jax.Array:
    if not jnp.issubdtype(arrays[0].dtype, jnp.floating):
        return jnp.zeros((), bool)
    return ~jnp.isfinite(jnp.stack(arrays)).all()
