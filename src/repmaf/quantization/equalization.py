"""Cross-layer equalization: an exact rewrite that gives the channels of a map similar ranges.

A feature map has one quantization scale, so a few large channels leave no precision to the others.
ReLU, pooling and gating commute with a positive scale per channel, so such a scale can move from
the consumers of a map to its producers. A depthwise consumer absorbs it at no cost, since its
weights have one scale per channel.

Hard-swish and SiLU don't commute with a scale s, but `s * f(x) = (s * x) * gate((s * x) / s)`.
The division is a 1x1 depthwise layer, which costs time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.builder import GraphBuilder, copy_type_and_shape, redirect_uses, replace_value
from repmaf.graph.decomposition.builder import VIEW_OPERATORS
from repmaf.quantization import affine
from repmaf.quantization.calibration import ActivationStatistics
from repmaf.quantization.gating import is_gate, match_gated_activation
from repmaf.quantization.layers import (
    SUFFIX_SEPARATOR,
    get_layer_name,
    is_depthwise_layer,
    is_weighted_layer,
)

_MAX_RATIO_TO_MEDIAN = 2.0**12
_MAX_PEAK_RATIO = 2  # This limits how far a rarely active channel exceeds the others.
_EQUIVARIANT_OPERATORS = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Relu")


@dataclass
class _EqualizationGroup:
    """Feature maps that must share one scale per channel, and the nodes at their boundary."""

    values: list[ir.Value]
    producers: list[ir.Node] = field(default_factory=list)  # Layers.
    consumers: list[ir.Node] = field(default_factory=list)  # Layers.
    pools: list[ir.Node] = field(default_factory=list)  # Those whose output must be unscaled.
    activations: list[ir.Node] = field(default_factory=list)  # HardSwish, and SiLU's Sigmoid.


def equalize_layers(
    graph: ir.Graph, statistics: Mapping[str, ActivationStatistics], max_imbalance: float = math.inf
) -> set[str]:
    """Apply cross-layer equalization to `graph` in place.

    Args:
        graph: A canonical float graph.
        statistics: The statistics of its activations.
        max_imbalance: A gated activation is equalized only if the peak of its largest channel is
            over this multiple of the median peak.

    Returns:
        The layers whose weights changed.
    """
    groups: list[_EqualizationGroup] = []
    grouped_values: set[ir.Value] = set()
    for layer in filter(is_weighted_layer, graph):
        if layer.outputs[0] not in grouped_values and (group := _collect_group(layer.outputs[0])):
            groups.append(group)
            grouped_values.update(group.values)
    builder = GraphBuilder(graph, "e")
    changed_layers: set[str] = set()
    for group in groups:
        peaks = _compute_activation_peaks(group, statistics)
        if peaks is None:
            continue
        # No normalization amplifies the small channels before a linear head.
        has_convolution = any(node.op_type == "Conv" for node in group.consumers)
        if peaks.max() > max_imbalance if group.activations else has_convolution:
            _rescale_group(builder, group, _compute_channel_scales(group, peaks))
            changed_layers.update(map(get_layer_name, (*group.producers, *group.consumers)))
    for group in groups:  # A replaced value may belong to a group, so this is last.
        for node in group.activations:
            if "scales" in node.meta:
                _unscale_gate(builder, node, get_layer_name(group.producers[0]))
    return changed_layers


def _collect_group(seed: ir.Value) -> _EqualizationGroup | None:
    """Return the group of `seed`, or None if rescaling it would change the graph's outputs."""
    group = _EqualizationGroup([seed])
    for value in group.values:  # The list grows.
        producer = value.producer()
        if producer is None or value.is_graph_output() or not _has_same_channels(value, seed):
            return None
        if is_weighted_layer(producer):
            group.producers.append(producer)
            neighbors = []
        elif not (neighbors := _list_scaled_inputs(producer)):
            return None
        activation = match_gated_activation(value)
        for consumer, index in value.uses():
            if is_weighted_layer(consumer) and index == 0:
                group.consumers.append(consumer)
            elif consumer.op_type == "GlobalAveragePool" and not _feeds_only_layers(consumer):
                group.pools.append(consumer)
            elif activation and consumer is activation.gate_node:
                group.activations.append(consumer)
                neighbors += consumer.outputs if consumer.op_type == "HardSwish" else ()
            elif value in _list_scaled_inputs(consumer):
                neighbors += consumer.outputs[:1]
            elif consumer.op_type != "Shape":
                return None
        group.values += [x for x in dict.fromkeys(neighbors) if x not in group.values]
    inputs = (matching.get_input(node, 0) for node in group.activations)
    has_feature_maps = all(map(matching.get_feature_map_shape, inputs))
    return group if group.consumers and has_feature_maps else None


def _has_same_channels(value: ir.Value, other: ir.Value) -> bool:
    shapes = [list(x.shape or ())[1:2] for x in (value, other)]
    return shapes[0] == shapes[1] and [type(size) for size in shapes[0]] == [int]


def _is_vector(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in list(value.shape)[2:])


