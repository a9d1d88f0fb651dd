"""The PyTorch call for each ONNX operator that computes values."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype
from torch import Tensor
from torch.nn import functional

from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.backends.torch_graph.windows import apply_two_stage_mean, is_large_spatial_mean
from repmaf.graph import matching
from repmaf.graph.decomposition import operands
from repmaf.graph.decomposition.operands import get_axis, get_sizes

# The operators that have no attributes. PyTorch spells most of their names in lower case.
ELEMENTWISE_OPERATORS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos"),
            *("Cosh", "Div", "Erf", "Exp", "Floor", "IsInf", "IsNaN", "Log", "MatMul", "Mul"),
            *("Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt"),
            *("Sub", "Tan", "Tanh", "Where"),
        )
    },
    "And": torch.logical_and,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Linear": functional.linear,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Selu": torch.selu,
    "Softplus": functional.softplus,
    "Swish": functional.silu,
    "Xor": torch.logical_xor,
}
# The calls for a scalar as the first and as the second operand. pnnx would make a blob of a tensor.
_SCALAR_OPERATORS: dict[str, tuple[Callable[[Tensor, float], Tensor], ...]] = {
    "Add": (torch.add, torch.add),
    "Div": (lambda x, scalar: scalar / x, torch.div),
    "Max": (lambda x, scalar: x.clamp(min=scalar),) * 2,
    "Min": (lambda x, scalar: x.clamp(max=scalar),) * 2,
    "Mul": (torch.mul, torch.mul),
    "Sub": (torch.rsub, torch.sub),
}
# The activations with one attribute, and its name and default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], str, Any]] = {
    "Celu": (functional.celu, "alpha", 1.0),
    "Elu": (functional.elu, "alpha", 1.0),
    "Gelu": (lambda x, form: functional.gelu(x, approximate=form), "approximate", "none"),
    "LeakyRelu": (functional.leaky_relu, "alpha", 0.01),
    "LogSoftmax": (functional.log_softmax, "axis", -1),
    "Softmax": (functional.softmax, "axis", -1),
}
_SELU_FACTORS = {"alpha": 1.6732632, "gamma": 1.050701}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
}


def has_torch_slope(node: ir.Node) -> bool:
    """Return whether the PRelu `node` has one slope, or one for each channel."""
    rank, sizes = len(get_sizes(node.inputs[0])), get_sizes(node.inputs[1])
    aligned = [1] * (rank - len(sizes)) + sizes
    return all(size == 1 for axis, size in enumerate(aligned) if axis != 1)


def is_torch_hard_sigmoid(node: ir.Node) -> bool:
    """Return whether the HardSigmoid `node` has PyTorch's slope and offset."""
    alpha, beta = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    return abs(alpha - 1 / 6) < 1e-7 and beta == 0.5


def is_torch_selu(node: ir.Node) -> bool:
    """Return whether the Selu `node` has the standard factors."""
    factors = (node.attributes.get_float(name, x) / x for name, x in _SELU_FACTORS.items())
    return all(abs(factor - 1) < 1e-6 for factor in factors)


def is_torch_linear(node: ir.Node) -> bool:
    """Return whether the Gemm `node` is a linear layer."""
    factors = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    has_row_bias = all(len(get_sizes(bias)) == 1 for bias in filter(None, node.inputs[2:]))
    return all(factor == 1 for factor in factors) and has_row_bias


def _apply_elementwise(call: Call) -> Tensor:
    node = call.node
    if node.op_type in _SCALAR_OPERATORS:
        for index in (1, 0):
            scalar = matching.get_constant_input(node, index)
            if scalar is not None and not scalar.ndim and scalar.dtype.kind == "f":
                return _SCALAR_OPERATORS[node.op_type][index](
                    call.operands[1 - index], scalar.item()
                )
    if node.op_type == "Div" and not call.operands[0].is_floating_point():
        return torch.div(*call.operands, rounding_mode="trunc")
    return ELEMENTWISE_OPERATORS[node.op_type](*call.operands)


def _apply_activation(call: Call) -> Tensor:
    function, name, default = _ACTIVATIONS[call.node.op_type]
    return function(call.operands[0], call.attributes.get(name, default))


def _apply_cast(call: Call) -> Any:
    x, dtype = call.operands[0], ir.DataType(call.attributes["to"])
    torch_dtype = torch.float32 if dtype.is_floating_point() else to_torch_dtype(dtype)
    return x if x.dtype == torch_dtype else x.to(torch_dtype)


