"""Elementwise operators, reductions and quantization."""

from typing import Any

import numpy as np
import onnx_ir as ir
from coremltools.converters.mil import Builder

from repmaf.backends.coreml.operator_mapping.base import (
    Converter,
    cast_operand,
    is_array,
    make_scalar,
    require_form,
)
from repmaf.graph.decomposition.operands import get_axis, get_reduced_axes, require_constant

# The operators whose operands are MIL's x and y.
_DIRECT_OPERATORS = {
    **{
        op_type: op_type.lower()
        for op_type in (
            *("Abs", "Acos", "Add", "Asin", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Equal"),
            *("Erf", "Exp", "Floor", "Greater", "Less", "Log", "MatMul", "Mul", "Relu", "Round"),
            *("Sigmoid", "Sign", "Sin", "Sinh", "Softsign", "Sqrt", "Sub", "Tan", "Tanh"),
        )
    },
    **{op_type: f"logical_{op_type.lower()}" for op_type in ("And", "Not", "Or", "Xor")},
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
    "Max": "maximum",
    "Min": "minimum",
}
# Each activation's MIL operator, and the defaults of its attributes, which have MIL's names.
_ACTIVATIONS = {
    "Elu": ("elu", {"alpha": 1.0}),
    "HardSigmoid": ("sigmoid_hard", {"alpha": 0.2, "beta": 0.5}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
}
_REDUCTIONS = {
    "ReduceL2": "reduce_l2_norm",
    "ReduceMax": "reduce_max",
    "ReduceMean": "reduce_mean",
    "ReduceMin": "reduce_min",
    "ReduceProd": "reduce_prod",
    "ReduceSum": "reduce_sum",
}
# Above this, softplus(x) rounds to x in FP16. Below it, exp(x) is within FP16's range.
_FP16_SOFTPLUS_LIMIT = np.float16(9)


def _convert_directly(node: ir.Node, *operands: Any) -> Any:
    arguments = dict(zip("xy", operands, strict=False))
    return getattr(Builder, _DIRECT_OPERATORS[node.op_type])(**arguments)


def _convert_activation(node: ir.Node, x: Any) -> Any:
    name, defaults = _ACTIVATIONS[node.op_type]
    arguments = {
        key: make_scalar(node, node.attributes.get_float(key, default))
        for key, default in defaults.items()
    }
    return getattr(Builder, name)(x=x, **arguments)


def _convert_hard_swish(node: ir.Node, x: Any) -> Any:
    gate = Builder.sigmoid_hard(x=x, alpha=make_scalar(node, 1 / 6), beta=make_scalar(node, 0.5))
    return Builder.mul(x=x, y=gate)


def _convert_softplus(node: ir.Node, x: Any) -> Any:
    if node.outputs[0].dtype != ir.DataType.FLOAT16:
        return Builder.softplus(x=x)
    # The Neural Engine's softplus, and so Mish, overflows with exp(x).
    return Builder.maximum(x=x, y=Builder.softplus(x=Builder.minimum(x=x, y=_FP16_SOFTPLUS_LIMIT)))


def _convert_clip(node: ir.Node, x: Any, low: Any = None, high: Any = None) -> Any:
    limit = np.finfo(make_scalar(node, 0).dtype).max
    alpha = make_scalar(node, -limit if low is None else low.item())
    return Builder.clip(
        x=x, alpha=alpha, beta=make_scalar(node, limit if high is None else high.item())
    )


def _convert_division(node: ir.Node, x: Any, y: Any) -> Any:
    if make_scalar(node, 0).dtype.kind == "f":
        return Builder.real_div(x=x, y=y)
    magnitude = Builder.floor_div(x=Builder.abs(x=x), y=Builder.abs(x=y))  # ONNX truncates.
    return Builder.mul(x=magnitude, y=Builder.mul(x=Builder.sign(x=x), y=Builder.sign(x=y)))


def _convert_remainder(node: ir.Node, x: Any, y: Any) -> Any:
    """Subtract a multiple of `y`, since MIL doesn't document the sign of its remainder."""
    truncates = node.attributes.get_int("fmod")
    dividend, divisor = (Builder.abs(x=x), Builder.abs(x=y)) if truncates else (x, y)
    multiple = Builder.mul(x=Builder.floor_div(x=dividend, y=divisor), y=divisor)
    remainder = Builder.sub(x=dividend, y=multiple)
    return Builder.mul(x=remainder, y=Builder.sign(x=x)) if truncates else remainder


def _convert_infinity_test(node: ir.Node, x: Any) -> Any:
    signs = [node.attributes.get_int(f"detect_{name}", 1) for name in ("positive", "negative")]
    require_form(any(signs), "it detects neither sign")
    infinity = make_scalar(node, np.inf if signs[0] else -np.inf)
    return Builder.equal(x=Builder.abs(x=x) if all(signs) else x, y=infinity)


def _convert_reduction(node: ir.Node, x: Any, _: Any = None) -> Any:
    if not (axes := get_reduced_axes(node)):
        return x
    keep_dims = bool(node.attributes.get_int("keepdims", 1))
    return getattr(Builder, _REDUCTIONS[node.op_type])(x=x, axes=axes, keep_dims=keep_dims)


def _convert_log_sum_exp(node: ir.Node, x: Any, _: Any = None) -> Any:
    """Subtract the maximum first, so that no exponential overflows."""
    axes, keep_dims = get_reduced_axes(node), bool(node.attributes.get_int("keepdims", 1))
    maximum = Builder.reduce_max(x=x, axes=axes, keep_dims=True)
    shifted = Builder.reduce_log_sum_exp(x=Builder.sub(x=x, y=maximum), axes=axes, keep_dims=True)
    result = Builder.add(x=shifted, y=maximum)
    return result if keep_dims else Builder.squeeze(x=result, axes=axes)


def _convert_cumulative_sum(node: ir.Node, x: Any, _: Any) -> Any:
    options = {name: bool(node.attributes.get_int(name)) for name in ("exclusive", "reverse")}
    return Builder.cumsum(x=x, axis=require_constant(node, 1).item() % x.rank, **options)


def _convert_quantize(node: ir.Node, x: Any, scale: Any, zero_point: Any) -> Any:
    require_form(zero_point.dtype == np.int8 and not zero_point.any(), "it is not symmetric")
    return Builder.quantize(input=x, scale=scale[()], output_dtype="int8")


def _convert_dequantize(node: ir.Node, x: Any, scale: Any, zero_point: Any) -> Any:
    if is_array(x):
        return Builder.constexpr_affine_dequantize(
            quantized_data=x, scale=scale, zero_point=zero_point, axis=get_axis(node, 1)
        )
    require_form(not zero_point.any(), "it is not symmetric")
    return Builder.dequantize(input=x, scale=scale[()])


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_DIRECT_OPERATORS, _convert_directly),
    **dict.fromkeys(_ACTIVATIONS, _convert_activation),
    **dict.fromkeys(_REDUCTIONS, _convert_reduction),
    "Cast": lambda node, x: cast_operand(x, ir.DataType(node.attributes["to"].as_int())),
    "Clip": _convert_clip,
    "CumSum": _convert_cumulative_sum,
    "DequantizeLinear": _convert_dequantize,
    "Div": _convert_division,
    "HardSwish": _convert_hard_swish,
    "IsInf": _convert_infinity_test,
    "IsNaN": lambda node, x: Builder.not_equal(x=x, y=x),
    "Mod": _convert_remainder,
    "Neg": lambda node, x: Builder.mul(x=x, y=make_scalar(node, -1)),
    "Pow": lambda node, x, y: Builder.pow(x=x, y=cast_operand(y, node.outputs[0].dtype)),
    "PRelu": lambda node, x, slope: Builder.prelu(x=x, alpha=np.resize(slope, x.shape[1])),
    "QuantizeLinear": _convert_quantize,
    "Reciprocal": lambda node, x: Builder.real_div(x=make_scalar(node, 1), y=x),
    "ReduceLogSumExp": _convert_log_sum_exp,
    "Softmax": lambda node, x: Builder.softmax(x=x, axis=node.attributes.get_int("axis", -1)),
    "Softplus": _convert_softplus,
    "Where": lambda node, condition, a, b: Builder.select(cond=condition, a=a, b=b),
}
