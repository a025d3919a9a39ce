"""A run's files stand alone, agree with each other, and hold no credential."""

import functools

import gin
import numpy as np
import pytest

import agents
from agents import Adam, InputError, LinearSchedule, load_policy
from agents.agent import AGENTS
from agents.policy.policy import params_template
from runners.evaluate import evaluate
from runners.hooks import Hook, MLflow
from runners.sweep import sweep
from runners.train import load_run
from tests import support
from tests.runners.disturbances import contents
from tests.runners.run_spec.parts import PAY, RECORD_ONLY, Pay, cells, dqn
from tests.support import TINY_DQN

GYM = "create_gym_environment"


def repeated(folder):
    return support.build(folder.with_name("again"), files=[folder / "config.gin"]).spec


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimizer": Adam(learning_rate=LinearSchedule(start=0.1, steps=99)), "seed": np.int64(3)},
        {"environment_options": {"pay": 2.5}, "gin_bindings": ["RainbowAgent.vmax = 3"]},
        {"evaluation_episodes": 0, "task_name": "Shop"},
    ],
)
def test_the_config_of_a_run_from_python_gives_its_spec(settings, tmp_path):
    run = dqn(tmp_path / "run", "Pay-v0", **settings)
    assert repeated(run.base_dir) == load_run(run.base_dir).spec


def test_a_spec_names_what_gin_cannot_express(tmp_path):
    run = dqn(tmp_path, Pay, callbacks=[len])
    left_out = load_run(tmp_path, Pay).spec.config.left_out
    assert left_out == {"Runner.create_environment_fn": "Pay", "Runner.callbacks": "[len]"}
    assert all(key in (run.base_dir / "config.gin").read_text() for key in left_out)


def test_a_config_holds_the_value_of_a_constant(tmp_path):
    gin.constant("own_script.DISCOUNT", np.float32(0.5))
    gin.constant("own_script.SIZES", [8])
    own = "DQNAgent.gamma = %own_script.DISCOUNT", "MLP.hidden_sizes = %SIZES"
    support.train(tmp_path / "run", *TINY_DQN, RECORD_ONLY, *own)
    text = (tmp_path / "run/config.gin").read_text()
    assert "%" not in text and "DQNAgent.gamma = 0.5\n" in text


def test_a_constant_that_gin_cannot_write_is_named_and_compared(tmp_path):
    gin.constant("own_script.LAYOUT", layout := np.zeros(2))
    own = *TINY_DQN, PAY, f"{GYM}.url = %own_script.LAYOUT"
    support.train(tmp_path / "first", *own)
    assert "cannot express it: %own_script.LAYOUT" in (tmp_path / "first/config.gin").read_text()
    layout[0] = 1
    with pytest.raises(InputError, match=r"LAYOUT from \[0.0, 0.0\] to \[1.0, 0.0\]"):
        support.train(tmp_path / "first", *own, "Runner.num_iterations = 3")
    support.train(tmp_path / "second", *own, RECORD_ONLY)
    assert len({task for task, _ in cells(tmp_path)}) == 2


SECRET = "hunter2"


class Listener(Hook):
    """Hears what a tracker is sent."""

    def on_end(self, run):
        self.heard = repr(run.settings), run.evaluate(1)["returns"]


def leaks(folder):
    return [path.name for path, data in contents(folder).items() if SECRET.encode() in data]


@pytest.mark.parametrize(
    "bindings",
    [
        [f"{GYM}.api_key = '{SECRET}'"],
        [f"{GYM}.api_key = %K", f"K = '{SECRET}'"],
        [f"{GYM}.url = {{'refreshToken': '{SECRET}', 'dbpassword': '{SECRET}'}}"],
        [f"{GYM}.url = %TOKEN", f"TOKEN = '{SECRET}'"],
        [f"eval/{GYM}.url = 'https://me:{SECRET}@localhost/a'"],
        [f"{GYM}.url = ['ws://localhost/a?level=2&access_token={SECRET}']"],
        [f"{GYM}.url = {{'headers': {{'X-API-Key': '{SECRET}'}}}}"],
    ],
)
def test_a_credential_reaches_no_file_and_may_change(bindings, tmp_path):
    support.train(tmp_path, *TINY_DQN, PAY, *bindings)
    assert leaks(tmp_path) == []
    other = [binding.replace(SECRET, "other") for binding in bindings]
    support.train(tmp_path, *TINY_DQN, PAY, *other)
    support.train(tmp_path, *TINY_DQN, PAY, *other, "Runner.num_iterations = 3")
    assert b"other'" not in (tmp_path / "run.json").read_bytes()


