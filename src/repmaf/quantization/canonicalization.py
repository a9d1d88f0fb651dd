"""Exact rewrites of a float graph into the operators that have integer kernels on every runtime.

Each product with weights becomes a 2D Conv or a Gemm. ONNX Runtime and ncnn have no integer
ConvTranspose, so it becomes a Conv and a pixel shuffle.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition import convolution, elementwise, windows
from repmaf.graph.decomposition.builder import ReplacementBuilder, get_original_name
from repmaf.graph.decomposition.operands import (
    get_optional_constant,
    get_sizes,
    is_constant,
    multiply_sizes,
    require_constant,
)
from repmaf.graph.decomposition.rewriting import Rule, decompose_model, define_rule
from repmaf.quantization import affine
from repmaf.quantization.affine import AffineMap, get_sole_consumer, match_affine_map
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.layers import (
    SUFFIX_SEPARATOR,
    is_weighted_layer,
    map_values_to_layers,
)

_REARRANGING_OPERATORS = ("DepthToSpace", "Reshape", "Slice", "Squeeze", "Transpose")


def canonicalize_model(model: ir.Model, config: QuantizationConfig) -> ir.Model:
    """Rewrite `model` in place into the operators that `config` quantizes, and return it."""
    rules = list(_LAYER_RULES)
    if config.full_integer:
        native_operators = config.scheme.operators
        rules += (x for x in _ELEMENTWISE_RULES if not native_operators.issuperset(x.op_types))
        rules += (_fold_input_scale, _convert_affine_map)
    for stage in (rules, [_hoist_relu]):
        apply_rules(model, stage)
    return model


def apply_rules(model: ir.Model, rules: Sequence[Rule]) -> None:
    """Apply `rules` to `model` in place, and name each weight that they add after its layer."""
    layers = map_values_to_layers(model.graph)
    for node in filter(is_weighted_layer, decompose_model(model, rules).graph):
        weight = matching.get_input(node, 1)
        origin = get_original_name(weight)
        if origin != weight.name and SUFFIX_SEPARATOR not in str(weight.name):
            weight.name = f"{layers.get(origin, origin)}{SUFFIX_SEPARATOR}{weight.name}"


@define_rule("Reshape")
def _fuse_pixel_shuffle(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Use DepthToSpace for the interleaving of phases, since some formats have no rank 6."""
    transpose = matching.get_input(node, 0).producer()
    if not transpose or list(transpose.attributes.get_ints("perm", ())) != [0, 1, 4, 2, 5, 3]:
        return None
    view = matching.get_input(transpose, 0)
    producer = view.producer()
    batch_size, channels, block, block_width, height, width = get_sizes(view)
    if not (producer and producer.op_type == "Reshape" and block == block_width):
        return None
    expected_shapes = (
        [batch_size, channels * block**2, height, width],
        [batch_size, channels, height * block, width * block],
    )
    if (get_sizes(producer.inputs[0]), get_sizes(node.outputs[0])) != expected_shapes:
        return None
    return graph.add_op("DepthToSpace", producer.inputs[0], blocksize=block, mode="CRD")


@define_rule("Gemm")
def _normalize_gemm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Transpose the weight to [outputs, inputs], and fold the scale factors."""
    attributes = node.attributes
    weight, bias = require_constant(node, 1), get_optional_constant(node, 2)
    if is_weighted_layer(node) or attributes.get_int("transA") == 1:
        return None
    weight = attributes.get_float("alpha", 1.0) * (
        weight if attributes.get_int("transB") else weight.T
    )
    bias = np.zeros(1) if bias is None else attributes.get_float("beta", 1.0) * bias
    if bias.size != np.atleast_1d(bias).shape[-1]:
        return None
    bias = np.broadcast_to(bias.ravel(), len(weight))
    return graph.add_op("Gemm", node.inputs[0], weight, bias, transB=1)


@define_rule("MatMul", "Add")
def _convert_matmul(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Apply a MatMul by a constant matrix, with the Add of its bias, as a Gemm on its rows."""
    product, bias = node, None
    if node.op_type == "Add":
        if (match := _match_biased_matmul(node)) is None:
            return None
        product, bias = match
    elif (consumer := get_sole_consumer(node.outputs[0])) and _match_biased_matmul(consumer):
        return None
    weight, source = require_constant(product, 1), matching.get_input(product, 0)
    if weight.ndim != 2 or weight.dtype != np.float32:
        return None
    *leading_sizes, _ = get_sizes(source)
    rows = graph.add_reshape(source, [multiply_sizes(leading_sizes), len(weight)])
    bias = np.zeros(weight.shape[1]) if bias is None else bias
    rows = graph.add_op("Gemm", rows, weight.T, bias, transB=1)
    return graph.add_reshape(rows, [*leading_sizes, weight.shape[1]])


def _match_biased_matmul(node: ir.Node) -> tuple[ir.Node, np.ndarray] | None:
    """Return the MatMul and the bias if `node` adds one constant to each column of a MatMul."""
    match = match_affine_map(node) if node.op_type == "Add" else None
    product = match.source.producer() if match and get_sole_consumer(match.source) else None
    if match is None or product is None or product.op_type != "MatMul":
        return None
    is_row = match.shift.size == match.shift.shape[-1] == get_sizes(match.source)[-1]
    return (product, match.shift.ravel()) if is_row else None