def _apply_clip(call: Call) -> Any:
    limits = (operands.get_optional_constant(call.node, index) for index in (1, 2))
    return call.operands[0].clamp(*(None if limit is None else limit.item() for limit in limits))


def _apply_power(call: Call) -> Any:
    exponent = matching.get_constant_input(call.node, 1)
    is_scalar = exponent is not None and exponent.size == 1
    return call.operands[0] ** (exponent.item() if is_scalar else call.operands[1])  # type: ignore[union-attr]


def _apply_gemm(call: Call) -> Tensor:
    x, weight, bias = call.get_operands(3)
    weight = weight if call.attributes.get("transB") else weight.T
    return functional.linear(x.T if call.attributes.get("transA") else x, weight, bias)


def _apply_normalization(call: Call) -> Tensor:
    x, weight, bias, mean, variance = call.get_operands(5)
    epsilon, sizes = call.attributes.get("epsilon", 1e-5), get_sizes(call.node.inputs[0])
    match call.node.op_type:
        case "BatchNormalization":
            return functional.batch_norm(x, mean, variance, weight, bias, eps=epsilon)
        case "LayerNormalization":
            normalized_shape = operands.require_static_sizes(sizes[get_axis(call.node, -1) :])
            bias = torch.zeros_like(weight) if bias is None else bias
            return functional.layer_norm(x, normalized_shape, weight, bias, epsilon)
        case "InstanceNormalization" if len(sizes) == 4:
            return functional.instance_norm(x, weight=weight, bias=bias, eps=epsilon)
    return functional.group_norm(x, call.attributes.get("groups", sizes[1]), weight, bias, epsilon)


def _apply_reduction(call: Call) -> Any:
    node, x = call.node, call.operands[0]
    axes, keeps_axes = operands.get_reduced_axes(node), bool(call.attributes.get("keepdims", 1))
    if node.op_type == "ReduceMean" and is_large_spatial_mean(node):
        return apply_two_stage_mean(node, x)
    if (
        node.op_type == "ReduceMean"
        and keeps_axes
        and (len(get_sizes(node.inputs[0])), *axes) == (4, 2, 3)
    ):
        return functional.adaptive_avg_pool2d(x, 1)  # A runtime's pool can be faster than its mean.
    if node.op_type == "ReduceProd":
        for axis in reversed(axes):
            x = x.prod(axis, keeps_axes)
        return x
    return _REDUCTIONS[node.op_type](x, axes, keeps_axes) if axes else x


def _apply_cumulative_sum(call: Call) -> Any:
    x, axis = call.operands[0], operands.require_constant(call.node, 1).item()
    is_reversed = call.attributes.get("reverse")
    sums = x.flip(axis).cumsum(axis).flip(axis) if is_reversed else x.cumsum(axis)
    return sums - x if call.attributes.get("exclusive") else sums


def _apply_argmax(call: Call) -> Tensor:
    function = torch.argmax if call.node.op_type == "ArgMax" else torch.argmin
    x, axis = call.operands[0], get_axis(call.node)
    keeps_axis = bool(call.attributes.get("keepdims", 1))
    if call.attributes.get("select_last_index"):
        last_index = get_sizes(call.node.inputs[0])[axis] - 1
        return last_index - function(x.flip(axis), axis, keeps_axis)
    return function(x, axis, keeps_axis)


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(ELEMENTWISE_OPERATORS, _apply_elementwise),
    **dict.fromkeys(_ACTIVATIONS, _apply_activation),
    **dict.fromkeys((*_REDUCTIONS, "ReduceProd"), _apply_reduction),
    **dict.fromkeys(("ArgMax", "ArgMin"), _apply_argmax),
    **dict.fromkeys(
        ("BatchNormalization", "GroupNorm", "InstanceNormalization", "LayerNormalization"),
        _apply_normalization,
    ),
    "Cast": _apply_cast,
    "Clip": _apply_clip,
    "CumSum": _apply_cumulative_sum,
    "Gemm": _apply_gemm,
    "HardSigmoid": lambda call: functional.hardsigmoid(call.operands[0]),
    "Mod": lambda call: (torch.fmod if call.attributes.get("fmod") else torch.remainder)(
        *call.operands
    ),
    "PRelu": lambda call: functional.prelu(call.operands[0], call.operands[1].flatten()),
    "Pow": _apply_power,
}
