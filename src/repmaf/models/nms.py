"""Batched non-maximum suppression with a fixed output shape, which exports to ONNX."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from repmaf.manifest.postprocessing import BOX_SIZE, CANDIDATES_NAME, DETECTIONS_NAME, NmsSpec
from repmaf.manifest.tensors import Tensors
from repmaf.types import BoxLayout


@torch.library.custom_op("repmaf::nms_mask", mutates_args=())
def compute_nms_mask(boxes: Tensor, scores: Tensor, max_boxes: int, iou_threshold: float) -> Tensor:
    """Return 1 for the first `max_boxes` of the [batch, N, 4] `boxes` that NMS keeps, or else 0."""
    from torchvision.ops import nms

    mask = torch.zeros_like(scores)
    for index in range(len(boxes)):
        mask[index, nms(boxes[index], scores[index], iou_threshold)[:max_boxes]] = 1
    return mask


@compute_nms_mask.register_fake
def _infer_mask_shape(
    boxes: Tensor, scores: Tensor, max_boxes: int, iou_threshold: float
) -> Tensor:
    return torch.empty_like(scores)


def apply_nms(output: Tensor, layout: BoxLayout, spec: NmsSpec) -> dict[str, Tensor]:
    """Decode a detector's `output`, and return the two outputs that `NmsSpec` describes."""
    if layout == "yolov8":
        output = output.transpose(1, 2)
        class_scores = output[..., BOX_SIZE:]
    else:
        class_scores = output[..., BOX_SIZE + 1 :] * output[..., BOX_SIZE : BOX_SIZE + 1]
    centers, half_sizes = output[..., :2], output[..., 2:BOX_SIZE].abs() / 2
    boxes = torch.cat([centers - half_sizes, centers + half_sizes], 2)
    scores = class_scores.amax(2)
    classes = class_scores.argmax(2, keepdim=True).to(boxes.dtype)

    # Each class is shifted to its own region, so that boxes suppress only those of their class.
    extent = 2 * boxes.abs().amax((1, 2), keepdim=True) + 1
    mask = compute_nms_mask(boxes + classes * extent, scores, spec.max_boxes, spec.iou_threshold)
    candidates = torch.cat([boxes, scores[..., None]], 2)
    rows = torch.cat([candidates, classes], 2) * mask[..., None]
    indices = (scores * mask).topk(spec.max_boxes).indices
    detections = rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[2]))
    return {DETECTIONS_NAME: detections, CANDIDATES_NAME: candidates}


def apply_nms_to_array(output: NDArray[Any], layout: BoxLayout, spec: NmsSpec) -> Tensors:
    """Return the result of `apply_nms` for a NumPy array, as NumPy arrays."""
    return {name: x.numpy() for name, x in apply_nms(torch.tensor(output), layout, spec).items()}
