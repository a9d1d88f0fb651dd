"""Operators that create, reshape, slice or join tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from repmaf.backends.coreml.interpreter_operators.base import Array, Operator, require_support


def _run_pad(x: Array, pad: Array, mode: str, constant_val: Any) -> Array:
    widths = np.array([(0, 0)] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist())
    if mode == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    require_support(not widths[:-2].any(), f"mode {mode} before the last two axes")
    limits = np.array(x.shape) - (mode == "reflect")
    require_support(np.all(widths.max(1) <= limits), f"mode {mode} beyond the input's size")
    return np.pad(x, widths, "edge" if mode == "replicate" else "reflect")


def _run_slice_by_index(
    x: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Array:
    key: list[Any] = []
    for axis in range(x.ndim):
        start = None if begin_mask is not None and begin_mask[axis] else begin[axis]
        stop = None if end_mask is not None and end_mask[axis] else end[axis]
        if squeeze_mask is not None and squeeze_mask[axis]:
            key.append(start or 0)
        else:
            key.append(slice(start, stop, 1 if stride is None else stride[axis]))
    return np.asarray(x[tuple(key)])


def _run_slice_by_size(x: Array, begin: Array, size: Array) -> Array:
    begin = np.where(begin < 0, begin + x.shape, begin)
    return x[tuple(map(slice, begin, np.where(size == -1, x.shape, begin + size)))]


def _run_crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


def _run_split(
    x: Array, axis: int, num_splits: int = 0, split_sizes: Any = ()
) -> tuple[Array, ...]:
    return tuple(np.split(x, np.cumsum(split_sizes)[:-1] if len(split_sizes) else num_splits, axis))


def _run_concat(values: Sequence[Array], axis: int, interleave: bool) -> Array:
    result = np.concatenate([np.atleast_1d(value) for value in values], axis)
    if interleave:
        return np.stack(values, axis % result.ndim + 1).reshape(result.shape)
    return result


def _run_reshape(x: Array, shape: Array) -> Array:
    if not shape.all():
        require_support(len(shape) == np.ndim(x), "a dimension of 0 with another rank")
        shape = np.where(shape == 0, x.shape, shape)
    return np.reshape(x, shape)


def _run_squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axis for axis in axes if x.shape[axis] == 1))


def _run_band_part(x: Array, lower: int, upper: int) -> Array:
    x = x if lower < 0 else np.triu(x, -lower)
    return x if upper < 0 else np.tril(x, upper)


def _run_pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    batch, _, height, width = x.shape
    blocks = x.reshape(batch, -1, upscale_factor, upscale_factor, height, width)
    sizes = height * upscale_factor, width * upscale_factor
    return blocks.transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, *sizes)


def _run_pixel_unshuffle(x: Array, downscale_factor: int) -> Array:
    height, width = (size // int(downscale_factor) for size in x.shape[2:])
    blocks = x.reshape(len(x), -1, height, downscale_factor, width, downscale_factor)
    return blocks.transpose(0, 1, 3, 5, 2, 4).reshape(len(x), -1, height, width)


def _shuffle_channels(x: Array, group_count: int) -> Array:
    return x.reshape(len(x), group_count, -1, *x.shape[2:]).swapaxes(1, 2).reshape(x.shape)


OPERATORS: dict[str, Operator] = {
    "band_part": _run_band_part,
    "concat": _run_concat,
    "crop": _run_crop,
    # These two have TensorFlow's channel order, in which the position in the block is outermost.
    "depth_to_space": lambda x, block_size: _run_pixel_shuffle(
        _shuffle_channels(x, block_size**2), block_size
    ),
    "space_to_depth": lambda x, block_size: _shuffle_channels(
        _run_pixel_unshuffle(x, block_size), x.shape[1]
    ),
    "expand_dims": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "fill": lambda shape, value: np.full(shape, value),
    "fill_like": lambda ref_tensor, value: np.full(np.shape(ref_tensor), value),
    "identity": lambda x: x,
    "pad": _run_pad,
    "pixel_shuffle": _run_pixel_shuffle,
    "pixel_unshuffle": _run_pixel_unshuffle,
    "range_1d": lambda start, end, step: np.arange(start, end, step),
    "reshape": _run_reshape,
    "reverse": lambda x, axes=None: np.flip(x, None if axes is None else tuple(axes)),
    "shape": lambda x: np.array(np.shape(x)),
    "slice_by_index": _run_slice_by_index,
    "slice_by_size": _run_slice_by_size,
    "split": _run_split,
    "squeeze": _run_squeeze,
    "stack": lambda values, axis: np.stack(values, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, perm: x.transpose(perm),
}
