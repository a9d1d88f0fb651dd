import numpy as np
import pytest
from scipy import stats
from scipy.special import stdtrit

from repmaf.timing.statistics import compute_t_quantile, estimate_speedup, summarize_timing


def test_summarize_timing_computes_percentiles_and_throughput():
    rounds = [[milliseconds / 1000] for milliseconds in range(1, 102)]
    timing = summarize_timing(rounds, batch_size=8)
    assert (timing.p50_ms, timing.p90_ms, timing.p99_ms) == pytest.approx((51, 91, 100))
    timing = summarize_timing([[0.01, 0.03]] * 5, batch_size=8)
    assert timing.images_per_second.value == pytest.approx(400)


def test_estimate_speedup_interval_matches_paired_t_test():
    candidate, baseline = np.random.default_rng(0).uniform(1, 2, (2, 9, 1))
    t_test = stats.ttest_rel(np.log(baseline[:, 0]), np.log(candidate[:, 0]))
    expected = tuple(np.exp(t_test.confidence_interval()))
    speedup = estimate_speedup(candidate.tolist(), baseline.tolist())
    assert (speedup.low, speedup.high) == pytest.approx(expected, rel=1e-4)


def test_estimate_speedup_cancels_drift():
    drifts = range(1, 9)
    speedup = estimate_speedup([[drift] for drift in drifts], [[2 * drift] for drift in drifts])
    assert (speedup.low, speedup.high) == pytest.approx((2, 2))


def test_compute_t_quantile_matches_scipy():
    for degrees_of_freedom in (4, 5, 9, 30, 1000):
        expected = stdtrit(degrees_of_freedom, 0.975)
        assert compute_t_quantile(degrees_of_freedom) == pytest.approx(expected, rel=1e-3)
