"""Reads the policies of the multi-agent competition (Bansal et al. 2018) as PPO policies.

A file is a pickle of one float32 vector, with no names or shapes. It is never unpickled.
"""

import itertools
import math
import pickletools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box
from numpy.typing import NDArray

from agents import MLP, Policy, PPOAgent
from agents.components.statistics import OBSERVATIONS, RETURNS, STATISTICS
from agents.errors import InputError
from replay_memory.records import Tree
from runners.support.files import naming_the_file

MAX_FILE_BYTES = 16 * 2**20
_MAX_OPCODES = 100
_GLOBALS = ("numpy.core.multiarray _reconstruct", "numpy ndarray", "numpy dtype")
# What a pickled array needs besides its literals. Any other opcode is refused.
_GLUE = {"PROTO", "BINPUT", "MARK", "TUPLE", "TUPLE1", "TUPLE3", "REDUCE", "BUILD", "STOP"}
_CONSTANTS = {"NONE": None, "NEWFALSE": 0, "NEWTRUE": 1}
_LITERALS = {"GLOBAL", "BININT", "BININT1", "BININT2", "BINUNICODE", "SHORT_BINBYTES", "BINBYTES"}
_FLOAT32 = ["f4", 0, 1, 3, "<", None, None, None, -1, -1, 0]
_VARIANCE_FLOOR = 0.01
_MLP_WIDTH, _LSTM_WIDTH = 64, 128

Take = Callable[..., NDArray[np.float64]]


class Shape(NamedTuple):
    """`control_limit` is where the competition's simulator clips the actions."""

    task: str
    network: str
    observations: int
    actions: int
    control_limit: float

    @property
    def preset(self) -> str:
        return f"configs/base/competition_{self.network}.gin"


# By the length of the vector. Two of the six tasks share a shape.
SHAPES = {
    24_905: Shape("run-to-goal ants", "mlp", 122, 8, 1.0),
    59_039: Shape("run-to-goal humans or you-shall-not-pass", "mlp", 380, 17, 0.4),
    299_943: Shape("sumo ants", "lstm", 137, 8, 1.0),
    367_677: Shape("sumo humans", "lstm", 395, 17, 0.4),
    364_839: Shape("kick-and-defend", "lstm", 384, 17, 0.4),
}


class _FormatError(Exception):
    """What is wrong with a file, as a clause."""


def could_start(head: bytes) -> bool:
    return head.startswith(b"\x80")


def read(path: Path, action_limit: float | None = None) -> tuple[Policy, Shape]:
    """With `action_limit`, the policy acts as before, but clipped, in a Box of that bound."""
    try:
        with naming_the_file("read", path):
            if path.stat().st_size > MAX_FILE_BYTES:
                raise _FormatError(f"it is over the size limit of {MAX_FILE_BYTES >> 20} MiB")
            vector = _vector(path.read_bytes())
        if (shape := SHAPES.get(len(vector))) is None:
            known = ", ".join(f"{length:,}" for length in sorted(SHAPES))
            raise _FormatError(f"it holds {len(vector):,} numbers, and not one of {known}")
        params = _params(vector, shape, action_limit or 1.0)
    except _FormatError as error:
        raise InputError(
            f"Cannot read {path} as a competition policy: {error}. Give a whole file, as it was "
            "published."
        ) from None
    return Policy(_agent(shape, action_limit or math.inf), params), shape


def _vector(data: bytes) -> NDArray[np.float32]:
    match _literals(data):
        case [_, _, 0, b"b", 1, int(length), _, *dtype, 0, bytes(payload)] if dtype == _FLOAT32:
            if len(payload) != 4 * length:
                raise _FormatError(f"it holds {len(payload):,} bytes for {length:,} numbers")
        case _:
            raise _FormatError("it is not one vector of little-endian float32")
    if not np.isfinite(vector := np.frombuffer(payload, "<f4")).all():
        raise _FormatError("it holds a NaN or an infinity")
    return vector


