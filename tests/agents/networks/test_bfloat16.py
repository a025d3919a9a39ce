"""`compute_dtype`: products round their inputs, and all else keeps its precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import partial_eval

from agents import load_policy
from agents.agent import AGENTS
from agents.networks import dense
from runners.export import export
from tests import support
from tests.agents.test_contract import bindings_for


def products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield equation.invars[0].aval
        for inner in core.jaxprs_in_params(equation.params):
            yield from products(inner)


def test_a_product_and_its_gradients_round_only_their_inputs():
    x, kernel, dy = np.random.default_rng(0).normal(size=(3, 8, 8)).astype("f")
    y, backward = jax.vjp(dense._bfloat16_product, x, kernel)

    a, b, c = (np.float64(jnp.bfloat16(array)) for array in (x, kernel, dy))
    np.testing.assert_allclose([y, *backward(dy)], [a @ b, c @ b.T, a.T @ c], atol=1e-5)
    assert np.abs(y - x @ kernel).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "cell", "network"),
    [
        ("dqn", "dict", "DQNAgent.noisy = True"),
        ("implicit_quantile", "vector", "DQNAgent.dueling = True"),
        ("spr", "one_channel_last", ""),
        ("ppo", "recurrent", ""),
        ("sac", "vector", "SACAgent.network = @SimBa()"),
    ],
)
def test_every_layer_computes_in_it_and_the_state_stays_float32(tmp_path, name, cell, network):
    own = f"{AGENTS[name].__name__}.compute_dtype = 'bfloat16'"
    loop = support.build(tmp_path, *bindings_for(name, cell), own, network).driver.loop
    agent_state, state = loop.shapes
    inputs = agent_state, state.buffer_state, jax.random.key(0), 0.0
    learning, output = jax.make_jaxpr(loop.learner_step, return_shape=True)(*inputs)

    used, _ = partial_eval.dce_jaxpr(learning.jaxpr, True)
    # Norms of gradients and the sum tree multiply vectors and rows of 16.
    layers = [x for x in products(used) if x.ndim > 1 and x.shape[-1] != 16]
    assert layers and {x.dtype.name for x in layers} == {"bfloat16"}
    assert "bfloat16" not in {leaf.dtype.name for leaf in jax.tree.leaves(output)}


def test_a_policy_keeps_it_and_exports_in_float32(tmp_path):
    support.train(tmp_path, *support.TINY_DQN, "DQNAgent.compute_dtype = 'bfloat16'")

    assert load_policy(tmp_path).agent.compute_dtype == "bfloat16"
    assert export(tmp_path, tmp_path / "model.onnx").largest_difference < 1e-5
