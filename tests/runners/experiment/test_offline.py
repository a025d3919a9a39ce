import json
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from agents import InputError, load_policy
from benchmarks.imitation import record_script
from runners.formats import datasets, minari_files
from runners.hooks import Hook
from runners.record import record
from runners.report import table
from runners.support import machine
from runners.sweep import sweep
from runners.sweeps import jobs
from runners.train import load_run, train
from tests import support
from tests.runners.sweeps.planning import Planned

SMALL = ("MLP.hidden_sizes = (8,)", "ReplayBuffer.batch_size = 8")
OFFLINE = (
    *SMALL,
    "create_runner.schedule = 'offline'",
    "OfflineRunner.dataset = 'swing/a-v0'",
    "create_agent.agent_name = 'iql'",
    "Runner.num_iterations = 2",
    "Runner.training_steps = 10",
    "Runner.evaluation_episodes = 1",
)
PENDULUM = "create_gym_environment.environment_name = 'Pendulum-v1'"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    env = gymnasium.make("Pendulum-v1", max_episode_steps=6)
    record_script("swing/a-v0", env, lambda seen: 2 * seen[:1], episodes=3)
    return tmp_path / "datasets"


def edit(root, change=None, **metadata):
    data = root / "swing/a-v0/data"
    with h5py.File(data / "main_data.hdf5", "a") as file:
        change and change(file["episode_1"])
    (data / "metadata.json").write_text(
        json.dumps(json.loads((data / "metadata.json").read_text()) | metadata)
    )