def _literals(data: bytes) -> list[Any]:
    """Returns the names and values in a pickle, in order. Nothing in it is run or imported."""
    if not data.startswith(b"\x80\x03"):
        raise _FormatError("it is not a pickle of protocol 3" if data else "it is empty")
    literals = []
    try:
        for opcode, value, position in itertools.islice(pickletools.genops(data), _MAX_OPCODES):
            if opcode.name in ("GLOBAL", "INST") and value not in _GLOBALS:
                name = str(value)[:80].replace(" ", ".")
                raise _FormatError(f"it names the global {name!r}, which is not allowed")
            if opcode.name in _LITERALS or opcode.name in _CONSTANTS:
                literals.append(_CONSTANTS.get(opcode.name, value))
            elif opcode.name not in _GLUE:
                raise _FormatError(f"it is not one plain array (opcode {opcode.name})")
            if opcode.name == "STOP" and position == len(data) - 1:
                return literals
    except ValueError:
        raise _FormatError("it is cut off or damaged") from None
    raise _FormatError("it holds more than one array")


def _agent(shape: Shape, action_limit: float) -> PPOAgent:
    is_lstm = shape.network == "lstm"
    return PPOAgent(
        observation_space=Box(-np.inf, np.inf, (shape.observations,)),
        action_space=Box(-action_limit, action_limit, (shape.actions,)),
        network=MLP(
            hidden_sizes=(_LSTM_WIDTH,) if is_lstm else (_MLP_WIDTH, _MLP_WIDTH),
            activation="relu" if is_lstm else "tanh",
        ),
        share_features_extractor=False,
        recurrent="lstm" if is_lstm else None,
        memory_size=_LSTM_WIDTH if is_lstm else PPOAgent.memory_size,
        normalize_observations=True,
        normalize_rewards=True,
        observation_clip=5.0,
    )


def _params(vector: NDArray[np.float32], shape: Shape, action_unit: float) -> Tree:
    unread = vector.astype(np.float64)

    def take(*axes: int) -> NDArray[np.float64]:
        nonlocal unread
        part, unread = np.split(unread, [math.prod(axes)])
        return part.reshape(axes)

    branch = _lstm_branch if shape.network == "lstm" else _mlp_branch
    returns, observations = _moments(take), _moments(take, shape.observations)
    critic_encoder, value = branch(take, shape.observations, 1)
    actor_encoder, mean = branch(take, shape.observations, shape.actions)
    # PPO scales its value by the returns' deviation, but does not add their mean.
    value["bias"] = value["bias"] + returns["mean"] / np.sqrt(returns["variance"])
    return {
        STATISTICS: {RETURNS: returns, OBSERVATIONS: observations},
        "critic_encoder": critic_encoder,
        "critic": {"output": value},
        "actor_encoder": actor_encoder,
        "actor": {
            "mlp": {"output": {name: part / action_unit for name, part in mean.items()}},
            "log_std": take(shape.actions) - math.log(action_unit),
        },
    }


def _moments(take: Take, *axes: int) -> Tree:
    total, squares, count = take(*axes), take(*axes), take()
    if count <= 0:
        raise _FormatError(f"its statistics count {count:g} samples")
    mean = total / count
    variance = np.maximum(squares / count - mean**2, _VARIANCE_FLOOR)
    if max(np.abs(mean).max(), variance.max()) > np.finfo(np.float32).max:
        raise _FormatError("its statistics overflow")
    return {"count": count, "mean": mean, "variance": variance}


def _dense(take: Take, inputs: int, outputs: int) -> Tree:
    return {"kernel": take(inputs, outputs), "bias": take(outputs)}


def _mlp_branch(take: Take, inputs: int, outputs: int) -> tuple[Tree, Tree]:
    """Returns an encoder's parameters, and those of the layer that reads it."""
    first, second = _dense(take, inputs, _MLP_WIDTH), _dense(take, _MLP_WIDTH, _MLP_WIDTH)
    return {"torso": {"dense_0": first, "dense_1": second}}, _dense(take, _MLP_WIDTH, outputs)


def _lstm_branch(take: Take, inputs: int, outputs: int) -> tuple[Tree, Tree]:
    first, cell = _dense(take, inputs, _LSTM_WIDTH), _dense(take, 2 * _LSTM_WIDTH, 4 * _LSTM_WIDTH)
    from_input, from_memory = np.split(cell["kernel"], 2)
    encoder = {
        "torso": {"dense_0": first},
        "cell_input": {"kernel": from_input, "bias": cell["bias"]},
        "cell_kernel": from_memory,
    }
    # Our heads read the cell's input beside its output. These read only the output.
    head = _dense(take, _LSTM_WIDTH, outputs)
    return encoder, {**head, "kernel": np.pad(head["kernel"], ((_LSTM_WIDTH, 0), (0, 0)))}
