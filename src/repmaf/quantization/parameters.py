"""The quantization parameters of a model: each activation's range, and each layer's integers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.quantization import affine, weights
from repmaf.quantization.calibration import CALIBRATORS, ActivationStatistics, Range
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.layers import is_weighted_layer
from repmaf.quantization.regions import IntegerRegions
from repmaf.types import Calibrator

_MAX_QUANTIZED_BIAS = 2**29  # This leaves int32 a margin for the products, and for learning.
_MIN_SCALE = 1e-15
# The bounds of the scales that are rounded up to an FP16 value.
_MIN_FP16_SCALE = 2**-20
_MAX_FP16_SCALE = 6e4


class ScaleAndZeroPoint(NamedTuple):
    """The operands of a QuantizeLinear node."""

    scale: NDArray[np.float32]
    zero_point: NDArray[Any]


class QuantizedLayer(NamedTuple):
    """A layer's int8 weight, the scale of each output channel, and its float bias."""

    weight: NDArray[np.int8]
    scales: NDArray[np.float32]
    bias: NDArray[Any]

    def dequantize_weight(self) -> NDArray[Any]:
        """Return the float weight that the integers represent."""
        return affine.scale_output_channels(self.weight, self.scales)


@dataclass(frozen=True, eq=False)
class QuantizationParameters:
    """The values that turn a float graph and its integer regions into a Q/DQ graph.

    Attributes:
        ranges: The range of each calibrated activation, by name.
        layers: Each weighted layer, by the name of its output.
    """

    ranges: Mapping[str, Range]
    layers: Mapping[str, QuantizedLayer]

    def scale_ranges(self, factor: float) -> "QuantizationParameters":
        """Return a copy in which every range is multiplied by `factor`."""
        ranges = {name: (low * factor, high * factor) for name, (low, high) in self.ranges.items()}
        return QuantizationParameters(ranges, self.layers)


def get_range(regions: IntegerRegions, ranges: Mapping[str, Range], value: ir.Value) -> Range:
    """Return the range of the activation `value`, which may be fixed, shared or in `ranges`."""
    source = regions.find_range_source(value)
    return regions.fixed_ranges.get(source) or ranges[str(source.name)]


def compute_scale_and_zero_point(value_range: Range, symmetric: bool) -> ScaleAndZeroPoint:
    """Return the parameters of `value_range`: int8 with a zero point of 0, or else uint8."""
    low, high = value_range
    if symmetric:
        scale = _round_scale(np.array((max(-low, high) or 1) / 127), symmetric)
        return ScaleAndZeroPoint(scale, np.array(0, np.int8))
    scale = _round_scale(np.array(((high - low) or 1) / 255), symmetric)
    return ScaleAndZeroPoint(scale, np.array(round(-low / float(scale)), np.uint8))


def _round_scale(scale: NDArray[Any], symmetric: bool) -> NDArray[np.float32]:
    """Return `scale` as a positive float32.

    Some targets of the `symmetric` scheme store scales in FP16, so those are rounded up to an FP16
    value if they are between `_MIN_FP16_SCALE` and `_MAX_FP16_SCALE`.
    """
    scale = np.maximum(scale, _MIN_SCALE)
    if symmetric:
        nearest = np.minimum(scale, _MAX_FP16_SCALE).astype(np.float16)
        rounded = np.nextafter(nearest, np.float16(np.inf))
        scale = np.where((scale > _MIN_FP16_SCALE) & (scale < _MAX_FP16_SCALE), rounded, scale)
    return np.asarray(scale, np.float32)


class ParameterCalibrator:
    """The parameters that one float graph's statistics give, with cached ranges and weights."""

    def __init__(
        self, statistics: Mapping[str, ActivationStatistics], config: QuantizationConfig
    ) -> None:
        self._statistics = statistics
        self._config = config
        self._ranges: dict[Calibrator, dict[str, Range]] = {name: {} for name in CALIBRATORS}
        self._layers: dict[str, QuantizedLayer] = {}

    def compute_parameters(
        self, regions: IntegerRegions, calibrator: Calibrator
    ) -> QuantizationParameters:
        """Return the parameters of `regions`, with the activation ranges from `calibrator`."""
        cache, ranges = self._ranges[calibrator], {}
        for source in map(regions.find_range_source, regions.list_activations()):
            name = str(source.name)
            if source not in regions.fixed_ranges:
                if name not in cache:
                    cache[name] = CALIBRATORS[calibrator](self._statistics[name])
                ranges[name] = cache[name]
        layers = {}
        for node in filter(is_weighted_layer, regions.input_indices):
            input_range = get_range(regions, ranges, matching.get_input(node, 0))
            layers[str(node.outputs[0].name)] = self._quantize_layer(node, input_range)
        return QuantizationParameters(ranges, layers)

    def _quantize_layer(self, node: ir.Node, input_range: Range) -> QuantizedLayer:
        """Quantize the weight of `node` per channel, with bias correction."""
        scheme, is_reduced = self._config.scheme, self._config.has_reduced_weights
        weight, bias = matching.get_weight(node), affine.get_bias(node)
        input_scale = compute_scale_and_zero_point(input_range, scheme.symmetric).scale
        # A bias that is large relative to its weights must not overflow the int32 accumulator.
        scales: NDArray[Any] = np.abs(bias) / input_scale / _MAX_QUANTIZED_BIAS
        scales = np.maximum(scales, weights.compute_min_scales(weight, is_reduced))
        group_count = node.attributes.get_int("group", 1)
        if scheme.has_group_scales and group_count > 1:
            scales = scales.reshape(group_count, -1).max(1).repeat(len(scales) // group_count)
        scales = _round_scale(scales, scheme.symmetric)

        key = str(node.outputs[0].name)
        if key not in self._layers or not np.array_equal(self._layers[key].scales, scales):
            layer = QuantizedLayer(
                weights.quantize_weight(weight, scales, is_reduced), scales, bias
            )
            means = self._statistics[str(matching.get_input(node, 0).name)].mean
            shifts = affine.scale_input_channels(layer.dequantize_weight() - weight, means)
            self._layers[key] = layer._replace(bias=bias - shifts.reshape(len(bias), -1).sum(1))
        return self._layers[key]
