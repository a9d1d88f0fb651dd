"""Rules that convolutions and pools share: explicit padding, and 1D as 2D."""

from typing import Any

import onnx_ir as ir

from repmaf.graph.attributes import WindowAxis, decode_window_axes, encode_pads, get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_sizes, require_static_sizes
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_WINDOW_OPERATORS = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")


def get_window_axes(node: ir.Node) -> list[WindowAxis]:
    """Return the parameters of each spatial axis of `node`, with a convolution's kernel size."""
    axes = decode_window_axes(node, len(get_sizes(node.inputs[0])) - 2)
    if "kernel_shape" in node.attributes:
        return axes
    return [
        WindowAxis(size, axis.stride, axis.dilation, axis.pad_begin, axis.pad_end)
        for axis, size in zip(axes, get_sizes(node.inputs[1])[2:], strict=True)
    ]


def get_extent(axis: WindowAxis) -> int:
    """Return the number of input positions that a window spans."""
    return axis.dilation * (axis.kernel_size - 1) + 1


def encode_window(axes: list[WindowAxis]) -> dict[str, Any]:
    """Return the attributes for `axes`. `dilations` is omitted if it is the default."""
    dilations = [axis.dilation for axis in axes]
    return {
        "kernel_shape": [axis.kernel_size for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": encode_pads(axes),
    } | ({"dilations": dilations} if max(dilations) > 1 else {})


@define_rule(*_WINDOW_OPERATORS)
def resolve_auto_pad(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace `auto_pad` and `output_shape` with explicit `pads`."""
    attributes = get_attributes(node)
    mode = attributes.pop("auto_pad", "NOTSET")
    if attributes.pop("output_shape", None) is None and mode == "NOTSET":
        return None
    axes = get_window_axes(node)
    sizes, new_sizes = get_sizes(node.inputs[0])[2:], get_sizes(node.outputs[0])[2:]
    output_padding = attributes.get("output_padding", [0] * len(axes))
    begins, ends = [], []
    for axis, size, new_size, extra in zip(axes, sizes, new_sizes, output_padding, strict=True):
        if mode == "VALID":
            total = 0
        elif node.op_type == "ConvTranspose":
            require_static_sizes([size, new_size])
            total = (size - 1) * axis.stride + get_extent(axis) + extra - new_size
        else:
            remainder = 0 if axis.stride == 1 else require_static_sizes([size])[0] % axis.stride
            total = max(get_extent(axis) - (remainder or axis.stride), 0)
        if total < 0:
            return None
        begins.append(total // 2 if mode == "SAME_UPPER" else total - total // 2)
        ends.append(total - begins[-1])
    return graph.add_op(node.op_type, *node.inputs, **attributes | {"pads": begins + ends})


@define_rule(*_WINDOW_OPERATORS)
def promote_1d_window(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Compute a 1D convolution or pool as a 2D one of height 1."""
    if len(get_sizes(node.inputs[0])) != 3:
        return None
    attributes = get_attributes(node)
    attributes.pop("dilations", None)
    attributes |= encode_window([WindowAxis(), *get_window_axes(node)])
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        del attributes["pads"]
    for name, default in (("output_padding", 0), ("output_shape", 1)):
        if name in attributes:
            attributes[name] = [default, *attributes[name]]
    operands = [
        graph.add_op("Unsqueeze", get_input(node, index), [2])
        for index in range(min(len(node.inputs), 2))
    ]
    result = graph.add_op(node.op_type, *operands, *node.inputs[2:], **attributes)
    return graph.add_op("Squeeze", result, [2])
