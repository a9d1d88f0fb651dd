"""The graph rewrites that only Core ML needs."""

import numpy as np
import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    DYNAMIC,
    get_axis,
    get_permutation,
    get_sizes,
    is_constant,
    require_constant,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_FLOAT_OPERATORS = ("DepthToSpace", "MaxPool", "Pad", "Relu", "Resize", "SpaceToDepth")
_NUMERIC_OPERATORS = (
    *("Equal", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    *("ReduceMax", "ReduceMin"),
)


def replace_image_input(graph: ir.Graph) -> None:
    """Replace the uint8 NHWC input of `graph` with the float NCHW tensor that Core ML passes."""
    pixels = graph.inputs[0]
    shape = ir.Shape((pixels.shape or [None] * 4)[axis] for axis in (0, 3, 1, 2))
    planes = ir.val(pixels.name, ir.DataType.FLOAT, shape)
    for node in filter(matching.is_input_transpose, list(graph)):
        node.op_type = "Cast"
        node.attributes.clear()
        node.attributes.add(ir.AttrInt64("to", node.outputs[0].dtype or ir.DataType.FLOAT))
        node.replace_input_with(0, planes)
    # Any other consumer, such as a Shape, reads the original layout and type.
    transposed = ir.val(f"{pixels.name}/nhwc", ir.DataType.FLOAT, pixels.shape)
    restored = ir.val(f"{pixels.name}/uint8", pixels.dtype, pixels.shape)
    pixels.replace_all_uses_with(restored)
    graph.inputs[0] = planes
    graph.insert_before(
        graph[0],
        [
            ir.node("Transpose", [planes], {"perm": [0, 2, 3, 1]}, outputs=[transposed]),
            ir.node("Cast", [transposed], {"to": ir.DataType.UINT8}, outputs=[restored]),
        ],
    )


@define_rule("Shape")
def hoist_shape(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Read the shape before a Cast or a Transpose, which may then be unused."""
    producer = get_input(node, 0).producer()
    if producer is None or producer.op_type not in ("Cast", "Transpose"):
        return None
    if producer.op_type == "Cast":
        return graph.add_op("Shape", producer.inputs[0], **get_attributes(node))
    bounds = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    shape = graph.add_op("Shape", producer.inputs[0])
    return graph.add_op("Gather", shape, get_permutation(producer)[bounds])


@define_rule("Expand")
def broadcast_to_batch(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Repeat a constant, such as a class token, for each sample by adding a column of zeros."""
    assert node.graph is not None
    source, output = node.graph.inputs[0], node.outputs[0]
    sizes, rank = get_sizes(output), len(get_sizes(source))
    if sizes[:1] != [DYNAMIC] or DYNAMIC in sizes[1:] or not is_constant(get_input(node, 0)):
        return None
    if (source.shape or [])[0] != (output.shape or [])[0] or output.dtype != graph.float_type:
        return None
    column = graph.add_op("Slice", source, [0] * (rank - 1), [1] * (rank - 1), range(1, rank))
    column = graph.add_reshape(column, [DYNAMIC] + [1] * (len(sizes) - 1))
    zeros = graph.add_op(
        "Mul", graph.add_op("Cast", graph.add_op("Sign", column), to=output.dtype), 0.0
    )
    return graph.add_op("Add", zeros, np.broadcast_to(require_constant(node, 0), (1, *sizes[1:])))


@define_rule("ScatterElements")
def flatten_scatter(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Scatter into the flattened input, unless the other axes have the same static sizes."""
    data, indices, updates = (get_input(node, index) for index in range(3))
    axis = get_axis(node)
    sizes, index_sizes = (np.delete(get_sizes(x), axis).tolist() for x in (data, indices))
    if sizes == index_sizes and DYNAMIC not in sizes:
        return None
    shape = graph.add_op("Shape", data)
    positions = graph.add_op("Range", 0, graph.add_op("Size", data), 1)
    positions = graph.add_op("Reshape", positions, shape)
    positions.shape = data.shape
    positions = graph.add_op("GatherElements", positions, indices, axis=axis)
    operands = [graph.add_reshape(x, [DYNAMIC]) for x in (data, positions, updates)]
    result = graph.add_op(node.op_type, *operands, **get_attributes(node) | {"axis": 0})
    return graph.add_op("Reshape", result, shape)


@define_rule(*_FLOAT_OPERATORS, *_NUMERIC_OPERATORS)
def widen_operands(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Compute in float32 or int32 where MIL's operator doesn't accept the type of the data."""
    dtype = get_input(node, 0).dtype
    if node.op_type in _FLOAT_OPERATORS and dtype and not dtype.is_floating_point():
        wide_type = ir.DataType.FLOAT
    elif dtype == ir.DataType.BOOL:
        wide_type = ir.DataType.INT32
    else:
        return None
    data_indices = (0, 2) if node.op_type == "Pad" or "Scatter" in node.op_type else (0,)
    operands = [
        graph.add_op("Cast", value, to=wide_type)
        if value and (index in data_indices or node.op_type == "Equal")
        else value
        for index, value in enumerate(node.inputs)
    ]
    result = graph.add_op(node.op_type, *operands, **get_attributes(node))
    result.shape = node.outputs[0].shape
    return graph.add_op("Cast", result, to=node.outputs[0].dtype)
