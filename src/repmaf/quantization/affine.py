"""Constant affine maps, `x * scale + shift`: their recognition, and their integer forms."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_sizes, require_constant
from repmaf.quantization.layers import is_weighted_layer

AFFINE_OPERATORS = ("Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub")


class AffineMap(NamedTuple):
    """`source * scale + shift`. The constants have the rank of `source`."""

    source: ir.Value
    scale: NDArray[Any]
    shift: NDArray[Any]

    @classmethod
    def create(cls, source: ir.Value, scale: Any, shift: Any) -> "AffineMap":
        """Return the map with `scale` and `shift` aligned to the last axes of `source`."""
        rank = len(get_sizes(source))
        return cls(source, *(np.array(x, np.float64, ndmin=rank) for x in (scale, shift)))

    def get_channel_vectors(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """Return the scale and the shift of each channel, or None if they vary on another axis."""
        sizes = get_sizes(self.source)
        constants = self.scale, self.shift
        if len(sizes) < 2 or sizes[1] < 1 or any(x.ndim != len(sizes) for x in constants):
            return None
        if any(x.size != x.shape[1] or x.size not in (1, sizes[1]) for x in constants):
            return None
        scale, shift = (np.broadcast_to(x.ravel(), sizes[1]) for x in constants)
        return scale, shift


def match_affine_map(node: ir.Node | None) -> AffineMap | None:
    """Return the map that `node` computes from one float activation and constants, if any."""
    if node is None or node.op_type not in AFFINE_OPERATORS:
        return None
    if node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    source = matching.get_input(node, 0)
    if node.op_type == "Neg":
        return AffineMap.create(source, -1, 0)
    if node.op_type == "BatchNormalization":
        shape = -1, *[1] * (len(get_sizes(source)) - 2)
        weight, bias, mean, variance = (
            require_constant(node, index).astype(np.float64).reshape(shape) for index in range(1, 5)
        )
        scale = weight / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        return AffineMap.create(source, scale, bias - mean * scale)
    left, right = (matching.get_constant_input(node, index) for index in (0, 1))
    if right is not None and left is None and np.isfinite(right).all():
        if node.op_type == "Div":
            return AffineMap.create(source, 1 / right.astype(float), 0) if right.all() else None
        maps = {"Add": (1, right), "Mul": (right, 0), "Sub": (1, -right)}
        return AffineMap.create(source, *maps[node.op_type])
    if left is not None and right is None and node.op_type != "Div" and np.isfinite(left).all():
        maps = {"Add": (1, left), "Mul": (left, 0), "Sub": (-1, left)}
        return AffineMap.create(matching.get_input(node, 1), *maps[node.op_type])
    return None


def get_sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the consumer of `value` if it has one use and is not a graph output, or else None."""
    return value.consumers()[0] if len(value.uses()) == 1 and not value.is_graph_output() else None


def get_bias(layer: ir.Node) -> NDArray[Any]:
    """Return the bias of the weighted `layer`, or zeros if it has none."""
    bias = matching.get_constant_input(layer, 2)
    return np.zeros(len(matching.get_weight(layer)), np.float32) if bias is None else bias


def scale_output_channels(weight: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """Return `weight` with each output channel multiplied by its entry in `scales`."""
    return np.asarray((weight.T * scales).T)


def scale_input_channels(weight: NDArray[Any], scales: NDArray[Any]) -> NDArray[Any]:
    """Return a grouped `weight` with each input channel multiplied by its entry in `scales`."""
    group_scales = scales.reshape(-1, weight.shape[1])
    factors = group_scales.repeat(len(weight) // len(group_scales), axis=0)
    return np.asarray((weight.T * factors.T).T)


def fold_into_producer(graph: ReplacementBuilder, affine: AffineMap) -> ir.Value | None:
    """Return `affine` as part of the layer that computes its source, or None if that is inexact."""
    layer, vectors = affine.source.producer(), affine.get_channel_vectors()
    if not (layer and is_weighted_layer(layer) and vectors and get_sole_consumer(affine.source)):
        return None
    scale, shift = vectors
    weight = scale_output_channels(matching.get_weight(layer), scale)
    bias = get_bias(layer) * scale + shift
    return graph.add_op(layer.op_type, layer.inputs[0], weight, bias, **get_attributes(layer))


def add_depthwise_layer(graph: ReplacementBuilder, affine: AffineMap) -> ir.Value | None:
    """Return `affine` as a 1x1 depthwise convolution, or None unless it maps each channel.

    Unlike a quantized constant, its weights have one scale per channel, so they are exact.
    """
    vectors = affine.get_channel_vectors()
    if vectors is None or len(get_sizes(affine.source)) != 4:
        return None
    scale, shift = vectors
    weight = scale.reshape(-1, 1, 1, 1)
    return graph.add_op("Conv", affine.source, weight, shift, group=len(scale))


def add_elementwise_map(graph: ReplacementBuilder, affine: AffineMap) -> ir.Value:
    """Return `affine` as a Mul and an Add, without any that has no effect."""
    value, scale, shift = affine
    if scale.size > 1 or scale != 1:
        value = graph.add_op("Mul", value, scale)
    return graph.add_op("Add", value, shift) if shift.size > 1 or shift.any() else value
