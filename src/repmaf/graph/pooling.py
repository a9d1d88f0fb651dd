"""The rewrite of `ceil_mode` pools into forms that every runtime computes as PyTorch does.

PyTorch drops a last window that would start beyond the input, and ONNX before opset 22 keeps it.
Runtimes also disagree on the divisor of an average whose window extends beyond the padding.
"""

import onnx_ir as ir

from repmaf.graph.attributes import WindowAxis, decode_window_axes, encode_pads
from repmaf.graph.builder import GraphBuilder, replace_value
from repmaf.graph.matching import get_input

_POOL_OPERATORS = ("AveragePool", "MaxPool")


def uses_ceil_mode(node: ir.Node) -> bool:
    """Return whether `node` is a pool that sets `ceil_mode`."""
    return node.op_type in _POOL_OPERATORS and bool(node.attributes.get_int("ceil_mode"))


def normalize_ceil_mode(model: ir.Model) -> None:
    """Rewrite `model` in place so that `ceil_mode` only adds windows that PyTorch keeps."""
    builder = GraphBuilder(model.graph, "ceil_mode/")
    for node in list(filter(uses_ceil_mode, model.graph)):
        source = node.inputs[0]
        sizes = list(source.shape)[2:] if source is not None and source.shape is not None else []
        static_sizes = [size for size in sizes if isinstance(size, int)]
        if sizes and static_sizes == sizes:
            _normalize_pool(builder, node, static_sizes)
    model.graph.sort()


def _normalize_pool(builder: GraphBuilder, node: ir.Node, sizes: list[int]) -> None:
    axes = decode_window_axes(node, len(sizes))
    starts = [_find_extra_window_start(axis, size) for axis, size in zip(axes, sizes, strict=True)]
    dropped = [
        start is not None and start >= size for start, size in zip(starts, sizes, strict=True)
    ]
    if all(start is None or is_dropped for start, is_dropped in zip(starts, dropped, strict=True)):
        node.attributes.add(ir.AttrInt64("ceil_mode", 0))
        return
    counts_padding = bool(node.attributes.get_int("count_include_pad"))
    uses_indices = any(output.uses() or output.is_graph_output() for output in node.outputs[1:])
    if uses_indices or not (any(dropped) or counts_padding):
        return

    value = get_input(node, 0)
    if any(dropped):
        # A pool is separable, so the axes that drop a window are pooled first, without ceil_mode.
        first = [axis if drop else WindowAxis() for axis, drop in zip(axes, dropped, strict=True)]
        axes = [WindowAxis() if drop else axis for axis, drop in zip(axes, dropped, strict=True)]
        options = {"count_include_pad": 1} if counts_padding else {}
        value = _add_pool(builder, node.op_type, value, first, **options)
    if counts_padding and any(axis.pad_begin or axis.pad_end for axis in axes):
        # The divisor counts the padding, but not the part of the window beyond it.
        pads = encode_pads([WindowAxis(), WindowAxis(), *axes])
        value = builder.add_op("Pad", value, pads)
        axes = [WindowAxis(axis.kernel_size, axis.stride, axis.dilation) for axis in axes]
    replace_value(node.outputs[0], _add_pool(builder, node.op_type, value, axes, ceil_mode=1))
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _find_extra_window_start(axis: WindowAxis, size: int) -> int | None:
    """Return the input index at which the window added by `ceil_mode` starts, if any."""
    extent = axis.dilation * (axis.kernel_size - 1) + 1
    step_count, remainder = divmod(size + axis.pad_begin + axis.pad_end - extent, axis.stride)
    return (step_count + 1) * axis.stride - axis.pad_begin if remainder else None


def _add_pool(
    builder: GraphBuilder, op_type: str, source: ir.Value, axes: list[WindowAxis], **options: int
) -> ir.Value:
    attributes = {
        "kernel_shape": [axis.kernel_size for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": encode_pads(axes),
    }
    if op_type == "MaxPool":  # AveragePool has dilations only from opset 19.
        attributes["dilations"] = [axis.dilation for axis in axes]
    return builder.add_op(op_type, source, **attributes, **options)
