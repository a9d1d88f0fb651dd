"""Elementwise operators, reductions, normalizations, matrix products and quantization."""

from typing import Any

import numpy as np

from repmaf.backends.coreml.interpreter_operators.base import Array, Operator, require_support
from repmaf.utils.numerics import softmax

# These have the same name in MIL and in NumPy.
_UNARY_NAMES = (
    *("abs", "acos", "asin", "atan", "atanh", "ceil", "cos", "cosh", "exp", "exp2", "floor"),
    *("logical_not", "round", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh"),
)
_BINARY_NAMES = (
    *("add", "equal", "greater", "greater_equal", "less", "less_equal", "logical_and"),
    *("logical_or", "logical_xor", "maximum", "minimum", "mod", "not_equal", "pow"),
)


def _make_unary_operator(function: Operator) -> Operator:
    return lambda x: function(x)


def _make_binary_operator(function: Operator) -> Operator:
    return lambda x, y: function(x, y)


def _make_reduction(function: Operator) -> Operator:
    return lambda x, keep_dims, axes=None: function(
        x, axis=None if axes is None else tuple(axes), keepdims=bool(keep_dims)
    )


def _compute_l2_norm(x: Array, **options: Any) -> Array:
    return np.asarray(np.sqrt(np.sum(x * x, **options)))


def _compute_log_sum_exp(x: Array, **options: Any) -> Array:
    return np.asarray(np.logaddexp.reduce(x, **options))


def _run_cumsum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    sums = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return np.asarray(sums - x if exclusive else sums)


def _align_to_axes(parameter: Any, x: Array, axes: Any = (1,)) -> Any:
    """Reshape `parameter`, which has the sizes of `x` along `axes`, to broadcast with `x`."""
    shape = [size if axis in np.mod(axes, x.ndim) else 1 for axis, size in enumerate(x.shape)]
    return np.reshape(parameter, shape) if np.ndim(parameter) else parameter


def _standardize_values(x: Array, axes: Any, epsilon: Any) -> Array:
    centered = x - x.mean(tuple(axes), keepdims=True)
    variance = np.square(centered).mean(tuple(axes), keepdims=True)
    return np.asarray(centered / np.sqrt(variance + epsilon))


def _run_batch_norm(
    x: Array, mean: Array, variance: Array, epsilon: Any, gamma: Any = 1, beta: Any = 0
) -> Array:
    channels_last = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * gamma + beta
    return np.asarray(np.moveaxis(channels_last, -1, 1))


def _run_instance_norm(x: Array, epsilon: Any, gamma: Any = 1, beta: Any = 0) -> Array:
    require_support(x.ndim in (3, 4), f"rank {x.ndim}")
    standardized = _standardize_values(x, range(2, x.ndim), epsilon)
    return np.asarray(standardized * _align_to_axes(gamma, x) + _align_to_axes(beta, x))


def _run_layer_norm(x: Array, axes: Array, epsilon: Any, gamma: Any = 1, beta: Any = 0) -> Array:
    standardized = _standardize_values(x, axes, epsilon)
    return np.asarray(standardized * _align_to_axes(gamma, x, axes) + _align_to_axes(beta, x, axes))


def _run_erf(x: Array) -> Array:
    from scipy import special  # A top-level import would slow every `predict`.

    return np.asarray(special.erf(x))


def _run_gelu(x: Array, mode: str) -> Array:
    """Compute GELU, which coremltools creates by fusing elementary operators."""
    if mode == "SIGMOID_APPROXIMATION":
        return np.asarray(x * _run_sigmoid(1.702 * x))
    if mode == "TANH_APPROXIMATION":
        return np.asarray(x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)
    require_support(mode == "EXACT", mode)
    return np.asarray(x * (1 + _run_erf(x / 2**0.5)) / 2)


def _run_sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _run_softplus_parametric(x: Array, alpha: Array, beta: Array) -> Array:
    return np.asarray(_align_to_axes(alpha, x) * np.logaddexp(0, _align_to_axes(beta, x) * x))


def _run_matmul(x: Array, y: Array, transpose_x: bool, transpose_y: bool) -> Array:
    return np.asarray((x.mT if transpose_x else x) @ (y.mT if transpose_y else y))


def _run_lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    direction: str,
    output_sequence: bool,
    recurrent_activation: str,
    cell_activation: str,
    activation: str,
    **weights: Array,
) -> tuple[Array, ...]:
    activations = recurrent_activation, cell_activation, activation
    require_support(activations == ("sigmoid", "tanh", "tanh"), f"activations {activations}")
    unknown = [name for name in weights if not name.startswith(("weight", "bias"))]
    require_support(not unknown, f"inputs {unknown}")
    suffixes = ["", "_back"] if direction == "bidirectional" else [""]
    initial_states = np.split(np.stack([initial_h, initial_c]), len(suffixes), -1)
    results = []
    for suffix, (hidden, cell) in zip(suffixes, initial_states, strict=True):
        step = -1 if suffix or direction == "reverse" else 1
        sequence = []
        for gates in x[::step] @ weights[f"weight_ih{suffix}"].T + weights.get(f"bias{suffix}", 0):
            *gates, candidate = np.split(gates + hidden @ weights[f"weight_hh{suffix}"].T, 4, -1)
            input_gate, forget_gate, output_gate = map(_run_sigmoid, gates)
            cell = forget_gate * cell + input_gate * np.tanh(candidate)
            hidden = output_gate * np.tanh(cell)
            sequence.append(hidden)
        results.append((np.stack(sequence[::step] if output_sequence else [hidden]), hidden, cell))
    return tuple(np.concatenate(parts, -1) for parts in zip(*results, strict=True))


