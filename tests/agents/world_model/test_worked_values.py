"""DreamerV3's parts, against numbers that were worked by hand and against plain NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from agents import Adam, AgentState, DreamerAgent, LaProp, Mode, TwoHot, symexp, symlog
from agents.networks.convolution import plain_convolution
from agents.world_model import imagination
from agents.world_model.layers import Core, DoublingConv
from agents.world_model.model import Latent
from agents.world_model.observations import Leaf
from replay_memory import Trajectories

KEY = jax.random.key(0)
TINY = {
    "width": 8,
    "num_layers": 1,
    "memory_size": 4,
    "num_blocks": 2,
    "num_latents": 3,
    "num_classes": 2,
    "sequence_length": 3,
    "imagination_horizon": 2,
}
# Its bins lie at -1, 0 and 1.
THREE_BINS = TwoHot(3, math.log(2))


def close(found, wanted, tolerance=1e-5):
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


def tiny(observations=None, actions=None, **fields):
    return DreamerAgent(
        observation_space=observations or Box(-9.0, 9.0, (2,)),
        action_space=actions or Discrete(2),
        **TINY | fields,
    )


def filled(agent, draw):
    return jax.tree.map(
        lambda x: jnp.float32(draw(x.shape)), jax.eval_shape(agent.init_params, KEY)
    )


def with_outputs(agent, **outputs):
    """Returns parameters under which each network gives a constant."""
    params = filled(agent, np.zeros)
    for name, output in outputs.items():
        params[name]["output"]["bias"] = jnp.float32(output)
    return params


def rows(**fields):
    """One trajectory: the context, a last row at a time limit, a first row, and a terminal one."""
    own = Trajectories(
        observation=np.float32([[[0, 0], [1, -3], [0, 0], [0, 1]]]),
        action=np.int32([[1, 0, 1, 0]]),
        reward=np.float32([[0, 10, 0, 1]]),
        is_first=np.array([[True, False, True, False]]),
        is_last=np.array([[False, True, False, True]]),
        is_terminal=np.array([[False, False, False, True]]),
        context={"hidden": np.ones((1, 4), np.float32), "classes": np.uint8([[0, 1, 0]])},
    )
    return own._replace(**fields)


@pytest.mark.parametrize(("width", "count"), [(64, 640_867), (256, 9_738_019)])
def test_the_published_sizes_have_their_numbers_of_parameters(width, count):
    spaces = {"observation_space": Box(-1, 1, (24,)), "action_space": Box(-1, 1, (6,))}
    params = jax.eval_shape(DreamerAgent(**spaces, width=width).init_params, KEY)
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count


def test_at_first_rewards_and_values_are_exactly_zero_and_the_reward_loss_is_log_255():
    agent = tiny()

    def first(key):
        params, features = agent.init_params(key), jax.random.normal(key, (5, 10))
        _, _, metrics = agent.update(agent.init_state(params), rows(), key, 0.0)
        heads = agent.model.reward(params, features), agent.behaviour.value(params, features)
        return heads, metrics["reward_loss"], metrics["imagined_return"]

    heads, loss, imagined = jax.jit(first)(KEY)
    assert not np.any(heads) and imagined == 0
    close(loss, 5.5413, 1e-4)


def test_two_hot_interpolates_raw_values():
    weights = np.asarray(TwoHot().encode(jnp.float32(10)))
    assert np.flatnonzero(weights).tolist() == [142, 143]
    close(weights[142:144], [0.78696, 0.21304])
    close(TwoHot().bins, symexp(jnp.linspace(-20, 20, 255)), 1e-4)
    close(symlog(jnp.float32([-3, 0, math.e - 1])), [-math.log(4), 0, 1])


@pytest.mark.parametrize("num_bins", [255, 64])
def test_a_two_hot_has_its_number_as_its_mean_however_much_mass_lies_far_out(num_bins):
    two_hot = TwoHot(num_bins)
    numbers = np.float32([0, 1e-3, -0.4, 10, -7e3, 4e8, *two_hot.bins[[0, 9, -1]]])
    weights = two_hot.encode(np.append(numbers, np.float32([-1e12, 1e12])))
    close(weights.sum(-1), 1)
    close(weights[-2:] @ two_hot.bins, two_hot.bins[[0, -1]])
    means = two_hot.mean(jnp.log(weights[:-2] + 1 / num_bins))
    close(2 * means, numbers, 1e-3)


def test_the_two_hot_loss_sums_cross_entropies():
    logits = jnp.log(jnp.float32([1, 2, 5]))
    of_half, of_minus_one = -(math.log(2 / 8) + math.log(5 / 8)) / 2, math.log(8)
    close(THREE_BINS.loss(logits, jnp.float32(0.5), jnp.float32(-1)), of_half + of_minus_one)


def steps_of(optimizer, gradients, weight=0.0):
    params = {"w": jnp.float32(weight)}
    state, steps = optimizer.init(params), []
    for gradient in gradients:
        moved, state, _ = optimizer.apply(params, {"w": jnp.float32(gradient)}, state, 0.0)
        steps.append(params["w"] - moved["w"])
    return steps


def test_laprop_normalises_before_the_momentum():
    plain = {"learning_rate": 1.0, "max_gradient_ratio": None}
    close(steps_of(LaProp(**plain, warmup_updates=0), [1, 10]), [1, 1.2141], 1e-4)
    close(steps_of(Adam(learning_rate=1.0), [1, 10]), [1, 0.8071], 1e-4)
    close(steps_of(LaProp(**plain, warmup_updates=4), [1] * 5), [0.25, 0.5, 0.75, 1, 1], 1e-4)


def test_laprop_clips_by_the_norms_of_whole_arrays():
    # Beside so large an epsilon, a step is in proportion to the clipped gradient.
    optimizer = LaProp(learning_rate=1e6, epsilon=1e6, warmup_updates=0)
    for weight, gradient, clipped in [
        ([[3, 0], [0, 4]], [[6, 8], [0, 0]], [[0.9, 1.2], [0, 0]]),
        ([[3, 0], [0, 4]], [[1, 1], [0, 0]], [[1, 1], [0, 0]]),
        ([0, 0], [3, 4], [1.8e-4, 2.4e-4]),
    ]:
        np.testing.assert_allclose(steps_of(optimizer, [gradient], weight)[0], clipped, 1e-4)


def imagined():
    column = lambda *values: jnp.float32(values)[:, None]  # noqa: E731
    return imagination.Imagined(
        reward=column(99, 1, 2, 3),
        continuation=column(0.5, 0.9, 0.8, 0.5),
        value=column(5, 10, 20, 30),
        slow_value=column(0, -1, 0.5),
        value_logits=jnp.broadcast_to(jnp.log(jnp.float32([1, 2, 5])), (3, 1, 3)),
        log_prob=column(-1, -2, -3),
        entropy=column(1, 2, 4),
    )


def test_imagined_returns_and_weights_discount_once():
    close(imagined().returns(0.95)[:, 0], [15.5404, 16.48, 18])
    close(imagined().weight[:, 0], [0.5, 0.45, 0.36])


@pytest.mark.parametrize(("ends", "scale"), [((-1, 3), 4), ((0, 0.5), 1)])
def test_the_actors_loss_scales_down_only_wide_returns(ends, scale):
    losses = imagination.actor_loss(imagined(), imagined().returns(0.95), jnp.float32(ends), 0.1)
    gains = np.array([-1 * 10.5404, -2 * 6.48, -3 * -2]) / scale + [0.1, 0.2, 0.4]
    close(losses[:, 0], -gains * [0.5, 0.45, 0.36])


def test_the_critics_loss_has_the_return_and_the_slow_value_as_targets():
    losses = imagination.critic_loss(THREE_BINS, imagined(), jnp.float32([[1], [0], [-1]]))
    low, middle, high = np.log([8, 8 / 2, 8 / 5])
    wanted = [0.5 * (high + middle), 0.45 * (middle + low), 0.36 * (low + (middle + high) / 2)]
    close(losses[:, 0], wanted)


def test_the_range_of_returns_moves_a_hundredth_of_the_way():
    close(imagination.moved_range(jnp.float32([1, 2]), jnp.arange(101.0)), [1.04, 2.93])


def test_replayed_returns_bootstrap_at_a_time_limit_and_not_at_a_termination():
    bootstrap = np.float32([[99, 20, 40, 60]])
    returns = imagination.replay_returns(rows(), bootstrap, 0.5, 0.75)
    close(returns[0, ::2], [10 + 0.5 * 20, 1])
    goes_on = rows(is_last=np.zeros((1, 4), bool), is_terminal=np.zeros((1, 4), bool))
    last = 1 + 0.5 * 60
    middle = 0.5 * (0.25 * 40 + 0.75 * last)
    first = 10 + 0.5 * (0.25 * 20 + 0.75 * middle)
    close(imagination.replay_returns(goes_on, bootstrap, 0.5, 0.75)[0], [first, middle, last])


def test_a_whole_update_has_the_losses_that_were_worked_by_hand():
    """Each network gives a constant. The bins lie at 0 and, to both sides, at 4.9e8."""
    agent = tiny(gamma=0.5, num_bins=3, return_lambda=1.0, entropy_weight=0.1, reward_scale=1e9)
    params = with_outputs(
        agent,
        posterior=np.log([99, 99, 99, 1, 1, 1]),
        reward=np.log([1, 2, 1]),
        continuation=[math.log(3)],
        critic=np.log([1, 6, 1]),
    )
    update = jax.jit(lambda: agent.update(agent.init_state(params), rows(), KEY, 0.0))
    _, _, metrics = update()
    q = 0.99 * np.array([0.99, 0.01]) + 0.005
    divergence, of_zero, weight = 3 * q @ np.log(2 * q), math.log(8 / 6), (0.75 + 0.75**2) / 2
    wanted = {
        "observation": (2 * math.log(2) ** 2 + math.log(4) ** 2) / 3,
        "reward": (2 * math.log(4) + math.log(2)) / 3,
        "continuation": (math.log(4 / 3) + 2 * math.log(4)) / 3,
        "dynamics": divergence,
        "representation": 0.1 * divergence,
        "actor": -weight * 0.1 * math.log(2),
        "critic": weight * 2 * of_zero,
        # Of the two rows with a successor, one is a last row.
        "replay_critic": 0.3 * (math.log(8) + of_zero) / 2,
    }
    assert divergence > 1
    for name, value in wanted.items():
        close(metrics[f"{name}_loss"], value)
    close(metrics["loss"], sum(wanted.values()))


def test_each_loss_trains_only_its_own_networks():
    agent, random = tiny(free_nats=0.0, num_bins=3), np.random.default_rng(0)
    params = filled(agent, lambda shape: random.normal(size=shape))
    state = AgentState(params, {"critic": params["critic"]}, None, {"return_range": jnp.zeros(2)})
    batch = rows(is_first=np.zeros((1, 4), bool), is_last=np.zeros((1, 4), bool))
    learnt = jax.tree.map(lambda x: x[:, 1:], batch._replace(context=None))

    def losses(params):
        latents, posterior = agent.posterior_states(params, batch, KEY)
        of_model, _ = agent.model_losses(params, learnt, latents, posterior)
        of_behaviour, _, _ = agent.behaviour_losses(params, state, learnt, latents, KEY)
        return jax.tree.map(jnp.mean, of_model | of_behaviour)

    trained = {
        loss: {name for name, part in own.items() if any(map(np.any, jax.tree.leaves(part)))}
        for loss, own in jax.jit(jax.jacrev(losses))(params).items()
    }
    filtering = {"encoder", "core", "posterior"}
    assert trained == {
        "observation": {*filtering, "decoder"},
        "reward": {*filtering, "reward"},
        "continuation": {*filtering, "continuation"},
        "dynamics": {*filtering, "prior"},
        "representation": filtering,
        "actor": {"actor"},
        "critic": {"critic"},
        "replay_critic": {*filtering, "critic"},
    }


def test_a_divergence_below_the_free_nats_counts_as_that_many():
    agent = tiny()
    latents, even = Latent(jnp.zeros((1, 4, 4)), jnp.zeros((1, 4, 6))), jnp.full((1, 4, 2, 3), 0.5)
    losses, metrics = jax.jit(agent.model_losses)(
        with_outputs(agent), rows(context=None), latents, even
    )
    close([losses["dynamics"], 10 * losses["representation"]], 1)
    close(metrics["divergence"], 0)


def test_the_core_is_the_papers_gru():
    random, core = np.random.default_rng(0), Core(width=3, blocks=2)
    inputs = {"hidden": random.normal(size=4), "code": random.normal(size=6), "action": np.ones(2)}
    batch = [np.float32(x[None]) for x in inputs.values()]
    shapes = jax.eval_shape(core.init, KEY, *batch)["params"]
    w = jax.tree.map(lambda x: np.float32(random.normal(size=x.shape)), shapes)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def activate(x, norm):
        x = x / np.sqrt(np.mean(x**2) + 1e-4) * norm["scale"]
        return x * sigmoid(x)

    def by_block(x, layer):
        return np.hstack([x[:2] @ layer["kernel"][0], x[2:] @ layer["kernel"][1]]) + layer["bias"]

    shared = np.hstack(
        [
            activate(x @ w[n]["dense_0"]["kernel"] + w[n]["dense_0"]["bias"], w[n]["norm_0"])
            for n, x in inputs.items()
        ]
    )
    x = activate(by_block(inputs["hidden"], w["own"]) + shared @ w["shared"]["kernel"], w["norm"])
    gate = sigmoid(by_block(x, w["update"]) - 1)
    candidate = np.tanh(sigmoid(by_block(x, w["reset"])) * by_block(x, w["candidate"]))
    wanted = gate * candidate + (1 - gate) * inputs["hidden"]
    close(jax.jit(core.apply)({"params": w}, *batch)[0], wanted)


def test_the_cores_first_weights_count_all_blocks_in_their_fan_in():
    inputs = jnp.zeros((1, 128)), jnp.zeros((1, 8)), jnp.zeros((1, 2))
    params = jax.jit(Core(width=16, blocks=4).init)(KEY, *inputs)["params"]
    for name, fan_in in {"own": 4 * (32 + 48), "shared": 4 * (32 + 48), "reset": 128}.items():
        assert params[name]["kernel"].std() == pytest.approx(fan_in**-0.5, rel=0.05)


def test_the_doubling_convolution_repeats_pixels_and_then_convolves():
    random = np.random.default_rng(0)
    x, kernel, bias = (np.float32(random.normal(size=s)) for s in [(2, 3, 4, 2), (5, 5, 2, 3), 3])
    found = jax.jit(DoublingConv(3).apply)({"params": {"kernel": kernel, "bias": bias}}, x)
    close(found, plain_convolution(x.repeat(2, 1).repeat(2, 2), kernel, 1, "SAME") + bias, 1e-4)


@pytest.mark.parametrize(
    ("space", "value", "output", "loss"),
    [
        (Box(-9, 9, (2,)), [math.e - 1, 0], [3, -1], 4 + 1),
        (Box(0, 255, (32, 32, 1), np.uint8), 51, 0, 1024 * 0.3**2),
        (Box(0, 255, (7, 7, 3), np.uint8), 3, 0, 147 * math.log(4) ** 2),
        (Box(-1e6, 1e6, (1, 5, 5)), math.e - 1, 3, 25 * 4),
        (Discrete(3, start=1), 3, np.log([1, 1, 2]), math.log(2)),
        (MultiDiscrete([2, 3]), [0, 1], np.log([1, 3, 1, 1, 1]), math.log(4 * 3)),
        (MultiBinary(2), [1, 0], math.log(3), math.log(4 / 3 * 4)),
    ],
)
def test_each_kind_of_observation_has_its_own_loss(space, value, output, loss):
    leaf, seen = Leaf(space, 1), np.full((1, *space.shape), value, space.dtype)
    outputs = np.full((1, *leaf.shape), output, np.float32)
    close(jax.jit(lambda: leaf.loss(outputs, leaf.target(seen)))(), [loss], 1e-4)


@pytest.mark.parametrize(
    ("shape", "stack_size", "features"),
    [((64, 64, 3), 1, 4 * 4 * 16), ((84, 84), 4, 6 * 6 * 16), ((3, 21, 10), 1, 11 * 5 * 8)],
)
def test_an_image_of_any_size_is_decoded_in_that_size(shape, stack_size, features):
    agent = tiny(Box(0, 255, shape, np.uint8), stack_size=stack_size, channels=4, num_blocks=4)
    model, seen = agent.model, agent.blank_observation()
    params = jax.eval_shape(model.init, KEY)
    (decoded,) = jax.eval_shape(model.decode, params, model.start(1)[0])
    assert decoded.shape == model.targets(seen)[0].shape
    assert jax.eval_shape(model.embed, params, seen).shape == (1, features)


def test_latents_and_actions_are_drawn_with_their_chances():
    agent = tiny(actions=Dict(push=Box(-3, 3, (1,)), pick=Discrete(2)), num_classes=3)
    params = with_outputs(
        agent, posterior=np.log([1e-9, 1, 1, 1, 1, 1, 3, 2, 1]), actor=[0.5, -2, 0, math.log(3)]
    )
    size, act = 20_000, jax.jit(agent.act, static_argnums=6)
    inputs = params, agent.init_carry(size), jnp.zeros((size, 2)), jnp.ones(size, bool), KEY, 0.0
    action, carry, stored = act(*inputs, Mode.EVALUATE)
    chances = np.array([[0, 1 / 4, 1 / 3], [1 / 4, 1 / 4, 1 / 3], [3 / 4, 1 / 2, 1 / 3]])
    shares = carry.latent.code.mean(0).reshape(3, 3)
    close(shares, 0.99 * chances + 0.01 / 3, 0.01)
    assert shares[0, 0] == pytest.approx(0.01 / 3, rel=0.3)
    assert np.array_equal(agent.model.restored(stored).code, carry.latent.code)
    found = action["push"].mean(), action["push"].std(), action["pick"].mean()
    close(found, [math.tanh(0.5), 0.55, 0.75], 0.01)
    assert carry.action[:, 0].max() == 1 < action["push"].max()

    action, _, stored = act(*inputs, Mode.GREEDY)
    assert np.all(action["pick"] == 1) and np.all(stored["classes"][:, :2] == 2)
    close(action["push"], math.tanh(0.5))


def test_a_mask_holds_in_acting_and_its_prediction_in_imagination():
    space = Dict(observation=Box(-9, 9, (2,)), action_mask=MultiBinary(5))
    agent = tiny(space, MultiDiscrete([3, 2]))
    params = with_outputs(agent, actor=[9, 0, 0, 0, 9], action_mask=[-1, 1, 2, -1, -2])
    seen = {
        "observation": jnp.zeros((64, 2)),
        "action_mask": jnp.tile(jnp.array([0, 1, 0, 1, 0]), (64, 1)),
    }
    carry = agent.init_carry(64)
    action, _, _ = jax.jit(agent.act)(params, carry, seen, jnp.ones(64, bool), KEY, 0.0)
    assert np.all(action == np.array([1, 0]))
    dreamt = jax.jit(lambda: agent.behaviour.imagine(params, params, carry.latent, 2, KEY))()
    close([dreamt.entropy, -dreamt.log_prob], math.log(2))
