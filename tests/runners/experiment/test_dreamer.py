"""DreamerV3 in a run, and beside the other features."""

import re
from types import SimpleNamespace

import av
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import runners.hooks
from agents import DQNAgent, InputError, load_policy
from agents.imitation.exploring import Exploring
from agents.policy.policy import params_template
from replay_memory import Ring, Selection, Step, read_annotations, trajectories
from replay_memory.dataset import fill
from runners.experiment.hooks import video
from runners.formats import comparison
from runners.hooks import Hook, ModelVideo
from tests import support
from tests.doors import features, strict
from tests.runners.drivers.test_programs import program

DREAMER = features.FEATURES["dreamer"].bindings[1:]
BASE = (*features.BASE, *DREAMER, features.NO_EVALUATION, "Runner.num_iterations = 1")
FILMED = "Runner.hooks = [@ModelVideo()]"
HUGE = "DreamerAgent.imagination_horizon = 100_000", "ReplayBuffer.batch_size = 100_000"
MODEL = ["encoder", "core", "posterior", "prior", "decoder", "reward", "continuation"]
# One step to the left or to the right, as the observation says.
GOAL = (
    "create_gym_environment.environment_name = 'Goal1D-v0'",
    "create_gym_environment.step_size = 1.0",
    "Runner.num_iterations = 1",
    "Runner.training_steps = 800",
    "Runner.evaluation_episodes = 100",
    "DreamerAgent.width = 16",
    "DreamerAgent.memory_size = 16",
    "DreamerAgent.num_layers = 1",
    "DreamerAgent.num_latents = 2",
    "DreamerAgent.num_classes = 4",
    "DreamerAgent.sequence_length = 4",
    "DreamerAgent.imagination_horizon = 2",
    "DreamerAgent.update_period = 1",
    "DreamerAgent.min_replay_history = 100",
    # The goal is less than one nat, so the prior learns it only without the floor. Nothing then
    # keeps the representation loss from blurring the posterior.
    "DreamerAgent.free_nats = 0",
    "DreamerAgent.representation_weight = 0",
    "ReplayBuffer.batch_size = 32",
    "LaProp.learning_rate = 1e-2",
)


@pytest.fixture(autouse=True)
def ledger(tmp_path_factory, monkeypatch):
    monkeypatch.setenv(strict.LEDGER, str(tmp_path_factory.mktemp("ledger") / "ledger"))


class Compares(Hook):
    """Takes several episodes, since a prediction is one draw of the latents."""

    def on_iteration(self, run):
        runs = (SimpleNamespace(seed=seed, reopened=run.reopened) for seed in range(7))
        Compares.episodes = [ModelVideo(context=1).compare(own) for own in runs]


def test_it_learns_by_its_model_and_films_the_predictions(tmp_path):
    files, hooks = ["configs/base/dreamer_small.gin"], [ModelVideo(context=1), Compares()]
    support.build(tmp_path / "run", *GOAL, files=files, hooks=hooks).run_experiment()
    assert support.read_log(tmp_path / "run")[-1]["eval_return"] > 0.9

    assert [array.name for array in Compares.episodes[0]] == ["observation", "reward"]
    happened = np.array([[array.happened for array in own] for own in Compares.episodes])
    predicted = np.array([[array.predicted for array in own] for own in Compares.episodes])
    assert happened.shape == (7, 2, 2, 1) and set(np.sign(happened[:, 0].ravel())) == {-1, 1}
    np.testing.assert_allclose(np.median(happened[:, 1], 0), [[0], [1.06]], atol=1e-6)
    assert (abs(predicted - happened).max((1, 2, 3)) < 0.1).sum() >= 5
    (film,) = video.films_at(tmp_path / "run", 800)
    assert (film.name, video.series_of(film)) == ("model_step_800.mp4", "model_video")
    with av.open(film) as opened:
        assert len(list(opened.decode(video=0))) == 2

    support.train(tmp_path / "blind", *GOAL, f"DreamerAgent.frozen = {MODEL}", files=files)
    assert support.read_log(tmp_path / "blind")[-1]["eval_return"] < 0.5


def test_stored_latents_are_those_of_acting_until_a_replay_refreshes_them(tmp_path):
    unchanging = "DreamerAgent.min_replay_history = 1_000", "DreamerAgent.stack_size = 2"
    runner = support.train(tmp_path, *BASE, *unchanging, "Runner.training_steps = 40")
    agent, state, ring = runner.agent, runner.driver.agent_state, runner.driver.loop.buffer
    rows, key = runner.driver.state.buffer_state, jax.random.key(0)
    starts = Selection(np.arange(18), np.zeros(18, np.int32), np.ones(18))

    @jax.jit
    def replayed(shift):
        batch, steps = trajectories(ring, rows, starts)
        batch = batch._replace(context=read_annotations(ring, rows, starts)[0])
        batch = batch._replace(action=jnp.roll(batch.action, shift, 1))
        stored = read_annotations(ring, rows, steps)[0]["hidden"][:, 1]
        fresh = agent.posterior_states(state.params, batch, key)[0].hidden[:, 0]
        return abs(fresh - stored).max(-1), batch.is_last[:, 1]

    errors, is_last = replayed(0)
    assert 0 < is_last.sum() < 10 and errors[~is_last].max() < 1e-6
    assert replayed(-1)[0][~is_last].max() > 1e-2

    # This update says of each row which observation it has, and whether it is a last one.
    def update(state, batch, key, step):
        seen = batch.observation[:, 1:, :, -1] + 100 * batch.is_last[:, 1:, None]
        return state, {"hidden": jnp.tile(seen, 16)}, {}

    vars(agent)["update"] = update
    learn = jax.jit(lambda rows: agent.memory.learn(agent, state, ring, rows, key, 0.0))
    for _ in range(3):
        rows = learn(rows).buffer_state
    del vars(agent)["update"]
    before = runner.driver.state.buffer_state.annotations.data
    row, column = np.nonzero(rows.annotations.data.stamps != before.stamps)
    seen = rows.observations.data[rows.steps.data.slot[row, column], column]
    assert len(row) >= 6 and row.max() < 9
    assert np.array_equal(rows.annotations.data.values["hidden"][row, column, :2], seen)


