"""Whatever convention an environment follows, it trains or is refused with the cure."""

import collections
import types

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text, Tuple

from agents import DQNAgent, InputError, load_policy
from runners import run_experiment
from runners.environments import checks
from runners.environments.host.adapter import HostEnvironment
from runners.evaluate import evaluate
from runners.experiment import cameras
from tests import support
from tests.runners.environments import toys
from tests.runners.environments.toys import Toy


class Redefining(Toy):
    """Assigns its spaces at every reset, as highway-env does. `spaces` takes the reset's number."""

    def __init__(self, spaces=lambda resets: (Box(-1, 1, (4,)), Discrete(2))):
        super().__init__(Box(-1, 1, (4,)))
        self.spaces, self.resets = spaces, 0

    def reset(self, **kwargs):
        self.observation_space, self.action_space = self.spaces(self.resets)
        self.resets += 1
        return super().reset(**kwargs)


def test_spaces_that_each_reset_assigns_anew_train_and_pass_the_check(tmp_path, capsys):
    toys.train(tmp_path, Redefining)
    assert support.read_log(tmp_path)[-1]["eval_return"] == 5
    assert checks.check(Redefining).warnings == [] and capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("later", "message"),
    [
        (
            (Box(-1, 1, (5,)), Discrete(2)),
            r"observation_space changed from Box.*\(4,\).* to .*\(5,",
        ),
        ((Box(-1, 1, (4,)), Discrete(3)), r"action_space changed from Discrete\(2\) to .*\(3\)"),
        ((Text(3), Discrete(2)), "observation_space changed"),
    ],
)
def test_a_space_that_really_changes_is_refused_by_name(later, message):
    env = Redefining(lambda resets: later if resets else (Box(-1, 1, (4,)), Discrete(2)))
    env.observe = lambda toy: toy.observation_space.sample()
    with pytest.raises(InputError, match=message):
        HostEnvironment(env, None).start([0])


def test_a_space_that_is_changed_in_place_is_refused():
    adapter = HostEnvironment(toy := Toy(action_space=Discrete(2), length=1), None)
    adapter.start([0])
    toy.action_space.n = 1
    with pytest.raises(InputError, match=r"action_space changed to Discrete\(1\)"):
        adapter.step(0)


def test_action_bounds_that_change_are_refused():
    adapter = HostEnvironment(Redefining(lambda n: (toys.VECTOR, Box(-1, 1 + n, (1,)))), None)
    with pytest.raises(InputError, match="scaled to fixed bounds"):
        adapter.start([0])


def test_copies_with_different_spaces_are_refused(tmp_path):
    made = iter([Toy(), Toy(Box(0, 1, (5,)))])
    with pytest.raises(InputError, match=r"environment's observation_space is Box.*\(5,\)"):
        toys.build(tmp_path, made.__next__, "Runner.num_envs = 2", evaluates=False)


class FourResults(Toy):
    def step(self, action):
        return np.zeros(4), 1.0, False, {}


class NoInfo(Toy):
    def reset(self, *, seed=None, options=None):
        return np.zeros(4)


class NoSeed(Toy):
    def reset(self):
        return np.zeros(4)


class NoStep(Toy):
    step = gymnasium.Env.step


class OldWrapper(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, done, info = self.env.step(action)
        return observation, reward, done, info


def made(cls):
    return gymnasium.make(EnvSpec("Own-v0", cls, max_episode_steps=9))


@pytest.mark.parametrize("cls", [FourResults, NoInfo, NoSeed, NoStep, lambda: OldWrapper(Toy())])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda cls: cls(),
        made,
        lambda cls: wrappers.TimeLimit(cls(), 9),
        lambda cls: wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(cls())),
    ],
    ids=["bare", "made", "limited", "flattened"],
)
def test_an_old_interface_is_refused_with_the_cure_whatever_wraps_it(cls, wrap, recwarn):
    with pytest.raises(InputError, match=r"seed=None|\(observation, (reward, terminated|info\))"):
        checks.check(lambda: wrap(cls))


class Bare:
    """Owes nothing to `gymnasium.Env`, has no `close`, and gives odd but valid values."""

    observation_space, action_space = toys.VECTOR, toys.TWO_ACTIONS

    def reset(self, seed=None):
        return [[0, 0, 0, 0], types.MappingProxyType({})]

    def step(self, action):
        return jnp.zeros(4), jnp.ones(()), 1, 0, collections.UserDict(won=jnp.ones(()))


def test_a_bare_object_trains(tmp_path):
    toys.train(tmp_path, Bare)
    assert support.read_log(tmp_path)[-1]["eval_won"] == 1


@pytest.mark.parametrize(
    ("entry_point", "message"),
    [
        (Bare, "must inherit from"),
        (lambda size: Toy(), "missing 1 required"),
        ("no_such_module:Env", "No module named 'no_such_module'"),
    ],
)
def test_a_registration_that_gymnasium_cannot_make_is_refused(
    tmp_path, monkeypatch, entry_point, message
):
    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", entry_point))
    with pytest.raises(InputError, match=message):
        toys.build(tmp_path, None, "create_gym_environment.environment_name = 'Own-v0'")


