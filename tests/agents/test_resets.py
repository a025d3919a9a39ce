import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import (
    MLP,
    Adam,
    ImpalaCNN,
    InputError,
    ReDo,
    SACAgent,
    ShrinkAndPerturb,
    SimBa,
    SmallCNN,
)
from agents.resets import layers
from tests import support
from tests.agents.value import parts

KEY = jax.random.key(0)
PICTURE, PAIR = Box(0.0, 1.0, (6, 6, 1)), Box(-1, 1, (2,))


def batch_for(agent):
    seen = np.random.default_rng(0).random((8, *agent.observation_space.shape), "f")
    return parts.random_batch(8)._replace(observation=seen, next_observation=seen)


def reset(resets, agent, state):
    return jax.jit(lambda state: resets.reset(agent, state, batch_for(agent), KEY))(state)


def test_shrink_and_perturb_by_hand():
    agent = parts.make("dqn", optimizer=Adam(), normalize_observations=True)
    old = parts.random_state(agent)
    new, _ = reset(ShrinkAndPerturb(encoder_keep=0.75, head_keep=0.0), agent, old)
    for before, after, key in zip(old[:2], new[:2], jax.random.split(KEY), strict=True):
        fresh = agent.init_params(key)
        parts.assert_close(after["head"], fresh["head"])
        torsos = parts.flat(before["torso"]), parts.flat(fresh["torso"])
        parts.assert_close(after["torso"], 0.75 * torsos[0] + 0.25 * torsos[1])
        assert support.trees_equal(after["statistics"], before["statistics"])
    assert not parts.flat(new.optimizer_state).any()


def test_resets_come_every_period_until_the_last_step():
    agent = parts.make("dqn", resets=(resets := ShrinkAndPerturb(period=3, last_step=7)))
    after_update, state, changes = (
        jax.jit(resets.after_update, static_argnums=0),
        agent.init(KEY),
        [],
    )
    for step in range(1, 11):
        key, before = jax.random.key(step), state
        state, _ = after_update(agent, state, None, key, jnp.float32(step))
        changes += [] if support.trees_equal(before.params, state.params) else [step]
    assert changes == [3, 6]
    assert state.counters["updates_since_reset"] == 4


def test_redo_with_a_threshold_of_zero_changes_no_value_through_a_cnn():
    network = SmallCNN(convolutions=((3, 3, 1), (3, 2, 1)), features_dim=4)
    agent = parts.make(
        "dqn", observation_space=PICTURE, network=network, dueling=True, optimizer=Adam()
    )
    old = parts.random_state(agent)
    for name, layer in old.params["torso"].items():
        layer["bias"][:] = np.where(np.arange(len(layer["bias"])) == 1, -100, 5)
        layer["kernel"] *= 0.01 if name == "dense_0" else 0.1
    new, numbers = reset(ReDo(threshold=0.0), agent, old)

    seen = batch_for(agent).observation
    parts.assert_close(agent.q_values(new.params, seen), agent.q_values(old.params, seen))
    assert numbers["dormant_fraction"] == pytest.approx(3 / 10)
    assert support.trees_equal(new.target_params, old.target_params)
    torso, adam = new.params["torso"], new.optimizer_state[0]
    assert [layer["bias"][1] for layer in torso.values()] == [0, 0, 0]
    fresh = agent.init_params(KEY)["torso"]["conv_0"]["kernel"]
    parts.assert_close(torso["conv_0"]["kernel"][..., 1], fresh[..., 1])
    assert np.flatnonzero(~torso["dense_0"]["kernel"].any(1)).tolist() == list(range(1, 27, 3))
    assert (
        not new.params["head"]["kernel"][1].any()
        and not new.params["value_head"]["kernel"][1].any()
    )
    changed = jax.tree.map(np.not_equal, new.params, old.params)
    for moments in (adam.mu, adam.nu):
        assert np.array_equal(parts.flat(moments) == 0, parts.flat(changed))


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        (
            lambda: parts.make("dqn", observation_space=PICTURE, network=ImpalaCNN(channels=(2,))),
            {"stage_0_block_0_0", "stage_0_block_1_0", "dense_0"},
        ),
        (lambda: parts.make("implicit_quantile", network=MLP(hidden_sizes=(4, 4))), {"dense_1"}),
        (lambda: parts.make("bbf", projection_size=4, noisy=True), {"dense_0", "hidden"}),
        (lambda: parts.make("r2d2", memory_size=2, head_size=2), {"hidden", "value_hidden"}),
        (
            lambda: SACAgent(
                observation_space=PAIR, action_space=PAIR, critic_network=SimBa(width=2)
            ),
            {"dense_0", "dense_1", "block_0_0"},
        ),
    ],
    ids=["residual", "product", "shared_head", "recurrent", "actor_critic"],
)
def test_redo_recycles_the_layers_that_alone_feed_their_readers(agent, expected):
    agent, found = agent(), set()

    def find(key):
        params, batch = {**agent.init_params(key), "statistics": {}}, batch_for(agent)
        watched = layers.watch(agent.run_networks, params, batch)
        found.update(
            path[-1] for path in layers.readers(agent.run_networks, params, batch, watched)
        )

    jax.eval_shape(find, KEY)
    assert found == expected


def test_redo_needs_a_hidden_layer():
    agent = parts.make("dqn", network=parts.TABLE)
    with pytest.raises(InputError, match="no layer to recycle"):
        reset(ReDo(), agent, agent.init(KEY))