def test_without_an_environment_it_opens_none_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr(gymnasium, "make", None)
    bindings = *OFFLINE, "IQLAgent.replay_scheme = 'prioritized'", "IQLAgent.update_horizon = 2"
    whole = support.train(tmp_path / "whole", *bindings)
    support.train(tmp_path / "parts", *bindings, "Runner.num_iterations = 1")
    resumed = support.train(
        tmp_path / "parts", "Runner.num_iterations = 2", files=[tmp_path / "parts/config.gin"]
    )

    assert support.trees_equal(resumed.driver.states(), whole.driver.states())
    lines = support.read_log(tmp_path / "whole")
    assert lines == support.read_log(tmp_path / "parts")
    assert [(line["env_steps"], line["updates"]) for line in lines] == [(0, 10), (0, 20)]
    assert not list((tmp_path / "whole/checkpoints/replay").iterdir())
    assert (whole.driver.state.buffer_state.priorities.levels[0] > 0).sum() == 18
    assert load_policy(tmp_path / "whole").agent.action_space == Box(-2, 2, (1,))


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
def test_the_manuals_arrays_are_learnt_from(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(support.blocks("docs/offline.md", "python")[0], names := {"__name__": "__main__"})

    logged = np.concatenate([episode.rewards for episode in names["episodes"]])
    assert np.isin(names["run"].sample(32).reward, logged.astype(np.float32)).all()
    assert names["run"].metrics[-1]["updates"] == 100 and "updates/s" in capsys.readouterr().out


def test_cloning_refuses_keys_for_a_critic_and_leaves_out_idle_settings(tmp_path, capsys):
    cloning = *OFFLINE, "create_agent.agent_name = 'bc'", "Runner.num_iterations = 1"
    with pytest.raises(InputError, match="BCAgent has no critic"):
        support.train(tmp_path / "refused", *cloning, "BCAgent.critic_only = ['secret']")
    support.train(tmp_path / "run", *cloning, "BCAgent.tau = 0.25")
    assert "BCAgent has no use for tau" in capsys.readouterr().err


def test_a_changed_dataset_is_refused_and_a_moved_one_is_not(tmp_path, root):
    support.train(tmp_path / "run", *OFFLINE, "Runner.num_iterations = 1")
    moved = shutil.copytree(root / "swing/a-v0", tmp_path / "moved")
    edit(root, lambda episode: episode["rewards"].__setitem__(2, 1.0))
    with pytest.raises(InputError, match="the dataset's checksum from"):
        support.train(tmp_path / "run", *OFFLINE)
    support.train(tmp_path / "run", *OFFLINE, f"OfflineRunner.dataset = {str(moved)!r}")
    assert len(support.read_log(tmp_path / "run")) == 2


def test_python_evaluates_scores_and_goes_on_offline_and_then_online(tmp_path, root, capsys):
    edit(root, ref_min_score=-200.0, ref_max_score=0.0)
    seen = []

    class Watch(Hook):
        def on_iteration(self, run):
            seen.append((run.env_steps, run.sample(4).action.shape))

    settings = {"training_steps": 10, "evaluation_episodes": 1, "max_steps_per_episode": 5}
    settings |= {"base_dir": tmp_path / "run", "gin_bindings": SMALL, "hooks": [Watch()]}
    run = train("td3_bc", "Pendulum-v1", dataset="swing/a-v0", steps=10, **settings).train(10)
    last = run.metrics[-1]
    assert (run.env_steps, last["updates"], seen) == (0, 20, [(0, (4, 1))] * 2)
    assert last["normalized_score"] == pytest.approx(100 * (last["eval_return"] + 200) / 200)
    assert "on Pendulum-v1: seed 0, 20 updates" in repr(load_run(run.base_dir))
    assert run.plot().axes[0].lines[0].get_xdata().tolist() == [10, 20]
    assert run.evaluate(episodes=1)["lengths"] == [5]
    points = [row for row in table(run.base_dir, "curves") if row["metric"] == "return"]
    found = [(row["task"], row["x"]) for row in points if row["axis"] == "updates"]
    assert found == [("Pendulum-v1", 10), ("Pendulum-v1", 20)]

    # Actions are in [-1, 1], a time limit is no termination, and the statistics are the dataset's.
    batch, episodes = run.sample(256), minari_files.read(root / "swing/a-v0/data", "").episodes
    np.testing.assert_allclose(batch.action[:, 0], batch.observation[:, 0], atol=1e-6)
    assert len(np.unique(batch.reward)) == 18 and batch.discount.all()
    observations = np.vstack([episode.observations for episode in episodes])
    moments = run.policy.params["statistics"]["observations"]
    np.testing.assert_allclose(moments["variance"], observations.var(0), rtol=1e-5)

    online = support.train(
        tmp_path / "online",
        *(*SMALL, PENDULUM, "create_runner.schedule = 'continuous_train'"),
        *("Runner.num_iterations = 1", "Runner.training_steps = 4", "Adam.learning_rate = 0.0"),
        f"Runner.initial_policy = {str(run.base_dir)!r}",
        *("Demonstrations.source = 'swing/a-v0'", "Demonstrations.prefill_replay = True"),
        "ReplayBuffer.replay_capacity = 200",
        files=["configs/offline/td3_bc_pendulum.gin"],
    ).driver
    assert support.trees_equal(online.agent_state.params["critic"], run.policy.params["critic"])
    assert online.state.buffer_state.size.sum() == 18 + 4
    assert support.read_log(tmp_path / "online")[0]["updates"] == 4


def test_a_sweep_vmaps_its_runs_over_one_copy_of_the_data(tmp_path, monkeypatch):
    reads, read = [], datasets._read
    monkeypatch.setattr(datasets, "_read", lambda *own: reads.append(1) or read(*own))
    checked = Planned(tmp_path / "sweep", OFFLINE, ["IQLAgent.expectile=[0.5, 0.9]"])
    (job,), _ = checked.jobs([], workers=1, memory=1e9), reads.clear()
    job.log.parent.mkdir(parents=True)
    assert not jobs.run_job(job) and len(job.runs) == 4 and len(reads) <= 1
    first, *_, last = (tmp_path / "sweep" / run.name for run in job.runs)
    support.train(tmp_path / "alone", files=[last / "config.gin"])
    losses = [support.read_log(run)[-1]["value_loss"] for run in (first, last, tmp_path / "alone")]
    assert losses[0] != pytest.approx(losses[1]) and losses[1] == pytest.approx(losses[2], rel=1e-4)


class Pictures(gymnasium.Env):
    observation_space = Dict(
        picture=Box(0, 255, (32, 32, 3), np.uint8), time=Box(0, 9, (1,), float)
    )
    action_space = Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, action == 6 and self.time == 2, self.time == 3, {}

    def observe(self):
        return {
            "picture": np.full((32, 32, 3), 50 * self.time, np.uint8),
            "time": np.array([self.time], float),
        }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_datasets_from_minaris_own_collector(tmp_path):
    for action in (5, 6):
        env = minari.DataCollector(Pictures())
        env.reset()
        while not any(env.step(action)[2:4]):
            pass
        env.create_dataset(f"pictures/only{action}-v0")
    own = {
        "stack_size": 2,
        "update_horizon": 2,
        "recurrent": "gru",
        "sequence_length": 2,
        "gamma": 0.5,
    }
    ids, small = ["pictures/only5-v0", "pictures/only6-v0"], [*SMALL, "SmallCNN.features_dim = 2"]
    run = train(
        "dqn",
        dataset=ids,
        steps=2,
        base_dir=tmp_path / "run",
        gin_bindings=small,
        cql_weight=1.0,
        **own,
    )

    batch = run.sample(128)
    found = {
        (*map(int, (*batch.observation["time"][i, 0], batch.action[i])), float(batch.discount[i]))
        for i in range(128)
    }
    # Each is the stack of times, the action and the discount.
    assert found == {(0, 0, 0, 0.25), (0, 1, 0, 0.25), (1, 2, 0, 0.5), (0, 0, 1, 0), (0, 1, 1, 0)}
    np.testing.assert_allclose(
        batch.observation["picture"][:, 0, 0, 0], 50 * batch.observation["time"][:, 0], atol=2
    )
    assert run.metrics[-1]["cql_loss"] > 0


def put(name, index, value):
    return lambda episode: episode[name].__setitem__(index, value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("observations", (2, 0), np.nan), "Episode 1: An observation in swing/a-v0 .* NaN"),
        (put("rewards", 2, np.inf), "Episode 1: swing/a-v0 holds a reward that is NaN or infinite"),
        (put("actions", 2, 2.5), "Episode 1 of swing/a-v0 has 1 values of actions outside"),
        (put("terminations", 2, True), "Episode 1 of swing/a-v0 terminates before its last step"),
        (lambda episode: episode["observations"].resize(6, 0), "Episode 1 .* 6 observations for 6"),
    ],
)
def test_a_bad_episode_is_named_before_anything_is_written(change, message, root, tmp_path):
    edit(root, change)
    with pytest.raises(InputError, match=message):
        support.train(tmp_path / "run", *OFFLINE)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["OfflineRunner.dataset = ()"], "No dataset is chosen"),
        (["OfflineRunner.dataset = 'swing/b-v0'"], "Did you mean 'swing/a-v0'"),
        ([f"OfflineRunner.dataset = {__file__!r}"], "exists, but is not the folder of a Minari"),
        (["create_agent.agent_name = 'ppo'"], "PPOAgent has no replay"),
        (["create_agent.reward_signals = [@RND()]"], "need an environment"),
        (
            ["create_gym_environment.environment_name = 'MountainCarContinuous-v0'"],
            r"shape \(3,\), but the environment's has shape \(2,\)",
        ),
        (
            [
                PENDULUM,
                "create_gym_environment.wrappers = [@RescaleAction]",
                "RescaleAction.min_action = -1",
                "RescaleAction.max_action = 1",
            ],
            "the same bounds",
        ),
        (["IQLAgent.recurrent = 'gru'", "IQLAgent.burn_in = 9"], "fewer than one sequence"),
    ],
)
def test_mistakes(bindings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path / "run", *OFFLINE, *bindings)


