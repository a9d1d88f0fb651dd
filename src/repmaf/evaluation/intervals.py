"""Percentages and their differences, with 95% confidence intervals."""

import math

from repmaf.utils.records import Record

Z95 = 1.959964  # The 97.5th percentile of the standard normal distribution.


class PairedDrop(Record):
    """A score drop in percentage points, with a 95% confidence interval. A gain is negative."""

    value: float
    low: float
    high: float

    def is_within_limit(self, limit: float, standard_errors: float) -> bool:
        """Return whether the drop plus a margin of `standard_errors` is at most `limit`.

        The margin, capped at half of `limit`, lets a model that is selected on the validation set
        also pass on the test set.
        """
        margin = standard_errors * (self.high - self.low) / (2 * Z95)
        return self.value + min(margin, limit / 2) <= limit


class ProportionEstimate(Record):
    """A percentage, with a 95% confidence interval."""

    value: float
    low: float
    high: float


def estimate_proportion(percent: float, count: int) -> ProportionEstimate:
    """Return `percent` of `count` samples with its Wilson score interval."""
    fraction = percent / 100
    correction = Z95**2 / count
    margin = math.sqrt(correction * fraction * (1 - fraction) + correction**2 / 4)
    center = fraction + correction / 2
    low = 100 * (center - margin) / (1 + correction)
    high = 100 * (center + margin) / (1 + correction)
    return ProportionEstimate(value=percent, low=max(low, 0), high=min(high, 100))


def estimate_proportion_drop(lost_count: int, gained_count: int, count: int) -> PairedDrop:
    """Return the drop of a proportion of `count` paired samples.

    `lost_count` samples change from correct to incorrect, and `gained_count` the reverse. The
    interval is Agresti and Min's, which keeps its coverage when few samples change.
    """
    net_loss = lost_count - gained_count
    adjusted_count = count + 2
    margin = Z95 * math.sqrt(lost_count + gained_count + 1 - net_loss**2 / adjusted_count)
    low = 100 * (net_loss - margin) / adjusted_count
    high = 100 * (net_loss + margin) / adjusted_count
    return PairedDrop(value=100 * net_loss / count, low=max(low, -100), high=min(high, 100))
