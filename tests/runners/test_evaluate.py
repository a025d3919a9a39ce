import contextlib
import json
import shlex
import shutil
import statistics
import sys

import av
import gin
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from PIL import Image

from agents import DQNAgent, InputError, Policy, load_policy
from replay_memory.ring import Ring
from runners.evaluate import describe, evaluate
from runners.formats.video import VideoFile
from tests import support
from tests.runners.environments import toys

OWN_MODULE = """
import gin, gymnasium
from tests.runners.environments.toys import Toy

@gin.configurable
def {name}_factory(length=2):
    print("Simulator ready")
    return Toy(length=length)

gymnasium.register("{name}-v0", lambda: Toy(length=3))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / "runs" / "cartpole"
    support.train(folder, *support.TINY_DQN)
    shutil.rmtree(folder / "checkpoints")
    return folder


def untrained(folder, *bindings):
    """Saves the policy of a run that has not started, which spares compiling its updates."""
    runner = support.build(folder, *bindings, toys.TRAIN_ONLY)
    shapes = jax.eval_shape(runner.agent.init_params, jax.random.key(0))
    generator = np.random.default_rng(0)
    params = jax.tree.map(lambda leaf: generator.normal(0, 0.1, leaf.shape), shapes)
    Policy(runner.agent, params, runner.policy_origin(0)).save(folder / "policy.safetensors")
    runner.close()
    return folder


def with_environment(run, path, environment):
    policy = load_policy(run)
    policy.origin = {"environment": environment}
    policy.save(path)
    return path


@pytest.fixture
def own_module(tmp_path, monkeypatch):
    def write(name):
        (tmp_path / f"{name}.py").write_text(OWN_MODULE.format(name=name))
        monkeypatch.syspath_prepend(tmp_path)

    return write


def frames(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def test_a_run_without_checkpoints_is_evaluated_without_a_replay(run, monkeypatch):
    monkeypatch.setattr(Ring, "init", lambda *_: pytest.fail("A replay was allocated."))

    result = evaluate(run, episodes=20)

    assert len(result["returns"]) == 20 and result["returns"] == result["lengths"]
    assert result["mean_return"] == pytest.approx(statistics.mean(result["returns"]))
    assert evaluate(run / "policy.safetensors", episodes=20) == result
    assert evaluate(run, episodes=20, seed=1) != result


def test_the_summary_gives_the_spread():
    result = {"returns": [1, 3], "lengths": [5, 1000], "mean_return": 2, "std_return": 2**0.5}
    assert describe(result).splitlines()[1:] == [
        "episode 1  return 3.00  length 1,000",
        "Mean return 2.00 over 2 episodes: standard deviation 1.41, lowest 1.00, highest 3.00.",
    ]


def test_the_runs_evaluation_bindings_hold_until_the_user_overrides_them(tmp_path, capsys):
    support.train(
        tmp_path,
        *support.TINY_DQN,
        "Runner.num_iterations = 1",
        "Runner.max_steps_per_episode = 6",
        "create_gym_environment.wrappers = [@TimeLimit]",
        "TimeLimit.max_episode_steps = 3",
        "SHORT = 4",
        "eval/TimeLimit.max_episode_steps = %SHORT",
    )

    def length(*bindings):
        return evaluate(tmp_path, episodes=1, gin_bindings=bindings)["lengths"][0]

    assert length() == 4
    assert length("SHORT = 5") == 5
    assert length("eval/TimeLimit.max_episode_steps = 99") == 6
    assert length("Runner.max_steps_per_episode = 2") == 2
    assert capsys.readouterr().err == ""
    assert length("DQNAgent.gamma = 0.99", "Runner.seed = 3") == 4
    assert "nothing uses DQNAgent.gamma, Runner.seed" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"keeps the DQNAgent\.epsilon_eval = 0\.001"):
        length("DQNAgent.epsilon_eval = 1.0")
    with pytest.raises(InputError, match="Use --evaluation_mode"):
        length("Runner.evaluation_mode = 'sample'")


def test_a_policy_file_imports_no_module_until_the_user_names_it(run, tmp_path, own_module):
    own_module("own_id")
    name = {"create_gym_environment.environment_name": "'own_id:own_id-v0'"}
    path = with_environment(run, tmp_path / "own.safetensors", name)

    with pytest.raises(InputError, match="add --imports=own_id"):
        evaluate(path)

    assert "own_id" not in sys.modules
    assert evaluate(path, episodes=1, imports=["own_id"])["lengths"] == [3]


def test_a_stored_value_is_one_binding_and_nothing_more(run, tmp_path, own_module):
    own_module("own_extra")
    name = {"create_gym_environment.environment_name": "'CartPole-v1'\nimport own_extra"}

    evaluate(with_environment(run, tmp_path / "own.safetensors", name), episodes=1)

    assert "own_extra" not in sys.modules


def test_the_command_imports_a_factory_and_prints_only_json(run, tmp_path, own_module):
    own_module("own")
    bindings = {"Runner.create_environment_fn": "@own_factory", "own_factory.length": "7"}
    path = with_environment(run, tmp_path / "own.safetensors", bindings)
    with pytest.raises(InputError, match=r"@own_factory.*--imports"):
        evaluate(path)

    flags = (f"--policy={path}", "--episodes=2", "--imports=own", "--json")
    done = support.run_python("-m", "runners.evaluate", *flags, cwd=tmp_path)

    assert (done.returncode, done.stderr) == (0, "Simulator ready\n")
    expected = {"returns": [7, 7], "lengths": [7, 7], "mean_return": 7, "std_return": 0}
    assert json.loads(done.stdout) == expected


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({}, "does not record an environment"),
        ({"Runner.create_environment_fn": "'<lambda>'"}, "Python function <lambda>"),
        ({"Runner.create_environment_fn": "@gone", "gone.size": "3"}, "@gone"),
    ],
)
def test_the_user_chooses_an_environment_that_the_file_cannot_name(
    run, tmp_path, environment, message
):
    path = with_environment(run, tmp_path / "own.safetensors", environment)
    with pytest.raises(InputError, match=message):
        evaluate(path)

    chosen = ["create_gym_environment.environment_name = 'CartPole-v1'"]
    assert evaluate(path, episodes=2, gin_bindings=chosen) == evaluate(run, episodes=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": "nowhere"}, "no policy file at nowhere"),
        ({"episodes": 0}, "--episodes must be a whole number of 1 or more"),
        ({"seed": -1}, "--seed must be"),
        ({"video": "film.avi"}, r"\.mp4 or a \.gif"),
        ({"imports": ["no_such_module"]}, "no module 'no_such_module'"),
        ({"gin_bindings": ["Runner.max_steps_per_episode = 0"]}, "max_steps_per_episode must be"),
        (
            {"gin_bindings": ["create_gym_environment.environment_name = 'Acrobot-v1'"]},
            r"(?s)\(6,\).*but the agent's is.*\(4,\)",
        ),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(run, tmp_path, arguments, message):
    with contextlib.chdir(tmp_path), pytest.raises(InputError, match=message):
        evaluate(**{"policy": run, "video": "film.mp4", **arguments})
    assert list(tmp_path.iterdir()) == []


def test_a_video_needs_its_extra_and_something_to_show(run, tmp_path, monkeypatch):
    blind = ["Runner.create_environment_fn = @Simulator", "Simulator.size = 4"]
    blind.append(f"Simulator.folder = {str(tmp_path)!r}")
    with pytest.raises(InputError, match="no image observations and cannot render"):
        evaluate(run, video=tmp_path / "film.gif", gin_bindings=blind)

    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"\[video\]"):
        evaluate(run, video=tmp_path / "film.gif")


@pytest.mark.parametrize("backend", ["gymnasium", "gymnax"])
def test_a_video_shows_each_step_of_the_same_episodes(run, tmp_path, backend):
    bindings = [f"create_gym_environment.backend = {backend!r}"]

    result = evaluate(run, 2, video=tmp_path / "new" / "film.gif", gin_bindings=bindings)

    assert result == evaluate(run, 2, gin_bindings=bindings)
    shown = frames(tmp_path / "new" / "film.gif")
    assert len(shown) == sum(result["lengths"]) and shown[0].shape == (400, 600, 3)

    def lean(frame):
        """Returns how far the pole's top is from its foot, in pixels."""
        top, foot = (np.flatnonzero(frame[row, :, 2] < 200).mean() for row in (190, 270))
        return abs(top - foot)

    last = result["lengths"][0] - 1
    assert max(lean(shown[0]), lean(shown[last + 1])) < 5 and lean(shown[last]) > 10


