"""Pools as 2D pools with no padding, dilation or `ceil_mode`, and global pools as reductions."""

from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from repmaf.graph.attributes import WindowAxis, get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_sizes, multiply_sizes, require_static_sizes
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.decomposition.windows import encode_window, get_extent, get_window_axes
from repmaf.graph.matching import get_input


@define_rule("AveragePool", "MaxPool")
def extract_pool_padding(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace `pads` and `ceil_mode` with a Pad, and rescale each average to its own divisor."""
    axes = get_window_axes(node)
    is_padded = any(axis.pad_begin or axis.pad_end for axis in axes)
    has_ceil_mode = node.attributes.get_int("ceil_mode")
    if not (is_padded or has_ceil_mode):
        return None
    is_maximum = node.op_type == "MaxPool"
    if (is_maximum or node.attributes.get_int("count_include_pad")) and not has_ceil_mode:
        pads, scale = [(axis.pad_begin, axis.pad_end) for axis in axes], np.ones(())
    else:
        pads, scale = _measure_windows(node, axes)
    fill = float(graph.float_type.min) if is_maximum else 0.0
    padded = graph.add_pad(get_input(node, 0), pads, fill)
    window = [WindowAxis(axis.kernel_size, axis.stride, axis.dilation) for axis in axes]
    pooled = graph.add_op(node.op_type, padded, **encode_window(window))
    if is_maximum or (scale == 1).all():
        return pooled
    return graph.add_op("Mul", pooled, scale[None, None])


def _measure_windows(node: ir.Node, axes: list[WindowAxis]) -> tuple[list[tuple[int, int]], Any]:
    """Return the padding that completes every window, and each window's size over its divisor."""
    sizes = require_static_sizes(get_sizes(node.inputs[0])[2:])
    new_sizes = require_static_sizes(get_sizes(node.outputs[0])[2:])
    counts_padding = bool(node.attributes.get_int("count_include_pad"))
    pads, scale = [], np.ones(())
    for axis, size, new_size in zip(axes, sizes, new_sizes, strict=True):
        taps = np.arange(0, get_extent(axis), axis.dilation) - axis.pad_begin
        positions = np.add.outer(np.arange(new_size) * axis.stride, taps)
        pads.append((axis.pad_begin, max(int(positions.max()) + 1 - size, 0)))
        first, stop = (-axis.pad_begin, size + axis.pad_end) if counts_padding else (0, size)
        counted = (first <= positions) & (positions < stop)
        scale = np.multiply.outer(scale, axis.kernel_size / np.maximum(counted.sum(1), 1))
    return pads, scale


@define_rule("MaxPool")
def decompose_dilated_max_pool(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Take the maximum of one strided slice for each tap, one axis at a time."""
    axes = get_window_axes(node)
    if all(axis.dilation == 1 for axis in axes):
        return None
    if isinstance(unpadded := extract_pool_padding.rewrite(graph, node), ir.Value):
        return unpadded
    value = get_input(node, 0)
    new_sizes = require_static_sizes(get_sizes(node.outputs[0])[2:])
    for index, (axis, new_size) in enumerate(zip(axes, new_sizes, strict=True), 2):
        span = (new_size - 1) * axis.stride + 1
        taps = [
            graph.add_slice(value, index, start, start + span, axis.stride)
            for start in range(0, get_extent(axis), axis.dilation)
        ]
        value = reduce(lambda left, right: graph.add_op("Max", left, right), taps)
    return value


@define_rule("AveragePool", "MaxPool")
def decompose_pool_3d(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Pool the height and the width, and then the depth, as two 2D pools."""
    sizes, new_sizes = get_sizes(node.inputs[0]), get_sizes(node.outputs[0])
    if len(sizes) != 5:
        return None
    depth, *planar = get_window_axes(node)
    attributes = get_attributes(node)
    attributes.pop("dilations", None)
    value = graph.add_reshape(
        get_input(node, 0), [sizes[0], multiply_sizes(sizes[1:3]), *sizes[3:]]
    )
    value = graph.add_op(node.op_type, value, **attributes | encode_window(planar))
    value = graph.add_reshape(value, [*sizes[:3], multiply_sizes(new_sizes[3:])])
    value = graph.add_op(node.op_type, value, **attributes | encode_window([depth, WindowAxis()]))
    return graph.add_reshape(value, new_sizes)


@define_rule("GlobalAveragePool", "GlobalMaxPool")
def decompose_global_pool(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Reduce the spatial axes."""
    op_type = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    return graph.add_op(op_type, node.inputs[0], range(2, len(get_sizes(node.inputs[0]))))
