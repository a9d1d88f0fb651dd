"""Throughput and speedup estimates with 95% confidence intervals. Each round is one sample."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from repmaf.evaluation.intervals import Z95
from repmaf.timing.clock import RoundDurations
from repmaf.utils.records import Record


class Estimate(Record):
    """A positive quantity, with a 95% confidence interval."""

    value: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    low: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    high: float


class Timing(Record):
    """The throughput and latency percentiles of one candidate."""

    images_per_second: Estimate
    p50_ms: float
    p90_ms: float
    p99_ms: float
    calls: int
    rounds: int


def summarize_timing(rounds: RoundDurations, batch_size: int) -> Timing:
    """Return the throughput and latency of `rounds`, in which each call ran `batch_size` images."""
    durations = np.concatenate(rounds)
    p50, p90, p99 = np.percentile(1000 * durations, (50, 90, 99))
    return Timing(
        images_per_second=_estimate_geometric_mean(batch_size / _compute_round_means(rounds)),
        p50_ms=p50,
        p90_ms=p90,
        p99_ms=p99,
        calls=len(durations),
        rounds=len(rounds),
    )


def estimate_speedup(rounds: RoundDurations, baseline: RoundDurations) -> Estimate:
    """Return the speedup of `rounds` over `baseline`, paired by round so that drift cancels."""
    return _estimate_geometric_mean(_compute_round_means(baseline) / _compute_round_means(rounds))


def compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t-distribution, by Fisher's expansion.

    The error is under 0.1% for `degrees_of_freedom` of 4 or more. This avoids SciPy, which is too
    large a dependency for an edge device.
    """
    coefficients = (
        np.polyval([1, 1], Z95**2) / 4,
        np.polyval([5, 16, 3], Z95**2) / 96,
        np.polyval([3, 19, 17, -15], Z95**2) / 384,
        np.polyval([79, 776, 1482, -1920, -945], Z95**2) / 92160,
    )
    terms = (value / degrees_of_freedom**power for power, value in enumerate(coefficients, 1))
    return float(Z95 * (1 + sum(terms)))


def _compute_round_means(rounds: RoundDurations) -> NDArray[np.float64]:
    return np.array([np.mean(durations) for durations in rounds])


def _estimate_geometric_mean(samples: NDArray[np.float64]) -> Estimate:
    """Return the geometric mean of `samples`, with Student's t interval of their logarithms."""
    logs = np.log(samples)
    margin = compute_t_quantile(len(logs) - 1) * logs.std(ddof=1) / np.sqrt(len(logs))
    value, low, high = np.exp(logs.mean() + np.array([0, -margin, margin]))
    return Estimate(value=value, low=low, high=high)