def test_an_atari_policy_is_filmed_in_colour(tmp_path):
    untrained(
        tmp_path,
        "create_atari_environment.game_name = 'Pong'",
        "create_atari_environment.screen_size = 36",
        "create_agent.agent_name = 'dqn'",
        "Runner.max_steps_per_episode = 30",
    )

    result = evaluate(tmp_path, 1, video=tmp_path / "pong.mp4")

    shown = frames(tmp_path / "pong.mp4")
    assert result["lengths"] == [30] and np.shape(shown) == (30, 210, 160, 3)
    np.testing.assert_allclose(np.median(shown[-1], (0, 1)), [144, 72, 17], atol=6)


def test_image_observations_are_filmed_where_nothing_renders(tmp_path):
    def observe(toy):
        image = np.zeros((2, 6, 8), np.uint8)
        image[0, 0, toy.time] = image[1, 5, 7] = 255
        return image

    space = Box(0, 255, (2, 6, 8), np.uint8)
    agent = DQNAgent(observation_space=space, action_space=Discrete(2), stack_size=2)
    shapes = jax.eval_shape(agent.init_params, jax.random.key(0))
    Policy(agent, jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)).save(tmp_path)
    gin.external_configurable(lambda: toys.Toy(space, length=3, observe=observe), "two_dots")

    chosen = ["Runner.create_environment_fn = @two_dots"]
    evaluate(tmp_path, 1, video=tmp_path / "dots.gif", gin_bindings=chosen)

    cells = np.array(frames(tmp_path / "dots.gif"))[:, ::40, ::40]
    assert cells.shape == (3, 6, 8, 3)
    assert [cells[time, 0, time].tolist() for time in range(3)] == [[255, 0, 0]] * 3
    assert cells[2, 5, 7].tolist() == [0, 255, 255] and cells[2, 0, 1].tolist() == [0, 0, 0]


