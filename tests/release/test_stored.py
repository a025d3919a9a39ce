"""What a release stored must open, whole, in every later one."""

import json
import re
import shutil

import numpy as np
import pytest

from agents import load_model, load_policy
from agents.policy import tensor_file
from runners.evaluate import evaluate
from runners.experiment import opening
from runners.report import table
from runners.reports.groups import group_runs
from runners.reports.runs import read_run
from runners.run_spec import code
from runners.sweep import sweep
from tests import support
from tests.release.store import RUNS, STORED, behaviour

ONE_MORE = "Runner.num_iterations = 3"


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir()))
def stored(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / request.param)


def newest_checkpoint(run):
    return tensor_file.read(max((run / "checkpoints").glob("*.safetensors")), "checkpoint")


def by_todays_paths(arrays):
    """Version 1 kept a copy of a game's last rewards. Each version had some other paths."""

    def renamed(path):
        path = path.replace("loop/fault", "loop/error_flag").replace("/ring/", "/buffer_state/")
        path = path.replace("episodes/env/round", "episodes/env/game")
        return re.sub(r"(observation|return)_moments", r"statistics/\1s", path)

    return {
        renamed(path): array
        for path, array in arrays.items()
        if path != "state/loop/pending/stack/rewards"
    }


def test_the_present_format_has_stored_runs():
    assert (STORED / f"v{tensor_file.FORMAT_VERSION}").is_dir()


@pytest.mark.parametrize("name", RUNS)
def test_a_policy_acts_as_it_did_and_finds_its_environment(stored, name):
    expected = json.loads((stored / "behaviour.json").read_text())[name]
    np.testing.assert_allclose(behaviour(load_policy(stored / name)), expected, atol=1e-5)
    returns = evaluate(stored / name / "best_policy.safetensors", episodes=2)["returns"]
    assert len(returns) == 2 and np.isfinite(returns).all()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_all_its_state(stored, name, capsys):
    run = stored / name
    before, logged = newest_checkpoint(run), support.read_log(run)
    runner = support.build(run, ONE_MORE, files=[run / "config.gin"])
    with opening.opened(runner.open(), code.checkout()) as opened:
        opened.save()
        again = newest_checkpoint(run)
        rewards = [
            leaf
            for path, leaf in tensor_file.flatten(opened.driver.state.buffer_state).items()
            if path.endswith("data/reward")
        ]
        assert rewards and all(np.count_nonzero(leaf) >= 32 for leaf in rewards)
    runner.run_experiment()

    assert again.checksum != before.checksum
    np.testing.assert_equal(again.arrays, by_todays_paths(before.arrays))
    assert capsys.readouterr().err.endswith("now changes Runner.num_iterations from 2 to 3.\n")
    *earlier, new = support.read_log(run)
    assert earlier == logged and new["env_steps"] == 144 and new["updates"] > logged[-1]["updates"]


def test_a_model_a_report_and_a_sweep_open(stored, capsys):
    seen = np.ones((1, 4), np.float32)
    np.testing.assert_allclose(
        load_model(stored / "q_network.safetensors")(seen),
        load_policy(stored / "prioritized").network("q_network")(seen),
    )
    assert [row["env_steps"] for row in table(stored)] == [96] * 5
    config = next((stored / "sweep").glob("*/seed_0/config.gin"))
    sweep([config], [ONE_MORE], stored / "sweep", seeds=2, dry_run=True)
    assert "changes Runner.num_iterations from 2 to 3" in capsys.readouterr().err


@pytest.mark.parametrize("name", RUNS)
def test_a_report_groups_it_with_a_new_seed_that_has_more_settings(stored, name, tmp_path):
    support.train(tmp_path / "new", *RUNS[name], "Runner.seed = 7")
    runs = [read_run(stored / name), read_run(tmp_path / "new")]
    assert len(group_runs(runs)) == 1


def test_no_stored_file_names_a_module():
    for path in STORED.rglob("*.*"):
        assert not re.search(rb"\b(agents|runners|replay_memory|optax)\.\w", path.read_bytes()), (
            path
        )
