"""Calibration: activation statistics on the calibration set, and the ranges derived from them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx.session import OrtSession
from repmaf.data.preprocessing import choose_batch_size
from repmaf.data.splits import Splits
from repmaf.errors import InputError
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import Tensors, get_batch_size
from repmaf.types import Calibrator

Range = tuple[float, float]  # Always includes 0, which zero padding needs.

CALIBRATION_IMAGE_COUNT = 256
_MAX_BATCH_SIZE = 8
_SAMPLE_SIZE = 2**17  # The number of values sampled from each activation.
_TAIL_FRACTION = 1e-4  # The fraction that the percentile calibrator clips at each end.


@dataclass(frozen=True)
class ActivationStatistics:
    """The per-channel minimum, maximum and mean of an activation, and a sample of its values."""

    minimum: NDArray[Any]
    maximum: NDArray[Any]
    mean: NDArray[Any]
    sample: NDArray[Any]
    # The mean over the batches of each channel's largest magnitude, which outliers affect less.
    typical_peaks: NDArray[Any]

    @property
    def peaks(self) -> NDArray[Any]:
        """The largest magnitude in each channel."""
        return np.asarray(np.maximum(-self.minimum, self.maximum))


def load_calibration_set(splits: Splits, spec: InputSpec) -> list[Tensors]:
    """Return about `CALIBRATION_IMAGE_COUNT` training images of `splits`, as batches of inputs."""
    batch_size = min(_MAX_BATCH_SIZE, choose_batch_size(spec.preprocessing.size))
    batches: list[Tensors] = []
    for images in filter(len, splits.iterate_training_batches(batch_size)):
        batches.append(spec.prepare_inputs(images.pixels))
        if count_samples(batches) >= CALIBRATION_IMAGE_COUNT:
            break
    return batches


def count_samples(batches: Sequence[Tensors]) -> int:
    """Return the total number of samples in `batches`."""
    return sum(map(get_batch_size, batches))


def iterate_activations(
    model: ir.Model,
    names: Collection[str],
    batches: Sequence[Tensors],
    threads: int,
    floors: Mapping[str, NDArray[Any]],
) -> Iterator[Tensors]:
    """Yield the values `names` of `model` for each of `batches`, as [rows, channels, positions].

    A value in `floors` is clipped to that minimum, which may differ by channel.
    """
    values = ir.convenience.create_value_mapping(model.graph)
    # The size of a symbolic axis may differ between batches, so it is not a channel axis.
    sizes = {name: list(values[name].shape or ())[1:2] for name in names}
    has_channels = {name: all(isinstance(size, int) for size in x) for name, x in sizes.items()}
    with OrtSession(serialize_model(model, names), threads) as session:
        for batch in batches:
            activations = session.run(batch)
            for name, activation in activations.items():
                shape = (
                    activation.shape[:2] if has_channels[name] and activation.ndim > 1 else (1, 1)
                )
                activations[name] = activation.reshape(*shape, -1)
                if name in floors:
                    activations[name] = np.maximum(activations[name], floors[name].reshape(-1, 1))
            yield activations


def collect_statistics(
    model: ir.Model,
    names: Collection[str],
    calibration_set: Sequence[Tensors],
    threads: int,
    floors: Mapping[str, NDArray[Any]] | None = None,
) -> dict[str, ActivationStatistics]:
    """Return the statistics of the values that `iterate_activations` yields on `calibration_set`.

    Raises:
        InputError: One of those values is not finite.
    """
    generator = np.random.default_rng(0)
    sample_count = count_samples(calibration_set)
    batch_statistics: dict[str, list[ActivationStatistics]] = {name: [] for name in names}
    results = iterate_activations(model, names, calibration_set, threads, floors or {})
    for batch, activations in zip(calibration_set, results, strict=True):
        fraction = get_batch_size(batch) / sample_count
        for name, activation in activations.items():
            batch_statistics[name].append(_summarize_batch(activation, fraction, generator))
    return {name: _merge_statistics(name, parts) for name, parts in batch_statistics.items()}


def _summarize_batch(
    activation: NDArray[Any], fraction: float, generator: np.random.Generator
) -> ActivationStatistics:
    """Return the statistics of one batch's `activation`.

    The mean and sample size are scaled by `fraction`, the batch's fraction of the calibration set.
    """
    sample_size = min(activation.size, int(_SAMPLE_SIZE * fraction) + 1)
    minimum, maximum = activation.min(0).min(1), activation.max(0).max(1)
    return ActivationStatistics(
        minimum=minimum,
        maximum=maximum,
        typical_peaks=np.maximum(-minimum, maximum) * fraction,
        mean=activation.mean(0).mean(1) * fraction,
        sample=generator.choice(activation.ravel(), sample_size),
    )


def _merge_statistics(name: str, parts: list[ActivationStatistics]) -> ActivationStatistics:
    merged = ActivationStatistics(
        minimum=np.min([part.minimum for part in parts], axis=0),
        maximum=np.max([part.maximum for part in parts], axis=0),
        typical_peaks=np.sum([part.typical_peaks for part in parts], axis=0),
        mean=np.sum([part.mean for part in parts], axis=0),
        sample=np.concatenate([part.sample for part in parts]),
    )
    if not np.isfinite(merged.peaks).all():
        raise InputError(
            f"The float model's activation {name} is not finite on the calibration images. "
            "Check the model's weights, --mean and --std."
        )
    return merged


def _compute_minmax_range(statistics: ActivationStatistics) -> Range:
    return min(0.0, float(statistics.minimum.min())), max(0.0, float(statistics.maximum.max()))


def _compute_percentile_range(statistics: ActivationStatistics) -> Range:
    low, high = np.quantile(statistics.sample, [_TAIL_FRACTION, 1 - _TAIL_FRACTION])
    return (min(0.0, low), max(0.0, high)) if low < high else _compute_minmax_range(statistics)


def _compute_mse_range(statistics: ActivationStatistics) -> Range:
    """Return the scaled min-max range with the least squared clipping and rounding error.

    The mean squared rounding error of a nonzero value is `step**2 / 12`.
    """
    low, high = _compute_minmax_range(statistics)
    sample = statistics.sample
    factors = np.geomspace(1, 1 / 16, 33)
    clippable = sample[(sample < low / 16) | (sample > high / 16)].astype(np.float64)
    errors = [
        np.square(clippable - clippable.clip(low * factor, high * factor)).sum()
        + np.count_nonzero(sample) * ((high - low) * factor / 255) ** 2 / 12
        for factor in factors
    ]
    best_factor = float(factors[np.argmin(errors)])
    return low * best_factor, high * best_factor


CALIBRATORS: dict[Calibrator, Callable[[ActivationStatistics], Range]] = {
    "minmax": _compute_minmax_range,
    "percentile": _compute_percentile_range,
    "mse": _compute_mse_range,
}