def test_more_data_than_memory_is_refused_before_it_is_read(root, tmp_path, monkeypatch):
    edit(root, total_steps=200_000_000)
    monkeypatch.setattr(machine, "available", lambda: 4e9)
    with pytest.raises(InputError, match=r"200,000,000 steps .* take 5.00 GB.* 4.00 GB of memory"):
        support.build(tmp_path / "run", *OFFLINE)


def test_return_range_sets_the_scale_of_the_rewards(root, tmp_path):
    returns = [e.rewards.sum() for e in minari_files.read(root / "swing/a-v0/data", "").episodes]
    agent = support.build(tmp_path, *OFFLINE, "OfflineRunner.return_range = 10").agent
    assert agent.reward_scale == pytest.approx(10 / np.ptp(returns))


def test_recording_can_add_noise_and_random_actions(root, tmp_path):
    support.train(tmp_path / "run", *OFFLINE, PENDULUM, "Runner.max_steps_per_episode = 100")
    policy = load_policy(tmp_path / "run")

    def changes(name, **options):
        folder, _ = record(tmp_path / "run", f"swing/{name}-v0", episodes=1, **options)
        (episode,) = minari_files.read(folder / "data", name).episodes
        assert np.abs(episode.actions).max() <= 2
        return episode.actions - policy.act(episode.observations[:-1])

    assert 0.01 < changes("noisy", noise=0.01).std() < 0.025
    assert 0.15 < (np.abs(changes("mixed", epsilon=0.3)) > 1e-4).mean() < 0.45


