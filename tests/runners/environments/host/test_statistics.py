"""Wrappers that normalise or clip, around an environment, a vector or its members."""

import collections
import copy
import functools
import logging
import multiprocessing
import threading

import gin
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from agents import InputError, load_policy
from runners.environments import checks
from runners.environments.factories import EnvironmentBuilder
from runners.evaluate import evaluate
from runners.record import record
from runners.train import load_run, train
from tests import support
from tests.runners import disturbances
from tests.runners.environments import toys
from tests.runners.environments.compiled.test_compiled import OneFlag
from tests.runners.environments.toys import Toy


def noisy():
    """An episode has seven steps, and pays 70 more than 10 times its actions' sum."""
    return Toy(
        length=7,
        observe=lambda toy: 1000 + toy.np_random.random(4, np.float32),
        reward=lambda toy: 10.0 + 10 * toy.actions[-1],
        info=lambda toy: {"pay": 70 + 10.0 * sum(toy.actions[-7:])},
    )


def around(wrapper, make=noisy, **keywords):
    return lambda: wrapper(make(), **keywords)


def sync(*members, mode=AutoresetMode.NEXT_STEP):
    return lambda: SyncVectorEnv(members, autoreset_mode=mode)


class Subclass(wrappers.NormalizeObservation):
    pass


class Centred(gymnasium.ObservationWrapper):
    """A user's own running mean, under names that give nothing away."""

    total = seen = 0

    def observation(self, observation):
        self.total, self.seen = self.total + observation, self.seen + 1
        return observation - self.total / self.seen


class Drifting(gymnasium.Wrapper):
    """No reset moves its level, so first observations repeat."""

    def __init__(self, env):
        super().__init__(env)
        self.level = np.zeros(4, np.float32)

    def step(self, action):
        observation, *rest = super().step(action)
        self.level += 0.01 * (observation - self.level)
        return observation - self.level, *rest


class CentredVector(gymnasium.vector.VectorObservationWrapper):
    level = 0

    def observations(self, observations):
        self.level = 0.9 * self.level + 0.1 * observations.mean(0)
        return observations - self.level


SHARED = wrappers.utils.RunningMeanStd(shape=(4,))


class SharingCentred(gymnasium.ObservationWrapper):
    def observation(self, observation):
        SHARED.update(observation[None])
        return observation - SHARED.mean


class NoisyLocked(Centred):
    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()

    def observation(self, observation):
        with self.lock:
            return super().observation(observation) + np.random.randn(4)


