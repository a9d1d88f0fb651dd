"""Resizing, and sampling at coordinates."""

from itertools import product
from typing import Any

import numpy as np

from repmaf.backends.coreml.interpreter_operators.base import Array, Operator, require_support


def _run_resize_bilinear(
    x: Array, target_size_height: int, target_size_width: int, sampling_mode: str
) -> Array:
    for axis, size in ((-2, target_size_height), (-1, target_size_width)):
        input_size = x.shape[axis]
        grids = {
            "DEFAULT": np.arange(size) * input_size / size,
            "STRICT_ALIGN_CORNERS": np.linspace(0, input_size - 1, size),
            "UNALIGN_CORNERS": (np.arange(size) + 0.5) * input_size / size - 0.5,
        }
        require_support(sampling_mode in grids, sampling_mode)
        points = grids[sampling_mode].clip(0, input_size - 1)
        weights = (1 - np.abs(np.arange(input_size)[:, None] - points)).clip(min=0)
        x = np.moveaxis(np.moveaxis(x, axis, -1) @ weights.astype(np.float32), -1, axis)
    return x


def _run_upsample_bilinear(
    x: Array, scale_factor_height: Any, scale_factor_width: Any, align_corners: bool
) -> Array:
    height, width = int(x.shape[-2] * scale_factor_height), int(x.shape[-1] * scale_factor_width)
    mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS"
    return _run_resize_bilinear(x, height, width, mode)


def _run_upsample_nearest_neighbor(
    x: Array, scale_factor_height: Any, scale_factor_width: Any
) -> Array:
    # MIL doesn't document the grid of a fractional scale. Its tests compare it with PyTorch's.
    for axis, scale in ((-2, scale_factor_height), (-1, scale_factor_width)):
        size = int(x.shape[axis] * scale)
        x = x.take(np.arange(size) * x.shape[axis] // size, axis)
    return x


def _resolve_border_indices(indices: Array, size: int, padding_mode: str) -> Array:
    """Map `indices`, which may be outside an axis of `size`, to the elements that pad it."""
    if padding_mode == "reflection":
        period = max(2 * size - 2, 1)
        return np.asarray(np.minimum(indices % period, -indices % period))
    if padding_mode == "symmetric":
        return np.asarray(np.minimum(indices % (2 * size), (-1 - indices) % (2 * size)))
    require_support(padding_mode in ("border", "constant"), f"padding_mode {padding_mode}")
    return indices.clip(0, size - 1)


def _run_resample(
    x: Array,
    coordinates: Array,
    sampling_mode: str,
    padding_mode: str,
    padding_value: Any,
    coordinates_mode: str,
    align_corners: bool,
) -> Array:
    require_support(coordinates_mode == "normalized_minus_one_to_one", coordinates_mode)
    require_support(sampling_mode in ("bilinear", "nearest"), sampling_mode)
    require_support(len(x) == len(coordinates), "two batch sizes")
    sizes = np.array(x.shape[:1:-1])  # Coordinates are (x, y).
    fractions = (coordinates + 1) / 2
    points = fractions * (sizes - 1) if align_corners else fractions * sizes - 0.5
    if sampling_mode == "nearest":
        points = np.rint(points)
    samples = np.arange(len(x))[:, None, None]
    output = np.zeros((*points.shape[:3], x.shape[1]))
    for offset in product((0, 1), repeat=2):
        corners = np.floor(points).astype(int) + offset
        columns, rows = (
            _resolve_border_indices(corners[..., axis], sizes[axis], padding_mode)
            for axis in (0, 1)
        )
        values = x[samples, :, rows, columns]
        if padding_mode == "constant":
            values[((corners < 0) | (corners >= sizes)).any(-1)] = padding_value
        output += values * (1 - np.abs(points - corners)).prod(-1, keepdims=True)
    return output.transpose(0, 3, 1, 2)


OPERATORS: dict[str, Operator] = {
    "resample": _run_resample,
    "resize_bilinear": _run_resize_bilinear,
    "upsample_bilinear": _run_upsample_bilinear,
    "upsample_nearest_neighbor": _run_upsample_nearest_neighbor,
}
