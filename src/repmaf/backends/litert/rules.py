"""The decomposition rules for the nodes that litert-torch rejects or converts wrongly."""

import onnx_ir as ir

from repmaf.backends.litert.builtin_operators import fuse_channel_order
from repmaf.graph.decomposition import convolution, elementwise, indexing, pooling, resize
from repmaf.graph.decomposition.grid_sample import decompose_grid_sample
from repmaf.graph.decomposition.operands import get_sizes
from repmaf.graph.decomposition.ranks import limit_rank
from repmaf.graph.decomposition.windows import get_window_axes, promote_1d_window

_MAX_RANK = 5
_RANK_4_OPERATORS = (
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Or", "PRelu"),
    *("Pow", "Softmax", "Where"),
)


def _is_native_pool(node: ir.Node) -> bool:
    """Return whether the pool `node` has a LiteRT operator. An average can't pad at a stride."""
    axes, has_ceil_mode = get_window_axes(node), node.attributes.get_int("ceil_mode")
    is_same = all(x.stride == 1 and x.kernel_size == 2 * x.pad_begin + 1 for x in axes)
    is_valid = not (has_ceil_mode or any(axis.pad_begin for axis in axes))
    return is_same or is_valid or node.op_type == "MaxPool"


def _is_dense_2d_window(node: ir.Node) -> bool:
    axes = get_window_axes(node)
    is_dilated = any(axis.dilation > 1 for axis in axes)
    return len(axes) == 2 and not is_dilated and node.attributes.get_int("group", 1) == 1


def _has_same_padding(node: ir.Node) -> bool:
    """Return whether the ConvTranspose `node` only multiplies each size by its stride."""
    is_same = all(x.kernel_size - x.stride == 2 * x.pad_begin for x in get_window_axes(node))
    return is_same and not any(node.attributes.get_ints("output_padding", ()))


def _is_native_resize(node: ir.Node) -> bool:
    """Return whether the Resize `node` is bilinear, or repeats each pixel equally often."""
    mode = node.attributes.get_string("mode", "nearest")
    sizes = zip(get_sizes(node.inputs[0]), get_sizes(node.outputs[0]), strict=True)
    return mode == "linear" or (mode == "nearest" and not any(new % old for old, new in sizes))


def _has_scalar_index(node: ir.Node) -> bool:
    return not get_sizes(node.inputs[1])


RULES = (
    fuse_channel_order,
    promote_1d_window,
    convolution.decompose_conv_transpose.exclude_nodes(_is_dense_2d_window),
    convolution.crop_conv_transpose.exclude_nodes(_has_same_padding),
    convolution.decompose_conv_3d.exclude_nodes(lambda x: x.attributes.get_int("group", 1) == 1),
    pooling.decompose_pool_3d,
    pooling.extract_pool_padding.exclude_nodes(_is_native_pool),
    resize.decompose_resize.exclude_nodes(_is_native_resize),
    decompose_grid_sample,  # litert-torch fails on bicubic, and gathers each channel apart.
    elementwise.decompose_hard_sigmoid,
    elementwise.decompose_integer_power,
    elementwise.decompose_mish,  # The GPU delegate computes in FP16.
    elementwise.decompose_softplus,
    indexing.slice_constant_gather.exclude_nodes(_has_scalar_index),
    limit_rank(4).select_operators(*_RANK_4_OPERATORS),
    limit_rank(_MAX_RANK),
)
