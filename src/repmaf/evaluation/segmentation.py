"""Decoding of a segmenter's output, mIoU, and the agreement of two models' masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.geometry import SourceImage
from repmaf.data.masks import MAX_CLASSES, NO_CLASS, Mask
from repmaf.evaluation.bootstrap import BootstrapMetric, Scorer, Weights, sum_over_images
from repmaf.evaluation.metrics import Metric, Outputs, Predictions, Statistics, get_logits
from repmaf.utils.numerics import build_object_array

_PROBABILITY_MARGIN = 0.01  # A sigmoid in low precision can exceed 0 to 1 by a rounding error.


def decode_mask(output: NDArray[Any], source: SourceImage) -> Mask:
    """Return the class of each pixel of `source`, from one sample's `output` at any resolution.

    A float output is [classes, height, width], and is interpolated before the argmax. One channel
    is the logit of class 1 or, if every value is from 0 to 1, its probability. Any other type has
    class indices. Cropped pixels, and all pixels of a non-finite output, are `NO_CLASS`.
    """
    if output.dtype.kind != "f":
        indices = output.reshape(output.shape[-2:]).astype(np.int64)
        indices[(indices < 0) | (indices >= MAX_CLASSES)] = NO_CLASS
        return source.map_plane(indices.astype(np.int32), NO_CLASS)
    mask = np.full(source.size, NO_CLASS, np.int32)
    if not np.isfinite(output).all():
        return mask
    planes = output.astype(np.float32)
    if len(planes) == 1:
        is_probability = np.abs(planes - 0.5).max() <= 0.5 + _PROBABILITY_MARGIN
        planes = np.concatenate([np.full_like(planes, 0.5 if is_probability else 0), planes])
    best_scores = np.full(source.size, -np.inf, np.float32)
    for index, plane in enumerate(planes):  # One class at a time, to limit memory use.
        scores = source.map_plane(plane, -np.inf)
        mask[scores > best_scores] = index
        np.maximum(best_scores, scores, out=best_scores)
    return mask


class _MaskMetric(BootstrapMetric):
    undefined_reason = "every pixel is ignored"

    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> Predictions:
        samples = zip(get_logits(outputs), sources, strict=True)
        return build_object_array(decode_mask(output, source) for output, source in samples)


class MaskAgreement(_MaskMetric):
    """The percentage of pixels to which two models assign the same class."""

    name = "mask agreement"

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return np.array(
            [
                [np.count_nonzero((mask == target) & (target >= 0)), np.count_nonzero(target >= 0)]
                for mask, target in zip(predictions, targets, strict=True)
            ]
        )

    def build_scorer(self, statistics: Statistics) -> Scorer:
        return lambda weights: {self.name: 100 * np.divide(*sum_over_images(statistics, weights))}


class MeanIoU(_MaskMetric):
    """The intersection over union of each class across the dataset, averaged over the classes.

    A class that is in neither the masks nor the predictions is omitted.
    """

    name = "mIoU"

    @property
    def agreement(self) -> Metric:
        return MaskAgreement()

    def load_targets(self, targets: NDArray[Any], sources: Sequence[SourceImage]) -> Predictions:
        pairs = zip(targets, sources, strict=True)
        return build_object_array(target.load_target(source) for target, source in pairs)

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return build_object_array(map(_count_pixels, predictions, targets))

    def build_scorer(self, statistics: Statistics) -> Scorer:
        rows = np.concatenate(list(statistics))
        image_indices = np.repeat(np.arange(len(statistics)), [len(x) for x in statistics])

        def compute_scores(weights: Weights | None) -> dict[str, float]:
            counts = rows[:, 1:] if weights is None else rows[:, 1:] * weights[image_indices, None]
            correct, predicted, labeled = (np.bincount(rows[:, 0], column) for column in counts.T)
            union = predicted + labeled - correct
            ious = correct[union > 0] / union[union > 0]
            return {
                self.name: 100 * np.divide(ious.sum(), len(ious)),
                "pixel accuracy": 100 * np.divide(correct.sum(), labeled.sum()),
            }

        return compute_scores


def _count_pixels(mask: Mask, target: Mask) -> NDArray[np.int64]:
    """Return a row for each class that occurs: its index and correct, predicted and true counts."""
    is_scored = target != NO_CLASS
    mask, target = mask[is_scored], target[is_scored]
    class_count = max(mask.max(initial=0), target.max(initial=0)) + 1
    columns = (target[mask == target], mask[mask != NO_CLASS], target)
    counts = [np.bincount(classes, minlength=class_count) for classes in columns]
    rows = np.stack([np.arange(class_count), *counts], axis=1)
    return np.asarray(rows[rows[:, 1:].any(axis=1)], np.int64)
