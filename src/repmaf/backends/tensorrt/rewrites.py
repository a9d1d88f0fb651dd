"""Exact rewrites of the nodes that TensorRT can't build."""

import numpy as np
import onnx
import onnx_ir as ir

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.layout import decompose_col2im
from repmaf.graph.decomposition.operands import require_constant
from repmaf.graph.decomposition.pooling import decompose_dilated_max_pool
from repmaf.graph.decomposition.resize import decompose_resize
from repmaf.graph.decomposition.rewriting import decompose_model, define_rule
from repmaf.graph.decomposition.windows import get_extent, get_window_axes


def rewrite_unsupported_nodes(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Return `graph` or, if it has nodes that TensorRT may reject, a copy without them."""
    if not any(map(_may_be_unsupported, graph.graph.node)):
        return graph
    rules = [
        _expand_dilated_kernel,
        decompose_dilated_max_pool,
        decompose_col2im,
        decompose_resize.exclude_nodes(lambda node: not node.attributes.get_int("antialias")),
    ]
    return ir.to_proto(decompose_model(ir.from_proto(graph), rules))


def _may_be_unsupported(node: onnx.NodeProto) -> bool:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if node.op_type in ("ConvTranspose", "MaxPool") and "dilations" in attributes:
        return max(attributes["dilations"].ints) > 1
    return node.op_type == "Col2Im" or ("antialias" in attributes and attributes["antialias"].i > 0)


@define_rule("ConvTranspose")
def _expand_dilated_kernel(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Insert zeros between the taps, since TensorRT rejects a dilation together with a stride."""
    axes = get_window_axes(node)
    if all(axis.dilation == 1 for axis in axes) or all(axis.stride == 1 for axis in axes):
        return None
    weight = require_constant(node, 1)
    dense = np.zeros((*weight.shape[:2], *map(get_extent, axes)), weight.dtype)
    steps = 1, 1, *(axis.dilation for axis in axes)
    dense[tuple(slice(None, None, step) for step in steps)] = weight
    attributes = {
        name: attribute.value
        for name, attribute in node.attributes.items()
        if name not in ("dilations", "kernel_shape")
    }
    return graph.add_op("ConvTranspose", node.inputs[0], dense, *node.inputs[2:], **attributes)
