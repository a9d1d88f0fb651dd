"""The rewrite of an ONNX graph into the operators and forms that map to MIL."""

import numpy as np
import onnx
import onnx_ir as ir

from repmaf.backends.coreml import resizing, rewrites
from repmaf.backends.coreml.features import list_input_features
from repmaf.backends.coreml.operator_mapping import CONVERTERS
from repmaf.graph.attributes import has_default_attributes
from repmaf.graph.decomposition import (
    elementwise,
    functions,
    fusion,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    ranks,
    resize,
    windows,
)
from repmaf.graph.decomposition.inference import set_input_shapes
from repmaf.graph.decomposition.operands import DYNAMIC, get_pads, get_sizes, is_constant
from repmaf.graph.decomposition.rewriting import Rule, decompose_model
from repmaf.graph.matching import get_input
from repmaf.manifest.schema import Manifest

MAX_RANK = 5
_FP16_QUANTIZATION_OPSET = 19  # Shape inference rejects an FP16 scale before this version.


def prepare_graph(proto: onnx.ModelProto, manifest: Manifest) -> ir.Graph:
    """Return the graph of `proto`, specialized to the shapes of `manifest` and decomposed."""
    model = ir.from_proto(proto)
    if manifest.quantization:
        model.opset_imports[""] = max(model.opset_imports[""], _FP16_QUANTIZATION_OPSET)
    if manifest.input.kind == "image":
        rewrites.replace_image_input(model.graph)
    set_input_shapes(model, _list_example_shapes(model.graph, manifest))
    # These match several nodes, which the other rules would change first.
    patterns = [rewrites.hoist_shape, fusion.fuse_pixel_shuffle, fusion.fuse_masked_assignment]
    if manifest.postprocessing.nms:
        patterns.append(fusion.fuse_nms_mask)
    decompose_model(model, patterns)
    return decompose_model(model, _list_rules()).graph


def _list_example_shapes(graph: ir.Graph, manifest: Manifest) -> list[dict[str, tuple[int, ...]]]:
    """Return the input shapes at each size with batch 1, and then with the largest batch."""
    features = list_input_features(manifest)
    batch_count = len(manifest.batches.listed)
    indices = [index * batch_count for index in range(len(manifest.input.sizes))]
    if batch_count > 1:
        indices.append(batch_count - 1)
    return [
        {
            str(value.name): feature.shapes[index % len(feature.shapes)]
            for value, feature in zip(graph.inputs, features, strict=True)
        }
        for index in indices
    ]


def _list_rules() -> list[Rule]:
    return [
        rewrites.widen_operands.exclude_nodes(lambda x: x.outputs[0].dtype == ir.DataType.INT8),
        rewrites.broadcast_to_batch,
        indexing.decompose_constant_scatter_elements,
        rewrites.flatten_scatter,
        windows.resolve_auto_pad,
        pooling.decompose_global_pool,
        pooling.decompose_dilated_max_pool,
        pooling.extract_pool_padding.exclude_nodes(_has_native_pool_padding),
        resize.decompose_resize.exclude_nodes(resizing.is_native_resize),
        resizing.tabulate_resize.exclude_nodes(resizing.is_native_resize),
        elementwise.decompose_clip.exclude_nodes(_is_native_clip),
        elementwise.decompose_log_softmax,
        elementwise.decompose_prelu.exclude_nodes(_is_native_prelu),
        elementwise.decompose_variadic_operator,
        normalization.decompose_local_response_norm,
        normalization.decompose_lp_normalization,
        products.decompose_einsum,
        products.decompose_gemm.exclude_nodes(_is_linear_layer),
        layout.decompose_col2im,
        layout.decompose_pad.exclude_nodes(_is_native_pad),
        layout.decompose_triangle,
        # The Neural Engine runs slices, but not gathers or scatters.
        indexing.decompose_constant_scatter,
        indexing.separate_constant_gather,
        indexing.decompose_gather_nd.exclude_nodes(_is_native_gather_nd),
        indexing.slice_constant_gather.exclude_nodes(lambda x: not get_sizes(x.inputs[1])),
        functions.inline_function.exclude_nodes(lambda x: x.op_type in CONVERTERS),
        ranks.limit_rank(MAX_RANK),
    ]


def _has_native_pool_padding(node: ir.Node) -> bool:
    """Return whether Core ML defines the padding of `node`: it restricts that of `ceil_mode`."""
    if not node.attributes.get_int("ceil_mode"):
        return True
    axes = windows.get_window_axes(node)
    counts_padding = node.attributes.get_int("count_include_pad") and any(x.pad_end for x in axes)
    return len(axes) <= 2 and not counts_padding and all(x.pad_begin == x.pad_end for x in axes)


def _is_native_clip(node: ir.Node) -> bool:
    is_float = node.outputs[0].dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    return is_float and all(map(is_constant, filter(None, node.inputs[1:])))


def _is_native_gather_nd(node: ir.Node) -> bool:
    return not is_constant(get_input(node, 1)) and len(get_sizes(node.outputs[0])) <= MAX_RANK


def _is_native_prelu(node: ir.Node) -> bool:
    """Return whether the PRelu `node` has one constant slope for each channel of a feature map."""
    sizes = ([1] * 4 + get_sizes(node.inputs[1]))[-4:]
    is_per_channel = np.prod(sizes) == sizes[1] and is_constant(get_input(node, 1))
    return bool(is_per_channel) and len(get_sizes(node.inputs[0])) == 4


def _is_linear_layer(node: ir.Node) -> bool:
    """Return whether the Gemm `node` has constant or quantized weights, and a vector of biases."""
    weight, *biases = filter(None, node.inputs[1:])
    producer = weight.producer()
    is_quantized = producer is not None and producer.op_type == "DequantizeLinear"
    return (
        has_default_attributes(node, alpha=1, beta=1, transA=0)
        and (is_constant(weight) or (is_quantized and bool(node.attributes.get_int("transB"))))
        and all(is_constant(x) and get_sizes(x) == get_sizes(node.outputs[0])[1:] for x in biases)
    )


def _is_native_pad(node: ir.Node) -> bool:
    """Return whether Core ML has the mode of `node`: it mirrors or repeats the last two axes."""
    mode = node.attributes.get_string("mode", "constant")
    if mode in ("constant", "wrap"):
        return mode == "constant"
    widths = np.max(get_pads(node), axis=1)
    limits = [np.inf if size == DYNAMIC else size - 1 for size in get_sizes(node.inputs[0])]
    return bool(widths[:-2].max(initial=0) == 0 and (widths <= limits).all())
