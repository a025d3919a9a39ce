import numpy as np
import pytest
import scipy.stats

from benchmarks import coverage
from runners.reports import statistics

NAN = np.nan


@pytest.mark.parametrize(
    ("scores", "value"),
    [
        ([[100, 1, 3, 2]], 2.5),
        ([[0, 1, 2, 90], [3, 4, 8, -50]], 2.5),  # 1, 2, 3 and 4 remain.
        ([[1, 2, 3, 4, 8, 70, 100]], 17.4),  # Seven lose one at each end.
        ([[0] * 3, [10] * 30], 5),  # More seeds give a task no more weight.
        ([[1, 2, 9]], 4),
        ([[], [7]], 7),
    ],
)
def test_the_interquartile_mean_pools_tasks_and_trims_quarters(scores, value):
    assert statistics.interquartile_mean(scores).value == pytest.approx(value)


def share_with_both_peaks(scores, tasks, seeds):
    chances = coverage.SCORES[scores][0].chances_to_solve[:tasks]
    return 1 - np.mean(chances**seeds + (1 - chances) ** seeds)


@pytest.mark.parametrize("tasks", [1, 5])
@pytest.mark.parametrize("scores", coverage.SCORES)
@pytest.mark.parametrize(
    ("kind", "experiments"),
    [("IQM", 200), ("Curve", 2_000), ("Improvement", 200), ("Profile", 500)],
)
def test_a_95_percent_interval_covers_92(kind, experiments, scores, tasks):
    for seeds in range(statistics.MIN_SEEDS, 13):
        least = 0.92
        if scores == "two-peaked" and (kind == "Curve" or (kind, tasks) == ("IQM", 1)):
            # Seeds that all land in one peak look normal, and show nothing of the other.
            least = min(least, 0.95 * share_with_both_peaks(scores, tasks, seeds))
        assert coverage.measure(kind, scores, tasks, seeds, experiments).share >= least, seeds


@pytest.mark.parametrize("seeds", range(statistics.MIN_SEEDS, 13))
def test_a_profile_of_one_task_covers_92_percent_at_every_threshold(seeds):
    _, low, high = statistics.performance_profile([range(seeds)], np.arange(seeds, -1, -1) - 0.5)
    truth = np.linspace(0.001, 0.999, 999)[:, None]
    chances = scipy.stats.binom.pmf(np.arange(seeds + 1), seeds, truth)
    assert (chances * ((low <= truth) & (truth <= high))).sum(1).min() > 0.92


@pytest.mark.parametrize("seeds", [3, 5, 10, 50])
@pytest.mark.parametrize(("kind", "most"), [("IQM", 1.45), ("Curve", 1.1)])
def test_an_interval_of_normal_scores_is_little_wider_than_students(kind, most, seeds):
    students = 2 * scipy.stats.t.ppf(0.975, seeds - 1) * 0.2 / seeds**0.5
    assert coverage.measure(kind, "normal", 1, seeds, 200).width < most * students


def test_tasks_with_other_numbers_of_seeds_keep_the_coverage():
    generator, (tasks, _) = np.random.default_rng(0), coverage.SCORES["normal"]
    truth = scipy.stats.trim_mean(tasks.draw(generator, 1, 50_000).ravel(), 0.25)
    found = [
        statistics.interquartile_mean(
            [row[:n] for row, n in zip(own, (3, 10, 5, 3, 8), strict=True)]
        )
        for own in tasks.draw(generator, 400, 10)
    ]
    assert np.mean([low <= truth <= high for _, low, high in found]) >= 0.92


def test_differences_between_tasks_do_not_widen_an_interval():
    assert statistics.interquartile_mean([[0] * 4, [10] * 4]) == pytest.approx((5, 5, 5))
    apart, mixed = [[0] * 6, [10] * 6] * 10, [[0, 10] * 3] * 20
    widths = [np.ptp(statistics.performance_profile(own, np.ones(1))) for own in (apart, mixed)]
    assert widths[0] < widths[1] / 3


def test_an_outlier_does_not_widen_the_iqm_of_many_seeds():
    scores = np.linspace(0, 1, 30)
    wild = statistics.interquartile_mean([[-1e9, *scores[1:]]])
    assert wild == pytest.approx(statistics.interquartile_mean([scores]), abs=1e-3)


