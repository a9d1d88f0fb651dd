"""Average precision by pycocotools, and its recomputation for resamples of the images."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repmaf.data.annotations.boxes import CLASS_COLUMN, Boxes
from repmaf.evaluation.bootstrap import Weights


class CocoEvaluation:
    """The matches between the detections and the ground truth of a dataset.

    Args:
        samples: The detections and the ground-truth boxes of each image.
        max_boxes: The maximum number of detections in an image.
    """

    def __init__(self, samples: Sequence[tuple[Boxes, Boxes]], max_boxes: int) -> None:
        detections, targets = zip(*samples, strict=True)
        class_indices = sorted({int(x) for boxes in targets for x in boxes[:, CLASS_COLUMN]})
        with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
            evaluation = COCOeval(
                _build_dataset(targets, "iscrowd", class_indices),
                _build_dataset(detections, "score", class_indices),
                "bbox",
            )
            self._parameters = evaluation.params
            self._parameters.areaRng = [[0, np.inf]]
            self._parameters.maxDets = [max_boxes]
            evaluation.evaluate()
            evaluation.accumulate()
        # [IoU threshold, recall threshold, class], with -1 for a class that has only crowds.
        precisions = evaluation.eval["precision"][..., 0, 0]
        self._precisions = precisions[..., precisions[0, 0] >= 0]
        results_by_class = defaultdict(list)
        for result in filter(None, evaluation.evalImgs):
            results_by_class[result["category_id"]].append(result)
        self._classes = [_ClassMatches(results) for results in results_by_class.values()]

    def compute_average_precisions(self, weights: Weights | None) -> NDArray[np.float64]:
        """Return the mean AP at each IoU threshold, which is NaN if there is no ground truth.

        Without `weights`, the result is that of pycocotools, which is too slow for each resample.
        """
        precisions = self._precisions
        if weights is not None:
            curves = [
                x.compute_precisions(weights, self._parameters.recThrs) for x in self._classes
            ]
            precisions = np.dstack([precisions[..., :0], *(x for x in curves if x is not None)])
        return np.asarray(precisions.sum((1, 2)) / precisions[0].size, np.float64)


class _ClassMatches:
    """One class's detections in order of decreasing score, from pycocotools' per-image results."""

    def __init__(self, results: Sequence[Mapping[str, Any]]) -> None:
        self._target_images = np.array([x["image_id"] for x in results])
        self._target_counts = np.array([np.count_nonzero(x["gtIgnore"] == 0) for x in results])
        scores = np.concatenate([x["dtScores"] for x in results])
        order = np.argsort(-scores, kind="stable")
        counts = [len(x["dtScores"]) for x in results]
        self._images = np.repeat(self._target_images, counts)[order]
        is_matched = np.hstack([x["dtMatches"] for x in results])[:, order] > 0
        is_ignored = np.hstack([x["dtIgnore"] for x in results])[:, order] > 0
        # Precision peaks only at a match, so the many unmatched detections are only counted.
        self._ranks = np.flatnonzero(is_matched.any(axis=0))
        self._is_correct = (is_matched & ~is_ignored)[:, self._ranks]
        self._is_ignored = is_ignored[:, self._ranks]

    def compute_precisions(
        self, weights: Weights, recall_thresholds: NDArray[np.float64]
    ) -> NDArray[np.float64] | None:
        """Return the interpolated precision by IoU and recall threshold, or None if undefined."""
        target_count = (weights[self._target_images] * self._target_counts).sum()
        if not target_count:
            return None
        detection_weights = weights[self._images]
        match_weights = detection_weights[self._ranks]
        correct_counts = (match_weights * self._is_correct).cumsum(axis=1)
        ignored_counts = (match_weights * self._is_ignored).cumsum(axis=1)
        counts = detection_weights.cumsum()[self._ranks] - ignored_counts
        precisions = np.pad(correct_counts / counts.clip(min=1), ((0, 0), (0, 1)))
        envelopes = np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1]
        return np.array(
            [
                envelope[np.searchsorted(recalls, recall_thresholds)]
                for envelope, recalls in zip(envelopes, correct_counts / target_count, strict=True)
            ]
        )


def _build_dataset(images: Sequence[Boxes], field: str, class_indices: Sequence[int]) -> COCO:
    """Return the COCO form of the boxes of `images`, whose fifth column is called `field`."""
    annotations: list[dict[str, Any]] = []
    for image_index, boxes in enumerate(images):
        for left, top, right, bottom, value, class_index in boxes.tolist():
            annotation = {
                "id": len(annotations) + 1,  # pycocotools uses 0 for no match.
                "image_id": image_index,
                "category_id": int(class_index),
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
                field: value,
            }
            annotations.append(annotation)
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": index} for index in class_indices],
        "annotations": annotations,
    }
    dataset.createIndex()
    return dataset
