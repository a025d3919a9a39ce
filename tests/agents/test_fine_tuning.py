import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box

from agents import (
    MLP,
    AdamW,
    BatchRenormMLP,
    DQNAgent,
    InputError,
    Policy,
    ReDo,
    ShrinkAndPerturb,
    load_policy,
)
from agents.policy.tensor_file import flatten
from tests import support
from tests.agents.value import parts

BATCH = parts.random_batch(6)
TORQUE = Box(-1, 1, (1,))
OF_SAC = BATCH._replace(action=BATCH.reward[:, None].clip(-1, 1))


class Backbone(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, name="first")(nn.Dense(4)(x))
        x = nn.Dropout(0.5, deterministic=not train, name="dropout")(x)
        return nn.BatchNorm(use_running_average=not train, name="second")(x)


def positive_state(agent):
    """A variance among the batch statistics has to be."""
    return jax.tree.map(np.abs, parts.random_state(agent))


def moved(before, after):
    """Returns the keys of the arrays that differ."""
    old, new = flatten(before), flatten(after)
    return {key for key in old if not np.array_equal(old[key], new[key])}


def test_a_frozen_part_stays_under_decay_and_averaging_and_counts_in_no_norm():
    settings = {"optimizer": AdamW(learning_rate=0.1), "tau": 0.3, "act_with_target": True}
    agent = parts.make("dqn", frozen=["torso"], **settings)
    state = positive_state(agent)
    result = parts.update(agent, state, BATCH)
    changed = moved(state[:2], result.state[:2])
    assert len(changed) == 6 and all("head/" in key for key in changed)
    free = parts.make("dqn", act_with_target=True)
    gradients = parts.update(
        free, state._replace(optimizer_state=free.init_state(state.params)[2]), BATCH
    ).gradients
    norm = np.linalg.norm(parts.flat(gradients["head"]))
    assert result.metrics["gradient_norm"] == pytest.approx(norm, rel=1e-4)
    assert np.linalg.norm(parts.flat(gradients["torso"])) > 0.1 * norm


@pytest.mark.parametrize("network", [Backbone(), BatchRenormMLP(hidden_sizes=(4,), dropout=0.5)])
def test_a_frozen_part_is_in_evaluation_mode(network):
    agent = parts.make("dqn", network=network, frozen=["torso"])
    state = positive_state(agent)
    result = parts.update(agent, state, BATCH)
    assert moved(state.params, result.state.params) == {"head/kernel", "head/bias"}
    acting = np.array(jax.jit(agent.q_values)(state.params, BATCH.observation))
    assert result.metrics["mean_q"] == pytest.approx(
        acting[np.arange(6), BATCH.action].mean(), 1e-5
    )


def test_one_normalising_layer_can_be_frozen_inside_a_network_that_trains():
    agent = parts.make("dqn", network=Backbone(), frozen=["first"])
    state = positive_state(agent)
    changed = moved(state.params, parts.update(agent, state, BATCH).state.params)
    assert changed == {key for key in flatten(state.params) if "first" not in key}


def test_the_innermost_scale_multiplies_a_parts_step():
    scales = {"actor": 0.5, "critic": 0.25, "critic/q_1/output": 2.0}
    plain, scaled = (
        parts.make("td3", action_space=TORQUE, policy_delay=1, learning_rate_scales=own)
        for own in (None, scales)
    )
    state = parts.random_state(plain)
    whole, result = (parts.update(agent, state, OF_SAC).gradients for agent in (plain, scaled))
    for key, step in flatten(whole["critic"]).items():
        factor = 2 if key.startswith("q_1/output") else 0.25
        parts.assert_close(flatten(result["critic"])[key], factor * step)


@pytest.mark.parametrize("resets", [ShrinkAndPerturb(period=1), ReDo(period=1, threshold=9.0)])
def test_a_reset_leaves_frozen_parts(resets):
    network = MLP(hidden_sizes=(4, 4))
    agent = parts.make("dqn", network=network, resets=resets, frozen=["torso/dense_0"])
    state = parts.random_state(agent)
    reset = jax.jit(lambda s: resets.after_update(agent, s, BATCH, jax.random.key(0), 0.0)[0])
    changed = moved(state[:2], reset(state)[:2])
    assert "0/torso/dense_1/kernel" in changed and not any("dense_0" in key for key in changed)


def test_a_run_freezes_an_actors_encoder_from_cloning_too_and_thaws_it_later(
    tmp_path, cartpole_expert
):
    bindings = (
        *support.SHORT_RUN,
        "create_gym_environment.environment_name = 'CartPole-v1'",
        "create_agent.agent_name = 'ppo'",
        "MLP.hidden_sizes = (4,)",
        "Demonstrations.source = 'cartpole/expert-v0'",
        "create_agent.cloning = @Cloning()",
        "Cloning.samples_per_update = 8",
        "PPOAgent.rollout_length = 24",
        "PPOAgent.learning_rate_scales = {'critic': 0.5}",
        "Runner.keep_policy_every = 1",
        "Runner.evaluation_episodes = 0",
    )
    support.train(tmp_path, *bindings, "PPOAgent.frozen = ['actor/encoder']")
    support.train(tmp_path, *bindings, "Runner.num_iterations = 3")
    one, two, three = (
        load_policy(tmp_path / f"policies/step_{48 * i}.safetensors") for i in (1, 2, 3)
    )
    everything = set(flatten(one.params))
    assert moved(one.params, two.params) == {k for k in everything if "actor_encoder" not in k}
    assert moved(two.params, three.params) == everything
    assert three.agent.learning_rate_scales == {"critic": 0.5}


def test_a_policy_lists_its_parts_with_their_shapes():
    agent = parts.make("ppo")
    found = Policy(agent, parts.random_state(agent).params).parts()
    assert found["actor/encoder"] == {"torso/dense_0/bias": (8,), "torso/dense_0/kernel": (2, 8)}
    assert (
        found["critic/output/kernel"] == (8, 1) and "encoder/torso/dense_0/bias" in found["actor"]
    )
    assert agent.weight_rules(parts.random_state(agent).params).frozen == ()
    both = dataclasses.replace(agent, frozen=["torso"]).weight_rules(
        parts.random_state(agent).params
    )
    assert both.frozen == ("actor/encoder/torso", "critic/encoder/torso")


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("frozen = ['trso']", "'trso', which is no part.*Did you mean 'torso'.*are: head, torso, "),
        ("learning_rate_scales = {'encoder': 1}", "learning_rate_scales has 'encoder'"),
        (
            "learning_rate_scales = {'torso': -1}",
            "a dict from text in quotes to a finite number of 0",
        ),
        ("learning_rate_scales = ['torso']", "must be a dict"),
        ("frozen = ['torso', 'head']", "leaves no weight to train"),
    ],
)
def test_a_wrong_part_is_refused_before_anything_is_written(binding, message, tmp_path):
    with pytest.raises(InputError, match=message):
        support.train(tmp_path / "run", *support.TINY_DQN, f"DQNAgent.{binding}")
    assert not (tmp_path / "run").exists()


def test_an_update_that_would_ignore_the_settings_is_refused():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ByHand(DQNAgent):
        def update(self, state, batch, key, step):
            return state, None, {}

    own = parts.make("dqn")
    agent = ByHand(
        observation_space=own.observation_space, action_space=own.action_space, frozen="head"
    )
    with pytest.raises(InputError, match=r"ByHand.update never calls self\.gradient_step"):
        agent.update(parts.random_state(own), BATCH, None, 0)
