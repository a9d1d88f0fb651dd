"""Decoding of a detector's output to boxes in the source image, with NMS in NumPy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.annotations.boxes import CLASS_COLUMN, SCORE_COLUMN, Boxes
from repmaf.data.geometry import SourceImage
from repmaf.manifest.postprocessing import BOX_SIZE
from repmaf.types import BoxLayout


@dataclass(frozen=True)
class BoxDecoder:
    """The settings that turn a detector's output into detections.

    Attributes:
        layout: The layout of the output. NMS is applied unless it is "yolov10".
        min_score: The lowest score to keep.
        iou_threshold: The IoU above which a box suppresses a lower-scoring one of its class.
        max_boxes: The maximum number of detections in an image.
    """

    layout: BoxLayout
    min_score: float
    iou_threshold: float
    max_boxes: int

    def decode_boxes(self, output: NDArray[Any], source: SourceImage) -> Boxes:
        """Return the detections in one sample's `output`, in order of decreasing score.

        They are clipped to `source`, and those that are then empty are dropped. A non-finite output
        has no detections.
        """
        if not np.isfinite(output).all():
            return np.empty((0, CLASS_COLUMN + 1))
        boxes = _convert_layout(output, self.layout).astype(np.float64)
        scores = boxes[:, SCORE_COLUMN]
        boxes = boxes[(scores >= self.min_score) & (scores > 0)]  # Unused rows have a score of 0.
        boxes = boxes[np.argsort(-boxes[:, SCORE_COLUMN], kind="stable")]
        if self.layout != "yolov10":
            boxes = suppress_overlaps(boxes, self.iou_threshold, self.max_boxes)
        boxes = boxes[: self.max_boxes]
        boxes[:, :BOX_SIZE] = source.map_boxes(boxes[:, :BOX_SIZE])
        return np.asarray(boxes[(boxes[:, 2:BOX_SIZE] > boxes[:, :2]).all(axis=1)], np.float64)


def compute_ious(boxes: Boxes, others: Boxes) -> NDArray[np.float64]:
    """Return the IoU of each of `boxes` with each of `others`, or 0 if their classes differ."""
    top_left = np.maximum(boxes[:, None, :2], others[:, :2])
    bottom_right = np.minimum(boxes[:, None, 2:BOX_SIZE], others[:, 2:BOX_SIZE])
    intersections = (bottom_right - top_left).clip(min=0).prod(axis=2)
    areas, other_areas = ((x[:, 2:BOX_SIZE] - x[:, :2]).prod(axis=1) for x in (boxes, others))
    unions = (areas[:, None] + other_areas - intersections).clip(min=np.finfo(np.float64).tiny)
    is_same_class = boxes[:, None, CLASS_COLUMN] == others[:, CLASS_COLUMN]
    return np.where(is_same_class, intersections / unions, 0)


def suppress_overlaps(boxes: Boxes, iou_threshold: float, max_boxes: int) -> Boxes:
    """Return the first `max_boxes` that per-class NMS keeps of `boxes`, which are sorted."""
    kept = [boxes[:0]]
    while len(boxes) and len(kept) <= max_boxes:
        best, others = boxes[:1].copy(), boxes[1:]
        kept.append(best)
        boxes = others[compute_ious(best, others)[0] <= iou_threshold]
    return np.concatenate(kept)


def _convert_layout(output: NDArray[Any], layout: BoxLayout) -> NDArray[Any]:
    """Return the corners, the best score and its class for each candidate in `output`."""
    if layout == "yolov10":
        return np.column_stack([output[:, :CLASS_COLUMN], np.rint(output[:, CLASS_COLUMN])])
    if layout == "yolov8":
        output = output.T
        class_scores = output[:, BOX_SIZE:]
    else:
        class_scores = output[:, BOX_SIZE + 1 :] * output[:, BOX_SIZE, None]
    centers, half_sizes = output[:, :2], np.abs(output[:, 2:BOX_SIZE]) / 2
    best = class_scores.max(axis=1), class_scores.argmax(axis=1)
    return np.column_stack([centers - half_sizes, centers + half_sizes, *best])
