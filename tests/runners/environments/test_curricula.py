import jax
import numpy as np
import pytest

from agents import InputError
from runners import evaluate
from runners.environments.curricula import (
    Curricula,
    Curriculum,
    Gaussian,
    MultiRange,
    Uniform,
)
from tests import support

KEY = jax.random.key(0)


def test_samplers():
    uniform, normal, ranges = (
        np.array(sampler(KEY, 20_000))
        for sampler in (
            Uniform(low=2, high=4),
            Gaussian(mean=5, std=2),
            MultiRange(intervals=[(0, 1), (10, 13)]),
        )
    )
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 1]), [2, 2.5, 4], atol=0.03)
    np.testing.assert_allclose([normal.mean(), normal.std()], [5, 2], atol=0.05)
    shares = np.histogram(ranges, [0, 1, 10, 11.5, 13])[0] / 20_000
    np.testing.assert_allclose(shares, [0.25, 0, 0.375, 0.375], atol=0.015)


def follow(parameters, rounds):
    """A round lists each environment's return, or None. Returns the lessons after each."""
    curricula, lessons = Curricula(parameters), []
    state, advance = curricula.init(), jax.jit(curricula.advance)
    for step, returns in enumerate(rounds, 1):
        ended = np.array([value is not None for value in returns])
        returns = np.float32([value or 0 for value in returns])
        state = advance(state, ended, returns, np.uint32([0, step, 0]))
        lessons.append(tuple(curricula.lessons(state).values()))
    return lessons


def test_smoothing_starts_at_zero_and_carries_across_lessons():
    curriculum = Curriculum(lessons=[0, 1, 2], thresholds=[0.9, 0.2])
    # 0.75, then 0.9375; nothing is held; then a quarter of 0.9375, which passes 0.2.
    assert follow({"x": curriculum}, [[1], [None], [None], [0], [9]]) == [
        (0,),
        (1,),
        (1,),
        (2,),
        (2,),
    ]


def test_the_mean_is_of_the_latest_returns_and_an_advance_empties_them_for_all():
    quick = Curriculum(
        lessons=[0, 1], thresholds=[4.5], min_lesson_length=2, signal_smoothing=False
    )
    slow = Curriculum(
        lessons=[0, 1], thresholds=[0.15], measure="progress", steps=10, min_lesson_length=2
    )
    rounds = [[9, 4, 4], [None, None, None], [9, None, None], [None, None, 0], [None, 9, 1]]
    assert follow({"a": quick, "b": slow}, rounds) == [(0, 0), (0, 1), (0, 1), (0, 1), (1, 1)]


def test_one_lesson_a_check_and_cut_episodes_do_not_count():
    curriculum = Curriculum(
        lessons=[0, 1, 2], thresholds=[0, 0], require_reset=True, signal_smoothing=False
    )
    assert follow({"x": curriculum}, [[5], [5], [5]]) == [(1,), (1,), (2,)]


CURRICULUM = (
    *support.TINY_DQN,
    "environment_parameters.gravity = @Uniform()",
    "Uniform.low = 9",
    "Uniform.high = 11",
    "environment_parameters.x_threshold = @Curriculum()",
    "Curriculum.lessons = [2.5, 0.0]",
    "Curriculum.thresholds = [0.6]",
    "Curriculum.measure = 'progress'",
    "Curriculum.steps = 100",
    "Curriculum.require_reset = True",
)


@pytest.mark.parametrize("driver", [(), (support.COMPILED,)], ids=["host", "compiled"])
def test_parameters_reach_the_environment_are_logged_and_resume(driver, tmp_path):
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    support.train(whole, *CURRICULUM, *driver)
    support.train(parts, *CURRICULUM, *driver, "Runner.num_iterations = 1")
    support.train(parts, files=[whole / "config.gin"])
    first, second = lines = support.read_log(whole)
    assert lines == support.read_log(parts)
    assert (first["lesson/x_threshold"], second["lesson/x_threshold"]) == (0, 1)
    assert first["train_parameter/x_threshold"] == 2.5 and first["eval_parameter/x_threshold"] == 0
    assert 9 < first["train_parameter/gravity"] != second["train_parameter/gravity"] < 11
    # With no room on the track, an episode lasts one step. The lesson changes at step 61.
    episodes = [e for e in support.read_log(whole, "episodes") if e["phase"] == "train"]
    assert [(e["step"], e["length"]) for e in episodes[-34:]] == [(s, 1) for s in range(63, 97)]
    assert episodes[-35]["step"] == 62 and episodes[0]["length"] > 1
    assert evaluate.evaluate(whole, episodes=2)["lengths"] == [1, 1]


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["environment_parameters.gravty = 1"], "Did you mean 'gravity'"),
        (["environment_parameters.gravty = 1", support.COMPILED], "Did you mean 'gravity'"),
        (["environment_parameters.gravity = 'low'"], "must be a finite number or an @reference"),
        (["environment_parameters.length = 1"], "computed polemass_length from length"),
        (["environment_parameters.masscart = 2", support.COMPILED], "total_mass from masscart"),
        (["Curriculum.thresholds = []"], "a threshold for each lesson but the last"),
        (["Curriculum.thresholds = [2]"], "thresholds from 0 to 1"),
        (["Curriculum.min_lesson_length = [1, 2]"], "one for each threshold"),
        (["Uniform.low = 12"], "Swap them"),
    ],
)
def test_mistakes(bindings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        support.build(tmp_path, *CURRICULUM, *bindings)
