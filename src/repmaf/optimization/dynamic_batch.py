"""The rewrite of a graph with a fixed batch size to one with a dynamic batch axis.

The batch axis is followed through the graph, and removed from each constant that contains its size.
A Reshape is ambiguous if the batch size is 1, so the caller must check the parity of the result at
another batch size.
"""

import math
from typing import NamedTuple

import onnx
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder, run_cleanup_passes
from repmaf.graph.matching import get_constant_input, get_input
from repmaf.graph.opset import OPSET
from repmaf.optimization.simplification import BATCH_DIMENSION

_BROADCASTING_OPERATORS = ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Where")
_RESIZE_SIZES_INDEX = 3


class _BatchPosition(NamedTuple):
    """The axis that contains the batch. It may merge it with other factors, as heads or tokens."""

    axis: int = 0
    outer_size: int = 1  # The product of the factors of that axis that precede the batch.


def make_batch_dynamic(model: ir.Model, batch_size: int) -> ir.Model:
    """Return a copy of the simplified `model`, whose inputs have the fixed `batch_size`."""
    result = model.clone()
    graph = result.graph
    builder = GraphBuilder(graph, "batch/")
    positions: dict[ir.Value | None, _BatchPosition] = dict.fromkeys(graph.inputs, _BatchPosition())
    for node in list(graph):
        source = next((x for x in node.inputs if x in positions), None)
        if source is None or not node.outputs[0].shape:
            continue
        position = positions[source]
        if node.op_type == "Reshape":
            position = _follow_reshape(node, position, batch_size)
        elif _changes_axes(node, source):
            position = position._replace(axis=_infer_batch_axis(node, source, position.axis))
        positions |= dict.fromkeys(node.outputs, position)
        _rewrite_constants(builder, node, position.axis, graph.inputs[0], batch_size)
    for value in graph.inputs:
        assert value.shape is not None
        value.shape = ir.Shape([BATCH_DIMENSION, *value.shape[1:]])
    return run_cleanup_passes(result)


def _get_sizes(value: ir.Value | None) -> list[int]:
    """Return the shape of `value`, with 1 for each symbolic dimension."""
    shape = () if value is None or value.shape is None else value.shape
    return [size if isinstance(size, int) else 1 for size in shape]


def _follow_reshape(node: ir.Node, position: _BatchPosition, batch_size: int) -> _BatchPosition:
    """Return the position in the output of `node` that has as many elements before the batch."""
    outer_size = math.prod(_get_sizes(node.inputs[0])[: position.axis]) * position.outer_size
    sizes = _get_sizes(node.outputs[0])
    for axis, size in enumerate(sizes):
        # At a boundary, the batch merges with the next axis, unless that is the features' axis.
        is_before_features = axis == len(sizes) - 2 and sizes[-1] != batch_size
        if outer_size < size or outer_size == 1 or (outer_size == size and is_before_features):
            return _BatchPosition(axis, outer_size)
        outer_size //= size
    return _BatchPosition()


def _changes_axes(node: ir.Node, source: ir.Value) -> bool:
    has_same_rank = len(_get_sizes(source)) == len(_get_sizes(node.outputs[0]))
    return node.op_type in ("Einsum", "Transpose") or not has_same_rank


def _infer_batch_axis(node: ir.Node, source: ir.Value, axis: int) -> int:
    """Return the axis of the output of `node` that `axis` of `source` becomes, or else 0."""
    types, constants = {}, {}
    for value in filter(None, node.inputs):
        shape: list[int | str | None] = [1 if node.op_type in _BROADCASTING_OPERATORS else None]
        shape *= len(_get_sizes(value))
        if value is source:
            shape[axis : axis + 1] = [BATCH_DIMENSION]
        elif value.const_value is not None and value.const_value.dtype == ir.DataType.INT64:
            shape = list(_get_sizes(value))
            constants[str(value.name)] = ir.to_proto(value.const_value)
        types[str(value.name)] = onnx.helper.make_tensor_type_proto(value.dtype or 0, shape)
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, ir.to_proto(node), types, constants
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return 0
    dimensions = inferred.get(str(node.outputs[0].name), onnx.TypeProto()).tensor_type.shape.dim
    return next((i for i, x in enumerate(dimensions) if x.dim_param == BATCH_DIMENSION), 0)


def _rewrite_constants(
    builder: GraphBuilder, node: ir.Node, axis: int, graph_input: ir.Value, batch_size: int
) -> None:
    """Replace the constant inputs of `node` that contain `batch_size`, its output's `axis`."""
    sizes = _get_sizes(node.outputs[0])
    for index in range(len(node.inputs)):
        constant = get_constant_input(node, index)
        if constant is None or not constant.ndim or not constant.size:
            continue
        value = None
        if index == 1 and node.op_type in ("Expand", "Reshape") and len(constant) == len(sizes):
            free_size = -1 if node.op_type == "Reshape" else 1
            value = builder.add_constant([*constant[:axis], free_size, *constant[axis + 1 :]])
        elif (node.op_type, index) == ("Resize", _RESIZE_SIZES_INDEX):
            if "axes" not in node.attributes:
                batch = builder.add_op("Shape", get_input(node, 0), end=1)
                value = builder.add_op("Concat", batch, constant[1:], axis=0)
        elif constant.ndim == len(sizes) and constant.shape[axis] == sizes[axis] == batch_size:
            sample = constant.take([0], axis)
            if not (constant == sample).all():
                continue
            if node.op_type in _BROADCASTING_OPERATORS:
                value = builder.add_constant(sample)
            elif node.op_type in ("Concat", "GridSample"):
                batch = builder.add_op("Shape", graph_input, end=1)
                trailing_axes = [1] * (constant.ndim - axis - 1)
                shape = builder.add_op("Concat", batch, trailing_axes, axis=0)
                value = builder.add_op("Expand", sample, shape)
        if value is not None:
            node.replace_input_with(index, value)
