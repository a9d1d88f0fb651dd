"""The metrics of models without ground truth: cosine similarity, and each output's SQNR."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.geometry import SourceImage
from repmaf.evaluation.bootstrap import BootstrapMetric, Scorer, Weights, sum_over_images
from repmaf.evaluation.metrics import PERCENT, Metric, Outputs, Predictions, Statistics, get_logits
from repmaf.manifest.tensors import TensorSpec, get_batch_size
from repmaf.utils.numerics import build_object_array

_MAX_SQNR = 200  # In decibels. It stands for identical outputs, since JSON has no infinity.


class CosineSimilarity(BootstrapMetric):
    """The mean cosine of the angle between two models' embeddings, in percent."""

    name = "cosine similarity"

    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> Predictions:
        embeddings = get_logits(outputs)
        return embeddings.reshape(len(embeddings), -1)

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        actual, expected = predictions.astype(np.float64), targets.astype(np.float64)
        with np.errstate(divide="ignore", invalid="ignore"):
            norms = np.sqrt((actual**2).sum(axis=1) * (expected**2).sum(axis=1))
            cosines = (actual * expected).sum(axis=1) / norms
        are_both_zero = ~(actual.any(axis=1) | expected.any(axis=1))
        return np.where(np.isfinite(cosines), cosines.clip(-1, 1), are_both_zero)

    def build_scorer(self, statistics: Statistics) -> Scorer:
        scale = 100 / len(statistics)
        return lambda weights: {self.name: scale * float(sum_over_images(statistics, weights))}


class OutputSimilarity(BootstrapMetric):
    """The SQNR of each float output in `outputs`, and the agreement of each other one."""

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        self._outputs = {
            f"{'SQNR' if x.dtype == 'float32' else 'agreement'} of {x.name}": x for x in outputs
        }
        self.name = next(iter(self._outputs))

    @property
    def gate_metric(self) -> Metric:
        return _SignalShare(list(self._outputs.values()))

    def get_unit(self, score_name: str) -> str:
        return "dB" if self._outputs[score_name].dtype == "float32" else PERCENT

    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> Predictions:
        return build_object_array(
            {name: values[index] for name, values in outputs.items()}
            for index in range(get_batch_size(outputs))
        )

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return np.array(
            [
                [
                    _measure_output(x, actual[x.name], expected[x.name])
                    for x in self._outputs.values()
                ]
                for actual, expected in zip(predictions, targets, strict=True)
            ]
        )

    def build_scorer(self, statistics: Statistics) -> Scorer:
        def compute_scores(weights: Weights | None) -> dict[str, float]:
            scores = {}
            totals = sum_over_images(statistics, weights)
            for name, (signal, noise) in zip(self._outputs, totals, strict=True):
                if self.get_unit(name) == PERCENT:
                    scores[name] = 100 * (1 - noise / signal)
                else:
                    decibels = 10 * np.log10(signal / noise) if noise else _MAX_SQNR
                    scores[name] = np.clip(decibels, -_MAX_SQNR, _MAX_SQNR)
            return scores

        return compute_scores


class _SignalShare(OutputSimilarity):
    """100 minus the worst output's error energy, or changed values, in percent of its own."""

    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        super().__init__(outputs)
        self.name = "signal energy"

    def get_unit(self, score_name: str) -> str:
        return PERCENT

    def build_scorer(self, statistics: Statistics) -> Scorer:
        def compute_scores(weights: Weights | None) -> dict[str, float]:
            signals, noises = sum_over_images(statistics, weights).T
            ratios = np.nan_to_num(np.where(noises == 0, 0, noises / signals), nan=1)
            return {self.name: 100 * (1 - min(ratios.max(), 1))}

        return compute_scores


def _measure_output(
    spec: TensorSpec, actual: NDArray[Any], expected: NDArray[Any]
) -> tuple[float, float]:
    """Return the energy of the signal and of the error, or the total and changed value counts."""
    if spec.dtype != "float32":
        return expected.size, int(np.count_nonzero(actual != expected))
    signal = expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        return float(np.square(signal).sum()), float(np.square(actual - signal).sum())
