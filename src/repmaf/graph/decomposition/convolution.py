"""Transposed and 3D convolutions in the forms that converters support."""

import math
from functools import reduce

import numpy as np
import onnx_ir as ir

from repmaf.graph.attributes import WindowAxis
from repmaf.graph.decomposition.builder import SLICE_END, ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    get_optional_constant,
    get_sizes,
    multiply_sizes,
    require_constant,
    require_static_sizes,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.decomposition.windows import encode_window, get_extent, get_window_axes
from repmaf.graph.matching import get_input


@define_rule("ConvTranspose")
def crop_conv_transpose(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace `pads` and `output_padding` with a crop of the unpadded result.

    Where `output_padding` exceeds the padding, the kernel is extended with zeros.
    """
    axes = get_window_axes(node)
    extras = node.attributes.get_ints("output_padding", [0] * len(axes))
    if not (any(extras) or any(axis.pad_begin or axis.pad_end for axis in axes)):
        return None
    added_taps = [
        max(math.ceil((extra - axis.pad_end) / axis.dilation), 0)
        for axis, extra in zip(axes, extras, strict=True)
    ]
    weight = graph.add_pad(get_input(node, 1), [(0, count) for count in added_taps])
    unpadded = [
        WindowAxis(axis.kernel_size + count, axis.stride, axis.dilation)
        for axis, count in zip(axes, added_taps, strict=True)
    ]
    value = graph.add_op(
        "ConvTranspose",
        *(node.inputs[0], weight, *node.inputs[2:]),
        group=node.attributes.get_int("group", 1),
        **encode_window(unpadded),
    )
    surpluses = [
        axis.pad_end + count * axis.dilation - extra
        for axis, count, extra in zip(axes, added_taps, extras, strict=True)
    ]
    starts, stops = [axis.pad_begin for axis in axes], [-x or SLICE_END for x in surpluses]
    if not any(starts + surpluses):
        return value
    return graph.add_op("Slice", value, starts, stops, range(2, 2 + len(axes)))


@define_rule("ConvTranspose")
def decompose_conv_transpose(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute each phase of the stride as a channel of one Conv, and interleave the phases."""
    axes, groups = get_window_axes(node), node.attributes.get_int("group", 1)
    weight, bias = require_constant(node, 1), get_optional_constant(node, 2)
    batch_size, channels, *new_sizes = get_sizes(node.outputs[0])
    sizes = require_static_sizes(get_sizes(node.inputs[0])[2:])
    rank, strides = len(axes), [axis.stride for axis in axes]
    tap_counts = [math.ceil(get_extent(axis) / axis.stride) for axis in axes]

    dense = np.zeros((*weight.shape[:2], *np.multiply(tap_counts, strides)), weight.dtype)
    taps = [slice(0, get_extent(axis), axis.dilation) for axis in axes]
    dense[(slice(None), slice(None), *taps)] = weight
    # From [group, input, output, tap, phase, ...] to [group, output, phase..., input, tap...].
    dense = dense.reshape(groups, -1, weight.shape[1], *np.ravel([tap_counts, strides], "F"))
    tap_axes = range(3, 3 + 2 * rank, 2)
    dense = np.flip(dense, tuple(tap_axes))
    dense = dense.transpose(0, 2, *(axis + 1 for axis in tap_axes), 1, *tap_axes)
    kernel = dense.reshape(channels * math.prod(strides), -1, *tap_counts)

    step_counts = [
        max(math.ceil((axis.pad_begin + new_size) / axis.stride), size)
        for axis, size, new_size in zip(axes, sizes, new_sizes, strict=True)
    ]
    window = [
        WindowAxis(tap_count, pad_begin=tap_count - 1, pad_end=step_count - size)
        for tap_count, step_count, size in zip(tap_counts, step_counts, sizes, strict=True)
    ]
    biases = [] if bias is None else [np.repeat(bias, math.prod(strides))]
    value = graph.add_op(
        "Conv", node.inputs[0], kernel, *biases, group=groups, **encode_window(window)
    )
    value = graph.add_reshape(value, [batch_size, channels, *strides, *step_counts])
    interleaved = [2 + axis + offset for axis in range(rank) for offset in (rank, 0)]
    value = graph.add_transpose(value, [0, 1, *interleaved])
    full_sizes = np.multiply(step_counts, strides).tolist()
    value = graph.add_reshape(value, [batch_size, channels, *full_sizes])
    for index, (axis, new_size) in enumerate(zip(axes, new_sizes, strict=True), 2):
        value = graph.add_slice(value, index, axis.pad_begin, axis.pad_begin + new_size)
    return value


@define_rule("Conv")
def decompose_conv_3d(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Sum one 2D convolution for each tap of the depth axis, with the depth in the batch axis."""
    sizes, new_sizes = get_sizes(node.inputs[0]), get_sizes(node.outputs[0])
    if len(sizes) != 5:
        return None
    depth, *planar = get_window_axes(node)
    weight, bias = require_constant(node, 1), get_optional_constant(node, 2)
    frames = graph.add_transpose(get_input(node, 0), [0, 2, 1, 3, 4])
    frames = graph.add_pad(frames, [(depth.pad_begin, depth.pad_end), *[(0, 0)] * 3])
    frame_count = require_static_sizes(new_sizes[2:])[0]
    attributes = encode_window(planar) | {"group": node.attributes.get_int("group", 1)}
    terms = []
    for tap in range(depth.kernel_size):
        start = tap * depth.dilation
        stop = start + (frame_count - 1) * depth.stride + 1
        part = graph.add_slice(frames, 1, start, stop, depth.stride)
        batch_size = multiply_sizes([sizes[0], frame_count])
        part = graph.add_reshape(part, [batch_size, sizes[1], *sizes[3:]])
        biases = [] if bias is None or tap else [bias]
        terms.append(graph.add_op("Conv", part, weight[:, :, tap], *biases, **attributes))
    total = reduce(lambda left, right: graph.add_op("Add", left, right), terms)
    total = graph.add_reshape(total, [sizes[0], frame_count, new_sizes[1], *new_sizes[3:]])
    return graph.add_transpose(total, [0, 2, 1, 3, 4])
