"""Preparation of a graph for `TorchGraph`, in which each node must be one PyTorch call."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from repmaf.backends.torch_graph import operators, windows
from repmaf.backends.torch_graph.module import TRANSLATIONS
from repmaf.backends.torch_graph.row_merging import merge_gemm_rows
from repmaf.graph.decomposition import (
    convolution,
    elementwise,
    functions,
    fusion,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    resize,
)
from repmaf.graph.decomposition.inference import set_input_shapes
from repmaf.graph.decomposition.operands import get_pads, get_sizes, is_constant
from repmaf.graph.decomposition.rewriting import Rule, decompose_model
from repmaf.graph.decomposition.windows import resolve_auto_pad
from repmaf.manifest.inputs import InputSpec

# Added to the default height and width. Sizes that agree at each result are taken as equal.
_SIZE_INCREMENTS = ((1, 2), (3, 7), (42, 13), (95, 60), (128, 192))


def list_input_shapes(spec: InputSpec) -> list[dict[str, list[int]]]:
    """Return the shapes of one sample's inputs, by name, at each size that a conversion considers.

    With a dynamic size, the last differs from the default in both height and width.
    """
    sizes = list(spec.sizes)
    if spec.dynamic_size:
        multiple = spec.dynamic_size.multiple
        sizes += (spec.size + multiple * np.ceil(np.divide(_SIZE_INCREMENTS, multiple))).tolist()
    examples: list[dict[str, list[int]]] = [{} for _ in sizes]
    for example, size in zip(examples, sizes, strict=True):
        for name, (shape, axes) in zip(spec.names, spec.list_sample_shapes(), strict=True):
            changes = dict(zip(axes, map(int, size), strict=False))
            example[name] = [changes.get(axis, x) for axis, x in enumerate((1, *shape))]
    return examples


def prepare_graph(proto: onnx.ModelProto, spec: InputSpec, rules: Sequence[Rule]) -> ir.Graph:
    """Return the graph of `proto` for one sample, in operators that `TorchGraph` translates.

    Args:
        proto: An FP32 or INT8 model of opset 18.
        spec: Its inputs.
        rules: The rules for the nodes that the format or its converter doesn't support.
    """
    model = ir.from_proto(proto)
    merge_gemm_rows(model.graph)
    set_input_shapes(model, list_input_shapes(spec))
    decompose_model(model, _LAYER_RULES)
    # These go first, since some of them match transposes that `rules` would rewrite.
    decompose_model(model, _TORCH_RULES)
    decompose_model(model, [*_TORCH_RULES, *rules])
    return decompose_model(model, [fusion.fuse_linear]).graph


def _has_constant_parameters(node: ir.Node) -> bool:
    return all(map(is_constant, filter(None, node.inputs[1:])))


def _is_torch_normalization(node: ir.Node) -> bool:
    rank = len(get_sizes(node.inputs[0]))
    is_layer_norm = node.op_type == "LayerNormalization"
    axis = node.attributes.get_int("axis", -1) % rank
    shapes = [get_sizes(value) for value in filter(None, node.inputs[1:])]
    is_full = all(shape == get_sizes(node.inputs[0])[axis:] for shape in shapes)
    return _has_constant_parameters(node) and (is_full or not is_layer_norm)


def _is_torch_pad(node: ir.Node) -> bool:
    """Return whether the Pad `node` only extends, with a constant or along the spatial axes."""
    pads, mode = get_pads(node), node.attributes.get_string("mode", "constant")
    is_spatial = len(pads) == 4 and pads[:2] == [(0, 0)] * 2
    return min(map(min, pads)) >= 0 and (mode == "constant" or (is_spatial and mode != "wrap"))


def _is_pixel_shuffle(node: ir.Node) -> bool:
    return node.attributes.get_string("mode") == "CRD"


_LAYER_RULES = (
    fusion.fuse_activation,
    fusion.fuse_softplus,
    fusion.fuse_group_norm,
    fusion.fuse_group_norm_affine,
    fusion.fuse_masked_assignment,
    fusion.fuse_nms_mask,
    fusion.fuse_pixel_shuffle,
)
# The rules for the nodes that have no one PyTorch call.
_TORCH_RULES = (
    resolve_auto_pad,
    convolution.crop_conv_transpose.exclude_nodes(windows.has_symmetric_padding),
    elementwise.decompose_clip.exclude_nodes(_has_constant_parameters),
    elementwise.decompose_hard_sigmoid.exclude_nodes(operators.is_torch_hard_sigmoid),
    elementwise.decompose_prelu.exclude_nodes(
        lambda node: _has_constant_parameters(node) and operators.has_torch_slope(node)
    ),
    elementwise.decompose_variadic_operator,
    indexing.decompose_constant_scatter,
    indexing.decompose_constant_scatter_elements,
    indexing.separate_constant_gather,
    indexing.decompose_gather_nd,
    layout.bypass_expand,
    layout.decompose_block_shuffle.exclude_nodes(_is_pixel_shuffle),
    layout.decompose_col2im,
    layout.decompose_pad.exclude_nodes(_is_torch_pad),
    layout.decompose_triangle,
    layout.drop_empty_operands,
    layout.merge_reshapes,
    layout.merge_transposes,
    normalization.decompose_local_response_norm,
    normalization.decompose_lp_normalization,
    normalization.decompose_normalization.exclude_nodes(_is_torch_normalization),
    pooling.decompose_dilated_max_pool,
    pooling.decompose_global_pool,
    pooling.extract_pool_padding.exclude_nodes(windows.has_torch_padding),
    products.decompose_einsum,
    products.decompose_gemm.exclude_nodes(operators.is_torch_linear),
    resize.decompose_resize.exclude_nodes(resize.is_standard_resize),
    functions.inline_function.select_operators("Selu").exclude_nodes(operators.is_torch_selu),
    functions.inline_function.exclude_nodes(lambda node: node.op_type in TRANSLATIONS),
)