def test_a_hook_can_sample_relabelled_steps_of_a_dataset_on_two_devices(tmp_path):
    own = {"environment_options": {"bits": 3}, "num_iterations": 1, "gin_bindings": SMALL}
    first = train("dqn", "BitFlip-v0", steps=8, base_dir=tmp_path / "first", **own)
    record(first.base_dir, "bits/a-v0", episodes=8)
    sizes = []

    class Samples(Hook):
        def on_iteration(self, run):
            sizes.extend(len(run.sample(size).reward) for size in (3, 8))

    own = {"num_devices": 2, "gin_bindings": [*SMALL, "ReplayBuffer.hindsight = @Hindsight()"]}
    own |= {"dataset": "bits/a-v0", "environment_options": {"bits": 3}, "hooks": [Samples()]}
    run = train("dqn", "BitFlip-v0", steps=2, num_iterations=1, base_dir=tmp_path / "run", **own)
    assert sizes == [3, 8] and len(run.sample(5).reward) == 5


def test_a_sweep_cannot_vary_what_only_collecting_steps_would_use(tmp_path):
    def vary(axis):
        own = *OFFLINE, "create_agent.agent_name = 'td3_bc'"
        sweep([], own, tmp_path / "sweep", grid=[axis], dry_run=True)

    vary("TD3BCAgent.gamma = [0.9, 0.99]")
    with pytest.raises(InputError, match="no effect"):
        vary("ReplayBuffer.replay_capacity = [100, 200]")


def test_a_minari_object_gives_exactly_its_episodes_and_the_run_goes_on_without_it(root, tmp_path):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=3)
    record_script("swing/b-v0", env, lambda seen: 2 * seen[:1], episodes=5)
    whole = minari.load_dataset("swing/b-v0")
    chosen = whole.filter_episodes(lambda episode: episode.id != 2)
    own = {"gin_bindings": SMALL, "training_steps": 2, "base_dir": tmp_path / "run"}
    train("bc", dataset=chosen, steps=2, **own)

    run = load_run(tmp_path / "run").train(2)
    assert run.settings["dataset"] == ["swing/b-v0[0:2,3:5]"] and run.metrics[-1]["updates"] == 4
    wanted = {reward for episode in chosen for reward in np.float32(episode.rewards)}
    assert set(run.sample(256).reward) == wanted and len(wanted) == 12
    with pytest.raises(InputError, match="checksum"):
        train("bc", dataset=whole, steps=6, **own)

    moved = minari.MinariDataset(
        shutil.copytree(root / "swing/b-v0", tmp_path / "b") / "data", np.array([4, 1])
    )
    assert minari_files.as_sources([whole, moved]) == ["swing/b-v0", f"{tmp_path}/b/data[1,4]"]
    with pytest.raises(InputError, match="has no episodes"):
        train("bc", dataset=whole.filter_episodes(lambda episode: False), steps=2)


@pytest.mark.parametrize("episodes", ["[3]", "[1:99999999999]", "[2:1]", "[]", "[1:2:3]"])
def test_episodes_that_a_dataset_lacks_are_refused(episodes):
    with pytest.raises(InputError, match="swing/a-v0 has the episodes 0:3"):
        datasets.open_readers([f"swing/a-v0{episodes}"])
