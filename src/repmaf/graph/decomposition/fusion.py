"""Rules that restore the layers which opset 18 spells as several nodes, since runtimes have them.

They add operators that opset 18 lacks: Gelu, GroupNorm, Linear, NmsMask, PixelUnshuffle and Swish.
"""

import math

import numpy as np
import onnx_ir as ir

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.inference import get_example_sizes
from repmaf.graph.decomposition.operands import (
    get_permutation,
    get_sizes,
    is_constant,
    require_constant,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_constant_input, get_input

_GELU_CUBIC_FACTOR = 0.044715
_MIN_SOFTPLUS_THRESHOLD = 20  # From here on, softplus(x) rounds to x.


def _find_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    producer = value.producer() if value else None
    return producer if producer and producer.op_type == op_type else None


def _get_scalar(value: ir.Value | None) -> float | None:
    tensor = ir.convenience.get_const_tensor(value) if value else None
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def _factorize_value(value: ir.Value, x: ir.Value | None = None) -> tuple[float, list[ir.Value]]:
    """Return the scalar and the other factors of a product, without factorizing `x`."""
    if (scalar := _get_scalar(value)) is not None:
        return scalar, []
    node = value.producer()
    if value is x or node is None or node.op_type not in ("Div", "Mul", "Pow"):
        return 1, [value]
    scalar, factors = _factorize_value(get_input(node, 0), x)
    if node.op_type == "Mul":
        other_scalar, other_factors = _factorize_value(get_input(node, 1), x)
        return scalar * other_scalar, factors + other_factors
    operand = _get_scalar(node.inputs[1])
    if node.op_type == "Pow" and operand == 3:
        return scalar**3, factors * 3
    return (scalar / operand, factors) if node.op_type == "Div" and operand else (1, [value])


def _is_monomial(value: ir.Value | None, scalar: float, x: ir.Value, degree: int = 1) -> bool:
    actual, factors = _factorize_value(value, x) if value else (0, [])
    return factors == [x] * degree and math.isclose(actual, scalar, rel_tol=1e-6)


def _find_gelu_form(gate: ir.Value, x: ir.Value) -> str | None:
    """Return GELU's `approximate` if `gate` is 1 + erf(...) or 1 + tanh(...) of `x`."""
    addition = _find_producer(gate, "Add")
    terms = [term for term in (addition.inputs if addition else ()) if _get_scalar(term) != 1]
    if len(terms) != 1:
        return None
    if erf := _find_producer(terms[0], "Erf"):
        return "none" if _is_monomial(erf.inputs[0], math.sqrt(0.5), x) else None
    tanh = _find_producer(terms[0], "Tanh")
    scalar, factors = _factorize_value(get_input(tanh, 0), x) if tanh else (0, [])
    polynomial = _find_producer(factors[0], "Add") if len(factors) == 1 else None
    is_match = (
        polynomial is not None
        and math.isclose(scalar, math.sqrt(2 / math.pi), rel_tol=1e-6)
        and x in polynomial.inputs
        and any(_is_monomial(term, _GELU_CUBIC_FACTOR, x, 3) for term in polynomial.inputs)
    )
    return "tanh" if is_match else None


@define_rule("Mul")
def fuse_activation(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize both forms of GELU, and Mish, whatever the order of their factors."""
    scalar, factors = _factorize_value(node.outputs[0])
    if len(factors) != 2 or any(x.shape != node.outputs[0].shape for x in factors):
        return None
    for x, gate in (factors, factors[::-1]):
        if scalar == 0.5 and (form := _find_gelu_form(gate, x)):
            return graph.add_op("Gelu", x, approximate=form)
        tanh = _find_producer(gate, "Tanh")
        softplus = tanh and _find_producer(tanh.inputs[0], "Softplus")
        if scalar == 1 and softplus and softplus.inputs[0] is x:
            return graph.add_op("Mish", x)
    return None


@define_rule("Mul")
def fuse_swish(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize x * sigmoid(x)."""
    for x, gate in (node.inputs, node.inputs[::-1]):
        if (sigmoid := _find_producer(gate, "Sigmoid")) and sigmoid.inputs[0] is x:
            return graph.add_op("Swish", x)
    return None


@define_rule("Where")
def fuse_softplus(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Remove the branch with which PyTorch returns a large input of Softplus unchanged."""
    comparison, x = _find_producer(node.inputs[0], "Greater"), get_input(node, 1)
    scalar, factors = _factorize_value(get_input(node, 2))
    softplus = _find_producer(factors[0], "Softplus") if len(factors) == 1 else None
    if not (comparison and softplus and scalar and softplus.inputs[0] is comparison.inputs[0]):
        return None
    is_exact = (_get_scalar(comparison.inputs[1]) or 0) >= _MIN_SOFTPLUS_THRESHOLD
    return node.inputs[2] if is_exact and _is_monomial(softplus.inputs[0], 1 / scalar, x) else None


@define_rule("Reshape")
def fuse_group_norm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize an InstanceNormalization of groups of channels."""
    norm = _find_producer(node.inputs[0], "InstanceNormalization")
    grouping = norm and _find_producer(norm.inputs[0], "Reshape")
    if not (norm and grouping) or get_input(grouping, 0).shape != node.outputs[0].shape:
        return None
    sizes, (batch_size, groups, *_) = get_sizes(node.outputs[0]), get_sizes(norm.outputs[0])
    if len(sizes) < 3 or batch_size != sizes[0] or min(sizes[1], groups) < 1 or sizes[1] % groups:
        return None
    parameters = (np.repeat(require_constant(norm, i), sizes[1] // groups) for i in (1, 2))
    attributes = get_attributes(norm)
    return graph.add_op("GroupNorm", grouping.inputs[0], *parameters, groups=groups, **attributes)


@define_rule("Add", "Mul")
def fuse_group_norm_affine(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Fold a scale or an offset per channel into the GroupNorm before it."""
    norm, constant = _find_producer(node.inputs[0], "GroupNorm"), get_constant_input(node, 1)
    if norm is None or constant is None or len(norm.outputs[0].uses()) > 1:
        return None
    sizes = get_sizes(norm.outputs[0])
    if [1] * (len(sizes) - constant.ndim) + [*constant.shape] != [
        1,
        sizes[1],
        *[1] * len(sizes[2:]),
    ]:
        return None
    weight, bias, operand = require_constant(norm, 1), require_constant(norm, 2), constant.ravel()
    is_scale = node.op_type == "Mul"
    parameters = (weight * operand, bias * operand) if is_scale else (weight, bias + operand)
    return graph.add_op("GroupNorm", norm.inputs[0], *parameters, **get_attributes(norm))


@define_rule("Reshape")
def fuse_pixel_shuffle(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize the transposes of rank 6 that shuffle or unshuffle pixels."""
    transpose = _find_producer(node.inputs[0], "Transpose")
    view = transpose and _find_producer(transpose.inputs[0], "Reshape")
    if not (transpose and view):
        return None
    x, permutation = get_input(view, 0), get_permutation(transpose)
    shape, new_shape = list(x.shape or ()), list(node.outputs[0].shape or ())
    view_shape = list(view.outputs[0].shape or ())
    if (len(shape), len(view_shape), len(new_shape)) != (4, 6, 4):
        return None
    if not shape[0] == view_shape[0] == new_shape[0] or not isinstance(block := view_shape[3], int):
        return None
    is_unshuffle = view_shape[1:] == [shape[1], new_shape[2], block, new_shape[3], block]
    if permutation == [0, 1, 3, 5, 2, 4] and is_unshuffle and _has_block_width(x, view, block):
        return graph.add_op("PixelUnshuffle", x, blocksize=block)
    is_shuffle = view_shape[1:] == [new_shape[1], block, block, *shape[2:]]
    if (
        permutation == [0, 1, 4, 2, 5, 3]
        and is_shuffle
        and _has_block_width(node.outputs[0], view, block)
    ):
        return graph.add_op("DepthToSpace", x, blocksize=block, mode="CRD")
    return None


def _has_block_width(value: ir.Value, view: ir.Node, block: int) -> bool:
    """Return whether `value` is `block` times as wide as the grid of blocks in `view`."""
    sizes = get_example_sizes(view.outputs[0])
    grid_width = sizes[4] if value is view.inputs[0] else sizes[5]
    return get_example_sizes(value)[3] == [block * size for size in grid_width]


@define_rule("ScatterND")
def fuse_nms_mask(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize the mask of --nms, whose intermediate sizes depend on the data.

    NmsMask has the inputs of NonMaxSuppression, and returns 1 or 0 for each box.
    """
    gather = _find_producer(node.inputs[1], "Gather")
    nms = gather and _find_producer(gather.inputs[0], "NonMaxSuppression")
    return graph.add_op("NmsMask", *nms.inputs) if nms and len(nms.inputs) == 4 else None


@define_rule("ScatterND")
def fuse_masked_assignment(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace `x[mask] = scalar`, in which the index count depends on the data, with Where."""
    transpose = _find_producer(node.inputs[1], "Transpose")
    reshape = _find_producer(node.inputs[2], "Reshape")
    expand = _find_producer(reshape.inputs[0] if reshape else node.inputs[2], "Expand")
    nonzero = transpose and _find_producer(transpose.inputs[0], "NonZero")
    if not (nonzero and expand) or node.attributes.get_string("reduction", "none") != "none":
        return None
    x, mask, scalar = (get_input(producer, 0) for producer in (node, nonzero, expand))
    if set(get_sizes(scalar)) - {1}:
        return None
    if added_axes := range(len(get_sizes(mask)), len(get_sizes(x))):
        mask = graph.add_op("Unsqueeze", mask, added_axes)
    return graph.add_op("Where", graph.add_op("Cast", mask, to=ir.DataType.BOOL), scalar, x)


@define_rule("Add", "MatMul")
def fuse_linear(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Recognize a product with a constant matrix, and its bias."""
    if node.op_type == "MatMul":
        weight = require_constant(node, 1)
        is_linear = weight.ndim == 2 and weight.dtype == np.float32
        return graph.add_op("Linear", node.inputs[0], weight.T) if is_linear else None
    for product, bias in (node.inputs, node.inputs[::-1]):
        linear = _find_producer(product, "Linear")
        if linear and product and bias and len(linear.inputs) == 2 and len(product.uses()) == 1:
            width = get_sizes(product)[-1]
            is_row = is_constant(bias) and get_sizes(bias)[-1:] == [math.prod(get_sizes(bias))] == [
                width
            ]
            if is_row and product.shape == node.outputs[0].shape:
                return graph.add_op("Linear", *linear.inputs, graph.add_reshape(bias, [width]))
    return None
