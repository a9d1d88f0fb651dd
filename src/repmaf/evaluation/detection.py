"""A detector's metrics: COCO's mAP, and the boxes that two models have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.annotations.boxes import SCORE_COLUMN, Boxes
from repmaf.data.geometry import SourceImage
from repmaf.evaluation.bootstrap import BootstrapMetric, Scorer, Weights, sum_over_images
from repmaf.evaluation.box_decoding import BoxDecoder, compute_ious
from repmaf.evaluation.metrics import Metric, Outputs, Predictions, Statistics, get_logits
from repmaf.options.predict import DEFAULT_MIN_SCORE
from repmaf.types import DEFAULT_IOU_THRESHOLD, BoxLayout
from repmaf.utils.numerics import build_object_array

_MIN_EVALUATED_SCORE = 0.001
_MAX_EVALUATED_BOXES = 100
_MIN_MATCH_IOU = 0.5
_MAX_MATCH_SCORE_DIFFERENCE = 0.1


class _BoxMetric(BootstrapMetric):
    def __init__(self, layout: BoxLayout) -> None:
        self._decoder = BoxDecoder(
            layout, _MIN_EVALUATED_SCORE, DEFAULT_IOU_THRESHOLD, _MAX_EVALUATED_BOXES
        )

    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> Predictions:
        samples = zip(get_logits(outputs), sources, strict=True)
        return build_object_array(self._decoder.decode_boxes(*sample) for sample in samples)


class MatchedBoxes(_BoxMetric):
    """The percentage of both models' confident boxes that have a counterpart in the other model.

    A counterpart may be below the confidence threshold, so a score that crosses it is no mismatch.
    """

    name = "matched boxes"
    undefined_reason = f"neither model finds a box with a score of {DEFAULT_MIN_SCORE} or more"

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return np.array(list(map(_count_matches, predictions, targets)))

    def build_scorer(self, statistics: Statistics) -> Scorer:
        return lambda weights: {self.name: 100 * np.divide(*sum_over_images(statistics, weights))}


class MeanAveragePrecision(_BoxMetric):
    """COCO's mean average precision, over the IoU thresholds 0.5 to 0.95 and at 0.5."""

    name = "mAP50-95"
    resample_count = 200
    undefined_reason = "the images have no boxes other than crowds"

    @property
    def agreement(self) -> Metric:
        return MatchedBoxes(self._decoder.layout)

    def load_targets(self, targets: NDArray[Any], sources: Sequence[SourceImage]) -> Predictions:
        pairs = zip(targets, sources, strict=True)
        return build_object_array(target.load_target(source) for target, source in pairs)

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return build_object_array(zip(predictions, targets, strict=True))

    def build_scorer(self, statistics: Statistics) -> Scorer:
        from repmaf.evaluation.coco_evaluation import CocoEvaluation  # Imports pycocotools.

        evaluation = CocoEvaluation(list(statistics), _MAX_EVALUATED_BOXES)

        def compute_scores(weights: Weights | None) -> dict[str, float]:
            precisions = evaluation.compute_average_precisions(weights)
            return {self.name: 100 * precisions.mean(), "mAP50": 100 * precisions[0]}

        return compute_scores


def _count_matches(boxes: Boxes, others: Boxes) -> tuple[int, int]:
    """Match `boxes` one-to-one with `others`. Return the matched and total confident counts."""
    is_confident, is_other_confident = (
        x[:, SCORE_COLUMN] >= DEFAULT_MIN_SCORE for x in (boxes, others)
    )
    ious = compute_ious(boxes, others)
    differences = np.abs(boxes[:, None, SCORE_COLUMN] - others[:, SCORE_COLUMN])
    rows, columns = np.nonzero(
        (ious >= _MIN_MATCH_IOU) & (differences <= _MAX_MATCH_SCORE_DIFFERENCE)
    )
    is_matched, is_other_matched = np.zeros(len(boxes), bool), np.zeros(len(others), bool)
    for index in np.argsort(-ious[rows, columns], kind="stable"):
        row, column = rows[index], columns[index]
        if not (is_matched[row] or is_other_matched[column]):
            is_matched[row] = is_other_matched[column] = True
    matched_count = is_matched[is_confident].sum() + is_other_matched[is_other_confident].sum()
    return int(matched_count), int(is_confident.sum() + is_other_confident.sum())
