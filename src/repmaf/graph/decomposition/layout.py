"""Operators that only move or repeat values, as simpler ones."""

import numpy as np
import onnx_ir as ir

from repmaf.graph.decomposition.builder import SLICE_END, VIEW_OPERATORS, ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    get_axis,
    get_optional_constant,
    get_pads,
    get_permutation,
    get_sizes,
    get_slices,
    merge_around_axis,
    require_constant,
    require_static_sizes,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input


@define_rule(*VIEW_OPERATORS)
def merge_reshapes(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace consecutive reshapes with one."""
    producer = get_input(node, 0).producer()
    if producer is None or producer.op_type not in VIEW_OPERATORS:
        return None
    return graph.add_reshape(get_input(node, 0), get_sizes(node.outputs[0]))


@define_rule("Transpose")
def merge_transposes(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace consecutive transposes with one."""
    producer = get_input(node, 0).producer()
    if producer is None or producer.op_type != "Transpose":
        return None
    return graph.add_transpose(get_input(node, 0), get_permutation(node))


@define_rule("Concat")
def drop_empty_operands(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Concatenate only the operands that have values, as after a roll by 0."""
    parts = [value for value in filter(None, node.inputs) if 0 not in get_sizes(value)]
    return graph.add_concat(parts, get_axis(node)) if 0 < len(parts) < len(node.inputs) else None


@define_rule("DepthToSpace", "SpaceToDepth")
def decompose_block_shuffle(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Transpose a view of rank 6, which `limit_rank` can reduce."""
    sizes, new_sizes = get_sizes(node.inputs[0]), get_sizes(node.outputs[0])
    block = node.attributes.get_int("blocksize", 1)
    if node.op_type == "SpaceToDepth":
        view = [*sizes[:2], new_sizes[2], block, new_sizes[3], block]
        permutation = [0, 3, 5, 1, 2, 4]
    elif node.attributes.get_string("mode", "DCR") == "CRD":
        view, permutation = [*new_sizes[:2], block, block, *sizes[2:]], [0, 1, 4, 2, 5, 3]
    else:
        view, permutation = [sizes[0], block, block, new_sizes[1], *sizes[2:]], [0, 3, 4, 1, 5, 2]
    value = graph.add_transpose(graph.add_reshape(get_input(node, 0), view), permutation)
    return graph.add_reshape(value, new_sizes)


@define_rule("Pad")
def decompose_pad(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Concatenate constants, or gather the positions that the mode repeats. Negative pads crop."""
    value, mode = get_input(node, 0), node.attributes.get_string("mode", "constant")
    for axis, (begin, end) in enumerate(get_pads(node)):
        value = graph.add_slice(value, axis, max(-begin, 0), end if end < 0 else SLICE_END)
        widths, sizes = (max(begin, 0), max(end, 0)), get_sizes(value)
        if not any(widths):
            continue
        if mode != "constant":
            positions = np.arange(require_static_sizes([sizes[axis]])[0])
            indices = np.pad(positions, widths, mode)  # type: ignore[call-overload]
            value = graph.add_op("Gather", value, indices, axis=axis)
            continue
        fill = get_optional_constant(node, 2)
        dtype = (value.dtype or graph.float_type).numpy()
        shapes = [require_static_sizes([*sizes[:axis], x, *sizes[axis + 1 :]]) for x in widths]
        before, after = (
            [graph.add_constant(np.full(shape, 0 if fill is None else fill.item(), dtype))]
            if shape[axis]
            else []
            for shape in shapes
        )
        value = graph.add_concat([*before, value, *after], axis)
    return value


@define_rule("Slice")
def decompose_strided_slice(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Replace each step above 1 with the stride of a 1x1 max pool."""
    value, slices = get_input(node, 0), get_slices(node)
    if value.dtype != graph.float_type or all(abs(x.step) == 1 for x in slices.values()):
        return None
    for axis, bounds in slices.items():
        value = graph.add_slice(value, axis, bounds.start, bounds.stop, int(np.sign(bounds.step)))
    steps = {axis: abs(bounds.step) for axis, bounds in slices.items() if abs(bounds.step) > 1}
    if len(get_sizes(value)) == 4 and min(steps) >= 2:
        strides = [steps.get(2, 1), steps.get(3, 1)]
        return graph.add_op("MaxPool", value, kernel_shape=[1, 1], strides=strides)
    for axis, step in steps.items():
        sizes = get_sizes(value)
        value = graph.add_reshape(value, [1, *merge_around_axis(sizes, axis)])
        value = graph.add_op("MaxPool", value, kernel_shape=[1, 1], strides=[step, 1])
        sizes[axis] = get_sizes(value)[2]
        value = graph.add_reshape(value, sizes)
    return value


@define_rule("Expand")
def decompose_expand(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Repeat each broadcast axis with Tile."""
    value, new_sizes = get_input(node, 0), get_sizes(node.outputs[0])
    sizes = get_sizes(value)
    if len(sizes) < len(new_sizes):
        sizes = [1] * (len(new_sizes) - len(sizes)) + sizes
        value = graph.add_reshape(value, sizes)
    repeats = [new if old == 1 else 1 for old, new in zip(sizes, new_sizes, strict=True)]
    is_repeated = max(require_static_sizes(repeats), default=1) > 1
    return graph.add_op("Tile", value, repeats) if is_repeated else value


@define_rule("Add", "Div", "Mul", "Sub")
def bypass_expand(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Broadcast an operand in place of its Expand, if the other has the result's shape."""
    for index in (0, 1):
        expand, other = get_input(node, index).producer(), get_input(node, 1 - index)
        is_full = (
            other.shape == node.outputs[0].shape
            and other.shape
            and not other.shape.has_unknown_dim()
        )
        if expand and expand.op_type == "Expand" and is_full:
            operands = [other, expand.inputs[0]]
            return graph.add_op(node.op_type, *(operands if index else operands[::-1]))
    return None


@define_rule("Trilu")
def decompose_triangle(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Select with a constant mask."""
    value = get_input(node, 0)
    offset = 0 if len(node.inputs) < 2 or not node.inputs[1] else require_constant(node, 1).item()
    ones = np.ones(require_static_sizes(get_sizes(value)[-2:]), bool)
    mask = np.triu(ones, offset) if node.attributes.get_int("upper", 1) else np.tril(ones, offset)
    return graph.add_op("Where", mask, value, graph.add_op("Cast", 0, to=value.dtype))


@define_rule("Col2Im")
def decompose_col2im(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Sum the overlapping blocks with a depthwise ConvTranspose whose kernels are one-hot."""
    image_size, block_size = (require_constant(node, index) for index in (1, 2))
    if len(image_size) != 2:
        return None
    strides, dilations = (node.attributes.get_ints(x, [1, 1]) for x in ("strides", "dilations"))
    pads = list(node.attributes.get_ints("pads", [0] * 4))
    spans = image_size + pads[:2] + pads[2:] - np.multiply(dilations, block_size - 1) - 1
    step_counts, remainders = np.divmod(spans, strides)
    sizes, tap_count = get_sizes(node.inputs[0]), int(block_size.prod())
    channels = require_static_sizes(sizes[1:2])[0] // tap_count
    return graph.add_op(
        "ConvTranspose",
        graph.add_reshape(get_input(node, 0), [*sizes[:2], *(step_counts + 1).tolist()]),
        np.tile(np.eye(tap_count), (channels, 1)).reshape(-1, 1, *block_size),
        group=channels,
        strides=strides,
        dilations=dilations,
        pads=pads,
        output_padding=remainders.tolist(),
    )
