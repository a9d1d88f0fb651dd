"""Per-column scales that normalize the error of an output's sketch.

One output often has parts of different magnitudes, such as boxes in pixels and scores under 1.
The model doesn't declare that layout, so the scales are estimated from the reference's values.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from repmaf.manifest.reference import Floats, split_columns
from repmaf.manifest.tensors import TensorSpec

_MAX_PERIOD = 2048
_MAX_VECTOR_PERIOD = 256
_MIN_PERIOD_GAIN = 0.05  # In the mean logarithm of the scales.
_MAX_WINDOW = 8
_MIN_DENSITY = 0.25  # A column with a smaller fraction of nonzero values has no scale of its own.
# A runtime's sigmoid has an absolute error: 2**-22 in FP32, and 2**-14 in FP16. Divided by this
# scale, each is about the minimum tolerance of its precision.
_MIN_PROBABILITY_SCALE = 0.025
_FP16_ROUNDOFF = 2.0**-11
# Rounding noise of over this multiple of the median indicates catastrophic cancellation.
_OUTLIER_FACTOR = 4


class ColumnStatistics(NamedTuple):
    """Statistics of the values that are summed into each column of a sketch."""

    norms: Floats  # The L2 norms.
    densities: Floats  # The fraction of the values that are not zero.


def choose_period(sample: NDArray[Any], spec: TensorSpec) -> int:
    """Return the channel interleaving period that best separates small and large values."""
    size = math.prod(spec.shape)
    if len(spec.shape) > 1:
        trailing_sizes = (math.prod(spec.shape[axis:]) for axis in range(1, len(spec.shape)))
        candidates = [period for period in trailing_sizes if period <= _MAX_PERIOD]
    else:
        limit = min(_MAX_VECTOR_PERIOD, size // _MAX_WINDOW)
        candidates = [period for period in range(2, limit + 1) if size % period == 0]

    def compute_cost(period: int) -> float:
        norms = measure_columns(sample, spec, period).norms
        scales = _smooth_scales(norms, max_norm=float(norms.max()))
        return float(np.log(scales).mean()) + (_MIN_PERIOD_GAIN if period > 1 else 0)

    return min([1, *candidates], key=compute_cost)


def measure_columns(sample: NDArray[Any], spec: TensorSpec, period: int) -> ColumnStatistics:
    """Return the statistics of the values in each column of the sketch of `sample`."""
    row = np.nan_to_num(sample.reshape(1, -1).astype(np.float64), posinf=0, neginf=0)
    squares, counts, nonzero_counts, probability_counts = (
        split_columns(values.astype(np.float64), period, spec.sketch_width)[0]
        for values in (row * row, np.ones_like(row), row != 0, (row > 0) & (row < 1))
    )
    min_squares = np.where(probability_counts == counts, counts * _MIN_PROBABILITY_SCALE**2, 0)
    return ColumnStatistics(np.sqrt(np.maximum(squares, min_squares)), nonzero_counts / counts)


def compute_scales(statistics: Sequence[ColumnStatistics], fp16_differences: Floats) -> Floats:
    """Return the scale of each column of one output's sketch.

    Args:
        statistics: The column statistics of each probe.
        fp16_differences: The error of the sketch on each probe under FP16 rounding. A column that
            is small only because its terms cancel has their rounding error, so it is assigned their
            scale.
    """
    norms, densities = np.stack(statistics, axis=1)
    peaks = norms.max(0)
    # A sparse ReLU output doesn't indicate the scale of the ReLU's input.
    is_dense = densities.mean(0) >= _MIN_DENSITY
    scales = _smooth_scales(peaks * is_dense, max_norm=float(peaks.max()))
    noise = np.sqrt(np.square(np.nan_to_num(fp16_differences, posinf=0, neginf=0)).mean(0))
    typical_error = max(float(np.median(noise / scales)), _FP16_ROUNDOFF)
    return np.asarray(np.clip(noise / (_OUTLIER_FACTOR * typical_error), scales, scales.max()))


def _smooth_scales(norms: Floats, max_norm: float) -> Floats:
    """Return the morphological closing of `norms`, which fills narrow local minima."""
    window = min(max(len(norms) // 16, 1), _MAX_WINDOW)
    dilated = sliding_window_view(np.pad(norms, window - 1), window).max(1)
    closed = sliding_window_view(dilated, window).min(1)
    # A part that is always zero has no scale of its own.
    tiny = float(np.finfo(np.float32).tiny)
    return np.where(closed > tiny, closed, max(max_norm, tiny))
