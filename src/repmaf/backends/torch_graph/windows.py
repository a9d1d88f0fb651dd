"""The PyTorch call for each ONNX convolution, pool and resampling operator."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor
from torch.nn import functional

from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.graph import matching
from repmaf.graph.decomposition import resize
from repmaf.graph.decomposition.inference import get_example_sizes
from repmaf.graph.decomposition.operands import DYNAMIC, get_sizes
from repmaf.graph.decomposition.windows import get_window_axes

_MAX_SUMMED_PIXELS = 2**15
_INTERPOLATION_MODES = {"cubic": "bicubic", "linear": "bilinear", "nearest": "nearest"}


def has_torch_padding(node: ir.Node) -> bool:
    """Return whether the pool `node` pads symmetrically, by at most half of its kernel."""
    return all(x.pad_begin == x.pad_end <= x.kernel_size // 2 for x in get_window_axes(node))


def has_symmetric_padding(node: ir.Node) -> bool:
    """Return whether the convolution `node` pads both ends of each axis alike."""
    return all(axis.pad_begin == axis.pad_end for axis in get_window_axes(node))


def is_large_spatial_mean(node: ir.Node) -> bool:
    """Return whether a ReduceMean averages so many pixels that one FP32 sum loses accuracy."""
    pixel_count = math.prod(get_sizes(node.inputs[0])[2:])
    return matching.has_spatial_axes(node) and pixel_count > _MAX_SUMMED_PIXELS


def apply_two_stage_mean(node: ir.Node, x: Tensor) -> Tensor:
    """Average `x` by rows first, since mobile runtimes sum a window sequentially."""
    rows = functional.avg_pool2d(x, (1, get_sizes(node.inputs[0])[3]))
    return rows.mean((2, 3), keepdim=bool(node.attributes.get_int("keepdims", 1)))


def _apply_window(call: Call) -> Any:
    node, attributes = call.node, call.attributes
    axes = get_window_axes(node)
    if len(axes) > 3 or attributes.get("auto_pad", "NOTSET") != "NOTSET":
        raise ValueError("it has over 3 spatial axes, or automatic padding of a dynamic size")
    x, weight, bias = call.get_operands(3)
    kernel_size, strides, dilations, padding = (
        [getattr(axis, name) for axis in axes]
        for name in ("kernel_size", "stride", "dilation", "pad_begin")
    )
    groups, ceil_mode = attributes.get("group", 1), bool(attributes.get("ceil_mode"))
    if node.op_type == "Conv":
        if not has_symmetric_padding(node):
            x = functional.pad(x, [pad for a in axes[::-1] for pad in (a.pad_begin, a.pad_end)])
            padding = [0] * len(axes)
        function = getattr(functional, f"conv{len(axes)}d")
        return function(x, weight, bias, strides, padding, dilations, groups)
    if node.op_type == "ConvTranspose":
        output_padding = list(attributes.get("output_padding", [0] * len(axes)))
        function = getattr(functional, f"conv_transpose{len(axes)}d")
        return function(x, weight, bias, strides, padding, output_padding, groups, dilations)
    if not has_torch_padding(node) or max(dilations) > 1:
        raise ValueError("it has asymmetric padding or a dilation, which need a fixed size")
    if node.op_type == "MaxPool":
        function = getattr(functional, f"max_pool{len(axes)}d")
        return function(x, kernel_size, strides, padding, dilations, ceil_mode)
    counts_padding = bool(attributes.get("count_include_pad"))
    function = getattr(functional, f"avg_pool{len(axes)}d")
    return function(x, kernel_size, strides, padding, ceil_mode, counts_padding)


def _apply_resize(call: Call) -> Tensor:
    node = call.node
    if not resize.is_standard_resize(node):
        raise ValueError("its scale or its mode needs a fixed size")
    mode = _INTERPOLATION_MODES[call.attributes.get("mode", "nearest")]
    options: dict[str, Any] = {"mode": mode}
    if mode != "nearest":
        options["align_corners"] = resize.get_coordinate_mode(node) == "align_corners"
    scales = resize.get_scales(node) or _find_integer_scales(node)
    if scales and DYNAMIC in get_sizes(node.outputs[0]):
        options["scale_factor"] = scales[2:]
    else:
        options["size"] = [call.get_output_size(axis) for axis in (2, 3)]
    return functional.interpolate(call.operands[0], **options)


def _find_integer_scales(node: ir.Node) -> list[float] | None:
    """Return the scale of each axis if it is the same integer at every size of the input."""
    shapes = map(get_example_sizes, (matching.get_input(node, 0), node.outputs[0]))
    ratios = [set(np.divide(new, old)) for old, new in zip(*shapes, strict=True)]
    scales = [float(ratio) for axis_ratios in ratios for ratio in axis_ratios]
    return scales if len(scales) == len(ratios) and all(map(float.is_integer, scales)) else None


def _apply_grid_sample(call: Call) -> Tensor:
    mode = call.attributes.get("mode", "bilinear")
    return functional.grid_sample(
        call.operands[0],
        call.operands[1],
        mode=_INTERPOLATION_MODES.get(mode, mode),
        padding_mode=call.attributes.get("padding_mode", "zeros"),
        align_corners=bool(call.attributes.get("align_corners")),
    )


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(("AveragePool", "Conv", "ConvTranspose", "MaxPool"), _apply_window),
    "GridSample": _apply_grid_sample,
    "Resize": _apply_resize,
}
