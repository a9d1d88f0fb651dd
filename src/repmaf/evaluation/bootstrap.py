"""The base of the metrics whose confidence intervals come from resampling the images."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.evaluation.intervals import PairedDrop, ProportionEstimate
from repmaf.evaluation.metrics import PERCENT, Metric, Score, Statistics

MIN_BOOTSTRAP_IMAGES = 30  # With fewer, a percentile interval is much too narrow.

Weights = NDArray[np.int64]  # The number of times that each image is in a resample.
# The scores of a resample by name, or of the dataset itself for None. NaN is an undefined score.
Scorer = Callable[[Weights | None], Mapping[str, float]]


class BootstrapEstimator(ABC):
    """Scores with percentile bootstrap intervals. Paired models use the same resamples."""

    resample_count = 1000

    @abstractmethod
    def build_scorer(self, statistics: Statistics) -> Scorer:
        """Return the function that computes the scores of any resample of `statistics`."""

    def get_unit(self, score_name: str) -> str:
        """Return the unit of the score called `score_name`."""
        return PERCENT

    def estimate_scores(
        self, statistics: Statistics, reference: Statistics | None = None
    ) -> tuple[Score, ...]:
        """Return the scores that `Metric.estimate_scores` describes."""
        candidates = self._resample_scores(statistics)
        references = {} if reference is None else self._resample_scores(reference)
        scores = []
        for name, values in candidates.items():
            if not np.isfinite(values[0]):
                continue
            unit = self.get_unit(name)
            score = Score(name=name, unit=unit, **_summarize_resamples(values, unit == PERCENT))
            if name in references and np.isfinite(references[name][0]):
                score = score.copy_with(
                    reference=ProportionEstimate(
                        **_summarize_resamples(references[name], unit == PERCENT)
                    ),
                    drop=PairedDrop(**_summarize_resamples(references[name] - values)),
                )
            scores.append(score)
        return tuple(scores)

    def _resample_scores(self, statistics: Statistics) -> dict[str, NDArray[np.float64]]:
        """Return each score's value on the dataset, followed by its values on the resamples."""
        with np.errstate(divide="ignore", invalid="ignore"):
            compute_scores = self.build_scorer(statistics)
            rows = [compute_scores(None), *map(compute_scores, self._draw_weights(len(statistics)))]
        return {name: np.array([row[name] for row in rows], np.float64) for name in rows[0]}

    def _draw_weights(self, image_count: int) -> Iterator[Weights]:
        generator = np.random.default_rng(0)
        for _ in range(self.resample_count):
            indices = generator.integers(image_count, size=image_count)
            yield np.bincount(indices, minlength=image_count)


class BootstrapMetric(BootstrapEstimator, Metric):
    """A metric whose `estimate_scores` resamples the images."""


def sum_over_images(values: NDArray[Any], weights: Weights | None) -> NDArray[Any]:
    """Return the sum of `values` along axis 0, with each image counted `weights` times."""
    return np.asarray(values.sum(0) if weights is None else np.einsum("n,n...", weights, values))


def _summarize_resamples(values: NDArray[np.float64], is_percent: bool = False) -> dict[str, Any]:
    """Return the first of `values`, and the percentile interval of the others around it.

    The interval is shifted by the median's bias, since repeated images inflate interpolated AP.
    """
    value = values[0]
    low, median, high = np.nanpercentile(values, [2.5, 50, 97.5])
    low, high = value + (low - median), value + (high - median)
    if is_percent and 0 <= value <= 100:
        low, high = max(low, 0), min(high, 100)
    return {"value": value, "low": low, "high": high}
