import contextlib
import dataclasses
import importlib.util
import json
import operator

import gymnasium
import jax
import pytest

from agents import Adam, RMSProp
from benchmarks import presets
from benchmarks.imitation import record_script
from runners import run_experiment
from runners.experiment.building.build import build
from runners.experiment.runner import bound_schedule
from runners.run_spec.spec import RunSpec
from tests import support

PRESETS = sorted(
    str(path.relative_to(support.ROOT))
    for path in (support.ROOT / "configs").glob("*/*.gin")
    if path.parent.name != "base"
)
SUITES = {
    "dmc": "mujoco_playground",
    "playground": "mujoco_playground",
    "craftax": "craftax",
    "envpool": "envpool",
}
SHARED = {
    "gamma": 0.99,
    "min_replay_history": 20_000,
    "update_period": 4,
    "target_update_period": 8_000,
    "epsilon_train": 0.01,
    "epsilon_eval": 0.001,
    "epsilon_decay_period": 250_000,
    "replay.replay_capacity": 1_000_000,
    "replay.batch_size": 32,
    "stack_size": 4,
}
QUANTILE_ADAM = {"optimizer": (Adam, 5e-5, 3.125e-4), "kappa": 1.0}
IQN = {
    **QUANTILE_ADAM,
    "num_tau_samples": 64,
    "num_tau_prime_samples": 64,
    "num_quantile_samples": 32,
    "quantile_embedding_dim": 64,
    "replay_scheme": "uniform",
}
PUBLISHED = {
    "dqn": {"optimizer": (RMSProp, 2.5e-4, 1e-5), "update_horizon": 1, "replay_scheme": "uniform"},
    "rainbow": {
        "optimizer": (Adam, 6.25e-5, 1.5e-4),
        "num_atoms": 51,
        "vmin": -10,
        "vmax": 10,
        "update_horizon": 3,
        "replay_scheme": "prioritized",
    },
    "quantile": {
        **QUANTILE_ADAM,
        "num_atoms": 200,
        "update_horizon": 3,
        "replay_scheme": "prioritized",
    },
    "implicit_quantile": {**IQN, "update_horizon": 3},
    "implicit_quantile_icml": {
        **IQN,
        "update_horizon": 1,
        "min_replay_history": 50_000,
        "target_update_period": 10_000,
        "epsilon_decay_period": 1_000_000,
    },
}


def values_of(agent, names):
    values = {name: operator.attrgetter(name)(agent) for name in names}
    optimizer = agent.optimizer
    return {**values, "optimizer": (type(optimizer), optimizer.learning_rate, optimizer.epsilon)}


@pytest.mark.parametrize("name", PUBLISHED)
def test_atari_presets_and_defaults_hold_the_published_values(name, tmp_path):
    allocated = sum(array.nbytes for array in jax.live_arrays())
    runner = support.build(
        tmp_path, "Runner.evaluation_steps = 0", files=[f"configs/atari/{name}.gin"]
    )
    assert sum(array.nbytes for array in jax.live_arrays()) - allocated < 1_000_000
    agent, expected = runner.agent, {**SHARED, **PUBLISHED[name]}
    assert values_of(agent, expected) == expected
    assert (runner.num_iterations, runner.training_steps) == (200, 250_000)
    assert runner.clip_rewards

    if not name.endswith("icml"):
        run_experiment.load_gin_configs([], [])
        given = ("observation_space", "action_space", "stack_size")
        default = type(agent)(**{field: getattr(agent, field) for field in given})
        assert values_of(default, expected) == expected


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_builds_and_traces_an_update(preset, tmp_path, capsys, request):
    if "imitation" in preset:
        request.getfixturevalue("cartpole_expert")
    if "reach" in preset and not importlib.util.find_spec("panda_gym"):
        pytest.skip("It needs panda-gym, which is no extra.")
    if "lunarlander" in preset and not importlib.util.find_spec("Box2D"):
        pytest.skip("Box2D has no wheel for this platform.")
    suite = SUITES.get(preset.split("/")[1])
    if suite and not importlib.util.find_spec(suite):
        pytest.skip(f"It needs {suite}, which the extra `all` leaves out.")
    # Opening an emulator takes a fraction of a second, and some presets have 128.
    few = ["Runner.num_envs = 1", "ReplayBuffer.replay_capacity = 1_000"][: 1 + ("r2d2" in preset)]
    few *= "atari" in preset
    few += ["Runner.worker_processes = False"] * ("atari/pong_" in preset)
    if "offline" in preset:
        env = gymnasium.make("CartPole-v1" if "cql" in preset else "Pendulum-v1")
        record_script(str(tmp_path / "data-v0"), env, lambda _: env.action_space.sample(), 2)
        few.append(f"OfflineRunner.dataset = {str(tmp_path / 'data-v0')!r}")
    runner = support.build(tmp_path / "run", *few, files=[preset])
    assert any("loss" in name for name in runner.driver.loop.metric_names)
    assert capsys.readouterr().err == ""
    assert not (tmp_path / "run").exists()
    if "classic" in preset or "multi_agent" in preset:
        assert runner.num_iterations >= 10 and runner.evaluation
    if "classic" in preset:
        rate = runner.agent.optimizer.learning_rate
        if dataclasses.is_dataclass(rate):
            assert rate.steps == runner.num_iterations * runner.iteration_steps
    runner.close()

    recorded = RunSpec.from_json(json.loads(json.dumps(runner.spec.as_json())))
    (tmp_path / "config.gin").write_text(recorded.as_gin())
    run_experiment.load_gin_configs([tmp_path / "config.gin"])
    with contextlib.closing(build(RunSpec.from_gin(bound_schedule()), traces=False)) as again:
        assert again.spec == recorded == runner.spec


@pytest.mark.parametrize(("returns", "holds"), [([0, 61, 61], True), ([59, 59, 500], False)])
def test_a_rerun_may_fall_short_of_the_record_by_a_tenth_of_the_gain(returns, holds):
    recorded = {"first_return": -100, "returns": [80, 100, 120]}
    assert presets.holds({"returns": returns}, recorded) == holds


def test_each_result_of_record_would_notice_a_preset_that_stops_learning():
    record = presets.read_record()
    assert record.keys() == presets.CHECKS.keys()
    for name, recorded in record.items():
        unlearnt = recorded | {"returns": [recorded["first_return"]] * 3}
        assert presets.holds(recorded, recorded), name
        assert not presets.holds(unlearnt, recorded), name
