"""Turns a policy's greedy step into an ONNX model, and checks the model against the policy."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr
from numpy.typing import NDArray

from agents import Agent, Mode, Policy, spaces
from agents.errors import InputError
from agents.policy import tensor_file
from agents.policy.tensor_file import Arrays
from replay_memory.records import Tree
from runners.formats import onnx_tracing
from runners.support import extras

OBSERVATION, STATE, ACTION = "observation", "state", "action"
_KEY = "key"
_OPSET = 21
_ROWS = 32
_STEPS_WITH_STATE = 3
# A share of an output's size. It is loose enough for float32 rounding in a large trained network.
_TOLERANCE = 1e-4
# A bound beyond this usually stands for none.
_FAR = 1e4
_FATAL_ONLY = 4


def named(root: str, tree: Tree) -> dict[str, Any]:
    """Returns a tree's leaves by path, such as 'observation/image'."""
    leaves = tensor_file.flatten({root: tree})
    if len(leaves) < len(jax.tree.leaves(tree)):
        raise InputError(f"Two parts of its {root} would get one name. Take the '/' out of keys.")
    return leaves


def following(state_name: str) -> str:
    return f"next_{state_name}"


class GreedyStep:
    """A policy's greedy step, as a function from named arrays to named arrays.

    Of the agent's carry, it takes and returns only what some later action depends on.

    Attributes:
        initial_state: That part when an episode starts, for a batch of one.
        example: All the inputs, for a batch of one.
        output_names: The actions, and then the next state.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        agent = policy.agent
        blank = named(OBSERVATION, spaces.zeros(agent.actor_observation_space, 1, agent.stack_size))
        carry = named(STATE, agent.init_carry(1))
        actions = list(named(ACTION, spaces.zeros(agent.action_space, 1)))
        used = self._inputs_behind(actions, {**blank, **carry, _KEY: jax.random.key(0)})
        state = {name: leaf for name, leaf in carry.items() if name in used and np.size(leaf)}
        self._check(used, state)
        self.initial_state: Arrays = {name: np.asarray(leaf) for name, leaf in state.items()}
        self.example = {**blank, **state}
        self.output_names = [*actions, *map(following, state)]

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        """Takes arrays in the order of `example`, and returns them in that of `output_names`."""
        outputs = self._act(dict(zip(self.example, inputs, strict=True)))
        return [outputs[name] for name in self.output_names]

    def _act(self, inputs: Mapping[str, Any]) -> dict[str, jax.Array]:
        agent = self.policy.agent
        size = next(len(leaf) for name, leaf in inputs.items() if name.startswith(OBSERVATION))
        # What only the critic reads stays blank.
        blank = spaces.zeros(agent.observation_space, size, agent.stack_size)
        defaults = {OBSERVATION: blank, STATE: agent.init_carry(size)}
        given = tensor_file.unflatten(defaults, {**tensor_file.flatten(defaults), **inputs})
        observation, carry = given[OBSERVATION], given[STATE]
        is_first, key = jnp.zeros(size, bool), inputs.get(_KEY, jax.random.key(0))
        action, carry, _ = agent.act(
            self.policy.params, carry, observation, is_first, key, jnp.zeros(()), Mode.GREEDY
        )
        action = spaces.to_environment(agent.action_space, action)
        return {**named(ACTION, action), **named(following(STATE), carry)}

    def _inputs_behind(self, actions: list[str], inputs: Mapping[str, Any]) -> set[str]:
        """Follows the actions back through any number of steps."""
        traced, outputs = jax.make_jaxpr(self._act, return_shape=True)(inputs)
        used: set[str] = set()
        while True:
            wanted = {*actions, *map(following, used)}
            _, is_used = dce_jaxpr(traced.jaxpr, [name in wanted for name in sorted(outputs)])
            found = {name for name, flag in zip(sorted(inputs), is_used, strict=True) if flag}
            if found == used:
                return used
            used = found

    def _check(self, used: set[str], state: Mapping[str, Any]) -> None:
        for name, leaf in tensor_file.flatten(self.policy.params).items():
            if np.isnan(np.asarray(leaf)).any():
                raise InputError(f"Its {name} holds a NaN. Export one from before it diverged.")
        if _KEY in used:
            raise InputError("Its greedy action is random. In Mode.GREEDY, leave the key unused.")
        pair = named(STATE, jax.eval_shape(lambda: self.policy.agent.init_carry(2)))
        for name, leaf in state.items():
            if pair[name].shape != (2, *np.shape(leaf)[1:]):
                raise InputError(
                    f"Its {name} has no batch axis. In init_carry, lead each array with num_envs."
                )


def require(module: str) -> Any:
    # ONNX Runtime reads this when it is imported, and jax2onnx imports it.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return extras.require(module, "onnx", "Export")


def convert(step: GreedyStep) -> bytes:
    traced = onnx_tracing.for_any_batch(step, list(step.example.values()))
    with _contained():
        model = require("jax2onnx").to_onnx(
            core.jaxpr_as_fun(traced),
            [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in traced.in_avals],
            model_name=type(step.policy.agent).__name__,
            opset=_OPSET,
            input_names=list(step.example),
            output_names=step.output_names,
        )
    rows = {name: leaf[0].tolist() for name, leaf in step.initial_state.items()}
    model.metadata_props.add(key="initial_state", value=json.dumps(rows))
    return model.SerializeToString()


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """jax2onnx warns of its own internals, and leaves a log handler and its `jnp.cumsum` behind."""
    cumsum, handlers, disabled = jnp.cumsum, logging.root.handlers[:], logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        jnp.cumsum, logging.root.handlers = cumsum, handlers
        logging.disable(disabled)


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
    runtime = require("onnxruntime")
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