def test_a_recurrent_actor_critic_plays_as_its_loaded_policy_does(tmp_path):
    made = []
    space = Box(0, 10, (1,))
    make = toys.keeping(
        made, lambda: toys.Toy(action_space=space, observe=lambda toy: np.full(4, 9.0))
    )
    gin.external_configurable(make, "steady")
    untrained(
        tmp_path,
        "Runner.create_environment_fn = @steady",
        "create_agent.agent_name = 'ppo'",
        "PPOAgent.recurrent = 'gru'",
        "PPOAgent.memory_size = 4",
        "MLP.hidden_sizes = (8,)",
    )

    evaluate(tmp_path, episodes=2)

    policy = load_policy(tmp_path)
    episode = [policy.act(np.full(4, 9.0)) for _ in range(5)]
    policy.reset()
    assert len(np.unique(episode)) == 5 and policy.act(np.full(4, 9.0)) == episode[0]
    np.testing.assert_allclose(made[-1].actions, episode * 2, rtol=1e-6)


def test_a_video_of_odd_size_is_padded_and_a_failed_one_leaves_the_old_file(tmp_path):
    path = tmp_path / "film.mp4"
    with VideoFile(path).writing(30) as add_frame:
        add_frame(np.zeros((33, 47, 3), np.uint8))

    with pytest.raises(ZeroDivisionError), VideoFile(path).writing(30) as add_frame:
        add_frame(np.zeros((64, 64, 3), np.uint8))
        raise ZeroDivisionError

    assert list(tmp_path.iterdir()) == [path]
    assert np.shape(frames(path)) == (1, 34, 48, 3)


def test_a_gif_keeps_its_pace(tmp_path):
    with VideoFile(tmp_path / "film.gif").writing(20) as add_frame:
        for shade in (0, 255):
            add_frame(np.full((8, 8, 3), shade, np.uint8))
    with Image.open(tmp_path / "film.gif") as gif:
        assert (gif.n_frames, gif.info["duration"]) == (2, 50)


def test_the_manuals_examples_run(run, capsys):
    home = run.parent.parent
    command = shlex.split(support.blocks("docs/policies.md", "sh")[1])

    done = support.run_python(*command[1:], cwd=home)
    with contextlib.chdir(home):
        for block in support.blocks("docs/policies.md", "python"):
            exec(block, names := {})

    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == describe(result := evaluate(run, 3)).splitlines()
    assert len(frames(home / "cartpole.mp4")) == sum(result["lengths"])
    assert float(capsys.readouterr().out.split()[0]) >= 8
    rounded = load_policy(home / "rounded.safetensors")
    assert not support.trees_equal(rounded.params, load_policy(run).params)
    np.testing.assert_allclose(names["outputs"][0, :, 0], rounded.q_values(np.zeros(4)), atol=1e-6)
