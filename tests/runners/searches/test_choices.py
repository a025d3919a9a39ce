"""Spaces, Optuna's proposals and successive halving, with no training."""

import copy
import math

import pytest

from agents import InputError
from runners.searches import choosing, outputs, spaces
from runners.storage.searches import Result, Search, Trial


def empty(tasks=1):
    return Search({}, [f"task {i}" for i in range(tasks)], [0], rungs=[1, 3, 9], runs_in_batch=1)


def scored(search, *scores_by_task):
    for own in zip(*scores_by_task, strict=True):
        result = Result(0, 1, [[score] for score in own], [[0] for _ in own])
        search.trials.append(Trial(len(search.trials), {}, "waiting", [result]))
    return search


def numbers(trials):
    return [trial.number for trial in trials]


def test_every_kind_of_space_is_drawn_from():
    pytest.importorskip("optuna")
    flags = "a=log(1e-6, 1)", " b = uniform( -1 , 1. ) ", "c=int(1, 3)", "d=[@Adam(), (8, 8), 'x,']"
    trials = choosing.ask(empty(), spaces.read(flags), 60)
    a, b, c, d = ([trial.values[name] for trial in trials] for name in "abcd")
    assert 20 < sum(1e-6 <= float(text) < 1e-3 for text in a) < 40
    assert -1 <= min(map(float, b)) < -0.8 and 0.8 < max(map(float, b)) <= 1
    assert set(c) == {"1", "2", "3"} and set(d) == {"@Adam()", "(8,8)", "'x,'"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "at least one --space"),
        (["a.b"], "not a name and its values"),
        (["=log(1, 2)"], "not a name and its values"),
        (["a.b=normal(0, 1)"], "not a name and its values"),
        (["a.b=[]"], "not a name and its values"),
        (["a.b=[1, 1]"], "a value twice"),
        (["a.b=[1]", "a.b=[2]"], "names a.b twice"),
        (["a.b=log(1)"], "two finite numbers"),
        (["a.b=uniform(0, inf)"], "two finite numbers"),
        (["a.b=uniform(2, 1)"], "below its second"),
        (["a.b=log(0, 1)"], "above 0"),
        (["a.b=int(1, 2.5)"], "whole numbers"),
        (["Runner.seed=int(1, 9)"], "the same in all trials"),
        ([f"a.b=[{'1' * 10_000}]"], "too long"),
    ],
)
def test_mistakes_in_a_space(flags, message):
    with pytest.raises(InputError, match=message):
        spaces.read(flags)


def test_proposals_follow_from_the_record_and_gather_at_the_best():
    pytest.importorskip("optuna")
    search, space = empty(), spaces.read(["rate=log(1e-8, 1)"])

    def distance(trial):
        return abs(math.log10(float(trial.values["rate"])) + 2)

    for _ in range(4):
        batch = choosing.ask(search, space, 12)
        assert batch == choosing.ask(copy.deepcopy(search), space, 12)
        for trial in batch:
            trial.state, trial.results = "waiting", [Result(0, 1, [[-distance(trial)]], [[0]])]
        search.trials += batch
    # By chance, half of them would lie within two decades.
    assert sum(distance(trial) < 2 for trial in search.trials[12:]) >= 27


def test_no_point_of_a_small_space_is_tried_twice():
    pytest.importorskip("optuna")
    search, space = empty(), spaces.read(["a=int(1, 8)", "b=[1, 2]"])
    for _ in range(4):
        for trial in choosing.ask(search, space, 4):
            trial.results = [Result(0, 1, [[int(trial.values["a"])]], [[0]])]
            search.trials.append(trial)
    assert len({tuple(trial.values.values()) for trial in search.trials}) == 16


@pytest.mark.parametrize(
    ("iterations", "first", "rungs"),
    [(1, None, [1]), (10, None, [1, 3, 10]), (200, None, [22, 66, 200]), (10, 4, [4, 10])],
)
def test_rungs(iterations, first, rungs):
    assert choosing.rungs(iterations, first) == rungs
    assert choosing.rungs(iterations, iterations) == [iterations]


def test_the_best_third_go_on_once_they_fill_a_batch():
    search = scored(empty(), [5, 1, 9, 2, 3])
    assert not choosing.promote(search, batch_size=2, at_least=1, expects_more=True)
    assert choosing.promote(scored(search, [7]), batch_size=2, at_least=1, expects_more=True)
    assert numbers(search.having("running")) == [2, 5]
    assert numbers(search.having("stopped")) == [0, 1, 3, 4]


def test_enough_go_on_for_the_finalists_when_no_more_will_come():
    search = scored(empty(), [5, 1, 9])
    assert choosing.promote(search, batch_size=12, at_least=2, expects_more=False)
    assert numbers(search.having("running")) == [0, 2]


def test_a_task_with_large_returns_counts_no_more_than_another():
    search = scored(empty(tasks=2), [1000, 900, 0], [0, 1, 0.5])
    assert numbers(search.ranked(search.trials, 0)) == [1, 0, 2]
    assert search.scale().score(search.trials[1].results[0].scores) == pytest.approx(0.95)


def test_of_equal_scores_the_quicker_learner_is_better():
    search = scored(empty(), [500, 500])
    search.trials[1].results[0].training_returns = [[400]]
    assert numbers(search.ranked(search.trials, 0)) == [1, 0]


def test_a_spreadsheet_reads_no_value_as_a_formula():
    search = scored(empty(), [1])
    search.space = search.trials[0].values = {"a": "@Adam()", "b": "-1e-05"}
    assert outputs.trials_csv(search).endswith(",'@Adam(),-1e-05,\n")
