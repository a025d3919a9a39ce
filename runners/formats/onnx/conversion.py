"""Converts a greedy step to the bytes of an ONNX model."""

import contextlib
import json
import logging
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend import core

from runners.formats.onnx import libraries, tracing
from runners.formats.onnx.greedy_step import GreedyStep

_OPSET = 21


def convert(step: GreedyStep) -> bytes:
    traced = tracing.for_any_batch(step, list(step.example.values()))
    with _contained():
        model = libraries.require("jax2onnx").to_onnx(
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
