"""A user's module may take `train`, use dropout and keep batch statistics."""

import functools
import shutil

import flax.linen as nn
import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import MLP, DQNAgent, InputError, SACAgent, differentiate, load_model, load_policy
from agents.networks.batch_renorm import BatchRenorm
from runners.export import export
from tests import support
from tests.agents.value import parts

KEY = jax.random.key(0)


@gin.configurable(module="modes")
class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dropout(0.25, deterministic=not train)(nn.relu(nn.Dense(6)(x)))


class Dropping(nn.Module):
    deterministic: bool | None = None

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5, deterministic=self.deterministic)(nn.Dense(8)(x))


class AlwaysTraining(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=False)(x)


def agent(name, owner, task, *settings):
    return (
        *support.SHORT_RUN,
        f"create_gym_environment.environment_name = {task!r}",
        f"create_agent.agent_name = {name!r}",
        *(f"{owner}.{setting}" for setting in settings),
    )


REPLAY = "ReplayBuffer.replay_capacity = 64", "ReplayBuffer.batch_size = 4"
WARM_UP, OWN = "min_replay_history = 16", "network = @Stateful()"
BY_ROLE = "actor_network = @Stateful()", "critic_network = @Stateful()"
RUNS = {
    "iqn": (*agent("implicit_quantile", "DQNAgent", "CartPole-v1", WARM_UP, OWN), *REPLAY),
    "pqn": agent("pqn", "PQNAgent", "CartPole-v1", OWN, "rollout_length = 16", "recurrent = 'gru'"),
    "ppo": agent("ppo", "PPOAgent", "Pendulum-v1", OWN, BY_ROLE[0], "rollout_length = 16"),
    "td3": (*agent("td3", "TD3Agent", "Pendulum-v1", WARM_UP, *BY_ROLE), *REPLAY, support.COMPILED),
}
SHORT = "Runner.max_steps_per_episode = 20"


@pytest.mark.parametrize("name", RUNS)
def test_statistics_move_resume_and_travel_with_the_policy(name, tmp_path):
    whole, half, bindings = tmp_path / "whole", tmp_path / "half", (*RUNS[name], SHORT)
    copy_once = [lambda _: half.exists() or shutil.copytree(whole, half)]
    runner = support.build(whole, *bindings, callbacks=copy_once)
    runner.run_experiment()
    policy, earlier = load_policy(whole), load_policy(half).params["statistics"]["batch_stats"]
    kept = policy.params["statistics"]["batch_stats"]
    assert not any(map(np.array_equal, jax.tree.leaves(kept), jax.tree.leaves(earlier)))

    # The resumed half never evaluates, so evaluation changed nothing in the whole run.
    resumed = support.train(half, *bindings, "Runner.evaluation_episodes = 0")
    assert support.trees_equal(resumed.driver.agent_state, runner.driver.agent_state)

    seen = np.random.default_rng(0).random((5, *policy.agent.observation_space.shape))
    np.testing.assert_allclose(policy.value(seen)[0], policy.value(seen[0]), rtol=1e-4, atol=1e-6)
    if name in ("ppo", "td3"):
        policy.network("actor").save(tmp_path / "actor")
        np.testing.assert_allclose(
            load_model(tmp_path / "actor")(seen), policy.act(seen), atol=1e-5
        )
        export(whole, tmp_path / "model.onnx")


@pytest.mark.parametrize("learner", ["maddpg", "pr2"])
def test_a_joint_learner_keeps_statistics_and_resets(learner, tmp_path):
    own = OWN, "min_replay_history = 8", "normalize_observations = True", "resets = @ReDo()"
    runner = support.train(
        tmp_path,
        *(*REPLAY, "Runner.num_iterations = 1", "Runner.training_steps = 16", "ReDo.period = 4"),
        *("create_game.game_name = 'two_quadratics'", f"create_agent.agent_name = {learner!r}"),
        *(f"JointLearner.{setting}" for setting in own),
        "create_runner.schedule = 'continuous_train'",
    )
    kept = runner.driver.agent_state.params["player_0"]["statistics"]
    assert kept["batch_stats"]["critic"]["trunk"]["BatchNorm_0"]["mean"].any()
    assert kept["observations"]["o"]["count"] == 8 * 4
    assert 0 <= support.read_log(tmp_path)[0]["dormant_fraction/player_0"] <= 1