def _list_scaled_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs whose channel scales carry over to the output of `node`, or []."""
    inputs = list(filter(None, node.inputs))
    if node.op_type == "Add":
        return inputs
    if node.op_type == "Mul":
        feature_maps = [value for value in inputs if not is_gate(value)]
        return feature_maps if len(feature_maps) == 1 else []
    is_equivariant = (
        node.op_type in (*_EQUIVARIANT_OPERATORS, "HardSwish", "Resize")
        or matching.is_crop(node)
        or (node.op_type in VIEW_OPERATORS and _is_vector(inputs[0]))
    )
    if node.op_type == "HardSwish" and not match_gated_activation(inputs[0]):
        return []
    return inputs[:1] if is_equivariant and len(node.outputs) == 1 else []


def _feeds_only_layers(node: ir.Node) -> bool:
    output = node.outputs[0]
    return not output.is_graph_output() and all(
        is_weighted_layer(consumer)
        or (
            consumer.op_type in VIEW_OPERATORS
            and _has_same_channels(consumer.outputs[0], output)
            and _feeds_only_layers(consumer)
        )
        for consumer in output.consumers()
    )


def _compute_activation_peaks(
    group: _EqualizationGroup, statistics: Mapping[str, ActivationStatistics]
) -> NDArray[Any] | None:
    """Return the peak of each channel relative to the median, or None if nothing is quantized."""
    results = [statistics[str(x.name)] for x in group.values if x.name in statistics]
    peaks = [np.maximum(x.typical_peaks, x.peaks / _MAX_PEAK_RATIO) for x in results]
    return _divide_by_median(np.max(peaks, axis=0)) if peaks else None


def _compute_channel_scales(group: _EqualizationGroup, peaks: NDArray[Any]) -> NDArray[Any]:
    """Return the factors that balance each channel's activation range with its weight range."""
    layers = [x for x in group.consumers if not _is_vector(matching.get_input(x, 0))]
    if not layers:  # Small weights of a head must not shrink the channels of the last feature map.
        return np.asarray(peaks**-0.5)
    weight_peaks = [
        _compute_input_peaks(matching.get_weight(node), len(peaks))
        for node in layers
        if not is_depthwise_layer(node)
    ]
    if not weight_peaks:
        return np.asarray(1 / peaks)
    return np.asarray(np.sqrt(_divide_by_median(np.max(weight_peaks, axis=0)) / peaks))


def _compute_input_peaks(weight: NDArray[Any], channel_count: int) -> NDArray[Any]:
    """Return each input channel's largest weight, relative to the median of its output channel."""
    peaks = np.abs(weight).reshape(*weight.shape[:2], -1).max(2)
    peaks = peaks / np.maximum(np.median(peaks, 1, keepdims=True), 1e-30)
    group_count = channel_count // weight.shape[1]
    return np.asarray(peaks.reshape(group_count, -1, weight.shape[1]).max(1).ravel())


def _divide_by_median(peaks: NDArray[Any]) -> NDArray[Any]:
    median = np.median(peaks[peaks > 0]) if peaks.any() else 1.0
    return np.asarray((peaks / median).clip(1 / _MAX_RATIO_TO_MEDIAN, _MAX_RATIO_TO_MEDIAN))


def _rescale_group(builder: GraphBuilder, group: _EqualizationGroup, scales: NDArray[Any]) -> None:
    """Multiply the values of `group` by `scales` in its producers, and divide in its consumers."""
    for node in group.producers:
        bias = affine.get_bias(node) * scales
        _replace_weight(
            builder, node, affine.scale_output_channels(matching.get_weight(node), scales)
        )
        node.resize_inputs(3)
        node.replace_input_with(2, builder.add_constant(bias))
    for node in group.consumers:
        weight = affine.scale_input_channels(matching.get_weight(node), 1 / scales)
        _replace_weight(builder, node, weight)
    for node in group.pools:
        pooled = node.outputs[0]
        uses = list(pooled.uses())
        unscaled = builder.add_op("Div", pooled, scales[:, None, None])
        copy_type_and_shape(pooled, unscaled)
        redirect_uses(uses, unscaled)
        if pooled.is_graph_output():
            outputs = node.graph.outputs  # type: ignore[union-attr]
            outputs[outputs.index(pooled)] = unscaled
            unscaled.name, pooled.name = pooled.name, unscaled.name
    for node in group.activations:
        node.meta["scales"] = scales


def _unscale_gate(builder: GraphBuilder, node: ir.Node, layer: str) -> None:
    """Make the gate of the activation `node` read its input without the channel scales."""
    source, scales = matching.get_input(node, 0), node.meta.pop("scales")
    slope, offset = (1 / 6, 0.5) if node.op_type == "HardSwish" else (1, 0)
    name = f"{layer}{SUFFIX_SEPARATOR}gate"
    weight = builder.add_weight(name, (slope / scales).reshape(-1, 1, 1, 1))
    bias = np.full(len(scales), offset, np.float32)
    line = builder.add_op("Conv", source, weight, bias, group=len(scales))
    copy_type_and_shape(source, line)
    if node.op_type == "HardSwish":
        gate = builder.add_op("Clip", line, np.array(0.0), np.array(1.0))
        copy_type_and_shape(source, gate)
        replace_value(node.outputs[0], builder.add_op("Mul", source, gate))
    else:
        node.replace_input_with(0, line)


def _replace_weight(builder: GraphBuilder, node: ir.Node, weight: NDArray[Any]) -> None:
    name = f"{get_layer_name(node)}{SUFFIX_SEPARATOR}equalized"
    node.replace_input_with(1, builder.add_weight(name, weight))
