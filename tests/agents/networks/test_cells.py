"""Each cell against its equations, written out in NumPy, and against itself step by step."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from agents import GRU, LSTM, MLP, S5, Cell, GTrXL, InputError, MinGRU, PPOAgent, linear_recurrence
from agents.components import control
from agents.networks import gtrxl
from examples.own_cell import Traces

KEY, WINDOW, LENGTH = jax.random.key(0), 3, 10
CELLS = {
    "lstm": LSTM(size=4),
    "gru": GRU(size=4),
    "min_gru": MinGRU(size=4, num_layers=2),
    "s5": S5(size=4, num_layers=2, num_poles=3),
    "gtrxl": GTrXL(size=4, num_layers=2, context_length=WINDOW),
    "own": Traces(size=4),
}
INPUTS = np.random.default_rng(0).standard_normal((2, LENGTH, 5), np.float32)
IS_FIRST = np.arange(LENGTH) == np.array([[2], [7]])


@functools.cache
def weights_of(cell):
    """Random ones, since some start at zero, where a mistake would not show."""
    shapes = jax.eval_shape(cell.init, KEY, cell.initial_state(2), INPUTS[:, 0])
    random = np.random.default_rng(1)
    return jax.tree.map(lambda x: random.normal(0, 0.5, x.shape).astype("f"), shapes)


@functools.partial(jax.jit, static_argnums=0)
def sequence(cell, weights, state, inputs, is_first):
    return cell.apply(weights, state, inputs, is_first, method="sequence")


def outputs_of(cell, is_first=IS_FIRST):
    return sequence(cell, weights_of(cell), cell.initial_state(2), INPUTS, is_first)[1]


def dense(layer, x):
    return x @ layer["kernel"] + layer.get("bias", 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize("on_accelerator", [False, True])
def test_a_linear_recurrence_by_hand(on_accelerator, monkeypatch):
    monkeypatch.setattr(control, "on_accelerator", lambda: on_accelerator)
    b, is_first = jnp.arange(1.0, 5).reshape(1, 4, 1), np.array([[False, False, True, False]])
    h = jax.jit(lambda b: linear_recurrence(0 * b + 0.5, b, jnp.full((1, 1), 8.0), is_first))(b)
    assert h.ravel().tolist() == [5, 4.5, 3, 5.5]


def test_both_scans_give_s5_the_same_outputs(monkeypatch):
    cell = CELLS["s5"]
    plain = outputs_of(cell)
    monkeypatch.setattr(control, "on_accelerator", lambda: True)
    run = jax.jit(functools.partial(cell.apply, method="sequence"))
    _, parallel = run(weights_of(cell), cell.initial_state(2), INPUTS, IS_FIRST)
    np.testing.assert_allclose(parallel, plain, atol=1e-5)


@pytest.mark.parametrize("name", CELLS)
def test_a_sequence_equals_its_steps_across_resets_and_beyond_the_window(name):
    cell, no_start = CELLS[name], np.zeros_like(IS_FIRST)
    weights, step = weights_of(cell), jax.jit(cell.apply)
    earlier, _ = sequence(cell, weights, cell.initial_state(2), -INPUTS, no_start)
    state = jax.tree.map(lambda leaf: leaf[:, -1], earlier)
    whole = sequence(cell, weights, state, INPUTS, IS_FIRST)
    for time in range(LENGTH):
        state = jax.tree.map(lambda x, t=time: (np.array(x).T * ~IS_FIRST[:, t]).T, state)
        state, outputs = step(weights, state, INPUTS[:, time])
        for actual, expected in zip(*map(jax.tree.leaves, (whole, (state, outputs))), strict=True):
            np.testing.assert_allclose(np.array(actual)[:, time], expected, 1e-5, 1e-5)


@pytest.mark.parametrize("name", CELLS)
def test_no_gradient_reaches_later_inputs_or_earlier_episodes(name):
    cell = CELLS[name]

    def at_step_5(inputs):
        return sequence(cell, weights_of(cell), cell.initial_state(2), inputs, IS_FIRST)[1][:, 5]

    gradients = jax.jit(jax.grad(lambda inputs: at_step_5(inputs).sum()))(INPUTS)
    reached = [np.flatnonzero(np.abs(row).sum(-1)).tolist() for row in gradients]
    assert reached == [[2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]


def test_min_gru_follows_its_equations():
    cell = MinGRU(size=4, largest_bias=3.0)
    params, h, expected = weights_of(cell)["params"], np.zeros((2, 4)), []
    for time in range(LENGTH):
        u = dense(params["embedding"], INPUTS[:, time])
        z, c, p = np.split(dense(params["block_0"]["gates"], u), 3, -1)
        z, p = sigmoid(z - [0, 1, 2, 3]), sigmoid(p)
        h = (1 - z) * h * ~IS_FIRST[:, time, None] + z * np.where(c >= 0, c + 0.5, sigmoid(c))
        expected.append(p * h + (1 - p) * u)
    np.testing.assert_allclose(outputs_of(cell), np.stack(expected, 1), atol=1e-5)


def test_s5_follows_its_equations_in_complex_numbers():
    cell = S5(size=4, num_poles=3)
    params, h, expected = weights_of(cell)["params"], np.zeros((2, 3)), []
    block = params["block_0"]
    assert (block["poles_real"] > 0).any() and (block["poles_real"] < 0).any()
    poles = np.minimum(block["poles_real"], -1e-4) + 1j * np.float64(block["poles_imaginary"])
    a = np.exp(np.exp(block["log_step"]) * poles)
    b = block["to_state"][:, :3] + 1j * block["to_state"][:, 3:]
    c = block["from_state"][:3] - 1j * block["from_state"][3:]
    for time in range(LENGTH):
        u = dense(params["embedding"], INPUTS[:, time])
        h = a * h * ~IS_FIRST[:, time, None] + (a - 1) / poles * (u @ b)
        y = nn.gelu(np.float32(2 * (h @ c).real + block["skip"] * u))
        value, gate = np.split(dense(block["output"], np.array(y)), 2, -1)
        expected.append(u + value * sigmoid(gate))
    np.testing.assert_allclose(outputs_of(cell), np.stack(expected, 1), atol=1e-4)


def test_s5_starts_from_the_poles_of_the_hippo_matrix():
    cell = S5(size=8)
    block = jax.jit(cell.init)(KEY, cell.initial_state(2), INPUTS[:, 0])["params"]["block_0"]
    n, k = np.indices((8, 8))
    matrix = -np.sign(n - k) * np.sqrt((2 * n + 1) * (2 * k + 1)) / 2 - np.eye(8) / 2
    poles = sorted(np.linalg.eigvals(matrix), key=np.imag)[:4]
    np.testing.assert_allclose(block["poles_real"] + 1j * block["poles_imaginary"], poles, 1e-5)
    assert ((np.log(0.001) < block["log_step"]) & (block["log_step"] < np.log(0.1))).all()


def test_gtrxl_follows_its_equations():
    cell = GTrXL(size=4, context_length=WINDOW)
    params = weights_of(cell)["params"]
    layer = params["layer_0"]
    attention = layer["attention"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * layer[name]["scale"] + layer[name]["bias"]

    def gate(name, x, y):
        y_r, y_z, y_g = np.split(dense(layer[name]["of_output"], np.maximum(y, 0)), 3)
        x_r, x_z = np.split(dense(layer[name]["of_input"], x), 2)
        r, z = sigmoid(y_r + x_r), sigmoid(y_z + x_z - layer[name]["bias"])
        return (1 - z) * x + z * np.tanh(y_g + dense(layer[name]["of_reset"], r * x))

    def rho(n):
        return np.hstack([np.sin([n, n / 100]), np.cos([n, n / 100])])

    def output(steps, i, start):
        normed, seen = norm("attention_norm", steps), range(max(start, i - WINDOW), i + 1)
        heads = []
        for head, q in enumerate(dense(attention["query"], normed[i]).reshape(2, 2)):
            k, v, r = (attention[name][:, head] for name in ("key", "value", "position"))
            with_alpha, with_beta = q + attention["alpha"][head], q + attention["beta"][head]
            scores = [with_alpha @ (normed[j] @ k) + with_beta @ (rho(i - j + 1) @ r) for j in seen]
            weights = np.exp(np.array(scores) / np.sqrt(2))
            heads.append(weights / weights.sum() @ (normed[seen] @ v))
        x = gate("attention_gate", steps[i], dense(attention["output"], np.hstack(heads)))
        y = np.array(nn.gelu(np.float32(dense(layer["dense_0"], norm("dense_norm", x)))))
        return gate("dense_gate", x, dense(layer["dense_1"], y))

    expected = [
        [output(steps, i, start if i >= start else 0) for i in range(LENGTH)]
        for steps, start in zip(dense(params["embedding"], INPUTS), (2, 7), strict=True)
    ]
    np.testing.assert_allclose(outputs_of(cell), expected, atol=1e-5)


def test_a_gtrxl_layer_with_zero_gates_passes_most_of_its_input_on():
    layer, x = gtrxl.TransformerLayer(2, GTrXL().gate_bias), INPUTS[..., :4]
    is_visible = np.tril(np.ones((2, LENGTH, LENGTH), bool))
    weights = jax.tree.map_with_path(
        lambda path, leaf: 0 * leaf if "of_" in jax.tree_util.keystr(path) else leaf,
        jax.jit(layer.init)(KEY, x, is_visible),
    )
    np.testing.assert_allclose(jax.jit(layer.apply)(weights, x, is_visible), 0.7758 * x, 1e-4)


class Grows(Cell):
    def __call__(self, state, inputs):
        return jnp.hstack([state, inputs]), inputs


class GivesOneArray(Cell):
    def __call__(self, state, inputs):
        return state


class NeverForgets(Cell):
    def sequence(self, state, inputs, is_first):
        states = state[:, None] + inputs.sum(-1, keepdims=True).cumsum(1)
        return states, states


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (Cell, "Cell needs a method __call__"),
        (Grows, r"must first return the next state, of shape \(1, 6\).*set state_shape"),
        (GivesOneArray, "must return a pair"),
        (NeverForgets, "sequence ignores is_first"),
        (lambda: GTrXL(num_heads=4), "num_heads = 4 does not divide its size, 6"),
        (lambda: "mingru", "Did you mean 'min_gru'"),
    ],
)
def test_a_cell_that_cannot_work_is_refused(cell, message):
    spaces = {"observation_space": Box(-1, 1, (2,)), "action_space": Discrete(2)}
    with pytest.raises(InputError, match=message):
        agent = PPOAgent(**spaces, network=MLP(hidden_sizes=()), recurrent=cell(), memory_size=6)
        jax.eval_shape(agent.init_params, KEY)
