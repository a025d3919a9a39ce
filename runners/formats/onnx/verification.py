"""Runs a model in ONNX Runtime beside the policy that it came from."""

from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary
from numpy.typing import NDArray

from agents import Agent, spaces
from agents.errors import InputError
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.formats.onnx import libraries
from runners.formats.onnx.greedy_step import ACTION, OBSERVATION, GreedyStep, following, named

_ROWS = 32
_STEPS_WITH_STATE = 3
# A share of an output's size. It is loose enough for float32 rounding in a large trained network.
_TOLERANCE = 1e-4
# A bound beyond this usually stands for none.
_FAR = 1e4
_FATAL_ONLY = 4


def verify(session: Any, step: GreedyStep) -> float:
    """Returns the largest difference in a continuous output, or raises if the two disagree."""
    random = np.random.default_rng(0)
    state = {name: leaf.repeat(_ROWS, 0) for name, leaf in step.initial_state.items()}
    differences = []
    for _ in range(_STEPS_WITH_STATE if state else 1):
        observation = _observations(step.policy.agent, random)
        inputs = {**named(OBSERVATION, observation), **state}
        expected = _expected(step, observation, inputs)
        for rows in (1, _ROWS):
            results = session.run(step.output_names, {n: x[:rows] for n, x in inputs.items()})
            outputs = dict(zip(step.output_names, results, strict=True))
            differences += [_compare(n, y, expected[n][:rows]) for n, y in outputs.items()]
        state = {name: outputs[following(name)] for name in state}
    return max(differences)


def open_session(model: bytes) -> Any:
    runtime = libraries.require("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _expected(step: GreedyStep, observation: Tree, inputs: Arrays) -> Arrays:
    actions = named(ACTION, step.policy.act(observation))
    step.policy.observe(0.0)
    if not step.initial_state:
        return actions
    outputs = map(np.asarray, jax.jit(step)(*inputs.values()))
    return {**dict(zip(step.output_names, outputs, strict=True)), **actions}


def _compare(name: str, given: NDArray[Any], expected: NDArray[Any]) -> float:
    if given.shape != expected.shape:
        raise InputError(f"In ONNX Runtime its {name} is {given.shape}, not {expected.shape}.")
    if not np.isfinite(expected).all():
        raise InputError(f"Its {name} is not finite for some observations in its space.")
    errors = np.abs(given.astype(float) - expected).reshape(len(given), -1).max(1, initial=0)
    is_float = given.dtype.kind == "f"
    limit = _TOLERANCE * np.abs(expected).max(initial=1) if is_float else 0
    wrong = np.count_nonzero(~(errors <= limit))
    # Rounding can tip a near tie between two choices.
    if wrong > (0 if is_float else 1):
        raise InputError(
            f"In ONNX Runtime its {name} differs by up to {errors.max():.2g}, in {wrong} of "
            f"{len(errors)} rows. Check that no row of a batch depends on another."
        )
    return float(errors.max()) if is_float else 0.0


def _observations(agent: Agent, random: np.random.Generator) -> Tree:
    def draw(leaf: Any) -> NDArray[Any]:
        frames = [_frames(leaf, random) for _ in range(agent.stack_size)]
        stack = np.stack(frames, -1) if agent.stack_size > 1 else frames[0]
        return stack.astype(spaces.dtype_of(leaf))

    observation = spaces.map_leaves(draw, agent.actor_observation_space)
    if (legal := agent.legal_actions(observation)) is not None:
        observation[spaces.MASK][~np.asarray(agent.layout.can_act(legal))] = 1
    return observation


def _frames(leaf: Any, random: np.random.Generator) -> NDArray[Any]:
    shape = (_ROWS, *leaf.shape)
    if isinstance(leaf, MultiBinary):
        return random.integers(2, size=shape)
    if not isinstance(leaf, Box):
        counts: Any = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
        return leaf.start + random.integers(counts, size=shape)
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    low = np.where(low < -_FAR, np.minimum(high, 1) - 2, low)
    high = np.where(high > _FAR, np.minimum(low + 2, high), high)
    values = random.uniform(low, high, shape)
    return values if spaces.dtype_of(leaf).kind == "f" else values.round()
