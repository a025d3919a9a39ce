"""A search that a release stored must go on in every later one."""

import shutil

import pytest

from agents.policy import tensor_file
from runners.report import report
from runners.search import search
from runners.storage import searches
from tests import support
from tests.release.searches import BINDINGS, OPTIONS, SEARCHES
from tests.runners.searches.in_process import jobs_in_process

VERSIONS = sorted(path.name for path in SEARCHES.iterdir())


def test_the_present_format_has_a_stored_search():
    assert (SEARCHES / f"v{tensor_file.FORMAT_VERSION}").is_dir()


@pytest.mark.parametrize("version", VERSIONS)
def test_a_report_scores_the_fresh_seeds_under_their_trials_names(version, tmp_path):
    _, *rows = report(SEARCHES / version, tmp_path / "scores.csv").read_text("utf-8").splitlines()
    names = sorted(row.partition(",")[0] for row in rows)
    assert names == ["start", "trial_000"]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_search_keeps_its_trials_and_takes_more(version, tmp_path):
    pytest.importorskip("optuna")
    folder = shutil.copytree(SEARCHES / version, tmp_path / version)
    before = searches.read(folder)
    assert sorted(trial.state for trial in before.trials) == ["finished", "stopped", "stopped"]
    winner = support.build(tmp_path / "best", files=[folder / "best.gin"]).agent
    assert repr(winner.optimizer.learning_rate) == before.winner.values["RMSProp.learning_rate"]

    with jobs_in_process():
        search([], BINDINGS, folder, trials=4, **OPTIONS)
    *earlier, new = searches.read(folder).trials
    assert earlier == before.trials and new.state == "finished"