@pytest.mark.parametrize("environment", ["Pay-v0", Pay])
def test_a_credential_from_python_reaches_the_environment_alone(environment, tmp_path):
    hook, paid = Listener(), [2 * (1 + len(SECRET))]
    run = dqn(tmp_path, environment, environment_options={"api_key": SECRET}, hooks=[hook])
    assert SECRET not in hook.heard[0] and hook.heard[1] == paid
    assert run.train(32).metrics[-1]["eval_return"] == paid[0] and leaks(tmp_path) == []
    if environment == "Pay-v0":
        again = load_run(tmp_path, credentials={f"{GYM}.api_key": SECRET})
        assert again.evaluate(1)["returns"] == paid


def test_a_loaded_run_gives_its_agent_a_credential_or_names_it(tmp_path, capsys):
    @agents.register_agent("keyed")
    class Keyed(agents.DQNAgent):
        api_key: str = ""

    del AGENTS["keyed"]
    own = "create_agent.agent_name = @Keyed", f"Keyed.api_key = '{SECRET}'"
    support.train(tmp_path, *TINY_DQN, RECORD_ONLY, *own)
    assert load_run(tmp_path, credentials={"Keyed.api_key": SECRET}).agent.api_key == SECRET
    assert "lack Keyed.api_key" not in capsys.readouterr().err and leaks(tmp_path) == []
    load_run(tmp_path)
    assert "lack Keyed.api_key" in capsys.readouterr().err


def test_a_trackers_password_reaches_no_file(tmp_path):
    pytest.importorskip("mlflow")
    own = "Runner.hooks = [@MLflow()]", f"MLflow.tracking_uri = 'http://me:{SECRET}@localhost:1'"
    (hook,) = support.train(tmp_path, *TINY_DQN, RECORD_ONLY, *own).hooks
    assert isinstance(hook, MLflow) and SECRET in hook.tracking_uri and leaks(tmp_path) == []
    assert "tracking_uri = 'http://localhost:1'" in (tmp_path / "config.gin").read_text()


@pytest.mark.parametrize(
    "grid", [f"{GYM}.api_key=['a', 'b']", "K=['a']", f"{GYM}.url=[{{'password': 'a', 'n': 1}}]"]
)
def test_a_credential_cannot_name_a_folder(grid, tmp_path):
    with pytest.raises(InputError, match="holds a credential"):
        sweep([], [*TINY_DQN, PAY, f"{GYM}.api_key = %K", "K = 'c'"], tmp_path, grid=[grid])
    assert not any(tmp_path.iterdir())


def test_a_credential_is_known_by_its_position_in_a_partial(tmp_path):
    assert leaks(dqn(tmp_path, functools.partial(Pay, 2, SECRET)).base_dir) == []


@pytest.mark.parametrize(
    ("name", "value"),
    [("pad_token", "<pad>"), ("secret", 42), ("goal_key", "a"), ("url", "a://b@c")],
)
def test_a_setting_that_only_looks_like_a_credential_is_kept(name, value):
    from agents.settings import credentials

    assert credentials.removed_from({name: value}) == {name: value}


RAINBOW = "create_agent.agent_name = 'rainbow'"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    support.train(folder, *TINY_DQN, RAINBOW, "Runner.num_iterations = 1")
    return *TINY_DQN, RAINBOW, f"Runner.initial_policy = {str(folder)!r}"


@pytest.mark.parametrize("binding", ["MLP.activation = 'tanh'", "RainbowAgent.vmax = 5"])
def test_initial_weights_that_would_compute_something_else_are_refused(weights, binding, tmp_path):
    setting = binding.split()[0].replace("vmax", "vm(in|ax)")
    with pytest.raises(InputError, match=f"initial_policy.*{setting}"):
        support.train(tmp_path / "run", *weights, binding)
    assert not (tmp_path / "run").exists()


def test_initial_weights_fit_whatever_only_training_reads(weights, tmp_path):
    own = "MLP.initializer = 'orthogonal'", "DQNAgent.update_horizon = 2", "DQNAgent.gamma = 0.5"
    support.train(tmp_path, *weights, *own, "ReplayBuffer.replay_capacity = 99", RECORD_ONLY)
    assert (tmp_path / "run.json").exists()


def test_a_policy_needs_no_file_that_its_first_weights_came_from(tmp_path):
    file = tmp_path / "pretrained.npy"
    np.save(file, np.ones(2, np.float32))

    @agents.register_agent("pretrained")
    class Pretrained(agents.DQNAgent):
        def init_params(self, key):
            params = super().init_params(key)
            return {**params, "head": {**params["head"], "bias": np.load(file)}}

    del AGENTS["pretrained"]
    support.train(tmp_path / "run", *TINY_DQN, "create_agent.agent_name = @Pretrained")
    seen = np.ones(4, np.float32)
    before = load_policy(tmp_path / "run").q_values(seen), evaluate(tmp_path / "run", 1)
    file.unlink()
    params_template.cache_clear()  # As in a new process.
    policy = load_policy(tmp_path / "run")
    policy.save(tmp_path / "copy.safetensors")
    np.testing.assert_equal(
        (policy.q_values(seen), evaluate(tmp_path / "copy.safetensors", 1)), before
    )