class WarmingUp(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.moments = wrappers.utils.RunningMeanStd(shape=(4,))

    def observation(self, observation):
        self.moments.update(observation[None])
        return observation - self.moments.mean * (self.moments.count > 1_000)


class CentredInside(Toy):
    def __init__(self):
        super().__init__(observe=CentredInside.centred)
        self.mean, self.count = np.zeros(4), 0

    def centred(self):
        self.count += 1
        self.mean += ((seen := self.np_random.random(4)) - self.mean) / self.count
        return seen - self.mean


def in_a_closure():
    peak, env = np.ones(4, np.float32), noisy()
    return wrappers.TransformObservation(
        env, lambda x: x / np.maximum(peak, abs(x), out=peak), None
    )


class VecNormalize:
    """Has the interface of Stable-Baselines3's."""

    observation_space, action_space = toys.VECTOR, toys.TWO_ACTIONS

    def __init__(self):
        self.obs_rms, self.training = wrappers.utils.RunningMeanStd(), True

    def reset(self):
        return np.zeros((1, 4))

    def step(self, actions):
        raise NotImplementedError


def holding_vec_normalize():
    toy = Toy()
    toy.venv = VecNormalize()
    return toy


NORMALISED = around(wrappers.NormalizeObservation)


@pytest.mark.parametrize(
    ("factory", "name"),
    [
        (NORMALISED, "NormalizeObservation"),
        (around(wrappers.FlattenObservation, around(Subclass)), "Subclass"),
        (around(Centred), "Centred"),
        (around(Drifting), "Drifting"),
        (around(SharingCentred), "SharingCentred"),
        (around(NoisyLocked), "NoisyLocked"),
        (around(WarmingUp), "WarmingUp"),
        (sync(CentredInside), "CentredInside"),
        (in_a_closure, "TransformObservation"),
        (sync(noisy, around(Centred)), "Centred"),
        (around(wrappers.vector.NormalizeObservation, sync(noisy)), "NormalizeObservation"),
        (around(CentredVector, sync(noisy, noisy)), "CentredVector"),
        (lambda: AsyncVectorEnv([NORMALISED]), "NormalizeObservation"),
        (VecNormalize, "VecNormalize"),
        (holding_vec_normalize, "VecNormalize"),
    ],
)
def test_statistics_of_the_observations_are_refused(tmp_path, factory, name):
    with pytest.raises(InputError, match=f"{name} changes .* normalize_observations"):
        toys.train(tmp_path / "run", factory)
    assert not (tmp_path / "run").exists()


def test_they_are_refused_in_workers_in_evaluation_alone_and_by_the_check(tmp_path):
    in_turn = iter([noisy, NORMALISED])
    for attempt in (
        lambda: toys.build(tmp_path, NORMALISED, "Runner.worker_processes = True"),
        lambda: toys.build(tmp_path, lambda: next(in_turn)()),
        lambda: checks.check(NORMALISED, 9),
    ):
        with pytest.raises(InputError, match="normalize_observations"):
            attempt()


def test_a_wrapper_in_gymnaxs_style_with_running_moments_is_refused(tmp_path):
    class Normalised(OneFlag):
        def reset(self, key, params):
            observation, state = super().reset(key, params)
            return observation, {"mean": observation, "var": 1.0, "count": 0, "env_state": state}

    with pytest.raises(InputError, match="state of Normalised has a running mean"):
        toys.build(tmp_path, Normalised)


class Blurred(gymnasium.ObservationWrapper):
    def __init__(self, env, generator=np.random):
        super().__init__(env)
        self.generator = generator

    def observation(self, observation):
        self.noise = self.generator.normal(size=4).astype(np.float32)
        return observation + self.noise


class Harder(gymnasium.Wrapper):
    """Changes with the number of episodes, whatever they have shown."""

    def reset(self, **keywords):
        self.offset = getattr(self, "offset", 0.0) + 0.5
        observation, info = super().reset(**keywords)
        return observation + self.offset, info


class Differences(gymnasium.ObservationWrapper):
    before = 0

    def observation(self, observation):
        change, self.before = observation - self.before, observation
        return change


class Trailing(gymnasium.ObservationWrapper):
    """No reset clears its last eight observations."""

    def __init__(self, env):
        super().__init__(env)
        self.latest = collections.deque(maxlen=8)

    def observation(self, observation):
        self.latest.append(observation)
        return np.mean(self.latest, 0)


class Choosy(gymnasium.Wrapper):
    """It would reset a stand-in for ever."""

    def __init__(self, env):
        super().__init__(env)
        self.least = 1000.0

    def reset(self, **keywords):
        while (result := super().reset(**keywords))[0].min() < self.least:
            pass
        return result

    def step(self, action):
        return super().step(action)


def frozen():
    env = NORMALISED()
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    "factory",
    [
        frozen,
        around(Blurred),
        lambda: Blurred(noisy(), np.random.default_rng()),
        around(Harder),
        around(Differences),
        around(Trailing),
        around(Choosy),
    ],
)
def test_other_state_is_not_refused_and_the_environment_takes_no_step(tmp_path, factory):
    made = []
    toys.build(tmp_path, toys.keeping(made, factory))
    assert [env.unwrapped.actions for env in made] == [[], []]


