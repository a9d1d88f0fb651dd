"""The decomposition rules for the nodes that ncnn lacks, or that pnnx converts wrongly.

An ncnn blob has floats on at most 4 axes, and no batch axis.
"""

import onnx_ir as ir

from repmaf.backends.torch_graph.module import build_rejection
from repmaf.graph.decomposition import (
    elementwise,
    float_only,
    fusion,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    resize,
)
from repmaf.graph.decomposition.builder import VIEW_OPERATORS
from repmaf.graph.decomposition.operands import DYNAMIC, get_pads, get_sizes, is_constant
from repmaf.graph.decomposition.ranks import limit_rank
from repmaf.graph.decomposition.rewriting import get_obstacle
from repmaf.graph.decomposition.windows import promote_1d_window
from repmaf.graph.matching import get_input, is_shape_arithmetic

_MAX_RANK = 5  # With the batch axis.
_MIN_BICUBIC_SIZE = 4


def _is_native_pool(node: ir.Node) -> bool:
    """Return whether ncnn's divisor is right. It would count the overhang of `ceil_mode`."""
    return not all(map(node.attributes.get_int, ("ceil_mode", "count_include_pad")))


def _is_native_resize(node: ir.Node) -> bool:
    """Return whether Interp can read enough pixels for the mode of the Resize `node`."""
    min_size = {"cubic": _MIN_BICUBIC_SIZE}.get(node.attributes.get_string("mode", ""), 1)
    return all(size == DYNAMIC or size >= min_size for size in get_sizes(node.inputs[0])[2:])


def _is_native_pad(node: ir.Node) -> bool:
    return not any(map(any, get_pads(node)[:-3]))


def _has_constant_weight(node: ir.Node) -> bool:
    return all(map(is_constant, filter(None, node.inputs[1:])))


RULES = (
    fusion.fuse_swish,  # pnnx misses one whose result is added to another tensor.
    promote_1d_window.select_operators("AveragePool", "MaxPool"),
    pooling.decompose_pool_3d,
    pooling.extract_pool_padding.exclude_nodes(_is_native_pool),
    resize.decompose_resize.exclude_nodes(_is_native_resize),
    elementwise.decompose_integer_power,  # ncnn's power of a negative number is NaN.
    elementwise.decompose_log_softmax,
    elementwise.decompose_softplus,
    normalization.flatten_layer_norm.exclude_nodes(lambda x: len(get_sizes(x.inputs[1])) == 1),
    products.decompose_gemm.exclude_nodes(_has_constant_weight),
    float_only.replace_cast,
    float_only.replace_integer_operator,
    float_only.replace_division,
    float_only.replace_comparison,
    float_only.replace_where,
    float_only.replace_argmax,
    float_only.replace_top_k,
    indexing.slice_constant_gather,
    indexing.sample_gather,
    layout.decompose_strided_slice,
    layout.decompose_pad.exclude_nodes(_is_native_pad),
    # The consumers of a cast bypass it, and so need no reshape of its integers.
    limit_rank(_MAX_RANK, has_unit_batch=True).exclude_nodes(lambda x: x.op_type == "Cast"),
    layout.decompose_expand,
    limit_rank(4, has_unit_batch=True).select_operators("Tile"),  # ncnn 20250916 skips an axis.
)


def bypass_output_conversions(graph: ir.Graph) -> None:
    """Remove the casts and the reshapes to no ncnn shape before each output of `graph`."""
    for index, value in enumerate(graph.outputs):
        while (node := value.producer()) and (
            float_only.is_exact_cast(node)
            or (node.op_type in VIEW_OPERATORS and not 1 < len(get_sizes(value)) <= _MAX_RANK)
        ):
            value = get_input(node, 0)
        graph.outputs[index] = value
    for node in reversed(graph):
        if not any(x.uses() or x.is_graph_output() for x in node.outputs):
            graph.remove(node, safe=True)


def require_float_blobs(graph: ir.Graph) -> None:
    """Raise UnsupportedOperatorError if a value that `graph` computes can't be an ncnn blob."""
    for node in graph:
        if is_shape_arithmetic(node):
            continue
        for value in node.outputs:
            if value.shape is not None and len(value.shape) > _MAX_RANK:
                consumer = next(iter(value.consumers()), node)
                raise build_rejection(
                    consumer, "ncnn", f"it needs a tensor of rank {len(value.shape)}"
                )
            if value.uses() and value.dtype and not value.dtype.is_floating_point():
                source = value.consumers()[0] if float_only.is_exact_cast(node) else node
                cause = get_obstacle(source) or f"it needs {value.dtype} tensors"
                raise build_rejection(source, "ncnn", cause)
