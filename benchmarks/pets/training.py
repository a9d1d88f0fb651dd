"""Seeded training of both models from scratch, for a fixed number of steps."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from detector import STRIDE, Detector
from ground_truth import IGNORE_INDEX, read_coco_boxes
from inputs import (
    DETECTOR_NORMALIZATION,
    FILL,
    SEGMENTER_NORMALIZATION,
    SIDE,
    load_letterboxed_image,
    load_stretched_image,
    normalize_images,
)
from PIL import Image
from segmenter import Segmenter
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou_loss

from repmaf.training.muon import Muon

SEED = 0
BATCH_SIZE = 32
KERNEL_LEARNING_RATE = 0.03
OTHER_LEARNING_RATE = 0.004
WARM_UP_FRACTION = 0.03
# Progressive resizing: this fraction of the steps uses smaller images.
SMALL_SIDE_FRACTION = 0.65
SMALL_SIDE = 96
POSITIVE_RADIUS = 1.5 * STRIDE


def train_segmenter(dataset_directory: Path, step_count: int) -> nn.Module:
    """Return a segmenter that is trained on the train split of `dataset_directory`."""
    paths = sorted((dataset_directory / "images/train").iterdir())
    images = torch.stack([load_stretched_image(path) for path in paths])
    masks = torch.stack(
        [_load_signed_mask(dataset_directory / f"masks/train/{path.stem}.png") for path in paths]
    )

    def compute_loss(model: nn.Module, indices: Tensor, side: int) -> Tensor:
        planes = torch.cat([_jitter_colors(images[indices]), masks[indices, None]], 1)
        planes = _warp_images(planes, _sample_transforms(len(indices)), side, "reflection")
        logits = model(normalize_images(planes[:, :3] + FILL, SEGMENTER_NORMALIZATION))
        signs = planes[:, 3]
        losses = functional.softplus((logits[:, 0] - logits[:, 1]) * signs.sign())
        return (losses * signs.abs()).mean()

    return _train_model(Segmenter, compute_loss, len(paths), step_count)


def train_detector(dataset_directory: Path, step_count: int) -> nn.Module:
    """Return a detector that is trained on the train split of `dataset_directory`."""
    boxes_by_name = read_coco_boxes(dataset_directory / "annotations/train.json")
    box_count = max(map(len, boxes_by_name.values()))
    samples = []
    for name, boxes in boxes_by_name.items():
        image, scale, offset = load_letterboxed_image(dataset_directory / "images/train" / name)
        rows = torch.tensor((boxes * box_count)[:box_count])  # Padded by repetition.
        corners = box_convert(rows[:, 1:], "xywh", "xyxy") * scale + offset
        samples.append((image, corners, rows[:, 0].long()))
    images, corners, classes = map(torch.stack, zip(*samples, strict=True))

    def compute_loss(model: nn.Module, indices: Tensor, side: int) -> Tensor:
        transforms = _sample_transforms(len(indices))
        pixels = _warp_images(_jitter_colors(images[indices]), transforms, side, "zeros") + FILL
        outputs = model(normalize_images(pixels, DETECTOR_NORMALIZATION))
        targets = _warp_boxes(corners[indices], transforms, side)
        return _compute_detection_loss(*outputs, targets, classes[indices])

    return _train_model(Detector, compute_loss, len(images), step_count)


def _train_model(
    factory: Callable[[], nn.Module],
    compute_loss: Callable[[nn.Module, Tensor, int], Tensor],
    image_count: int,
    step_count: int,
) -> nn.Module:
    torch.manual_seed(SEED)
    model = factory().to(memory_format=torch.channels_last)
    kernels, others = [], []
    for name, parameter in model.named_parameters():
        (kernels if parameter.ndim == 4 and "head" not in name else others).append(parameter)
    learning_rates = {
        Muon(kernels, momentum=0.85, hold_norm=True): KERNEL_LEARNING_RATE,
        torch.optim.AdamW(others, betas=(0.85, 0.99), fused=True): OTHER_LEARNING_RATE,
    }
    losses = []
    start_time = time.process_time()
    for step, indices in zip(range(step_count), _iterate_batches(image_count), strict=False):
        progress = (step + 0.5) / step_count
        loss = compute_loss(model, indices, SMALL_SIDE if progress < SMALL_SIDE_FRACTION else SIDE)
        model.zero_grad()
        loss.backward()
        rate_factor = min(progress / WARM_UP_FRACTION, 1 - progress)
        for optimizer, learning_rate in learning_rates.items():
            optimizer.param_groups[0]["lr"] = learning_rate * rate_factor
            optimizer.step()
        losses.append(loss.item())
        if (step + 1) % 100 == 0:
            print(
                f"{factory.__name__}: step {step + 1} of {step_count}, loss "
                f"{np.mean(losses[-100:]):.3f}, {time.process_time() - start_time:.0f} s of CPU",
                flush=True,
            )
    return model.to(memory_format=torch.contiguous_format).eval()


def _iterate_batches(image_count: int) -> Iterator[Tensor]:
    """Yield the indices of each batch, shuffled for each epoch, without end."""
    batch_count = max(1, image_count // BATCH_SIZE)
    while True:
        yield from torch.randperm(image_count).split(BATCH_SIZE)[:batch_count]


def _load_signed_mask(path: Path) -> Tensor:
    """Return int8 [SIDE, SIDE], which is 1 for the pet, -1 for background and 0 if ignored."""
    with Image.open(path) as image:
        mask = np.array(image.resize((SIDE, SIDE), Image.Resampling.NEAREST))
    return torch.from_numpy((mask == 1).astype(np.int8) * 2 - (mask != IGNORE_INDEX))


def _jitter_colors(images: Tensor) -> Tensor:
    """Return `images - FILL` with random saturation, contrast and channel gains."""
    count = len(images)
    saturation = torch.empty(count, 1, 1).uniform_(0.6, 1.3)
    gains = torch.empty(count, 1, 1).uniform_(0.7, 1.25) * torch.empty(count, 3, 1).uniform_(
        0.92, 1.08
    )
    matrices = gains * (saturation * torch.eye(3) + (1 - saturation) / 3)
    return (matrices @ (images.flatten(2).float() - FILL)).view(images.shape)


def _sample_transforms(count: int) -> tuple[Tensor, Tensor]:
    """Return random scales and shifts [count, 2] from output to input coordinates in [-1, 1]."""
    scales = torch.empty(count, 1).uniform_(0.68, 1.15) * torch.empty(count, 2).uniform_(0.9, 1.1)
    scales[:, 0] *= torch.randint(2, (count,)) * 2 - 1  # A horizontal flip.
    return scales, torch.empty(count, 2).uniform_(-0.18, 0.18)


def _warp_images(
    images: Tensor, transforms: tuple[Tensor, Tensor], side: int, padding_mode: str
) -> Tensor:
    scales, shifts = (values[..., None] for values in transforms)
    x, y = (((torch.arange(side) + 0.5) * 2 / side - 1) * scales + shifts).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3)
    return functional.grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def _warp_boxes(corners: Tensor, transforms: tuple[Tensor, Tensor], side: int) -> Tensor:
    """Return `corners` [batch, boxes, 4] in the output of `_warp_images`, clipped to it."""
    scales, shifts = (values[:, None, None] for values in transforms)
    points = (corners.unflatten(2, (2, 2)) * 2 / SIDE - 1 - shifts) / scales
    return ((points.clamp(-1, 1) + 1) * side / 2).sort(2).values.flatten(2)


def _compute_detection_loss(
    corners: Tensor, logits: Tensor, centers: Tensor, boxes: Tensor, classes: Tensor
) -> Tensor:
    """Return the sum of the box losses and the quality focal loss (Li et al., 2020).

    Each cell is assigned to the nearest of `boxes` [batch, boxes, 4]. It is a positive if it is in
    that box and within POSITIVE_RADIUS of the box's center.
    """
    corners, logits, centers = corners.mT, logits.mT, centers.mT
    box_centers = (boxes[..., :2] + boxes[..., 2:]) / 2
    distances, nearest = (centers[:, :, None] - box_centers[:, None]).norm(dim=3).min(2)
    targets = boxes.take_along_dim(nearest[..., None], 1)
    is_inside = ((centers > targets[..., :2]) & (centers < targets[..., 2:])).all(2)
    is_positive = is_inside & (distances < POSITIVE_RADIUS)

    corners, targets = corners[is_positive], targets[is_positive]
    giou_losses = generalized_box_iou_loss(corners, targets)
    box_loss = 2 * giou_losses.sum() + (corners - targets).abs().sum() / (8 * STRIDE)

    target_scores = torch.zeros_like(logits)
    one_hot = functional.one_hot(classes.gather(1, nearest)[is_positive], logits.shape[2])
    target_scores[is_positive] = one_hot * (1 - giou_losses.detach()).clamp(min=0.1)[:, None]
    entropies = functional.binary_cross_entropy_with_logits(logits, target_scores, reduction="none")
    class_loss = (entropies * (logits.sigmoid() - target_scores).square()).sum()
    return (box_loss + 2 * class_loss) / is_positive.sum().clamp(min=1)