class OwnScale(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.recent = collections.deque([1.0], 50)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.recent.append(abs(reward))
        return observation, reward / sum(self.recent), *rest


SCALED, CLIPPED = around(wrappers.NormalizeReward), around(wrappers.ClipReward, max_reward=1)
THREE = "Runner.num_envs = 3"
AIDED = {
    "scaled": SCALED,
    "clipped": CLIPPED,
    "own": around(OwnScale),
    "several": around(
        wrappers.TransformReward, around(wrappers.NormalizeReward, CLIPPED), func=abs
    ),
    "members": sync(SCALED, noisy, CLIPPED),
    "members, same step": sync(SCALED, SCALED, CLIPPED, mode=AutoresetMode.SAME_STEP),
    "vector": around(wrappers.vector.NormalizeReward, sync(noisy, CLIPPED, noisy)),
    "clipped vector": around(wrappers.vector.ClipReward, sync(noisy, noisy, noisy), max_reward=1),
    "processes": lambda: AsyncVectorEnv([SCALED]),
    "workers": SCALED,
}


@pytest.mark.parametrize("name", AIDED)
def test_returns_come_from_beneath_aids_whose_statistics_resume(tmp_path, capsys, name):
    own = [THREE] if name not in ("processes", "workers") else []
    own += ["Runner.worker_processes = True"] * (name == "workers")
    run = functools.partial(toys.train, evaluates=name not in ("processes", "workers"))
    whole = run(tmp_path / "whole", AIDED[name], *own)
    run(tmp_path / "parts", AIDED[name], *own, "Runner.num_iterations = 1")
    resumed = run(tmp_path / "parts", AIDED[name], *own)

    for line in support.read_log(tmp_path / "whole"):
        assert line["train_return"] == line["train_pay"] >= 70
        assert line["eval_return"] == line.get("eval_pay")
        assert not any("levodopa" in key for key in line)
    learnt_from = np.array(whole.driver.state.buffer_state.steps.data.reward)
    assert 0 < np.median(learnt_from[learnt_from > 0]) < 10
    assert disturbances.outcome(resumed) == disturbances.outcome(whole)
    assert "did not repeat" not in capsys.readouterr().err


def test_a_wrapper_that_repeats_actions_outside_an_aid_loses_no_reward(tmp_path):
    toys.train(tmp_path, around(wrappers.MaxAndSkipObservation, CLIPPED, skip=3), evaluates=False)
    (*_, line) = support.read_log(tmp_path)
    assert line["train_length"] == 3 and line["train_return"] == line["train_pay"]


def test_any_other_change_of_the_rewards_is_part_of_the_task(tmp_path):
    toys.train(tmp_path, around(wrappers.TransformReward, func=lambda _: 2), evaluates=False)
    assert support.read_log(tmp_path)[-1]["train_return"] == 14


def test_statistics_of_rewards_that_would_be_lost_are_refused(tmp_path):
    def hidden():
        peak = np.ones(())
        return wrappers.TransformReward(noisy(), lambda r: r / np.maximum(peak, abs(r), out=peak))

    with pytest.raises(InputError, match="no checkpoint can hold"):
        toys.build(tmp_path, hidden)
    with pytest.raises(InputError, match="read rewards that NormalizeReward scales"):
        train("r2d2", SCALED, steps=8, base_dir=tmp_path, previous_reward=True)


def test_a_stored_run_behind_such_a_wrapper_opens_but_does_not_go_on(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("runners.environments.host.statistics.declared", lambda _: [])
        earlier_release.setattr("runners.environments.host.inspection._repeats", lambda _: True)
        toys.train(tmp_path, NORMALISED, evaluates=False)

    run = load_run(tmp_path, environment=NORMALISED)
    assert run.sample(4).reward.min() >= 10
    with pytest.raises(InputError, match="normalize_observations"):
        run.train(8)


def played(factory, steps=7, count=1):
    """Returns the episodes of some steps with action 0, through a run's adapter."""
    builder = EnvironmentBuilder(factory)
    spec = builder.spec_of(first := builder.open())
    count = builder.count_for(first, count)
    environments = builder.host_environments(first, count, None, spec[:2])
    first, actions = environments.start([0]), np.zeros(count, int)
    return [own for _ in range(steps) for own in support.step(environments, first, actions)]


RETURNS = []


@gin.configurable
class Diary(gymnasium.Wrapper):
    returns = RETURNS

    def __init__(self, env, folder):
        super().__init__(env)
        self.folder, self.name, self.total = folder, str(folder / "opened"), 0.0
        self.logger = logging.getLogger("diary")
        self.received, self.pipe = multiprocessing.Pipe()

    def step(self, action):
        observation, reward, has_ended, *rest = super().step(action)
        self.total += reward
        if has_ended:
            with open(self.name, "a") as file:
                print(self.total, file=file)
            (self.folder / f"path {self.total}").touch()
            np.save(f"{self.name} {self.total}", self.total)
            print("return", self.total)
            self.logger.warning("%s", self.total)
            self.pipe.send(self.total)
            RETURNS.append(self.total)
            self.returns.append(self.total)
        return observation, reward, has_ended, *rest


class ScalingDiary(Diary):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward / self.total, *rest


@pytest.mark.parametrize("wrapper", [Diary, ScalingDiary])
def test_trying_a_wrapper_leaves_no_trace(tmp_path, capsys, caplog, wrapper):
    RETURNS.clear()
    diary = wrapper(noisy(), tmp_path)
    (episode,) = played(lambda: diary)

    assert episode.total_reward == 70
    assert (tmp_path / "opened").read_text() == "70.0\n"
    assert {path.name for path in tmp_path.iterdir()} == {"opened", "opened 70.0.npy", "path 70.0"}
    assert (capsys.readouterr().out, caplog.messages) == ("return 70.0\n", ["70.0"])
    assert RETURNS == [70, 70] and diary.received.recv() == 70


def test_a_scaling_wrapper_may_read_the_info_and_its_environments_numbers():
    class Reading(OwnScale):
        def step(self, action):
            observation, reward, *flags, info = super().step(action)
            return observation, reward + info["pay"] / self.unwrapped.length, *flags, info

    assert played(around(Reading))[0].total_reward == 70


def test_statistics_of_rewards_that_are_shared_or_held_inside_are_refused():
    class Sharing(gymnasium.RewardWrapper):
        peak = np.ones(())

        def reward(self, reward):
            return reward / np.maximum(self.peak, abs(reward), out=self.peak)

    def holding():
        toy = Toy()
        toy.inner = SCALED()
        return toy

    with pytest.raises(InputError, match="no checkpoint can hold"):
        played(around(Sharing))
    assert Sharing.peak == 1
    with pytest.raises(InputError, match="holds a NormalizeReward"):
        played(holding)


@pytest.mark.parametrize("factories", [(noisy, around(Centred)), (frozen, NORMALISED)])
def test_statistics_of_a_later_environment_are_refused(factories):
    in_turn = iter(factories)
    with pytest.raises(InputError, match="normalize_observations"):
        played(lambda: next(in_turn)(), count=2)


def test_stepping_a_copy_of_an_aided_environment_leaves_the_original_alone():
    class LookingAhead(gymnasium.Wrapper):
        def step(self, action):
            copy.deepcopy(self.env).step(action)
            return super().step(action)

    (episode,) = played(around(LookingAhead, CLIPPED))
    assert (episode.length, episode.total_reward) == (7, 70)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vectors_own_episode_statistics_are_right_or_left_out(mode):
    members = sync(Toy, lambda: Toy(length=3), mode=mode)
    episodes = played(around(wrappers.vector.RecordEpisodeStatistics, members), 12)

    logged = [own.info.get("episode/r") for own in episodes]
    is_right = mode is AutoresetMode.NEXT_STEP
    assert logged == [own.total_reward if is_right else None for own in episodes] != []


@gin.configurable
def aided(name="scaled"):
    return AIDED[name]()


def test_a_policy_is_recorded_with_true_rewards_and_never_without_its_wrapper(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    toys.train(tmp_path / "run", aided, evaluates=False)
    for name in ("scaled", "members", "vector"):
        bindings = [f"aided.name = '{name}'"]
        _, returns = record(tmp_path / "run", f"{name}-v0", 1, gin_bindings=bindings)
        assert returns[0] in range(70, 141, 10)

    policy = load_policy(tmp_path / "run")
    policy.origin["unsaved_wrappers"] = ["NormalizeObservation"]
    policy.save(tmp_path / "old")
    for play in (evaluate, functools.partial(record, dataset_id="old-v0")):
        with pytest.raises(InputError, match="NormalizeObservation, which this environment lacks"):
            play(tmp_path / "old")
