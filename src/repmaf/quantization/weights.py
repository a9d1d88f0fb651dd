"""Per-channel INT8 quantization of weights, in the full range or in one that can't saturate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits. 255 * 128 fits, and 255 * 129 does
# not, so in the reduced range the magnitudes of any two weights of a channel sum to at most this.
MAX_PAIR_SUM = 128
MAX_WEIGHT = 127
_ADJACENT_PIXEL_CORRELATION = 0.8


def compute_min_scales(weight: NDArray[Any], is_reduced: bool = True) -> NDArray[Any]:
    """Return each output channel's smallest scale at which `weight` is within its range."""
    magnitudes = np.pad(np.abs(weight).reshape(len(weight), -1), ((0, 0), (1, 0)))
    if not is_reduced:
        return np.asarray(magnitudes.max(1) / MAX_WEIGHT)
    return np.asarray(np.partition(magnitudes, -2)[:, -2:].sum(1) / (MAX_PAIR_SUM - 2))


def quantize_weight(
    weight: NDArray[Any], scales: NDArray[Any], is_reduced: bool = True
) -> NDArray[np.int8]:
    """Quantize `weight` with per-channel `scales`, compensating each tap's error in later taps.

    This is the update of GPTQ (Frantar et al., 2022) over the taps of each kernel. It cancels much
    of the error because adjacent pixels are correlated.
    """
    height, width = weight.shape[2:] or (1, 1)
    scaled = weight.reshape(*weight.shape[:2], -1) / scales[:, None, None].astype(np.float64)
    limits = compute_limits(scaled, is_reduced)
    covariance = np.kron(_build_axis_covariance(height), _build_axis_covariance(width))
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(covariance)).T
    for tap, row in enumerate(cholesky_factor):
        rounded = np.rint(scaled[..., tap]).clip(-limits[..., tap], limits[..., tap])
        scaled -= (scaled[..., tap] - rounded)[..., None] * (row / row[tap])
    return np.asarray(np.rint(scaled), np.int8).reshape(weight.shape)


def compute_limits(scaled_weight: NDArray[Any], is_reduced: bool) -> NDArray[Any]:
    """Return the largest magnitude that each entry of `scaled_weight` may be rounded to."""
    if not is_reduced:
        return np.full(scaled_weight.shape, MAX_WEIGHT)
    magnitudes = np.abs(scaled_weight).reshape(len(scaled_weight), -1)
    peak_limit = np.ceil(magnitudes.max(1, keepdims=True)).clip(MAX_PAIR_SUM // 2, MAX_WEIGHT)
    is_peak = np.arange(magnitudes.shape[1]) == magnitudes.argmax(1, keepdims=True)
    return np.where(is_peak, peak_limit, MAX_PAIR_SUM - peak_limit).reshape(scaled_weight.shape)


def _build_axis_covariance(tap_count: int) -> NDArray[Any]:
    distances = np.abs(np.arange(tap_count) - np.arange(tap_count)[:, None])
    return np.asarray(_ADJACENT_PIXEL_CORRELATION**distances)
