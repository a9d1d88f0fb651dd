"""Data augmentation of uint8 NHWC batches, on the device where they are stored."""

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from repmaf.data.holdout import Int64Array

# The number of copies of each image in super augmentation. Copy 0 is shifted and flipped, and
# copies 1 to 4 are distorted.
SUPER_AUGMENTATION_COPIES = 5
_MAX_COLOR_JITTER = 0.4
_MAX_ROTATION_DEGREES = 15
_MAX_SCALE_CHANGE = 0.1
_MAX_TRANSLATION = 0.1  # A fraction of the side length.
_MAX_PERSPECTIVE_TILT = 0.2
_BLUR_SIGMA_RANGE = (0.1, 1.0)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_ERASE_VALUE = 128


def shift_and_flip_images(
    pixels: Tensor, max_shift: int, reflect: bool, flip_mask: NDArray[np.bool_], rng: Generator
) -> Tensor:
    """Translate each image by up to `max_shift` pixels per axis, and flip those in `flip_mask`.

    The padding is a reflection if `reflect` is true, and black otherwise.
    """
    image_count, height, width, _ = pixels.shape

    def sample_source_indices(side: int) -> Int64Array:
        """Return the source index of each row or column of each image, or -1 for black padding."""
        padding = min(max_shift, side // 8)
        if reflect:
            indices = np.pad(np.arange(side), padding, "reflect")
        else:
            indices = np.pad(np.arange(side), padding, constant_values=-1)
        offsets = rng.integers(2 * padding + 1, size=(image_count, 1))
        return np.asarray(indices[offsets + np.arange(side)], np.int64)

    rows = sample_source_indices(height)
    columns = sample_source_indices(width)
    columns = np.where(flip_mask[:, None], columns[:, ::-1], columns)
    padded = functional.pad(pixels, (0, 0, 0, 1, 0, 1))
    index = np.arange(image_count)[:, None, None], rows[:, :, None], columns[:, None, :]
    shifted: Tensor = padded[tuple(torch.from_numpy(axis).to(pixels.device) for axis in index)]
    return shifted


def erase_patches(pixels: Tensor, side_fraction: float, rng: Generator) -> Tensor:
    """Fill a random patch of each image in `pixels` with gray.

    The patch's height and width are `side_fraction` of the image's.
    """

    def sample_axis_mask(side: int) -> Tensor:
        length = round(side * side_fraction)
        offsets = np.arange(side) - rng.integers(side - length + 1, size=(len(pixels), 1))
        return torch.from_numpy((offsets >= 0) & (offsets < length)).to(pixels.device)

    row_mask, column_mask = map(sample_axis_mask, pixels.shape[1:3])
    patch_mask = row_mask[:, :, None, None] & column_mask[:, None, :, None]
    return pixels.masked_fill(patch_mask, _ERASE_VALUE)


def distort_copies(pixels: Tensor, copy_indices: Int64Array, rng: Generator) -> Tensor:
    """Apply color jitter, an affine warp, a perspective warp or a blur for `copy_indices` 1-4."""
    images = pixels.permute(0, 3, 1, 2).float()
    distortions = _jitter_colors, _apply_affine_warp, _apply_perspective_warp, _apply_gaussian_blur
    for copy_index, distortion in enumerate(distortions, 1):
        mask = torch.from_numpy(copy_indices == copy_index)
        if mask.any():
            images[mask] = distortion(images[mask], rng)
    return images.round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def _jitter_colors(images: Tensor, rng: Generator) -> Tensor:
    factors = rng.uniform(1 - _MAX_COLOR_JITTER, 1 + _MAX_COLOR_JITTER, (3, len(images), 1, 1, 1))
    brightness, contrast, saturation = images.new_tensor(factors)
    luma = (images * images.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
    mean_luma = luma.mean((2, 3), keepdim=True)
    return torch.mul(mean_luma.lerp(luma.lerp(images, saturation), contrast), brightness)


def _apply_affine_warp(images: Tensor, rng: Generator) -> Tensor:
    image_count = len(images)
    angles = np.radians(rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES, image_count))
    scales = rng.uniform(1 - _MAX_SCALE_CHANGE, 1 + _MAX_SCALE_CHANGE, image_count)
    cos, sin = (np.cos(angles), np.sin(angles)) * scales
    # Grid coordinates range from -1 to 1, so a side has length 2.
    shift_x, shift_y = rng.uniform(-2 * _MAX_TRANSLATION, 2 * _MAX_TRANSLATION, (2, image_count))
    aspect_ratio = images.shape[2] / images.shape[3]
    matrices = np.array([[cos, -sin * aspect_ratio, shift_x], [sin / aspect_ratio, cos, shift_y]])
    grid = functional.affine_grid(
        images.new_tensor(matrices.transpose(2, 0, 1)), list(images.shape), align_corners=False
    )
    return functional.grid_sample(images, grid, align_corners=False)


def _apply_perspective_warp(images: Tensor, rng: Generator) -> Tensor:
    identity = torch.eye(2, 3, device=images.device).expand(len(images), -1, -1)
    grid = functional.affine_grid(identity, list(images.shape), align_corners=False)
    tilts = rng.uniform(-_MAX_PERSPECTIVE_TILT, _MAX_PERSPECTIVE_TILT, (len(images), 1, 1, 2))
    depth = 1 + (grid * images.new_tensor(tilts)).sum(3, keepdim=True)
    return functional.grid_sample(images, grid / depth, align_corners=False)


def _apply_gaussian_blur(images: Tensor, rng: Generator) -> Tensor:
    sigmas = rng.uniform(*_BLUR_SIGMA_RANGE, (len(images), 1))
    taps = np.exp(-0.5 * (np.arange(-1, 2) / sigmas) ** 2)
    kernels_1d = images.new_tensor(taps / taps.sum(1, keepdims=True)).repeat_interleave(3, dim=0)
    padded = functional.pad(images, (1, 1, 1, 1), mode="replicate").flatten(0, 1)
    kernels = kernels_1d[:, None, :, None] * kernels_1d[:, None, None, :]
    return functional.conv2d(padded, kernels, groups=len(padded)).view(images.shape)
