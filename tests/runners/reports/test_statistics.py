import numpy as np
import pytest
import scipy.stats

from runners.reports import statistics

NAN = np.nan


@pytest.mark.parametrize(
    ("scores", "value"),
    [
        ([[100, 1, 3, 2]], 2.5),
        ([[0, 1, 2, 90], [3, 4, 8, -50]], 2.5),  # 1, 2, 3 and 4 remain.
        ([[1, 2, 3], [4, 8, 70, 100]], 17.4),  # Seven lose one at each end.
        ([[1, 2, 9]], 4),
        ([[], [7]], 7),
    ],
)
def test_the_interquartile_mean_pools_tasks_and_trims_quarters(scores, value):
    assert statistics.interquartile_mean(scores).value == pytest.approx(value)


def test_the_interval_of_three_seeds_is_their_range():
    # A resample is all 0 or all 9 with a chance of 1/27 each, which is more than 2.5%.
    assert statistics.interquartile_mean([[0, 3, 9]]) == (4, 0, 9)


def test_resampling_keeps_each_tasks_share():
    assert statistics.interquartile_mean([[0] * 4, [10] * 4]) == (5, 5, 5)
    band = statistics.performance_profile([[0] * 3, [10] * 9], np.array([5.0]))
    np.testing.assert_array_equal(band, [[0.5]] * 3)


def test_a_task_with_two_seeds_gives_no_interval():
    scores = [[1, 2, 3, 4], [5, 6]]
    assert statistics.interquartile_mean(scores) == (3.5, None, None)
    assert statistics.probability_of_improvement(scores, [[0] * 3] * 2) == (1, None, None)
    assert np.isnan(statistics.performance_profile(scores, np.zeros(1))[1:]).all()


def test_an_interval_depends_on_neither_chance_nor_the_order_of_seeds():
    scores = np.random.default_rng(0).normal(size=(2, 10))
    assert statistics.interquartile_mean(scores) == statistics.interquartile_mean(scores[:, ::-1])


def test_the_probability_of_improvement_counts_a_tie_as_half():
    # The first task has 0 + 0.5 + 1 + 1 + 1 + 1 wins in 6 pairs, and the second none.
    estimate = statistics.probability_of_improvement([[1, 3, 4], [0]], [[1, 2], [5]])
    assert estimate.value == pytest.approx(4.5 / 6 / 2)


def test_the_interval_of_an_improvement_resamples_both_sides():
    # Only our 1s win, against their 0s, and each side draws Binomial(4, 1/2) of those. So we win
    # all 16 pairs with a chance of 1/256, and 12 or more with 9/256, which is above 2.5%.
    estimate = statistics.probability_of_improvement([[-9, -9, 1, 1]], [[0, 0, 9, 9]])
    assert estimate == (0.25, 0, 0.75)


def test_a_profile_weighs_tasks_equally_and_counts_scores_strictly_above():
    band = statistics.performance_profile([[1, 2, 3, 4], [2, 9]], np.array([0.0, 2, 4, 9]))
    np.testing.assert_allclose(band.value, [1, 0.5, 0.25, 0])


def test_a_curve_averages_the_seeds_that_have_a_value():
    band = statistics.mean_curve(np.array([[0, 1, 7, NAN], [3, 3, NAN, NAN], [9, NAN, NAN, NAN]]))
    np.testing.assert_allclose(band, [[4, 2, 7, NAN], [0, NAN, NAN, NAN], [9, NAN, NAN, NAN]])


def test_a_curves_band_agrees_with_scipy_far_from_zero():
    curves = np.random.default_rng(0).normal(1e9, 1, size=(25, 3))
    wanted = scipy.stats.bootstrap([curves], np.mean, method="percentile", rng=1)
    band = statistics.mean_curve(curves)
    np.testing.assert_allclose(band[1:], wanted.confidence_interval, rtol=0, atol=0.05)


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
