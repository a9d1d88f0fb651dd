"""Accessors and predicates with which rewrites match ONNX nodes."""

from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.attributes import has_attributes, has_default_attributes

_PIXEL_CASTS = ("Cast", "DequantizeLinear")


def get_feature_map_shape(value: ir.Value | None) -> tuple[int, int, int] | None:
    """Return (channels, height, width) of a float32 NCHW `value`, or None unless all are static."""
    if value is None or value.dtype != ir.DataType.FLOAT or value.shape is None:
        return None
    match list(value.shape):
        case [_, int(channels), int(height), int(width)]:
            return channels, height, width
    return None


def get_input(node: ir.Node, index: int) -> ir.Value:
    """Return input `index` of `node`, which its operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def get_constant_input(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return input `index` of `node` as an array, or None if it is absent or not constant."""
    value = node.inputs[index] if index < len(node.inputs) else None
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def get_weight(node: ir.Node) -> NDArray[Any]:
    """Return the weight of the convolution `node`, which must be constant."""
    weight = get_constant_input(node, 1)
    assert weight is not None
    return weight


def is_winograd_conv(node: ir.Node) -> bool:
    """Return whether `node` is a 3x3 convolution with stride 1, constant weights and static sizes.

    Depthwise convolutions are excluded: they have no matrix product for Winograd to reduce.
    """
    if not _is_operator(node, "Conv"):
        return False
    weight = get_constant_input(node, 1)
    if weight is None or weight.shape[2:] != (3, 3):
        return False
    is_depthwise = node.attributes.get_int("group", 1) > 1 and weight.shape[1] == 1
    return (
        not is_depthwise
        and has_default_attributes(node, strides=[1, 1], auto_pad="NOTSET")
        and get_feature_map_shape(node.inputs[0]) is not None
        and get_feature_map_shape(node.outputs[0]) is not None
    )


def is_dense_conv(node: ir.Node) -> bool:
    """Return whether `node` is a 2D convolution with one group, no dilation and explicit pads."""
    return _is_operator(node, "Conv") and has_default_attributes(
        node, dilations=[1, 1], group=1, auto_pad="NOTSET"
    )


def is_dense_3x3_conv(node: ir.Node) -> bool:
    """Return whether `node` is a dense 3x3 convolution with stride 1 and padding 1."""
    return is_winograd_conv(node) and is_dense_conv(node) and has_attributes(node, pads=[1] * 4)


def is_input_transpose(node: ir.Node) -> bool:
    """Return whether `node` transposes a uint8 graph input from NHWC to NCHW, after any casts."""
    if not (_is_operator(node, "Transpose") and has_attributes(node, perm=[0, 3, 1, 2])):
        return False
    source = node.inputs[0]
    while source and (producer := source.producer()) and producer.op_type in _PIXEL_CASTS:
        source = producer.inputs[0]
    return source is not None and source.is_graph_input() and source.dtype == ir.DataType.UINT8


def is_shape_arithmetic(node: ir.Node) -> bool:
    """Return whether `node` computes integers or booleans from shapes and constants only."""
    if node.op_type == "Shape":
        return True
    return node.outputs[0].dtype in (ir.DataType.INT64, ir.DataType.BOOL) and all(
        map(_is_shape_or_constant, filter(None, node.inputs))
    )


def _is_shape_or_constant(value: ir.Value) -> bool:
    producer = value.producer()
    return value.is_initializer() or (producer is not None and is_shape_arithmetic(producer))


def is_max_pool_2x2(node: ir.Node) -> bool:
    """Return whether `node` is a 2x2 max pool with stride 2, no padding and no dilation."""
    return (
        _is_operator(node, "MaxPool")
        and has_attributes(node, kernel_shape=[2, 2], strides=[2, 2])
        and has_default_attributes(node, pads=[0] * 4, dilations=[1, 1], auto_pad="NOTSET")
    )


def is_upsample_2x(node: ir.Node) -> bool:
    """Return whether `node` doubles the height and width by nearest-neighbor interpolation."""
    scales = get_constant_input(node, 2)
    return (
        _is_operator(node, "Resize")
        and scales is not None
        and scales.tolist() == [1, 1, 2, 2]
        and has_attributes(node, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        and has_default_attributes(node, mode="nearest", axes=[0, 1, 2, 3])
    )


def is_crop(node: ir.Node) -> bool:
    """Return whether `node` is a Slice that keeps the top left corner of a feature map."""
    starts, axes, steps = (get_constant_input(node, index) for index in (1, 3, 4))
    return (
        _is_operator(node, "Slice")
        and get_feature_map_shape(node.inputs[0]) is not None
        and starts is not None
        and not starts.any()
        and axes is not None
        and bool((axes % 4 >= 2).all())
        and (len(node.inputs) < 5 or (steps is not None and bool((steps == 1).all())))
    )


def has_spatial_axes(node: ir.Node) -> bool:
    """Return whether the reduction `node` reduces exactly the height and width of a feature map."""
    axes = get_constant_input(node, 1)
    is_feature_map = get_feature_map_shape(node.inputs[0]) is not None
    return is_feature_map and axes is not None and sorted(axes % 4) == [2, 3]


def is_spatial_mean(node: ir.Node) -> bool:
    """Return whether `node` averages a feature map to the shape [batch, channels, 1, 1]."""
    if _is_operator(node, "ReduceMean"):
        return has_spatial_axes(node) and has_default_attributes(node, keepdims=1)
    return _is_operator(node, "GlobalAveragePool") and bool(get_feature_map_shape(node.inputs[0]))


def is_channel_gate(value: ir.Value | None, channels: int) -> bool:
    """Return whether `value` has the shape [batch, `channels`, 1, 1]."""
    return get_feature_map_shape(value) == (channels, 1, 1)


def _is_operator(node: ir.Node, op_type: str) -> bool:
    """Return whether `node` is the standard operator `op_type`, with one output."""
    return node.op_type == op_type and node.domain == "" and len(node.outputs) == 1
