"""Normalizations as reductions and arithmetic.

PyTorch exports GroupNorm as InstanceNormalization between two reshapes.
"""

import numpy as np
import onnx_ir as ir

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    get_axis,
    get_sizes,
    multiply_sizes,
    require_constant,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input


@define_rule("InstanceNormalization", "LayerNormalization")
def decompose_normalization(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Center the input before squaring it, so that the variance has no cancellation."""
    x, *parameters = filter(None, node.inputs)
    rank = len(get_sizes(x))
    if node.op_type == "LayerNormalization":
        axes = range(get_axis(node, -1), rank)
    else:
        axes = range(2, rank)
        parameters = [graph.add_reshape(value, [-1, *[1] * len(axes)]) for value in parameters]
    centered = graph.add_op("Sub", x, graph.add_op("ReduceMean", x, axes))
    variance = graph.add_op("ReduceMean", graph.add_op("Mul", centered, centered), axes)
    variance = graph.add_op("Add", variance, node.attributes.get_float("epsilon", 1e-5))
    result = graph.add_op("Div", centered, graph.add_op("Sqrt", variance))
    for op_type, parameter in zip(("Mul", "Add"), parameters, strict=False):
        result = graph.add_op(op_type, result, parameter)
    return result


@define_rule("BatchNormalization")
def decompose_batch_norm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Apply the constant statistics and parameters as one scale and one offset per channel."""
    shape = [-1] + [1] * (len(get_sizes(node.inputs[0])) - 2)
    weight, bias, mean, variance = (
        require_constant(node, index).astype(np.float64).reshape(shape) for index in range(1, 5)
    )
    scale = weight / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return graph.add_op("Add", graph.add_op("Mul", node.inputs[0], scale), bias - mean * scale)


@define_rule("LayerNormalization")
def flatten_layer_norm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Normalize the rows of a view of shape [1, rows, normalized values]."""
    x, *parameters = filter(None, node.inputs)
    sizes, axis = get_sizes(x), get_axis(node, -1)
    shape = [1, multiply_sizes(sizes[:axis]), multiply_sizes(sizes[axis:])]
    if sizes == shape and axis == 2:
        return None
    parameters = [graph.add_reshape(parameter, shape[2:]) for parameter in parameters]
    attributes = get_attributes(node) | {"axis": -1}
    rows = graph.add_op(node.op_type, graph.add_reshape(x, shape), *parameters, **attributes)
    return graph.add_reshape(rows, sizes)


@define_rule("LpNormalization")
def decompose_lp_normalization(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Divide by the norm, or by the smallest normal number where the norm is 0."""
    x = get_input(node, 0)
    op_type = f"ReduceL{node.attributes.get_int('p', 2)}"
    norm = graph.add_op(op_type, x, [get_axis(node, -1)])
    return graph.add_op("Div", x, graph.add_op("Max", norm, float(graph.float_type.tiny)))


@define_rule("LRN")
def decompose_local_response_norm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Average the squares of neighboring channels with a pool."""
    x, size = get_input(node, 0), node.attributes.get_int("size", 1)
    sizes = get_sizes(x)
    shape = [sizes[0], 1, sizes[1], multiply_sizes(sizes[2:])]
    squares = graph.add_reshape(graph.add_op("Mul", x, x), shape)
    squares = graph.add_pad(squares, [((size - 1) // 2, size // 2), (0, 0)])
    means = graph.add_reshape(graph.add_op("AveragePool", squares, kernel_shape=[size, 1]), sizes)
    scaled = graph.add_op("Mul", means, node.attributes.get_float("alpha", 1e-4))
    base = graph.add_op("Add", scaled, node.attributes.get_float("bias", 1.0))
    divisor = graph.add_op("Pow", base, node.attributes.get_float("beta", 0.75))
    return graph.add_op("Div", x, divisor)
