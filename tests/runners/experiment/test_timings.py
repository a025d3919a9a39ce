"""Each line divides its iteration's time, as far as the driver can tell the parts apart."""

import json
import time

import pytest

from agents import InputError
from runners.experiment.progress import check_metric_names
from runners.storage.checkpoints import Checkpoints
from tests import support
from tests.runners import disturbances
from tests.runners.disturbances import NO_EVALUATION, TAMPERED, Tampered
from tests.support import COMPILED, SECONDS, TINY_DQN

STEP, SAVE = 1_000, 1_000_000  # Their seconds, beside which the real ones vanish.


def seconds_in(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k.removeprefix("seconds/"): own[k] for k in SECONDS if k in own} for own in lines]


def test_each_part_gets_its_own_time_across_a_resume(tmp_path, monkeypatch):
    skipped, clock, save = [], time.perf_counter, Checkpoints.save
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(skipped))
    monkeypatch.setattr(Tampered, "on_step", lambda _, *result: skipped.append(STEP) or result)
    monkeypatch.setattr(Checkpoints, "save", lambda *own: skipped.append(SAVE) or save(*own))
    runner = support.build(tmp_path, *TINY_DQN, TAMPERED)
    disturbances.interrupt(runner, 60)
    runner.run_experiment()

    for seconds, line in zip(seconds_in(tmp_path), support.read_log(tmp_path), strict=True):
        assert 0 < seconds.pop("learning") < STEP
        evaluated = line["eval_length"] * line["eval_episodes"]
        expected = {"environment": 48 * STEP, "evaluation": evaluated * STEP, "saving": SAVE}
        assert seconds == pytest.approx(expected, abs=STEP / 2)


@pytest.mark.parametrize(
    ("binding", "known"), [(COMPILED, []), ("Runner.overlap = True", ["environment"])]
)
def test_what_the_driver_cannot_tell_apart_is_left_out(tmp_path, binding, known):
    support.train(tmp_path, *TINY_DQN, NO_EVALUATION, binding)
    for seconds in seconds_in(tmp_path):
        assert list(seconds) == [*known, "evaluation", "saving"]
        assert seconds["evaluation"] == 0 < seconds["saving"]


def test_no_other_metric_may_take_their_names():
    with pytest.raises(InputError, match="every run logs"):
        check_metric_names(["seconds/learning"])
