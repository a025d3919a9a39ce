import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple

from agents import (
    MLP,
    DQNAgent,
    InputError,
    Model,
    Policy,
    PPOAgent,
    SACAgent,
    ValueNetwork,
    load_model,
)
from agents.networks import Network
from agents.policy import description
from agents.settings import Settings
from tests.support import trees_equal

RANDOM = np.random.default_rng(0)
STATES, ACTIONS = RANDOM.random((2, 3), np.float32), RANDOM.random((2, 2), np.float32)
VECTOR, REALS = Box(-9.0, 9.0, (3,)), Box(0.0, 4.0, (2,))


def reloaded(model, folder):
    model.save(folder / "model.safetensors")
    return load_model(folder / "model.safetensors")


def policy_of(cls, action_space, observation_space=VECTOR, **fields):
    agent = cls(
        observation_space=observation_space,
        action_space=action_space,
        network=MLP(hidden_sizes=(4,)),
        **fields,
    )
    shapes = jax.eval_shape(agent.init_params, jax.random.key(0))
    return Policy(agent, jax.tree.map(lambda x: RANDOM.uniform(0.1, 0.5, x.shape), shapes))


@pytest.mark.parametrize(("inputs", "outputs"), [((STATES,), 1), ((STATES, ACTIONS), 5)])
def test_a_value_network_takes_any_inputs_and_gives_any_outputs(inputs, outputs, tmp_path):
    model = Model.create(ValueNetwork(hidden_sizes=(128, 128), num_outputs=outputs), *inputs)
    assert len(jax.tree.leaves(model.params)) == 6
    assert model(*inputs).shape == (2, outputs)

    loaded = reloaded(model, tmp_path)
    assert trees_equal(loaded.params, model.params)
    np.testing.assert_array_equal(loaded(*inputs), model(*inputs))

    clone = model.clone()
    assert trees_equal(clone.params, model.params)
    clone.params["output"]["bias"] += 1
    np.testing.assert_allclose(clone(*inputs), loaded(*inputs) + 1, rtol=1e-6)
    assert trees_equal(model.params, loaded.params)


def test_a_q_network_stands_alone(tmp_path):
    policy = policy_of(DQNAgent, Discrete(4), dueling=True)
    q_network = reloaded(policy.network("q_network"), tmp_path)
    np.testing.assert_allclose(q_network(STATES)[..., 0], policy.q_values(STATES), rtol=1e-6)
    with pytest.raises(InputError, match="q_network"):
        policy.network("actor")


@pytest.mark.parametrize("is_shared", [False, True])
def test_ppos_actor_and_critic_take_their_normalisation_along(is_shared, tmp_path):
    policy = policy_of(
        PPOAgent,
        REALS,
        Tuple([VECTOR, Discrete(2)]),
        normalize_observations=True,
        normalize_rewards=True,
        share_features_extractor=is_shared,
    )
    observation = (STATES - 1, np.array([0, 1]))
    actor, critic = (reloaded(policy.network(name), tmp_path) for name in ("actor", "critic"))
    np.testing.assert_allclose(actor(observation), policy.act(observation), rtol=1e-6)
    np.testing.assert_allclose(critic(observation)[:, 0], policy.value(observation), rtol=1e-6)


def test_sacs_critic_takes_actions_in_the_environments_units(tmp_path):
    policy = policy_of(SACAgent, REALS)
    actor, critic = (reloaded(policy.network(name), tmp_path) for name in ("actor", "critic"))
    np.testing.assert_allclose(actor(STATES), policy.act(STATES), rtol=1e-6)
    q = critic(STATES, actor(STATES))
    assert q.shape == (2, 2)
    np.testing.assert_allclose(q.min(-1), policy.value(STATES), rtol=1e-5)


def test_a_recurrent_actor_hands_its_memory_back(tmp_path):
    policy = policy_of(SACAgent, REALS, recurrent="gru", memory_size=2)
    actor = reloaded(policy.network("actor"), tmp_path)
    first, memory = actor(STATES)
    second, _ = actor(STATES, memory=memory)
    assert not np.allclose(first, second)
    np.testing.assert_allclose([first, second], [policy.act(STATES), policy.act(STATES)], rtol=1e-6)


def test_no_two_built_in_classes_have_one_name_since_a_file_names_no_module():
    classes = {cls for base in (Settings, Network) for cls in description._subclasses(base)}
    homes = {(cls.__name__, cls.__module__) for cls in classes if description._is_built_in(cls)}
    names = [name for name, _ in homes]
    assert {"Encoder", "ObservationEncoder"} <= set(names)
    assert {home for home in homes if names.count(home[0]) > 1} == set()