@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_an_error_in_the_users_own_code_keeps_its_traceback(method):
    def fail(*_, **__):
        raise TypeError("mine")

    with pytest.raises(TypeError, match="mine"):
        checks.check(lambda: made(type("Failing", (Toy,), {method: fail})))


def test_text_is_refused_by_its_key_with_a_cure_that_works(tmp_path, monkeypatch):
    def create():
        space = Dict(image=toys.VECTOR, mission=Text(9))
        return Toy(space, observe=lambda toy: {"image": np.zeros(4), "mission": "go"})

    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", create))
    name = "create_gym_environment.environment_name = 'Own-v0'"
    with pytest.raises(InputError, match=r"key 'mission'.*FilterObservation") as error:
        toys.build(tmp_path, None, name)

    cure = [line.strip() for line in error.value.message.splitlines()[1:]]
    assert list(toys.build(tmp_path, None, name, *cure).agent.observation_space) == ["image"]


def test_a_life_lost_in_a_dict_that_reset_clears_is_still_seen():
    class Sharing(Toy):
        def reset(self, **kwargs):
            self.shared = getattr(self, "shared", {})
            self.shared.clear()
            return super().reset(**kwargs)[0], self.shared

        def step(self, action):
            self.shared["life_lost"] = True
            return np.zeros(4), 0.0, False, True, self.shared

    adapter = HostEnvironment(Sharing(), None)
    adapter.start([0])
    assert adapter.step(0)[0].terminated


def test_a_snapshot_that_is_not_bytes_is_refused():
    toy = Toy()
    toy.snapshot, toy.restore = dict, print
    adapter = HostEnvironment(toy, None)
    adapter.start([0])
    with pytest.raises(InputError, match=r"snapshot\(\) must return bytes, not dict"):
        adapter.snapshot()


class Maskable(Toy):
    """Allows the actions 0 and 1 in turn, in the way that MaskablePPO asks for."""

    def action_masks(self):
        assert self.time < self.length
        return [self.time % 2 == 0, self.time % 2 == 1]


def test_the_mask_of_a_method_holds_in_training_evaluation_and_a_loaded_policy(tmp_path):
    opened = []
    factory = toys.keeping(opened, lambda: wrappers.TimeLimit(Maskable(length=4), 9))

    toys.train(tmp_path, factory)

    assert [env.unwrapped.actions for env in opened] == [[0, 1] * 48, [0, 1] * 8]
    assert load_policy(tmp_path).act(np.zeros(4), action_mask=[False, True]) == 1


BRANCHES = MultiDiscrete([2, 3])


@pytest.mark.parametrize("source", ["info", "method", "attribute"])
@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (BRANCHES, [True, False, False, True, True]),
        (BRANCHES, np.float32([1, 0, 0, 1, 1])),
        (BRANCHES, (np.int8([1, 0]), np.int8([0, 1, 1]))),
        (BRANCHES, [[1, 0], [0, 1, 1]]),
        (Discrete(5), jnp.array([[1, 0, 0, 1, 1]])),
        (Dict(z=Discrete(3), a=Discrete(2)), {"z": [0, 1, 1], "a": [1, 0]}),
        (Tuple([Box(0, 1), BRANCHES]), (None, ([1, 0], [0, 1, 1]))),
    ],
)
def test_a_mask_takes_every_form_from_every_source(space, mask, source):
    toy = Toy(action_space=space, info=lambda _: {"action_mask": mask} if source == "info" else {})
    if source != "info":
        toy.action_masks = (lambda: mask) if source == "method" else mask
    assert HostEnvironment(toy, None).start([0])["action_mask"].tolist() == [1, 0, 0, 1, 1]


def test_an_agent_built_without_the_methods_mask_trains_resumes_and_is_evaluated(
    tmp_path, monkeypatch, capsys
):
    def own_agent(env):
        return DQNAgent(observation_space=env.observation_space, action_space=env.action_space)

    monkeypatch.setitem(gymnasium.registry, "Own-v0", EnvSpec("Own-v0", lambda: Maskable()))
    bindings = [*toys.TINY_AGENT, "create_gym_environment.environment_name = 'Own-v0'"]
    run_experiment.load_gin_configs([], bindings)
    run_experiment.Runner(tmp_path, own_agent).run_experiment()
    support.train(tmp_path, *bindings, "Runner.num_iterations = 3")

    assert capsys.readouterr().err.count("built without the mask of action_masks()") == 2
    assert len(support.read_log(tmp_path)) == 3
    assert evaluate(tmp_path, episodes=1)["returns"] == [5]


GREY = np.full((4, 6), 0.2)


@pytest.mark.parametrize(
    "drawn",
    [
        np.dstack([GREY] * 3),
        np.dstack([GREY] * 4).astype(np.float32),
        np.dstack([GREY] * 3) * 255,
        np.stack([np.full((6, 9), 0.2)] * 3),
        np.full((5, 6), 51, np.uint8),
        np.dstack([np.full((5, 6), 0.2)]),
    ],
)
def test_any_form_of_picture_can_be_filmed(drawn):
    toy = Toy()
    toy.metadata, toy.render = {"render_modes": ["rgb_array"]}, lambda: drawn
    picture = cameras.choose(toy, None).shoot()
    assert (picture.dtype, picture.shape[-1], set(picture.flat)) == (np.uint8, 3, {51})