def _run_quantize(input: Array, scale: Array, output_dtype: str, zero_point: Any = 0) -> Array:
    limits = np.iinfo(output_dtype)
    quantized = np.rint(input / scale) + zero_point
    require_support(np.ndim(scale) == 0, "a per-channel scale")
    # The result stays float, to preserve NaN.
    return np.asarray(quantized.clip(limits.min, limits.max))


def _run_dequantize(input: Array, scale: Array, zero_point: Any = 0) -> Array:
    require_support(np.ndim(scale) == 0, "a per-channel scale")
    return np.asarray((input - zero_point) * scale)


def _run_constexpr_affine_dequantize(
    quantized_data: Array, zero_point: Array, scale: Array, axis: int
) -> Array:
    channels_last = np.moveaxis(quantized_data, axis, -1).astype(np.float32)
    return np.moveaxis((channels_last - zero_point) * scale, -1, axis)


OPERATORS: dict[str, Operator] = {
    **{name: _make_unary_operator(getattr(np, name)) for name in _UNARY_NAMES},
    **{name: _make_binary_operator(getattr(np, name)) for name in _BINARY_NAMES},
    "batch_norm": _run_batch_norm,
    "cast": lambda x, dtype: x,  # The interpreter converts every result to its declared type.
    "clip": lambda x, alpha, beta: np.clip(x, alpha, beta),
    "constexpr_affine_dequantize": _run_constexpr_affine_dequantize,
    "cumsum": _run_cumsum,
    "dequantize": _run_dequantize,
    "einsum": lambda values, equation: np.einsum(str(equation), *values),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "erf": _run_erf,
    "floor_div": lambda x, y: x // y,
    "gelu": _run_gelu,
    "instance_norm": _run_instance_norm,
    "inverse": lambda x, epsilon: 1 / (x + epsilon),
    "layer_norm": _run_layer_norm,
    "leaky_relu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "linear": lambda x, weight, bias: x @ weight.T + bias,
    "linear_activation": lambda x, alpha, beta: alpha * x + beta,
    "log": lambda x, epsilon: np.log(x + epsilon),
    "lstm": _run_lstm,
    "matmul": _run_matmul,
    "mul": lambda x, y: x * y,
    "prelu": lambda x, alpha: np.where(x < 0, _align_to_axes(alpha, x) * x, x),
    "quantize": _run_quantize,
    "real_div": lambda x, y: x / y,
    "reduce_l2_norm": _make_reduction(_compute_l2_norm),
    "reduce_log_sum_exp": _make_reduction(_compute_log_sum_exp),
    "reduce_max": _make_reduction(np.max),
    "reduce_mean": _make_reduction(np.mean),
    "reduce_min": _make_reduction(np.min),
    "reduce_prod": _make_reduction(np.prod),
    "reduce_sum": _make_reduction(np.sum),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "rsqrt": lambda x, epsilon: 1 / np.sqrt(x + epsilon),
    "sigmoid": _run_sigmoid,
    "sigmoid_hard": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "silu": lambda x: x * _run_sigmoid(x),
    "softmax": softmax,
    "softplus": lambda x: np.logaddexp(0, x),
    "softplus_parametric": _run_softplus_parametric,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sub": lambda x, y: x - y,
    "threshold": lambda x, alpha: np.maximum(x, alpha),
    "thresholded_relu": lambda x, alpha: np.where(x < alpha, 0, x),
}
