"""Whole runs on the environments that users write."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from agents import DQNAgent, InputError, load_policy
from agents.agent import AGENTS
from agents.networks.observations import preprocess
from agents.value.value_agent import ValueAgent
from runners.experiment import evaluation
from tests import support
from tests.runners.environments import toys
from tests.runners.environments.toys import Toy

VALUE_AGENTS = [name for name, cls in AGENTS.items() if issubclass(cls, ValueAgent)]
TINY_PPO = (
    "create_agent.agent_name = 'ppo'",
    "PPOAgent.rollout_length = 16",
    "PPOAgent.minibatch_size = 16",
    "PPOAgent.num_epochs = 1",
)


def stored(runner):
    """Returns the replay's steps and observations, without the axis of its one environment."""
    ring = runner.driver.state.buffer_state
    return jax.tree.map(
        lambda leaf: np.array(leaf)[:, 0], (ring.steps.data, ring.observations.data)
    )


def has_learnt(folder):
    line = support.read_log(folder)[-1]
    return line["updates"] > 0 and np.isfinite(line["gradient_norm"])


@pytest.mark.parametrize("name", VALUE_AGENTS)
def test_a_value_agent_trains_on_float64_with_only_the_name_bound(
    name, tmp_path, monkeypatch, request
):
    if name not in ("dqn", "pqn") and not request.config.getoption("--full-matrix"):
        pytest.skip("It shares DQN's replay. Run with --full-matrix.")

    def create():
        return Toy(Box(-1, 1, (7,), np.float64), Discrete(5), observe=lambda t: np.full(7, -0.25))

    spec = gymnasium.envs.registration.EnvSpec("Own-v0", create)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)

    runner = support.train(
        tmp_path,
        *toys.TINY_AGENT,
        toys.TRAIN_ONLY,
        "create_gym_environment.environment_name = 'Own-v0'",
        f"create_agent.agent_name = {name!r}",
    )

    assert has_learnt(tmp_path)
    assert (stored(runner)[1][:16] == -0.25).all()
    assert load_policy(tmp_path).q_values(np.full(7, -0.25)).shape == (5,)


def test_an_environment_sees_only_its_own_actions_when_they_start_below_zero(tmp_path):
    made = []
    factory = toys.keeping(made, lambda: Toy(action_space=Discrete(3, start=-1), length=20))

    toys.train(tmp_path, factory, "DQNAgent.epsilon_eval = 1.0")

    training, evaluated = (toy.actions for toy in made)
    drawn = load_policy(tmp_path).act(np.zeros((40, 4)), deterministic=False)
    for actions in (training[:16], training[16:], evaluated, drawn):
        assert set(actions) == {-1, 0, 1}
    assert {type(action) for action in training} == {int}
    assert [toy.closes for toy in made] == [1, 1]


def test_nested_observations_in_any_key_order_keep_their_dtypes(tmp_path):
    space = Dict(
        camera=Box(0, 255, (6, 6, 1), np.uint8),
        body=Dict(speed=Box(-1, 1, (3,)), mode=Tuple([Discrete(3, start=5), MultiBinary(2)])),
    )

    def observe(toy):
        def shuffled(**parts):
            return {key: parts[key] for key in toy.np_random.permutation(list(parts))}

        body = shuffled(speed=np.full(3, 0.5), mode=(6, [1, 0]))
        return shuffled(camera=np.full((6, 6, 1), 200, np.uint8), body=body)

    runner = toys.train(tmp_path, lambda: Toy(space, observe=observe), evaluates=False)

    held = jax.tree.map(lambda leaf: (leaf.dtype.name, leaf.flat[0]), stored(runner)[1])
    assert held == {
        "camera": ("uint8", 200),
        "body": {"speed": ("float32", 0.5), "mode": (("int32", 6), ("int8", 1))},
    }
    assert has_learnt(tmp_path)


@pytest.mark.parametrize("channels", [1, 2])
def test_an_image_gives_the_same_network_and_input_in_any_layout_or_dtype(channels):
    pictures = np.random.default_rng(0).integers(256, size=(3, 40, 40, channels), dtype=np.uint8)
    networks = []
    for batch, high in [
        (pictures, 255),
        (np.moveaxis(pictures, -1, 1), 255),
        (np.float32(pictures / 255), 1),
    ]:
        space = Box(0, high, batch.shape[1:], batch.dtype)
        agent = DQNAgent(observation_space=space, action_space=Discrete(2))
        networks.append((agent.network, jax.eval_shape(agent.init_params, jax.random.key(0))))

        np.testing.assert_allclose(preprocess(space, 1, batch), pictures / 255, rtol=1e-6)
    assert networks[0] == networks[1] == networks[2]
    assert type(networks[0][0]).__name__ == "NatureCNN"