def test_one_update_moves_the_statistics_once_and_only_by_the_trained_pass():
    dqn, batch = (
        parts.make("dqn", network=Stateful(), double_dqn=True, tau=0.1),
        parts.random_batch(8),
    )
    state, *_ = jax.jit(dqn.update)(dqn.init(KEY), batch, KEY, 0)
    for params in (state.params, state.target_params):
        mean = params["statistics"]["batch_stats"]["torso"]["BatchNorm_0"]["mean"]
        parts.assert_close(mean, 0.5 * batch.observation.mean(0))


@pytest.mark.parametrize(
    "network", [Dropping(), Dropping(False), MLP(hidden_sizes=(8,), dropout=0.5)], ids=repr
)
def test_dropout_is_on_only_while_the_weights_are_trained(network):
    dqn, seen = parts.make("dqn", network=network), jnp.ones((4, 2))
    state = dqn.init(KEY)

    def objective(params):
        return 0.0, (dqn.q_values(params, seen), dqn.q_values(state.target_params, seen))

    (_, (online, target)), *_ = differentiate(objective, state.params, KEY)
    assert len(np.unique(online, axis=0)) > 1
    assert np.array_equal(target, dqn.q_values(state.params, seen))
    assert len(np.unique(target, axis=0)) == 1


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_target_critics_drop_out_each_with_its_own_mask(dropout):
    box, network = Box(-1, 1, (2,)), MLP(hidden_sizes=(16,), dropout=dropout, layer_norm=True)
    sac = SACAgent(observation_space=box, action_space=box, critic_network=network)
    params = sac.init_params(KEY)
    twins = {"critic": dict.fromkeys(["q_0", "q_1"], params["critic"]["q_0"])}
    inputs = jnp.ones((1, 2)), jnp.ones((1, 2)), jnp.zeros((1, 0))

    def targets(key):
        def objective(_):
            return 0.0, sac.apply_critic(twins, *inputs)

        return differentiate(objective, params, key, ["actor"], ["critic"])[0][1]

    values = np.stack([targets(key) for key in jax.random.split(KEY)])
    assert len(np.unique(values)) == (4 if dropout else 1)


def flagged(flag, in_training, layers=("norm", "dropout")):
    def forward(self, x, **flags):
        train = flags.get(flag, not in_training) == in_training
        if "norm" in layers:
            x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        x = nn.relu(nn.Dense(6)(x))
        if "attention" in layers:
            attention = nn.MultiHeadAttention(1, dropout_rate=0.5, deterministic=not train)
            x = attention(x[..., None])[..., 0]
        return nn.Dropout(0.25, deterministic=not train)(x) if "dropout" in layers else x

    call = eval(
        f"lambda self, x, {flag}={not in_training}: f(self, x, {flag}={flag})", {"f": forward}
    )
    return type("Flagged", (nn.Module,), {"__call__": nn.compact(call)})()


def updated(network):
    dqn = parts.make("dqn", network=network)
    return parts.update(dqn, dqn.init(KEY), parts.random_batch(8)).state.params


@pytest.mark.parametrize(
    ("flag", "in_training"),
    [("training", 1), ("is_training", 1), ("deterministic", 0), ("use_running_average", 0)],
)
def test_a_flag_of_another_name_gets_the_mode(flag, in_training):
    assert support.trees_equal(updated(flagged(flag, bool(in_training))), updated(Stateful()))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ("norm", "torso/BatchNorm_0 do not move"),
        ("dropout", "torso/Dropout_0 stays off"),
        ("attention", "Attention_0 stays off"),
    ],
)
def test_a_module_that_misses_the_mode_is_refused(layer, cause):
    with pytest.raises(InputError, match=f"{cause}.*keyword `train`"):
        updated(flagged("learning", True, [layer]))


