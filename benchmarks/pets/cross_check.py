"""mIoU and mAP of a PyTorch module, computed with neither repmaf's code nor pycocotools."""

from pathlib import Path

import numpy as np
import torch
from ground_truth import HEAD_LABELS, IGNORE_INDEX, MASK_LABELS, read_coco_boxes
from inputs import (
    DETECTOR_NORMALIZATION,
    SEGMENTER_NORMALIZATION,
    load_letterboxed_image,
    load_stretched_image,
    normalize_images,
)
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import batched_nms, box_convert, box_iou, clip_boxes_to_image

MIN_SCORE = 0.001
NMS_IOU_THRESHOLD = 0.7
MATCH_IOU_THRESHOLDS = torch.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)


@torch.inference_mode()
def score_segmenter(model: nn.Module, images: Path, masks: Path) -> dict[str, float]:
    """Return the mIoU and pixel accuracy in percent, at the resolution of each mask."""
    class_count = len(MASK_LABELS)
    confusion = np.zeros((class_count, class_count))
    for path in sorted(images.iterdir()):
        with Image.open(masks / f"{path.stem}.png") as image:
            expected = np.array(image)
        logits = model(normalize_images(load_stretched_image(path)[None], SEGMENTER_NORMALIZATION))
        actual = (
            functional.interpolate(logits, expected.shape, mode="bilinear")[0].numpy().argmax(0)
        )
        pairs = (class_count * expected.astype(int) + actual)[expected != IGNORE_INDEX]
        confusion += np.bincount(pairs, minlength=confusion.size).reshape(confusion.shape)
    intersections = confusion.diagonal()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    return {
        "mIoU": 100 * (intersections / unions).mean(),
        "pixel accuracy": 100 * intersections.sum() / confusion.sum(),
    }


@torch.inference_mode()
def score_detector(model: nn.Module, images: Path, annotations: Path) -> dict[str, float]:
    """Return COCO's mAP50-95 and mAP50 in percent, in the pixels of each source image."""
    scores, classes, matches, expected_classes = [], [], [], []
    for name, boxes in read_coco_boxes(annotations).items():
        expected = torch.tensor(boxes)
        corners, image_scores, image_classes = _detect_heads(model, images / name)
        ious = box_iou(corners, box_convert(expected[:, 1:], "xywh", "xyxy"))
        matches.append(_match_boxes(ious * (image_classes[:, None] == expected[:, 0])))
        scores.append(image_scores)
        classes.append(image_classes)
        expected_classes += [box.class_index for box in boxes]
    order = torch.cat(scores).argsort(descending=True, stable=True)
    matches, classes = torch.cat(matches)[order], torch.cat(classes)[order]
    precisions = np.array(
        [
            [
                _compute_average_precision(column.numpy(), expected_classes.count(class_index))
                for column in matches[classes == class_index].T
            ]
            for class_index in range(len(HEAD_LABELS))
        ]
    )
    return {"mAP50-95": 100 * precisions.mean(), "mAP50": 100 * precisions[:, 0].mean()}


def _detect_heads(model: nn.Module, path: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return the corners, scores and classes after NMS, in order of decreasing score."""
    pixels, scale, offset = load_letterboxed_image(path)
    rows = model(normalize_images(pixels[None], DETECTOR_NORMALIZATION))[0].T
    corners = box_convert(rows[:, :4], "cxcywh", "xyxy")
    scores, classes = rows[:, 4:].max(1)
    indices = batched_nms(corners, scores, classes, NMS_IOU_THRESHOLD)
    with Image.open(path) as image:
        corners = clip_boxes_to_image((corners - offset) / scale, (image.height, image.width))
    is_valid = (scores >= MIN_SCORE) & (corners[:, 2:] > corners[:, :2]).all(1)
    indices = indices[is_valid[indices]]
    return corners[indices], scores[indices], classes[indices]


def _match_boxes(ious: Tensor) -> Tensor:
    """Match `ious` [detections, ground truth] greedily, and return [detections, thresholds]."""
    matches = torch.zeros(len(ious), len(MATCH_IOU_THRESHOLDS), dtype=torch.bool)
    is_unmatched = torch.ones(len(MATCH_IOU_THRESHOLDS), ious.shape[1], dtype=torch.bool)
    for index in (ious.amax(1) >= MATCH_IOU_THRESHOLDS[0]).nonzero()[:, 0]:
        best_ious, best_indices = (ious[index] * is_unmatched).max(1)
        matches[index] = best_ious >= MATCH_IOU_THRESHOLDS
        is_unmatched[matches[index], best_indices[matches[index]]] = False
    return matches


def _compute_average_precision(matches: np.ndarray, expected_count: int) -> float:
    """Return the 101-point interpolated precision of `matches`, which are sorted by score."""
    true_positives = matches.cumsum()
    precisions = true_positives / np.arange(1, len(matches) + 1)
    recalls = true_positives / expected_count
    return np.mean([precisions[recalls >= x].max(initial=0) for x in RECALL_THRESHOLDS])