def test_a_mask_in_info_holds_in_training_evaluation_and_a_loaded_policy(tmp_path):
    made = []

    def info(toy):
        return {"action_mask": np.arange(2) == toy.time % 2}

    toys.train(tmp_path, toys.keeping(made, lambda: Toy(length=4, info=info)))

    assert [toy.actions for toy in made] == [[0, 1] * 48, [0, 1] * 8]
    policy = load_policy(tmp_path)
    assert policy.act(np.zeros((2, 4)), action_mask=[[0, 1], [1, 0]]).tolist() == [1, 0]


def unbounded():
    return Toy(action_space=Box(-np.inf, np.inf, (2,)))


@pytest.mark.parametrize("name", ["sac", "td3"])
def test_unbounded_actions_are_refused_by_agents_that_squash(tmp_path, name):
    with pytest.raises(InputError, match=r"(?s)finite bounds.*Box\(-inf, inf.*ppo"):
        toys.build(tmp_path, unbounded, f"create_agent.agent_name = {name!r}")


def test_ppo_stays_finite_on_unbounded_actions(tmp_path):
    made = []

    toys.train(tmp_path, toys.keeping(made, unbounded), *TINY_PPO, evaluates=False)

    assert has_learnt(tmp_path)
    assert np.isfinite(made[0].actions).all() and np.abs(made[0].actions).max() > 1


def test_hybrid_actions_are_refused_by_dqn_with_the_agents_that_fit(tmp_path):
    toy = Toy(action_space=Dict(push=Box(-1, 1, (1,)), gear=Discrete(2)))

    with pytest.raises(
        InputError, match=r"(?s)DQNAgent needs Discrete.*Dict\(.*fit it: a2c, bc, dreamer, ppo"
    ):
        toys.train(tmp_path / "run", lambda: toy)

    assert (toy.actions, toy.closes, list(tmp_path.iterdir())) == ([], 1, [])


def test_clipping_reaches_the_learner_and_not_the_log(tmp_path):
    def create():
        return Toy(length=2, reward=lambda toy: {1: 7, 2: -3}[toy.time])

    runner = toys.train(tmp_path, create, "Runner.clip_rewards = True", "Runner.num_iterations = 1")

    assert stored(runner)[0].reward[:48].tolist() == [1, -1] * 24
    (line,) = support.read_log(tmp_path)
    assert (line["train_return"], line["eval_return"]) == (4, 4)


def test_short_episodes_do_not_crowd_long_ones_out_of_an_evaluation(tmp_path):
    lengths = iter([5, 5, 1, 100])
    bindings = ("Runner.num_envs = 2", "Runner.evaluation_episodes = 10")

    toys.train(tmp_path, lambda: Toy(length=next(lengths)), *bindings, "Runner.num_iterations = 1")

    (line,) = support.read_log(tmp_path)
    assert (line["eval_return"], line["eval_episodes"]) == (50.5, 10)


def test_an_endless_evaluation_episode_is_capped_with_one_notice(tmp_path, monkeypatch, capsys):
    assert evaluation.DEFAULT_EPISODE_CAP == 27_000
    monkeypatch.setattr(evaluation, "DEFAULT_EPISODE_CAP", 200)

    toys.train(tmp_path, lambda: Toy(length=None))

    assert [line["eval_return"] for line in support.read_log(tmp_path)] == [200, 200]
    assert capsys.readouterr().err.count("default cap of 200 steps") == 1


@pytest.mark.parametrize("method", ["__init__", "reset"])
def test_a_simulator_that_allows_one_instance_needs_train_runner(tmp_path, method):
    connected = set()

    def connect(self, *args, **kwargs):
        if connected - {self}:
            raise OSError("port 5005 is in use")
        connected.add(self)
        return getattr(Toy, method)(self, *args, **kwargs)

    simulator = type("Single", (Toy,), {method: connect, "close": lambda self: connected.clear()})

    with pytest.raises(InputError, match=r"(?s)port 5005 is in use.*py, line.*use TrainRunner"):
        toys.build(tmp_path, simulator)
    assert not connected
    runner = toys.build(tmp_path, simulator, evaluates=False)
    assert len(connected) == 1
    runner.close()


def test_a_factory_that_returns_one_object_twice_is_refused(tmp_path):
    toy = Toy()
    with pytest.raises(InputError, match="returned the same environment twice"):
        toys.build(tmp_path, lambda: toy)
    assert toy.closes == 1


@pytest.mark.parametrize(
    "other",
    [
        Toy(Box(0, 1, (5,))),
        Toy(Box(0, 255, (4,), np.uint8)),
        Toy(action_space=Discrete(2, start=1)),
    ],
)
def test_an_evaluation_environment_with_other_spaces_is_refused(tmp_path, other):
    with pytest.raises(InputError, match=r"evaluation environment's \w+_space is"):
        toys.build(tmp_path, iter([Toy(), other]).__next__)
