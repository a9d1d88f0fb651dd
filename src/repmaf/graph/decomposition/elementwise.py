"""Activations and arithmetic, in forms that don't overflow and that accept negative inputs."""

from functools import reduce

import onnx_ir as ir

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import require_constant
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_MAX_EXPANDED_EXPONENT = 64
# Above this, tanh(softplus(x)) rounds to 1. exp(2 * limit) is within the type's range.
_MISH_LIMITS = {ir.DataType.FLOAT16: 5.0}
_DEFAULT_MISH_LIMIT = 10.0


@define_rule("Mish")
def decompose_mish(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute x * n / (n + 2), where n = e * (e + 2) and e = exp(min(x, limit))."""
    x = get_input(node, 0)
    limit = _MISH_LIMITS.get(graph.float_type, _DEFAULT_MISH_LIMIT)
    exponential = graph.add_op("Exp", graph.add_op("Min", x, limit))
    numerator = graph.add_op("Mul", exponential, graph.add_op("Add", exponential, 2.0))
    gate = graph.add_op("Div", numerator, graph.add_op("Add", numerator, 2.0))
    return graph.add_op("Mul", x, gate)


@define_rule("Softplus")
def decompose_softplus(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute relu(x) - log(sigmoid(|x|)), which has no exponential to overflow."""
    x = get_input(node, 0)
    logarithm = graph.add_op("Log", graph.add_op("Sigmoid", graph.add_op("Abs", x)))
    return graph.add_op("Sub", graph.add_op("Relu", x), logarithm)


@define_rule("LogSoftmax")
def decompose_log_softmax(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Subtract the maximum and the log-sum-exp, since log(softmax(x)) underflows."""
    x, axes = get_input(node, 0), [node.attributes.get_int("axis", -1)]
    shifted = graph.add_op("Sub", x, graph.add_op("ReduceMax", x, axes))
    total = graph.add_op("ReduceSum", graph.add_op("Exp", shifted), axes)
    return graph.add_op("Sub", shifted, graph.add_op("Log", total))


@define_rule("HardSigmoid")
def decompose_hard_sigmoid(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute clip(alpha * x + beta, 0, 1)."""
    scaled = graph.add_op("Mul", node.inputs[0], node.attributes.get_float("alpha", 0.2))
    shifted = graph.add_op("Add", scaled, node.attributes.get_float("beta", 0.5))
    return graph.add_op("Clip", shifted, 0.0, 1.0)


@define_rule("Pow")
def decompose_integer_power(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Multiply by repeated squaring, since exp(n * log(x)) is NaN for a negative x."""
    exponents = require_constant(node, 1)
    if exponents.size != 1 or node.outputs[0].shape != get_input(node, 0).shape:
        return None
    exponent = float(exponents.item())
    if not (exponent.is_integer() and 0 < abs(exponent) <= _MAX_EXPANDED_EXPONENT):
        return None
    result = base = get_input(node, 0)
    for bit in f"{int(abs(exponent)):b}"[1:]:
        result = graph.add_op("Mul", result, result)
        if bit == "1":
            result = graph.add_op("Mul", result, base)
    return result if exponent > 0 else graph.add_op("Reciprocal", result)


@define_rule("Max", "Mean", "Min", "Sum")
def decompose_variadic_operator(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Combine two operands at a time."""
    is_extremum = node.op_type in ("Max", "Min")
    operands = list(filter(None, node.inputs))
    if is_extremum and len(operands) == 2:
        return None
    op_type = node.op_type if is_extremum else "Add"
    total = reduce(lambda left, right: graph.add_op(op_type, left, right), operands)
    return graph.add_op("Div", total, float(len(operands))) if node.op_type == "Mean" else total


@define_rule("PRelu")
def decompose_prelu(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute relu(x) + slope * min(x, 0), for a slope of any shape."""
    x, slope = node.inputs
    negative = graph.add_op("Mul", graph.add_op("Min", x, 0.0), slope)
    return graph.add_op("Add", graph.add_op("Relu", x), negative)


@define_rule("Clip")
def decompose_clip(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Apply each limit with Max or Min, which accept limits that are computed."""
    value = get_input(node, 0)
    for op_type, limit in zip(("Max", "Min"), node.inputs[1:], strict=False):
        value = value if limit is None else graph.add_op(op_type, value, limit)
    return value