@define_rule("ReduceMean")
def _convert_spatial_mean(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Use GlobalAveragePool, which has integer kernels."""
    if not matching.has_spatial_axes(node):
        return None
    pooled = graph.add_op("GlobalAveragePool", node.inputs[0])
    return graph.add_reshape(pooled, get_sizes(node.outputs[0]))


@define_rule("Identity")
def _remove_identity(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    return matching.get_input(node, 0)


@define_rule(*affine.AFFINE_OPERATORS)
def _fold_affine_map(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    match = match_affine_map(node)
    return affine.fold_into_producer(graph, match) if match else None


@define_rule("HardSigmoid")
def _fold_hard_sigmoid(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Fold the slope and the offset into the preceding layer. Quantization applies the clip."""
    folded = affine.fold_into_producer(graph, _get_hard_sigmoid_map(node))
    return None if folded is None else graph.add_op("Clip", folded, 0.0, 1.0)


def _get_hard_sigmoid_map(node: ir.Node) -> AffineMap:
    slope, offset = node.attributes.get_float("alpha", 0.2), node.attributes.get_float("beta", 0.5)
    return AffineMap.create(matching.get_input(node, 0), slope, offset)


@define_rule("Relu")
def _hoist_relu(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Move a ReLU before the operators that rearrange a layer's output, so that it is fused."""
    chain: list[ir.Node] = []
    value = matching.get_input(node, 0)
    while (producer := value.producer()) and get_sole_consumer(value):
        if is_weighted_layer(producer) and chain:
            value = graph.add_op("Relu", value)
            for step in reversed(chain):
                value = graph.add_op(step.op_type, value, *step.inputs[1:], **get_attributes(step))
            return value
        if producer.op_type not in _REARRANGING_OPERATORS:
            break
        chain.append(producer)
        value = matching.get_input(producer, 0)
    return None


@define_rule("HardSigmoid")
def _decompose_hard_sigmoid(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    line = _get_hard_sigmoid_map(node)
    value = affine.add_depthwise_layer(graph, line) or affine.add_elementwise_map(graph, line)
    return graph.add_op("Clip", value, 0.0, 1.0)


@define_rule("HardSwish")
def _decompose_hard_swish(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    gate = graph.add_op("HardSigmoid", node.inputs[0], alpha=1 / 6, beta=0.5)
    return graph.add_op("Mul", node.inputs[0], gate)


@define_rule("PRelu")
def _decompose_prelu(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute `slope * x + (1 - slope) * relu(x)`."""
    source, slope = node.inputs[0], require_constant(node, 1)
    positive_part = graph.add_op("Mul", graph.add_op("Relu", source), 1 - slope)
    return graph.add_op("Add", graph.add_op("Mul", source, slope), positive_part)


@define_rule("Tanh")
def _decompose_tanh(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Compute `2 * sigmoid(2 * x) - 1`."""
    sigmoid = graph.add_op("Sigmoid", graph.add_op("Mul", node.inputs[0], 2.0))
    return graph.add_op("Add", graph.add_op("Mul", sigmoid, 2.0), -1.0)


@define_rule("Sub")
def _decompose_subtraction(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    minuend, subtrahend = filter(None, node.inputs)
    if is_constant(minuend) or is_constant(subtrahend) or minuend.dtype != ir.DataType.FLOAT:
        return None
    return graph.add_op("Add", minuend, graph.add_op("Mul", subtrahend, -1.0))


@define_rule("Conv", "Gemm")
def _fold_input_scale(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Fold a scale of each input channel into the weights. Zero padding is not affected."""
    match = match_affine_map(matching.get_input(node, 0).producer())
    vectors = match.get_channel_vectors() if match and is_weighted_layer(node) else None
    if match is None or vectors is None or match.shift.any():
        return None
    weight = affine.scale_input_channels(matching.get_weight(node), vectors[0])
    return graph.add_op(
        node.op_type, match.source, weight, *node.inputs[2:], **get_attributes(node)
    )


@define_rule(*affine.AFFINE_OPERATORS)
def _convert_affine_map(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Convert a map that no layer absorbs to a depthwise layer, or else to Mul and Add."""
    if (match := match_affine_map(node)) is None:
        return None
    output, vectors = node.outputs[0], match.get_channel_vectors()
    uses = [is_weighted_layer(consumer) and index == 0 for consumer, index in output.uses()]
    if vectors and not match.shift.any() and all(uses) and not output.is_graph_output():
        return None  # `_fold_input_scale` removes it.
    producer = match.source.producer()
    if vectors and producer and matching.is_input_transpose(producer) and node.op_type == "Sub":
        # With a whole row, the addition has a long inner loop in both layouts.
        row = match.shift.repeat(get_sizes(output)[3], axis=3)
        return affine.add_elementwise_map(graph, match._replace(shift=row))
    is_scalar = match.scale.size == match.shift.size == 1
    if not is_scalar and (layer := affine.add_depthwise_layer(graph, match)):
        return layer
    return None if node.op_type in ("Add", "Mul") else affine.add_elementwise_map(graph, match)


_LAYER_RULES = (
    windows.resolve_auto_pad.select_operators("Conv", "ConvTranspose"),
    windows.promote_1d_window.select_operators("Conv", "ConvTranspose"),
    convolution.decompose_conv_transpose,
    _fuse_pixel_shuffle,
    _normalize_gemm,
    _convert_matmul,
    _convert_spatial_mean,
    _remove_identity,
    _fold_affine_map,
    _fold_hard_sigmoid,
)
# For --full-integer. Each is skipped if the format has an integer kernel for its operator.
_ELEMENTWISE_RULES = (
    _decompose_hard_sigmoid,
    _decompose_hard_swish,
    _decompose_prelu,
    _decompose_subtraction,
    _decompose_tanh,
    elementwise.decompose_integer_power,
)
