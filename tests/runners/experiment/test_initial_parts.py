"""`Runner.initial_parts` takes some parts from any policy or plain file, and no others."""

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from agents import InputError, load_policy
from agents.policy import tensor_file
from runners.experiment import initial_parts, opening
from runners.run_spec import code
from runners.train import load_run
from tests import support
from tests.runners.disturbances import NO_EVALUATION
from tests.support import TINY_DQN

DQN = *TINY_DQN, NO_EVALUATION
NORMALIZED = "DQNAgent.normalize_observations = True"
TANH_PPO = *DQN, "create_agent.agent_name = 'ppo'", "PPOAgent.normalize_observations = True"
PPO = *TANH_PPO, "MLP.activation = 'relu'"
ACROBOT = "create_gym_environment.environment_name = 'Acrobot-v1'"
KERNEL, BIAS = np.arange(32.0).reshape(4, 8), np.arange(8.0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    support.train(folder := tmp_path_factory.mktemp("source"), *DQN, NORMALIZED)
    return folder


def starting(file, parts):
    return f"Runner.initial_policy = {str(file)!r}", f"Runner.initial_parts = {parts!r}"


def given(folder, *bindings):
    return opening.check(support.build(folder, *bindings).open())


def first_state(folder, *bindings):
    with opening.opened(support.build(folder, *bindings).open(), code.checkout()) as run:
        return tensor_file.flatten(run.driver.agent_state)


def plain(folder, arrays):
    safetensors.numpy.save_file(arrays, file := folder / "plain.safetensors")
    return file


def test_a_torso_reaches_the_targets_and_the_rest_is_as_without_it(tmp_path, source):
    own = *DQN, NORMALIZED, "DQNAgent.act_with_target = True"
    fresh = first_state(tmp_path / "fresh", *own)
    state = first_state(tmp_path / "run", *own, *starting(source, ["torso"]))

    expected = dict(fresh)
    for key, array in tensor_file.flatten(load_policy(source).params).items():
        if not key.startswith("head"):
            copies = [k for k in fresh if k.endswith(key) and "optimizer_state" not in k]
            assert len(copies) == (3 if key.startswith("torso") else 2)
            expected |= dict.fromkeys(copies, array)
    assert [
        key for key in state if "counters" not in key and (state[key] != expected[key]).any()
    ] == []
    assert state["params/statistics/observations/count"] > 0


@pytest.mark.parametrize(
    ("parts", "roles"),
    [({"actor/encoder/torso": "torso"}, ["actor"]), (["torso"], ["actor", "critic"])],
)
def test_another_agent_takes_a_torso(tmp_path, source, parts, roles):
    arrays = given(tmp_path, *PPO, *starting(source, parts))
    kernels = {key: array for key, array in arrays.items() if key.endswith("kernel")}
    assert list(kernels) == [f"{role}_encoder/torso/dense_0/kernel" for role in roles]
    for kernel in kernels.values():
        assert (kernel == load_policy(source).params["torso"]["dense_0"]["kernel"]).all()
    with pytest.raises(InputError, match="activation = 'relu', but this run's have 'tanh'"):
        given(tmp_path, *TANH_PPO, *starting(source, parts))


def test_a_plain_file_starts_a_run_that_goes_on_without_it(tmp_path):
    layer = {"params.net.kernel": KERNEL, "params.net.bias": BIAS.astype(jnp.bfloat16)}
    parts, file = {"torso/dense_0": "net"}, plain(tmp_path, layer)
    state = first_state(tmp_path / "run", *DQN, *starting(file, parts))
    assert (state["params/torso/dense_0/kernel"] == KERNEL).all()
    assert state["params/torso/dense_0/bias"].dtype == np.float32

    file.unlink()
    run = load_run(tmp_path / "run").train()
    assert run.env_steps == 96 and run.settings["initial_parts"] == parts
    assert run.spec.checksums["Runner.initial_policy"]
    support.train(tmp_path / "run", files=[tmp_path / "run/config.gin"])
    with pytest.raises(InputError, match=r"cannot resume.*\n.*initial_parts"):
        support.train(tmp_path / "run", *DQN, *starting(file, ["torso"]))


def test_a_plain_file_may_give_everything(tmp_path, source):
    arrays = tensor_file.flatten(load_policy(source).params)
    file = plain(tmp_path, {key: np.array(array) for key, array in arrays.items()})
    assert support.trees_equal(
        given(tmp_path / "run", *DQN, NORMALIZED, *starting(file, None)), arrays
    )


def test_each_player_has_its_own_batch_and_observation_statistics():
    keys = "torso/w", "statistics/batch_stats/torso/mean", "statistics/observations/mean"
    saved = {f"{p}/{key}": np.full(2, n) for n, p in enumerate("ab") for key in keys}
    picked = initial_parts.pick({"a/torso": "b/torso"}, saved, saved, "file", is_plain=False)
    assert {key: array[0] for key, array in picked.items()} == {f"a/{key}": 1 for key in keys}
    with pytest.raises(InputError, match="'torso' could be a/torso or b/torso"):
        initial_parts.pick({"torso": "torso"}, {"torso/w": BIAS}, saved, "file", is_plain=False)


def test_statistics_of_other_observations_are_left(tmp_path, source, capsys):
    bias = "torso/dense_0/bias"
    assert list(given(tmp_path, *DQN, NORMALIZED, ACROBOT, *starting(source, [bias]))) == [bias]
    assert "start afresh" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("bindings", "parts", "message"),
    [
        ([NORMALIZED], ["trso"], "Did you mean 'torso'.*head, torso, torso/dense_0"),
        ([NORMALIZED], {"torso": "encoder"}, r"policy.safetensors.*'encoder'.*head, torso"),
        ([NORMALIZED, ACROBOT], ["torso"], r"kernel is \(4, 8\) but should be \(6, 8\)"),
        ([], ["torso"], "would get raw ones. Bind .*normalize_observations = True"),
        ([], [], "at least one part"),
        (["Runner.initial_policy = None"], ["torso"], "Bind that file"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(
    tmp_path, source, bindings, parts, message
):
    with pytest.raises(InputError, match=message):
        support.train(tmp_path / "run", *DQN, *starting(source, parts), *bindings)
    assert not (tmp_path / "run").exists()


def test_weights_that_are_not_finite_are_refused(tmp_path):
    file = plain(tmp_path, {"torso/dense_0/kernel": KERNEL * np.nan, "torso/dense_0/bias": BIAS})
    with pytest.raises(InputError, match="NaN or infinity for torso/dense_0/kernel"):
        given(tmp_path / "run", *DQN, *starting(file, ["torso"]))
