"""Wrappers that normalise or clip, around an environment, a vector or its members."""

import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from agents import InputError
from runners.environments import checks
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
