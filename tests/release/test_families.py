"""Every kind of state that a release stored loads, and trains on as that release would have."""

import shutil

import numpy as np
import pytest

from agents import load_model, load_policy
from agents.policy import tensor_file
from tests import support
from tests.release import families
from tests.release.families import FAMILIES, MODELS, RUNS

PRESENT = f"v{tensor_file.FORMAT_VERSION}"
VERSIONS = sorted(path.name for path in FAMILIES.iterdir())
STORED = [
    (version, run.name) for version in VERSIONS for run in sorted(FAMILIES.glob(f"{version}/*/"))
]


def expected(version, name):
    return families.read_expected(version)[name]


def test_the_present_format_has_them_all():
    assert {name for version, name in STORED if version == PRESENT} == set(RUNS)


@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_policy_answers_the_same(version, name, capsys):
    found = families.behaviour(load_policy(FAMILIES / version / name))
    np.testing.assert_allclose(found, expected(version, name)["behaviour"], rtol=1e-4, atol=1e-5)
    keeps_plain_layers = version == "v1" and name in ("own_trunk", "own_network", "own_learner")
    assert ("DoubledMLP's own code" in capsys.readouterr().err) == keeps_plain_layers


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_the_same(version, name):
    seen = families.observations(load_policy(FAMILIES / version / MODELS[name]).agent)
    found = families.numbers(load_model(FAMILIES / version / f"{name}.safetensors")(seen))
    np.testing.assert_allclose(found, expected(version, name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_run_finishes_its_iteration_alike(version, name, tmp_path, cartpole_expert):
    run = shutil.copytree(FAMILIES / version / name, tmp_path / name)
    support.train(run, *families.bindings(name))
    last_line = {k: v for k, v in expected(version, name)["last_line"].items() if v is not None}
    found = support.read_log(run)[-1]
    if name == "turn_based_team":
        # Its game is zero-sum, and those releases logged the players' mean all the same.
        for key in last_line.keys() & {"train_return", "eval_return"}:
            assert (last_line.pop(key), found[key]) == (0, None)
    assert {key: found[key] for key in last_line} == pytest.approx(last_line, rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("name", ["imitation", "own_trunk"])
def test_a_migrated_run_resumes_again(name, tmp_path, cartpole_expert):
    run = shutil.copytree(FAMILIES / "v1" / name, tmp_path / name)
    for iterations in (2, 3):
        more = f"Runner.num_iterations = {iterations}"
        support.train(run, more, files=[run / "config.gin"])
    assert len(support.read_log(run)) == 3


def test_a_run_starts_from_an_older_policys_statistics(tmp_path):
    old = FAMILIES / "v1" / "normalized_ppo"
    start = f"Runner.initial_policy = {str(old)!r}", "Runner.num_iterations = 1"
    support.train(tmp_path, *families.bindings("normalized_ppo"), *start)
    before, after = (load_policy(run).params["statistics"]["returns"] for run in (old, tmp_path))
    assert after["count"] == before["count"] + 48