def test_no_update_copies_the_replay_or_its_latents(tmp_path):
    text = program(tmp_path, *DREAMER, "ReplayBuffer.replay_capacity = 16_000")
    large = re.findall(r"= \w+\[16003,[\d,]+\]\S* ([\w-]+)\(", text)
    assert large and "copy" not in large


@pytest.mark.parametrize(
    "bindings",
    [
        ("Runner.create_environment_fn = @StrictMasks", "DreamerAgent.compute_dtype = 'bfloat16'"),
        (features.JAX, features.TWO_DEVICES, "DreamerAgent.imagination_starts = 2"),
        ("Runner.create_environment_fn = @StrictJaxTurns", "Player.self_play = @SelfPlay()"),
        ("create_agent.reward_signals = [@Extrinsic(), @RND()]", "Runner.replay_on_host = True"),
    ],
    ids=["masks and bfloat16", "devices", "self-play", "signals and a replay on the host"],
)
def test_it_trains_beside(bindings, tmp_path):
    (line,) = support.read_log(support.train(tmp_path, *BASE, *bindings).base_dir)
    losses = [value for name, value in line.items() if name.startswith("observation_loss")]
    assert line["updates"] > 4 and losses and np.all(np.greater(losses, 0))


@pytest.mark.parametrize(
    ("bindings", "named"),
    [
        (["DreamerAgent.replay_scheme = 'prioritized'"], "replay_scheme"),
        (["DreamerAgent.update_horizon = 3"], "update_horizon"),
        (["DreamerAgent.resets = @ReDo()"], "resets"),
        (["DreamerAgent.data_augmentation = True"], "data_augmentation"),
        (["DreamerAgent.recurrent = 'gru'"], "recurrent"),
        (["DreamerAgent.memory_size = 12"], "multiple of DreamerAgent.num_blocks = 8"),
        (["DreamerAgent.imagination_starts = 3"], "at most DreamerAgent.sequence_length = 2"),
        (["ReplayBuffer.batch_size = 5"], "batch_size = 5 counts steps"),
        (features.FEATURES["hindsight"].bindings, "hindsight relabels single steps"),
        (["create_agent.cloning = @Cloning()"], "Cloning trains an actor that reads observations"),
        (HUGE, "imagination_horizon"),
        ([FILMED, "create_agent.agent_name = 'dqn'"], "DQNAgent has none"),
        ([FILMED, "Runner.create_environment_fn = @StrictGame"], "game of several players"),
    ],
)
def test_what_does_not_combine_with_it_is_refused_by_name(bindings, named, tmp_path):
    with pytest.raises(InputError, match=named):
        support.train(tmp_path / "run", *BASE, *bindings)
    assert not (tmp_path / "run").exists()


def test_its_policy_says_that_it_has_no_network_to_take_out(tmp_path):
    support.train(tmp_path, *BASE, "Runner.training_steps = 4")
    with pytest.raises(InputError, match=r"no network 'actor'\. None works alone"):
        load_policy(tmp_path).network("actor")


def test_a_sweeps_job_knows_every_built_in_hook():
    names = set(runners.hooks.__all__) - {"Hook"}
    script = f"import gin, runners.sweeps.jobs; list(map(gin.get_configurable, {names}))"
    result = support.run_python("-c", script)
    assert result.returncode == 0, result.stderr


def test_recorded_steps_do_not_wait_in_the_queue():
    ring, numbers = Ring(length=16, span=2, has_queue=True), np.arange(6, dtype=np.float32)
    steps = Step(numbers, numbers, numbers, numbers > 9, numbers > 9, numbers + 1)
    first = jax.tree.map(lambda x: x[:1], steps)
    state = ring.add(fill(ring, ring.init(first), steps), first)
    assert (state.size.item(), state.queued.item()) == (7, 1)


def test_a_film_shows_an_image_beside_its_prediction_and_their_difference():
    red, blue = np.zeros((2, 2, 4, 4, 3), np.float32)
    red[..., 0], blue[..., 2] = 1, 1
    _, frame = comparison.pictures([comparison.Comparison("camera", red, blue)], context=1)
    assert frame[100, 96::192].tolist() == [[255, 0, 0], [0, 0, 255], [0, 128, 255]]


@pytest.mark.parametrize("name", ["dreamer", "dqn"])
def test_a_policy_that_is_recorded_with_noise_remembers_the_action_that_was_taken(name, tmp_path):
    agent = support.build(tmp_path, *BASE).agent
    if name == "dqn":
        spaces = {"observation_space": strict.SEEN, "action_space": agent.action_space}
        agent = DQNAgent(**spaces, recurrent="gru", previous_action=True)
    params = jax.tree.map(jnp.zeros_like, params_template(agent))
    inputs = agent.init_carry(64), np.zeros((64, 2), np.float32), np.ones(64, bool)
    act = jax.jit(Exploring.around(agent, 0.0, 1.0).act)
    action, carry, _ = act(params, *inputs, jax.random.key(0), 1e9)
    remembered = carry.action if name == "dreamer" else carry.previous_action
    assert np.array_equal(remembered.argmax(-1), action)