def test_the_iqm_of_many_seeds_stays_within_their_scores():
    assert statistics.interquartile_mean([[500] * 7 + [245, 9]]).high == 500


@pytest.mark.parametrize("tasks", [1, 5])
def test_shares_keep_a_width_within_0_and_1_when_all_seeds_agree(tasks):
    ones, zeros = [[1] * 3] * tasks, [[0] * 3] * tasks
    value, low, high = statistics.performance_profile(ones, np.array([0.0, 2.0]))
    assert 0 < low[0] < 0.9 and high[0] == value[0] == 1
    assert 0.1 < high[1] < 1 and low[1] == value[1] == 0
    assert statistics.probability_of_improvement(ones, zeros) == (1, low[0], 1)
    assert statistics.probability_of_improvement(zeros, ones) == (0, 0, high[1])
    _, low, high = statistics.probability_of_improvement(ones, ones)
    assert 0 < low < 0.45 and 0.55 < high < 1


def test_a_task_with_two_seeds_gives_no_interval():
    scores = [[1, 2, 3, 4], [5, 6]]
    assert statistics.interquartile_mean(scores) == (4.25, None, None)
    assert statistics.probability_of_improvement(scores, [[0] * 3] * 2) == (1, None, None)
    assert np.isnan(statistics.performance_profile(scores, np.zeros(1))[1:]).all()


def test_an_interval_depends_on_neither_chance_nor_the_order_of_seeds():
    scores = np.random.default_rng(0).normal(size=(2, 10))
    assert statistics.interquartile_mean(scores) == statistics.interquartile_mean(scores[:, ::-1])


def test_the_probability_of_improvement_counts_a_tie_as_half():
    # The first task has 0 + 0.5 + 1 + 1 + 1 + 1 wins in 6 pairs, and the second none.
    estimate = statistics.probability_of_improvement([[1, 3, 4], [0]], [[1, 2], [5]])
    assert estimate.value == pytest.approx(4.5 / 6 / 2)


def test_three_wins_of_three_do_not_prove_an_improvement():
    # Two equal groups are ordered so in one experiment of 20.
    assert statistics.probability_of_improvement([[4, 5, 6]], [[1, 2, 3]]).low < 0.5


def test_a_profile_weighs_tasks_equally_and_counts_scores_strictly_above():
    band = statistics.performance_profile([[1, 2, 3, 4], [2, 9]], np.array([0.0, 2, 4, 9]))
    np.testing.assert_allclose(band.value, [1, 0.5, 0.25, 0])


def test_a_curve_averages_the_seeds_that_have_a_value():
    band = statistics.mean_curve(np.array([[0, 1, 7, NAN], [3, 3, NAN, NAN], [6, NAN, NAN, NAN]]))
    low, high = scipy.stats.ttest_1samp([0, 3, 6], 0).confidence_interval()
    np.testing.assert_allclose(band, [[3, 2, 7, NAN], [low, *[NAN] * 3], [high, *[NAN] * 3]])


def test_a_curves_band_reaches_further_towards_a_failed_seed_far_from_zero():
    curves = 1e9 + np.array([[0.0], *[[1.0]] * 11])
    wanted = scipy.stats.ttest_1samp(curves, 0).confidence_interval()
    _, low, high = statistics.mean_curve(curves)
    assert high == pytest.approx(wanted.high, abs=1e-6) and low < wanted.low - 0.1


@pytest.mark.parametrize(
    ("estimate", "texts"),
    [
        ((456.789, 412.345, 498.765), "457 412 499"),
        ((497.1, 380.2, 500), "497 380 500"),
        ((51234.5, 48123.4, 60012.3), "51200 48100 60000"),
        ((1.23456, 1.23401, 1.23499), "1.23456 1.23401 1.23499"),
        ((-0.001, -0.25, 0.3), "0.00 -0.25 0.30"),
        ((2.34567e30, 1e30, 3e30), "2.35e+30 1e+30 3e+30"),
        ((500, 500, 500), "500 500 500"),
        ((0, 0, 0), "0 0 0"),
        ((-123.456,), "-123.5"),
    ],
)
def test_an_estimate_has_the_digits_that_its_interval_supports(estimate, texts):
    assert statistics.Estimate(*estimate).texts() == texts.split()
