"""The actor and the critic may each have their own network, optimizer and observations."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import onnx
import pytest
from gymnasium.spaces import Box, Dict

from agents import MLP, Adam, AdamW, BatchRenormMLP, InputError, Policy, SimBa, SmallCNN
from agents.agent import AGENTS
from runners.export import export
from tests import support
from tests.agents.value import parts

KEY = jax.random.key(0)
PAIR, TORQUE = Box(-1, 1, (2,)), Box(-1, 1, (1,))
SECRET = Dict(seen=PAIR, secret=Box(-1, 1, (3,)))
SMALL = MLP(hidden_sizes=(4,))


class Own(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(5, name="own")(x))


def make(name, observation_space=PAIR, **settings):
    return AGENTS[name](observation_space=observation_space, action_space=TORQUE, **settings)


def kernels(tree):
    return [leaf.shape for leaf in jax.tree.leaves(tree) if leaf.ndim > 1]


def shapes(agent):
    return jax.eval_shape(agent.init_params, KEY)


def batch(size=6):
    return parts.random_batch(size)._replace(action=np.linspace(-1, 1, size, dtype="f")[:, None])


@pytest.mark.parametrize(
    ("name", "actor", "critic"),
    [
        ("sac", [(2, 3), (3, 2)], [(5, 1), (3, 5)] * 2),
        ("tqc", [(2, 3), (3, 2)], [(5, 25), (3, 5)] * 2),
        ("ddpg", [(2, 3), (3, 1)], [(5, 1), (3, 5)]),
        ("ppo", [(2, 3), (3, 1)], [(5, 1), (2, 5)]),
    ],
)
def test_each_role_has_its_own_layers_and_the_agent_adds_the_head(name, actor, critic):
    params = shapes(make(name, actor_network=MLP(hidden_sizes=(3,)), critic_network=Own()))
    assert (kernels(params["actor"]), kernels(params["critic"])) == (actor, critic)
    assert params["actor_encoder"] == params["critic_encoder"] == {}


def test_a_role_may_have_its_own_network_for_images():
    picture, own = Box(0, 255, (6, 6, 1), np.uint8), SmallCNN(features_dim=3)
    params = shapes(make("ppo", picture, actor_network=own))
    assert kernels(params["actor_encoder"])[1] == (256, 3)
    assert kernels(params["critic_encoder"])[1] == (256, 128)
    with pytest.raises(InputError, match="Set share_features_extractor to False"):
        make("ppo", picture, actor_network=own, share_features_extractor=True)


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ({"actor_optimizer": 0.2}, (0.2, 0.1, 0.1)),
        ({"temperature_optimizer": 0.3}, (0.1, 0.1, 0.3)),
        ({"actor_optimizer": 0.2, "temperature_optimizer": 0.3}, (0.2, 0.1, 0.3)),
    ],
)
def test_sac_has_three_optimizers(rates, expected):
    """Adam's first step has the size of its rate."""
    optimizers = {
        name: Adam(learning_rate=rate) for name, rate in {"optimizer": 0.1, **rates}.items()
    }
    sac = make("sac", network=SMALL, **optimizers)
    moved = parts.update(sac, sac.init(KEY), batch()).gradients
    steps = [
        np.abs(parts.flat(moved[name])).max() for name in ("actor", "critic", "log_temperature")
    ]
    assert steps == pytest.approx(expected, rel=1e-3)


def test_ppo_has_two_optimizers():
    ppo = make("ppo", optimizer=Adam(learning_rate=0.1), actor_optimizer=Adam(learning_rate=0.2))
    state = ppo.init(KEY)
    ones = jax.tree.map(np.ones_like, state.params)
    after, *_ = ppo.joint_optimizer.apply(state.params, ones, state.optimizer_state, 0)
    for name, part in jax.tree.map(np.subtract, state.params, after).items():
        np.testing.assert_allclose(parts.flat(part), 0.2 if "actor" in name else 0.1, rtol=1e-3)


@pytest.mark.parametrize("setting", ["actor_optimizer = @Adam()", "resets = @ReDo()"])
def test_what_adds_to_a_checkpoint_cannot_join_a_resumed_run(setting, tmp_path):
    bindings = (*support.TINY_DQN, "create_agent.agent_name = 'sac'", "Runner.num_iterations = 1")
    support.train(tmp_path, *bindings)
    with pytest.raises(InputError, match=f"SACAgent.{setting.split()[0]} from None to"):
        support.train(tmp_path, *bindings, f"SACAgent.{setting}", "Runner.num_iterations = 2")


