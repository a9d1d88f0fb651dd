"""Exact, in-place rewrites of a float graph that reduce the work of its integer kernels."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.builder import GraphBuilder, replace_value
from repmaf.quantization.layers import SUFFIX_SEPARATOR, find_convolutions, get_layer_name

_TO_NHWC = [0, 2, 3, 1]
_TO_NCHW = [0, 3, 1, 2]
# Row pairing is faster only if it saves this many multiplications per transformed value.
_MIN_PAIRING_SAVING = 80


def replace_upsampling_with_broadcast(graph: ir.Graph) -> None:
    """Rewrite each `X + Resize(Y)` in `graph` as one broadcast addition.

    The addition is in NHWC, which is the layout of the integer kernels.
    """
    builder = GraphBuilder(graph, "b")
    for node in [node for node in graph if node.op_type == "Add"]:
        coarse = _match_upsampled_addend(node)
        if coarse is not None:
            _add_by_broadcast(builder, node, coarse)


def _match_upsampled_addend(node: ir.Node) -> ir.Value | None:
    """Return Y if the Add `node` is `X + Resize(Y)`, with X exactly twice the size of Y."""
    resize = matching.get_input(node, 1).producer()
    if resize is None or not matching.is_upsample_2x(resize):
        return None
    coarse_shape = matching.get_feature_map_shape(resize.inputs[0])
    if coarse_shape is None:
        return None
    channels, height, width = coarse_shape
    fine_shape = matching.get_feature_map_shape(node.inputs[0])
    return resize.inputs[0] if fine_shape == (channels, 2 * height, 2 * width) else None


def _add_by_broadcast(builder: GraphBuilder, node: ir.Node, coarse: ir.Value) -> None:
    channels, height, width = _get_static_shape(coarse)
    operands = []
    for value, window_size in ((matching.get_input(node, 0), 2), (coarse, 1)):
        nhwc = builder.add_op("Transpose", value, perm=_TO_NHWC)
        operands.append(builder.add_reshape(nhwc, -1, window_size, width, window_size, channels))
    total, output = _propagate_through_relu(
        builder, builder.add_op("Add", *operands), node.outputs[0]
    )
    _replace_with_nhwc(builder, output, total, (channels, 2 * height, 2 * width))


def find_pairable_layers(graph: ir.Graph) -> list[str]:
    """Return the layers of `graph` with an even height and enough channels for `pair_rows`."""
    layers = []
    for node in filter(matching.is_dense_3x3_conv, find_convolutions(graph)):
        input_channels, _, _ = _get_static_shape(node.inputs[0])
        output_channels, height, _ = _get_static_shape(node.outputs[0])
        saving = input_channels * output_channels / (input_channels + output_channels)
        if height % 2 == 0 and saving >= _MIN_PAIRING_SAVING:
            layers.append(get_layer_name(node))
    return layers


def pair_rows(graph: ir.Graph, layers: Collection[str]) -> None:
    """Rewrite `layers` as Winograd's F(2, 3) along the height: four products per row pair, not six.

    With input rows d0..d3 and kernel rows g0..g2,
        m0 = (d0 - d2) g0     m1 = (d1 + d2)(g0 + g1 + g2) / 2
        m3 = (d1 - d3) g2     m2 = (d1 - d2)(g0 - g1 + g2) / 2
    and the outputs are m0 + m1 - m2 and m1 + m2 - m3. Every step is a convolution.
    """
    builder = GraphBuilder(graph, "w")
    for node in filter(matching.is_dense_3x3_conv, find_convolutions(graph)):
        if get_layer_name(node) in layers:
            _pair_layer_rows(builder, node)


def _pair_layer_rows(builder: GraphBuilder, node: ir.Node) -> None:
    prefix = get_layer_name(node) + SUFFIX_SEPARATOR
    source = matching.get_input(node, 0)
    weight = matching.get_weight(node)
    bias = matching.get_constant_input(node, 2)
    shape = _get_static_shape(node.outputs[0])
    output_channels, _, width = shape
    input_channels = weight.shape[1]
    g0, g1, g2 = np.split(weight.astype(np.float64), 3, axis=2)
    # For m0..m3: the second input row's sign, its distance from the first, the pads and the kernel.
    terms = [
        (-1, 2, [1, 0, 0, 0], g0),
        (1, 1, [0, 0, 0, 0], (g0 + g1 + g2) / 2),
        (-1, 1, [0, 0, 0, 0], (g0 - g1 + g2) / 2),
        (-1, 2, [0, 0, 1, 0], g2),
    ]
    products = []
    for index, (sign, distance, pads, kernel) in enumerate(terms):
        input_transform = _build_depthwise_weight(input_channels, [[1], [sign]])
        rows = builder.add_op(
            "Conv",
            source,
            builder.add_weight(f"{prefix}rows{index}", input_transform),
            group=input_channels,
            strides=[2, 1],
            dilations=[distance, 1],
            pads=pads,
        )
        kernel_value = builder.add_weight(f"{prefix}m{index}", kernel)
        products.append(builder.add_op("Conv", rows, kernel_value, pads=[0, 1, 0, 1]))
    # With the products concatenated along the width, one dilated kernel computes both output rows,
    # the upper one first.
    output_transform = _build_depthwise_weight(output_channels, [[1, 1, -1]])
    output_weight = builder.add_weight(f"{prefix}sums", output_transform)
    operands = [builder.add_op("Concat", *products, axis=3), output_weight]
    if bias is not None:
        operands.append(builder.add_constant(bias))
    pairs = builder.add_op("Conv", *operands, group=output_channels, dilations=[1, width])
    pairs, output = _propagate_through_relu(builder, pairs, node.outputs[0])
    _replace_with_nhwc(builder, output, builder.add_op("Transpose", pairs, perm=_TO_NHWC), shape)


def _propagate_through_relu(
    builder: GraphBuilder, new: ir.Value, old: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Return `new` and `old`, or their ReLU outputs if a ReLU is the only consumer of `old`.

    A ReLU that directly follows an integer operator is fused into it.
    """
    if [consumer.op_type for consumer in old.consumers()] == ["Relu"]:
        return builder.add_op("Relu", new), old.consumers()[0].outputs[0]
    return new, old


def _replace_with_nhwc(
    builder: GraphBuilder, old: ir.Value, new: ir.Value, shape: tuple[int, int, int]
) -> None:
    """Replace `old`, of the CHW `shape`, with `new`, which has its elements in NHWC order."""
    channels, height, width = shape
    nhwc = builder.add_reshape(new, -1, height, width, channels)
    replace_value(old, builder.add_op("Transpose", nhwc, perm=_TO_NCHW))


def _build_depthwise_weight(channels: int, kernel: list[list[int]]) -> NDArray[Any]:
    return np.tile(np.array(kernel, np.float32), (channels, 1, 1, 1))


def _get_static_shape(value: ir.Value | None) -> tuple[int, int, int]:
    shape = matching.get_feature_map_shape(value)
    assert shape is not None
    return shape