class Outer(nn.Module):
    """Its first part is frozen, and has fixed random features before it."""

    @nn.compact
    def __call__(self, x, train):
        return Stateful()(Stateful()(RandomFeatures()(x), train=False), train)


class RandomFeatures(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x @ self.variable("batch_stats", "matrix", jnp.ones, (2, 3)).value


def test_a_network_may_freeze_a_part_and_keep_constants():
    kept = updated(Outer())["statistics"]["batch_stats"]["torso"]
    assert (kept["RandomFeatures_0"]["matrix"] == 1).all()
    moved = [kept[f"Stateful_{i}"]["BatchNorm_0"]["mean"].any() for i in range(2)]
    assert sorted(moved) == [False, True]


@pytest.mark.parametrize("name", ["train", "learning"])
def test_a_part_that_misses_the_mode_by_mistake_is_refused(name):
    class Forgets(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return flagged("train", True).clone(parent=self, name="part")(x)

    class Misnames(nn.Module):
        @nn.compact
        def __call__(self, x, learning=False):
            return Stateful()(x, train=learning)

    with pytest.raises(InputError, match="stays off"):
        updated(Forgets() if name == "train" else Misnames())


@gin.configurable(module="modes")
class Learning(nn.Module):
    @nn.compact
    def __call__(self, x, learning=False):
        return nn.BatchNorm(use_running_average=not learning)(x)


def test_such_a_run_is_refused_before_it_writes(tmp_path):
    bindings = agent("dqn", "DQNAgent", "CartPole-v1", WARM_UP, "network = @Learning()")
    with pytest.raises(InputError, match="do not move"):
        support.train(tmp_path / "run", *bindings, *REPLAY)
    assert not (tmp_path / "run").exists()


def test_a_flag_that_must_be_given_and_has_an_unknown_name_is_refused():
    class Phased(nn.Module):
        def __call__(self, x, phase):
            return x

    with pytest.raises(InputError, match=r"'phase'.*name it `train`"):
        updated(Phased())


def in_turn(q, params, seen):
    return jnp.stack([q(params, rows) for rows in seen])


def in_scan(q, params, seen):
    return jax.lax.scan(lambda carried, rows: (carried, q(carried, rows)), params, seen)[1]


def under_cond(q, params, seen):
    skipped = jax.lax.cond(seen.sum() > 99, q, lambda *_: jnp.zeros((4, 3)), params, seen[0] + 5)
    return skipped + jax.lax.cond(
        seen.sum() < 99, in_turn_of(q), lambda *_: jnp.zeros((3, 4, 3)), params, seen
    )


def in_turn_of(q):
    return functools.partial(in_turn, q)


WRAPPERS = {
    "jit": lambda q, params, seen: in_turn(jax.jit(q), params, seen),
    "checkpoint": lambda q, params, seen: in_turn(jax.checkpoint(q), params, seen),
    "scan": in_scan,
    "vmap": lambda q, params, seen: jax.vmap(q, (None, 0))(params, seen),
    "cond": under_cond,
    "copies": lambda q, params, seen: in_turn(q, jax.tree.map(lambda x: 1 * x, params), seen),
    "nested": lambda q, params, seen: jax.jit(lambda: in_scan(jax.checkpoint(q), params, seen))(),
}


@functools.cache
def gradient_step(wrapper):
    dqn, seen = parts.make("dqn", network=Stateful()), parts.random_batch(12).observation
    state, seen = dqn.init(KEY), seen.reshape(3, 4, 2)
    q_values = dqn.q_values

    def objective(params):
        targets = [wrapper(q_values, own, seen) for own in (state.target_params, params)]
        fixed = wrapper(q_values, jax.lax.stop_gradient(params), seen)
        return jnp.square(q_values(params, seen[1])).sum() + targets[1].sum(), (targets, fixed)

    return jax.jit(lambda: differentiate(objective, state.params, KEY))()


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_network_has_the_same_statistics_dropout_and_gradients(name):
    (_, ((target, online), fixed)), _, params = plain = gradient_step(in_turn)
    assert np.array_equal(target, fixed) and not np.allclose(target, online)
    assert params["statistics"]["batch_stats"]["torso"]["BatchNorm_0"]["mean"].all()
    parts.assert_close(gradient_step(WRAPPERS[name]), plain)


def test_an_override_under_jit_trains_as_it_does_without():
    class Jitted(DQNAgent):
        predict = jax.jit(DQNAgent.predict, static_argnums=0)

    plain = parts.make("dqn", network=Stateful(), double_dqn=True)
    states, names = [], ("observation_space", "action_space", "network", "optimizer", "double_dqn")
    for dqn in (plain, Jitted(**{name: getattr(plain, name) for name in names})):
        state = parts.update(dqn, dqn.init(KEY), parts.random_batch(8)).state
        states.append(parts.update(dqn, state, parts.random_batch(4)).state)
    parts.assert_close(*states)


def test_a_gradient_penalty_under_jit_moves_the_statistics():
    dqn, seen = parts.make("dqn", network=Stateful()), parts.random_batch(4).observation

    def step(wrap):
        def objective(params):
            slope = jax.grad(wrap(lambda x: dqn.q_values(params, x).sum()))(seen)
            return jnp.square(slope).sum(), ()

        return jax.jit(lambda: differentiate(objective, dqn.init_params(KEY), KEY))()

    plain = step(lambda f: f)
    assert plain[2]["statistics"]["batch_stats"]["torso"]["BatchNorm_0"]["mean"].all()
    parts.assert_close(step(jax.jit), plain)
    with pytest.raises(InputError, match="inside the gradient of a"):
        step(jax.checkpoint)


def test_a_loop_of_unknown_length_is_refused_only_if_the_mode_matters():
    def step(network):
        dqn = parts.make("dqn", network=network)
        params = dqn.init_params(KEY)

        def add(total):
            return total + 1 + jnp.abs(dqn.q_values(params, jnp.ones((1, 2)))).sum()

        return differentiate(
            lambda _: (jax.lax.while_loop(lambda x: x < 1, add, 0.0), ()), params, KEY
        )

    assert step(MLP(hidden_sizes=(2,)))[0][0] >= 1
    with pytest.raises(InputError, match="inside while"):
        step(Stateful())


def test_a_module_that_always_trains_is_refused_with_the_cure():
    dqn = parts.make("dqn", network=AlwaysTraining())
    with pytest.raises(InputError, match="use_running_average=not train"):
        dqn.q_values(dqn.init_params(KEY), jnp.ones((1, 2)))


@pytest.mark.parametrize(
    ("calls", "mean", "variance", "expected"),
    [
        (0, 0.0, 1.0, [-1, 1]),
        # Within the limits, the output is that of the running statistics: (x - 1) / 2.
        (5, 1.0, 4.0, [0, 1]),
        # The ratio of 10 is clipped to 3, and the shift of 20 to 5.
        (5, 0.0, 0.009, [2, 8]),
    ],
)
def test_batch_renormalisation_by_hand(calls, mean, variance, expected):
    layer, x = BatchRenorm(momentum=0.9, warm_up=5), jnp.array([[1.0], [3.0]])
    kept = {
        "mean": jnp.full(1, mean),
        "variance": jnp.full(1, variance),
        "calls": jnp.float32(calls),
    }
    variables = {**layer.init(KEY, x, False), "batch_stats": kept}

    def output(x):
        return layer.apply(variables, x, True, mutable=["batch_stats"])

    y, moved = output(x)
    np.testing.assert_allclose(y[:, 0], expected, atol=3e-3)
    parts.assert_close(moved["batch_stats"], [calls + 1, 0.9 * mean + 0.2, 0.9 * variance + 0.1])
    # The gradient is the batch's own, in which a shift of all rows changes nothing.
    np.testing.assert_allclose(jax.grad(lambda x: output(x)[0].sum())(x), 0, atol=1e-5)
