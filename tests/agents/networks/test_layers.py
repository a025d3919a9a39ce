import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import MLP, FourierBasis, ImpalaCNN, InputError, NatureCNN, SmallCNN
from agents.networks import choose_network, convolution, dense, impala
from agents.networks.cells import LSTM

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("batch", "fan_in", "fan_out"), [((9,), 5, 20), ((3,), 5, 20), ((9,), 20, 2), ((2, 3), 4, 4)]
)
def test_the_custom_product_gradient_equals_the_plain_one(batch, fan_in, fan_out):
    @jax.jit
    def gradients(x, kernel):
        return [
            jax.grad(lambda x, k, f=f: jnp.sin(f(x, k)).sum(), (0, 1))(x, kernel)
            for f in (dense.product, jnp.matmul)
        ]

    ours, plain = gradients(normal(*batch, fan_in), normal(fan_in, fan_out, seed=1))
    for own, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1), (3, 2), (5, 5), (2, 3)])
def test_the_custom_convolution_gradient_equals_the_plain_one(size, stride, padding):
    @jax.jit
    def gradients(x, kernel):
        return [
            jax.grad(lambda x, k, f=f: jnp.sin(f(x, k, stride, padding)).sum(), (0, 1))(x, kernel)
            for f in (convolution.cpu_convolution, convolution.plain_convolution)
        ]

    ours, plain = gradients(normal(2, 17, 14, 3), 0.1 * normal(size, size, 3, 4, seed=1))
    for own, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-4)


def test_spectral_normalisation_divides_by_the_top_singular_value():
    matrix = normal(36, 8)
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    value, gradient = jax.jit(jax.value_and_grad(convolution.top_singular_value))(matrix)
    assert value == pytest.approx(s[0], rel=1e-5)
    np.testing.assert_allclose(gradient, np.outer(u[:, 0], vt[0]), atol=1e-4)

    layer, x = convolution.Conv(8, 3, spectral_norm=True), normal(1, 5, 5, 4)
    kernel = matrix.reshape(3, 3, 4, 8)
    y = layer.apply({"params": {"kernel": kernel, "bias": np.zeros(8, np.float32)}}, x)
    np.testing.assert_allclose(
        y, convolution.plain_convolution(x, kernel / s[0], 1, "SAME"), atol=1e-5
    )


def test_adaptive_pooling_covers_the_image_with_overlapping_windows():
    x = np.zeros((1, 5, 5, 1), np.float32)
    x[0, 1, 4], x[0, 4, 0] = 7, 3
    # The windows are rows or columns 0-1, 1-3 and 3-4.
    expected = [[0, 0, 7], [0, 0, 7], [3, 0, 0]]
    np.testing.assert_array_equal(impala.adaptive_max_pool(jnp.array(x), 3)[0, ..., 0], expected)


@pytest.mark.parametrize(
    ("network", "features"),
    [
        (NatureCNN(), 7 * 7 * 64),
        (NatureCNN(padding="SAME"), 11 * 11 * 64),
        (ImpalaCNN(), 11 * 11 * 32),
        (ImpalaCNN(channels=(32, 64, 64), pooled_size=6, spectral_norm=True), 2304),
    ],
)
def test_atari_frames_give_the_published_number_of_features(network, features):
    params = jax.eval_shape(network.init, KEY, np.zeros((1, 84, 84, 4), np.float32))["params"]
    assert params["dense_0"]["kernel"].shape[0] == features


@pytest.mark.parametrize(
    ("shape", "expected"), [((4,), MLP), ((35, 35, 1), SmallCNN), ((3, 36, 36), NatureCNN)]
)
def test_the_network_is_chosen_from_the_space(shape, expected):
    assert type(choose_network(None, Box(0, 255, shape, np.uint8), lambda cls: cls())) is expected


def test_the_fourier_basis():
    basis = FourierBasis(order=1, input_low=(0, -4), input_high=(3, 4))
    # The input scales to (1/3, 1/2), and c is (0, 1), (1, 0) and (1, 1).
    features = basis.apply({}, jnp.array([[1.0, 0.0]]))
    np.testing.assert_allclose(features, [[0, 0.5, -(3**0.5) / 2]], atol=1e-6)
    with pytest.raises(InputError, match="Lower the order"):
        FourierBasis().apply({}, jnp.zeros((1, 20)))


def test_the_lstm_matches_flax():
    kernel, memory, x = normal(3, 12), normal(1, 6, seed=1), normal(1, 12, seed=2)
    params = {}
    for gate, own, select in zip(
        "igfo", np.split(kernel, 4, 1), np.split(np.eye(12), 4, 1), strict=True
    ):
        params[f"i{gate}"] = {"kernel": select}
        params[f"h{gate}"] = {"kernel": own, "bias": np.full(3, float(gate == "f"))}
    carry, _ = nn.LSTMCell(3).apply({"params": params}, tuple(np.split(memory, 2, 1)), x)
    np.testing.assert_allclose(LSTM(size=3).advance(memory, x, kernel), np.hstack(carry), atol=1e-6)
