"""Simulation of FP16's precision without its range, to measure a model's own rounding error.

Veltkamp's splitting rounds a float32 x to an 11-bit significand with operators of any opset:

    c = (2**13 + 1) x,  round(x) = c - (c - x)
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder, redirect_uses

# The name of a scalar input in [1, 2). It scales the rounding grid, for independent errors.
DITHER_NAME = "rounding/dither"
_SPLITTING_FACTOR = np.array(2**13 + 1, np.float32)
_WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def add_significand_rounding(model: ir.Model, names: Collection[str]) -> ir.Model:
    """Return a copy of `model` that rounds its weights, its biases and the values in `names`."""
    simulation = model.clone()
    graph = simulation.graph
    builder = GraphBuilder(graph, "rounding/")
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    weights = [x for node in graph if node.op_type in _WEIGHTED_OPERATORS for x in node.inputs[1:]]
    dither = ir.val(DITHER_NAME, ir.DataType.FLOAT, [])
    graph.inputs.append(dither)
    for value in dict.fromkeys([*(x for x in values if x.name in names), *weights]):
        if value is None or value.dtype != ir.DataType.FLOAT:
            continue
        uses = list(value.uses())
        rounded = _add_rounding(builder, value, dither)
        redirect_uses(uses, rounded)
        if value.producer() is not None:
            rounded.name, value.name = value.name, rounded.name
            graph.outputs[:] = [rounded if x is value else x for x in graph.outputs]
    graph.sort()
    return simulation


def _add_rounding(builder: GraphBuilder, value: ir.Value, dither: ir.Value) -> ir.Value:
    add_op = builder.add_op
    scaled = add_op("Mul", value, dither)
    product = add_op("Mul", scaled, _SPLITTING_FACTOR)
    rounded = add_op("Div", add_op("Sub", product, add_op("Sub", product, scaled)), dither)
    # The product overflows for a value such as an attention mask's, which is then kept.
    result = add_op("Where", add_op("IsNaN", rounded), value, rounded)
    result.type = value.type
    return result
