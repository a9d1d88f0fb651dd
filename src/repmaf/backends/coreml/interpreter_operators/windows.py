"""Convolutions and pools, with 1 to 3 spatial axes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from repmaf.backends.coreml.interpreter_operators.base import Array, Operator, require_support


def _slice_last_axes(slices: Iterable[slice]) -> tuple[Any, ...]:
    return (..., *slices)


def _extract_windows(
    x: Array, size: Any, strides: Array, pads: Array, fill: float, dilations: Any = None
) -> Array:
    """Return the sliding windows of `x` as [N, C, *output sizes, *kernel sizes]."""
    dilations = np.ones_like(strides) if dilations is None else dilations
    padded = np.pad(x, [(0, 0), (0, 0), *pads], constant_values=fill)
    spans = tuple((np.array(size) - 1) * dilations + 1)
    windows = sliding_window_view(padded, spans, axis=tuple(range(2, x.ndim)))
    steps = (slice(None, None, step) for step in (*strides, *dilations))
    return np.asarray(windows[_slice_last_axes(steps)])


def _resolve_padding(x: Array, spans: Any, strides: Array, pad_type: str, pad: Array) -> Array:
    """Return a row of leading and trailing padding for each spatial axis of `x`."""
    require_support(pad_type in ("custom", "same", "valid"), f"pad_type {pad_type}")
    if pad_type != "same":
        return pad.reshape(-1, 2) if pad_type == "custom" else np.zeros((x.ndim - 2, 2), int)
    sizes = np.array(x.shape[2:])
    total = ((sizes - 1) // strides * strides + spans - sizes).clip(min=0)
    return np.stack([total // 2, total - total // 2], axis=1)


def _run_conv(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    dilations: Array,
    groups: int,
    bias: Array | None = None,
) -> Array:
    spans = (np.array(weight.shape[2:]) - 1) * dilations + 1
    pads = _resolve_padding(x, spans, strides, pad_type, pad)
    windows = _extract_windows(x, weight.shape[2:], strides, pads, 0, dilations)
    columns = windows.transpose(0, 1, *range(x.ndim, windows.ndim), *range(2, x.ndim))
    columns = columns.reshape(len(x), groups, weight[0].size, -1)
    output: Array = weight.reshape(groups, -1, weight[0].size) @ columns
    return _add_bias(output.reshape(len(x), -1, *windows.shape[2 : x.ndim]), bias)


def _run_conv_transpose(
    x: Array,
    weight: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    dilations: Array,
    groups: int,
    bias: Array | None = None,
    output_shape: Array | None = None,
) -> Array:
    require_support(pad_type != "same", "pad_type same")
    extent = (np.array(x.shape[2:]) - 1) * strides + 1
    sizes = extent + (np.array(weight.shape[2:]) - 1) * dilations
    output = np.zeros((len(x), groups * weight.shape[1], *sizes), np.float32)
    columns = x.reshape(len(x), groups, len(weight) // groups, -1)
    for tap in np.ndindex(*weight.shape[2:]):
        targets = map(slice, tap * dilations, tap * dilations + extent, strides)
        matrices = weight[(..., *tap)].reshape(groups, -1, weight.shape[1]).mT
        output[_slice_last_axes(targets)] += (matrices @ columns).reshape(len(x), -1, *x.shape[2:])
    pads = _resolve_padding(x, None, strides, pad_type, pad)
    require_support(pads.min() >= 0, "a negative pad")
    output = output[_slice_last_axes(map(slice, pads[:, 0], sizes - pads[:, 1]))]
    require_support(
        output_shape is None or output.shape == tuple(output_shape), "another output shape"
    )
    return _add_bias(output, bias)


def _add_bias(output: Array, bias: Array | None) -> Array:
    return output if bias is None else output + bias.reshape(-1, *[1] * (output.ndim - 2))


def _extract_pool_taps(
    x: Array, size: Array, strides: Array, pads: Array, ceil_mode: bool
) -> list[Array]:
    """Return one array per kernel position. Padding is NaN, which the reduction ignores."""
    x = np.where(np.isnan(x), np.inf, x)  # Distinguish a NaN in the input from padding.
    sizes = np.array(x.shape[2:])
    extra = (size - sizes - pads.sum(1)) % strides * bool(ceil_mode)
    # Drop a window that would start beyond the input.
    extra *= sizes + pads.sum(1) + extra - size < sizes + pads[:, 0]
    total_padding = np.stack([pads[:, 0], pads[:, 1] + extra], axis=1)
    windows = _extract_windows(x, size, strides, total_padding, np.nan)
    return [windows[(..., *tap)] for tap in np.ndindex(*size)]


def _run_max_pool(
    x: Array, kernel_sizes: Array, strides: Array, pad_type: str, pad: Array, ceil_mode: bool
) -> Array:
    pads = _resolve_padding(x, kernel_sizes, strides, pad_type, pad)
    return np.asarray(np.fmax.reduce(_extract_pool_taps(x, kernel_sizes, strides, pads, ceil_mode)))


def _run_avg_pool(
    x: Array,
    kernel_sizes: Array,
    strides: Array,
    pad_type: str,
    pad: Array,
    ceil_mode: bool,
    exclude_padding_from_average: bool,
) -> Array:
    pads = _resolve_padding(x, kernel_sizes, strides, pad_type, pad)
    if not exclude_padding_from_average:
        require_support(not (ceil_mode and pads.any()), "counted padding with ceil_mode")
        x = np.pad(x, [(0, 0), (0, 0), *pads])
        pads = np.zeros_like(pads)
    taps = _extract_pool_taps(x, kernel_sizes, strides, pads, ceil_mode)
    return np.asarray(np.nanmean(taps, axis=0))


def _run_sliding_windows(x: Array, axis: int, size: int, stride: int) -> Array:
    axis = int(axis) % x.ndim
    windows = np.moveaxis(sliding_window_view(x, int(size), axis), -1, axis + 1)
    return windows.take(range(0, windows.shape[axis], stride), axis)


OPERATORS: dict[str, Operator] = {
    "avg_pool": _run_avg_pool,
    "conv": _run_conv,
    "conv_transpose": _run_conv_transpose,
    "max_pool": _run_max_pool,
    "sliding_windows": _run_sliding_windows,
}