@pytest.mark.parametrize(("decay_biases", "bias"), [(True, 0.95), (False, 1.0)])
def test_adamw_decays_weights_but_no_statistics_and_no_temperature(decay_biases, bias):
    optimizer = AdamW(learning_rate=0.1, weight_decay=0.5, decay_biases=decay_biases)
    optimizer = parts.make("sac", optimizer=optimizer).optimizer_of("actor")
    params = dict.fromkeys(["bias", "log_temperature"], np.ones(1))
    params |= {"kernel": np.ones((1, 1)), "statistics": {"mean": np.ones((1, 1))}}
    zeros = jax.tree.map(np.zeros_like, params)
    parts.assert_close(
        optimizer.apply(params, zeros, optimizer.init(params), 0)[0], [bias, 0.95, 1, 1]
    )


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_the_actor_needs_no_part_that_is_only_the_critics(name, tmp_path):
    agent = make(name, SECRET, network=SMALL, critic_only=["secret"], normalize_observations=True)
    policy, seen = Policy(agent, agent.init_params(KEY)), {"seen": np.ones((2, 2))}
    whole = {**seen, "secret": np.eye(2, 3)}
    first, second = policy.act(whole)
    assert first == second == policy.act({"seen": np.ones(2)}) == policy.network("actor")(seen)[0]
    assert len(set(policy.value(whole))) == 2
    with pytest.raises(InputError, match="The critic also reads secret"):
        policy.value(seen)
    export(policy, tmp_path / "model.onnx")
    assert [own.name for own in onnx.load(tmp_path / "model.onnx").graph.input] == [
        "observation/seen"
    ]


@pytest.mark.parametrize(
    ("space", "settings", "cure"),
    [
        (SECRET, {"critic_only": ["secrets"]}, "Did you mean 'secret'"),
        (SECRET, {"critic_only": ["secret", "seen"]}, "nothing to see"),
        (PAIR, {"critic_only": ["secret"]}, "lists keys of a Dict"),
        (SECRET, {"critic_only": "secret", "share_features_extractor": True}, "different encoders"),
        (PAIR, {"critic_network": SmallCNN()}, "needs images"),
        (PAIR, {"log_std_range": (2, -10)}, "a low and a higher number"),
    ],
)
def test_mistakes(space, settings, cure):
    with pytest.raises(InputError, match=cure):
        make("sac", space, **settings)


def test_droqs_actor_raises_the_mean_and_its_targets_move_at_every_update():
    sac = make("sac", network=SMALL, policy_delay=20, delay_targets=False, tau=0.5)
    state, seen = sac.init(KEY), batch().observation
    after = parts.update(sac, state, batch()).state
    assert support.trees_equal(after.params["actor"], state.params["actor"])
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, state.params["critic"], after.params["critic"])
    parts.assert_close(after.target_params["critic"], halfway)

    policy = sac.distribution(state.params, seen, seen)
    action, log_prob = sac.sample(policy, KEY)
    q = sac.q_values(state.params, seen, action)[..., 0]
    droq = dataclasses.replace(sac, actor_reduction="mean")
    parts.assert_close(
        droq.actor_loss(state.params, policy, seen, KEY)[0], log_prob[:, 0] - q.mean(1)
    )


def test_simbas_network_and_deviation_by_hand():
    sac = make("sac", actor_network=SimBa(width=3), log_std_range=(-10, 2))
    params, x = sac.init_params(KEY), batch().observation
    own = params["actor"]["mlp"]

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def norm(x):
        return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)

    h = dense(own["trunk"]["input"], x)
    wide = np.maximum(dense(own["trunk"]["block_0_0"], norm(h)), 0)
    mean, u = dense(own["output"], norm(h + dense(own["trunk"]["block_0_1"], wide))).T
    policy = sac.distribution(params, x, x)
    assert wide.shape == (6, 12)
    parts.assert_close((policy.mean, policy.log_std), (mean, -10 + 6 * (1 + np.tanh(u))))


def test_crossq_has_the_published_networks_and_no_targets():
    crossq = make("crossq")
    assert (crossq.actor_network.hidden_sizes, crossq.critic_network.hidden_sizes) == (
        (256, 256),
        (2048, 2048),
    )
    assert jax.eval_shape(crossq.init, KEY).target_params == {}
    for settings in ({"network": SMALL}, {"trunk": SMALL}, {"critic_network": SMALL}):
        assert make("crossq", **settings).critic_network == BatchRenormMLP(hidden_sizes=(4,))


def test_crossq_normalises_both_halves_together_and_trains_each_network_in_its_own_step():
    crossq, rows = make("crossq", network=MLP(hidden_sizes=()), policy_delay=1), batch()
    state = crossq.init(KEY)
    result = parts.update(crossq, state, rows)
    kept = result.state.params["statistics"]["batch_stats"]

    policy = crossq.distribution(state.params, rows.next_observation, rows.next_observation)
    (next_action, _), log_prob = crossq.sample(policy, jax.random.split(KEY)[0])
    both = np.block(
        [[rows.observation, rows.action], [rows.next_observation, np.array(next_action)]]
    )
    parts.assert_close(kept["critic"]["q_1"]["trunk"]["input_norm"]["mean"], 0.01 * both.mean(0))
    assert kept["critic"]["q_0"]["trunk"]["input_norm"]["calls"] == 1
    of_actor = kept["actor"]["mlp"]["trunk"]["input_norm"]
    parts.assert_close((of_actor["calls"], of_actor["mean"]), (1, 0.01 * rows.observation.mean(0)))

    inputs = (both - both.mean(0)) / np.sqrt(both.var(0) + 1e-3)
    q = np.hstack([inputs @ own["output"]["kernel"] for own in state.params["critic"].values()])
    y = rows.reward + rows.discount * (q[6:].min(1) - log_prob[:, 0])
    parts.assert_close(result.losses, ((q[:6] - y[:, None]) ** 2).sum(1) / 2)
