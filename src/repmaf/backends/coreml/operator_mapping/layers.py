"""Convolutions, pools, normalizations, resampling and LSTMs."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from coremltools.converters.mil import Builder

from repmaf.backends.coreml.operator_mapping.base import (
    Converter,
    build_vector,
    cast_operand,
    get_element,
    is_array,
    make_scalar,
    require_form,
)
from repmaf.backends.coreml.resizing import find_integer_scales, is_native_resize
from repmaf.graph.attributes import WindowAxis, has_default_attributes
from repmaf.graph.decomposition.operands import DYNAMIC, get_axis, get_sizes
from repmaf.graph.decomposition.resize import get_coordinate_mode
from repmaf.graph.decomposition.windows import get_window_axes
from repmaf.graph.matching import get_input

_LSTM_GATE_ORDER = [0, 2, 1, 3]  # ONNX has the output gate before the forget gate.
_MIN_EPSILON = float(np.finfo(np.float16).smallest_subnormal)


def _encode_window(axes: list[WindowAxis]) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in axes],
        "pad_type": "custom",
        "pad": [pad for axis in axes for pad in (axis.pad_begin, axis.pad_end)],
    }


def _convert_convolution(node: ir.Node, x: Any, weight: Any, bias: Any = None) -> Any:
    axes = get_window_axes(node)
    if node.op_type == "ConvTranspose":
        x, axes = _absorb_output_padding(node, x, axes)
    result = getattr(Builder, "conv" if node.op_type == "Conv" else "conv_transpose")(
        x=x,
        weight=weight,
        bias=bias if is_array(bias) else None,
        dilations=[axis.dilation for axis in axes],
        groups=node.attributes.get_int("group", 1),
        **_encode_window(axes),
    )
    return result if is_array(bias) else Builder.add(x=result, y=_align_channels(bias, len(axes)))


def _absorb_output_padding(
    node: ir.Node, x: Any, axes: list[WindowAxis]
) -> tuple[Any, list[WindowAxis]]:
    """Crop less at the end of each axis. Where there is too little to crop, extend `x` with 0."""
    extras = node.attributes.get_ints("output_padding", [0] * len(axes))
    pads, new_axes = [], []
    for axis, extra in zip(axes, extras, strict=True):
        count = max(math.ceil((extra - axis.pad_end) / axis.stride), 0)
        pad_end = axis.pad_end + count * axis.stride - extra
        pads += [0, count]
        new_axes.append(
            WindowAxis(axis.kernel_size, axis.stride, axis.dilation, axis.pad_begin, pad_end)
        )
    if any(pads):
        x = Builder.pad(x=x, pad=pads, constant_val=make_scalar(node, 0))
    return x, new_axes


def _align_channels(values: Any, spatial_rank: int) -> Any:
    return Builder.reshape(x=values, shape=[-1] + [1] * spatial_rank)


def _convert_pool(node: ir.Node, x: Any) -> Any:
    axes = get_window_axes(node)
    require_form(all(axis.dilation == 1 for axis in axes), "Core ML's pools have no dilation")
    arguments = _encode_window(axes) | {
        "x": x,
        "kernel_sizes": [axis.kernel_size for axis in axes],
        "ceil_mode": bool(node.attributes.get_int("ceil_mode")),
    }
    if node.op_type == "MaxPool":
        return Builder.max_pool(**arguments)
    excludes_padding = not node.attributes.get_int("count_include_pad")
    return Builder.avg_pool(**arguments, exclude_padding_from_average=excludes_padding)


def _convert_gemm(node: ir.Node, x: Any, weight: Any, bias: Any = None) -> Any:
    weight = weight if node.attributes.get_int("transB") else np.ascontiguousarray(weight.T)
    return Builder.linear(x=x, weight=weight, bias=bias)


def _get_epsilon(node: ir.Node) -> Any:
    """Return the epsilon of `node`, which must not round to 0: a constant input would give NaN."""
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return make_scalar(node, epsilon) or make_scalar(node, _MIN_EPSILON if epsilon else 0)


def _convert_batch_norm(node: ir.Node, x: Any, *parameters: Any) -> Any:
    arguments = dict(zip(("gamma", "beta", "mean", "variance"), parameters, strict=True))
    source = Builder.expand_dims(x=x, axes=[2]) if x.rank == 2 else x
    result = Builder.batch_norm(x=source, epsilon=_get_epsilon(node), **arguments)
    return Builder.squeeze(x=result, axes=[2]) if x.rank == 2 else result


def _apply_affine(x: Any, gamma: Any, beta: Any) -> Any:
    scaled = Builder.mul(x=x, y=gamma)
    return scaled if beta is None else Builder.add(x=scaled, y=beta)


def _convert_instance_norm(node: ir.Node, x: Any, gamma: Any, beta: Any) -> Any:
    epsilon = _get_epsilon(node)
    if x.rank <= 4 and is_array(gamma, beta):
        return Builder.instance_norm(x=x, gamma=gamma, beta=beta, epsilon=epsilon)
    normalized = Builder.layer_norm(x=x, axes=list(range(2, x.rank)), epsilon=epsilon)
    return _apply_affine(normalized, *(_align_channels(y, x.rank - 2) for y in (gamma, beta)))


def _convert_layer_norm(node: ir.Node, x: Any, gamma: Any, beta: Any = None) -> Any:
    axis = get_axis(node, -1)
    arguments = {"x": x, "axes": list(range(axis, x.rank)), "epsilon": _get_epsilon(node)}
    shapes = {parameter.shape for parameter in (gamma, beta) if parameter is not None}
    if is_array(gamma, beta) and shapes == {x.shape[axis:]}:
        return Builder.layer_norm(**arguments, gamma=gamma, beta=beta)
    return _apply_affine(Builder.layer_norm(**arguments), gamma, beta)


def _convert_resize(node: ir.Node, x: Any, *_: Any) -> Any:
    require_form(is_native_resize(node), "Core ML has no resize with these options")
    height, width = get_sizes(node.outputs[0])[2:]
    align_corners = get_coordinate_mode(node) == "align_corners"
    is_linear = node.attributes.get_string("mode") == "linear"
    if is_linear and DYNAMIC not in (height, width):
        mode = "STRICT_ALIGN_CORNERS" if align_corners else "UNALIGN_CORNERS"
        return Builder.resize_bilinear(
            x=x, target_size_height=height, target_size_width=width, sampling_mode=mode
        )
    names = "scale_factor_height", "scale_factor_width"
    scales = dict(zip(names, find_integer_scales(node) or (), strict=True))
    if is_linear:
        return Builder.upsample_bilinear(x=x, align_corners=align_corners, **scales)
    return Builder.upsample_nearest_neighbor(x=x, **scales)


def _convert_grid_sample(node: ir.Node, x: Any, grid: Any) -> Any:
    mode = node.attributes.get_string("mode", "bilinear")
    require_form("cubic" not in mode, f"Core ML has no {mode} sampling")
    align_corners = bool(node.attributes.get_int("align_corners"))
    padding_modes = {
        "zeros": "constant",
        "border": "border",
        "reflection": "reflection" if align_corners else "symmetric",
    }
    return Builder.resample(
        x=x,
        coordinates=grid,
        sampling_mode="nearest" if mode == "nearest" else "bilinear",
        padding_mode=padding_modes[node.attributes.get_string("padding_mode", "zeros")],
        padding_value=make_scalar(node, 0),
        coordinates_mode="normalized_minus_one_to_one",
        align_corners=align_corners,
    )


def _convert_lstm(
    node: ir.Node, x: Any, weights: Any, recurrences: Any, *optional_operands: Any
) -> list[Any]:
    """Compute in FP32, the only type of the LSTM of iOS 16."""
    biases, lengths, *states, peepholes = (*optional_operands, *[None] * 5)[:5]
    is_plain = node.attributes.keys().isdisjoint(("activations", "clip"))
    is_plain &= has_default_attributes(node, input_forget=0, layout=0)
    require_form(is_plain and lengths is None and peepholes is None, "it is not a plain LSTM")
    direction_count, _, hidden_size = recurrences.shape
    parameters = {"weight_ih": weights, "weight_hh": recurrences}
    if biases is not None:
        parameters["bias"] = biases.reshape(direction_count, 2, -1).sum(1, np.float32)
    arguments = {}
    for name, values in parameters.items():
        for suffix, array in zip(("", "_back"), values.astype(np.float32), strict=False):
            gates = np.split(array, 4)
            arguments[name + suffix] = np.concatenate([gates[i] for i in _LSTM_GATE_ORDER])
    width = direction_count * hidden_size
    for name, state in zip(("initial_h", "initial_c"), states, strict=True):
        if state is None:
            shape = build_vector([get_element(Builder.shape(x=x), 1), width])
            arguments[name] = Builder.fill(shape=shape, value=0.0)
        else:
            state = Builder.transpose(x=cast_operand(state, ir.DataType.FLOAT), perm=[1, 0, 2])
            arguments[name] = Builder.reshape(x=state, shape=[-1, width])
    results = Builder.lstm(
        x=cast_operand(x, ir.DataType.FLOAT),
        direction=node.attributes.get_string("direction", "forward"),
        output_sequence=True,
        **arguments,
    )
    # MIL concatenates the directions, and ONNX stacks them before the batch axis.
    stacked = (
        Builder.stack(values=Builder.split(x=y, num_splits=2, axis=-1), axis=y.rank - 2)
        if direction_count == 2
        else Builder.expand_dims(x=y, axes=[y.rank - 2])
        for y in results
    )
    return [cast_operand(y, get_input(node, 0).dtype) for y in stacked]


CONVERTERS: dict[str, Converter] = {
    "AveragePool": _convert_pool,
    "BatchNormalization": _convert_batch_norm,
    "Conv": _convert_convolution,
    "ConvTranspose": _convert_convolution,
    "Gemm": _convert_gemm,
    "GridSample": _convert_grid_sample,
    "InstanceNormalization": _convert_instance_norm,
    "LayerNormalization": _convert_layer_norm,
    "LSTM": _convert_lstm,
    "MaxPool": _convert_pool,
    "Resize": _convert_resize,
}
