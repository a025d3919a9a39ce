"""Environments by name, with their arguments and wrappers."""

import sys

import gymnasium
import jax
import pytest

from agents import InputError
from runners import run_experiment
from runners.environments import factories
from runners.experiment import cameras


def create(name, *bindings, **arguments):
    given = {"environment_name": name, **arguments}
    own = [f"create_gym_environment.{key} = {value!r}" for key, value in given.items()]
    run_experiment.load_gin_configs([], [*own, *bindings])
    return run_experiment.create_gym_environment()


def test_arguments_a_version_and_a_time_limit_reach_gymnasium():
    env = create("Pendulum", version="v1", g=3.0, max_episode_steps=1e3)
    assert (env.spec.id, env.unwrapped.g) == ("Pendulum-v1", 3.0)
    assert factories.read_spec(env).time_limit == 1000


@pytest.mark.parametrize("backend", ["gymnasium", "gymnax"])
def test_a_time_limit_can_be_kept_or_removed(backend):
    limits = [
        factories.read_spec(
            create("CartPole-v1", backend=backend, max_episode_steps=limit)
        ).time_limit
        for limit in (None, -1)
    ]
    assert limits == [500, None]


def test_wrappers_apply_in_order_with_their_own_bindings():
    env = create(
        "FrozenLake-v1",
        "create_gym_environment.wrappers = [@FlattenObservation, @ReshapeObservation]",
        "ReshapeObservation.shape = (2, 8)",
    )
    assert env.reset(seed=0)[0].tolist() == [[1] + [0] * 7, [0] * 8]


def test_wrappers_apply_to_gymnax_too():
    from gymnax.wrappers import purerl

    env = run_experiment.create_gym_environment(
        "Breakout-MinAtar", backend="gymnax", wrappers=[purerl.FlattenObservationWrapper]
    )
    _, observation = jax.eval_shape(env.reset, jax.random.key(0))
    assert observation.shape == env.observation_space.shape == (400,)


def test_gymnax_takes_parameters_and_constructor_arguments():
    assert create("CartPole-v1", backend="gymnax", gravity=1.5).params.gravity == 1.5
    env = create(
        "Breakout-MinAtar", backend="gymnax", use_minimal_action_set=False, max_episode_steps=7
    )
    assert (env.action_space.n, env.spec.time_limit) == (6, 7)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Cartpole-v1", {}, "Did you mean 'CartPole-v1'"),
        ("Cart Pole", {"version": "v1"}, "Did you mean 'CartPole-v1'"),
        ("Breakout-MinAtar", {}, "backend = 'gymnax'"),
        ("no_such_module:Env-v0", {}, "no module 'no_such_module'"),
        ("FrozenLake-v1", {"is_slipery": False}, "Did you mean 'is_slippery'"),
        ("CartPole-v1", {"max_episode_steps": 0}, "max_episode_steps must be a whole number of 1"),
        ("CartPole-v1", {"backend": "gymnax", "gravty": 1}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"backend": "gymnax", "render_mode": "human"}, "no such argument"),
        ("Breakout-Minatar", {"backend": "gymnax"}, "Did you mean 'Breakout-MinAtar'"),
        ("LunarLander-v3", {"backend": "gymnax"}, "backend = 'gymnasium'"),
    ],
)
def test_a_wrong_name_or_argument_gets_its_cure(name, arguments, message):
    with pytest.raises(InputError, match=message):
        create(name, **arguments)


@pytest.mark.parametrize(
    ("module", "name", "arguments", "extra"),
    [
        ("Box2D", "LunarLander-v3", {}, "box2d"),
        ("mujoco", "Hopper-v5", {}, "mujoco"),
        ("ale_py", "ALE/Pong-v5", {}, "atari"),
        ("gymnax", "CartPole-v1", {"backend": "gymnax"}, "gymnax"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, module, name, arguments, extra):
    for loaded in [key for key in sys.modules if key.startswith(f"gymnasium.envs.{extra}")]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'pip install -c constraints.txt -e "\.\[{extra}\]"'):
        create(name, **arguments)


def test_an_exception_in_the_users_constructor_stays_its_own(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Broken-v0", lambda: 1 / 0)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(ZeroDivisionError):
        create("Broken-v0")


@pytest.mark.filterwarnings("ignore:.*Ant-v2 is out of date")
@pytest.mark.parametrize(
    ("name", "binding", "message"),
    [
        ("CartPole-v1", "wrappers = [@ClipAction]", "(?s)does not fit .*CartPole.*Box"),
        ("Ant-v2", "version = None", "retired Ant-v2"),
        ("MNISTBandit-bsuite", "backend = 'gymnax'", "downloads its data"),
    ],
)
def test_what_a_library_would_do_badly_is_refused_by_name(name, binding, message, monkeypatch):
    monkeypatch.setattr("gymnax.utils.load_mnist.urlretrieve", None)
    with pytest.raises(InputError, match=message):
        create(name, f"create_gym_environment.{binding}")


def test_the_tightest_time_limit_counts_and_so_does_ales_own():
    own = "create_gym_environment.wrappers = [@TimeLimit]", "TimeLimit.max_episode_steps = 900"
    assert factories.read_spec(create("CartPole-v1", *own)).time_limit == 500
    assert factories.read_spec(create("Pong-v4")).time_limit == 108_000


def test_a_game_from_a_users_factory_can_be_filmed():
    import pettingzoo

    env = factories.adapt(pettingzoo.make("aec", "classic/tictactoe-v3"))
    env.reset(seed=0)
    assert cameras.choose(env, None).shoot().shape[2] == 3
