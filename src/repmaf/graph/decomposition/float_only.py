"""Integers and booleans as floats, for a runtime that has only float tensors.

Each rule computes its result in floats, and casts it to the original type. The next rule reads the
value before that cast, so casts remain only at the graph's inputs and outputs. The results are
exact for finite values, and for integers up to 2**24.
"""

import math

import numpy as np
import onnx_ir as ir

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import VIEW_OPERATORS, Operand, ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    NotStaticError,
    get_axis,
    get_sizes,
    is_constant,
    merge_around_axis,
    require_constant,
    require_static_sizes,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_constant_input, get_input, is_shape_arithmetic

_EXACT_CAST_KEY = "is_exact_cast"
_LOWEST_VALUE = -1e30  # Replaces -inf, whose product with 0 is NaN.
_MAX_COMPARED_COUNT = 512  # Ranking compares every pair of values.
_GROUP_SIZE = 4
# The operators that compute the same values in floats. Only the first input of these is data.
_DATA_OPERATORS = (
    *VIEW_OPERATORS,
    *("CumSum", "Expand", "Gather", "GatherElements", "ReduceMax", "ReduceMin", "ReduceProd"),
    *("ReduceSum", "Slice", "Split", "Tile", "Transpose"),
)
_ARITHMETIC_OPERATORS = ("Abs", "Add", "Clip", "Concat", "Max", "Min", "Mul", "Neg", "Sub")


def is_exact_cast(node: ir.Node | None) -> bool:
    """Return whether `node` is a Cast that these rules added, which changes no value."""
    return node is not None and bool(node.meta.get(_EXACT_CAST_KEY))


def _is_float(value: ir.Value) -> bool:
    if value.dtype is None:
        raise NotStaticError("the type of an operand is unknown")
    return value.dtype.is_floating_point()


def _cast_to_float(graph: ReplacementBuilder, value: ir.Value) -> ir.Value:
    if (producer := value.producer()) and is_exact_cast(producer):
        return get_input(producer, 0)
    return value if _is_float(value) else graph.add_op("Cast", value, to=graph.float_type)


def _restore_type(graph: ReplacementBuilder, value: ir.Value, original: ir.Value) -> ir.Value:
    if _is_float(original):
        return value
    result = graph.add_op("Cast", value, to=original.dtype)
    if cast := result.producer():
        cast.meta[_EXACT_CAST_KEY] = True
    return result


def _test_positive(graph: ReplacementBuilder, value: ir.Value) -> ir.Value:
    return graph.add_op("Ceil", graph.add_op("Clip", value, 0.0, 1.0))


def _test_greater(graph: ReplacementBuilder, left: Operand, right: Operand) -> ir.Value:
    return _test_positive(graph, graph.add_op("Sub", left, right))


def _test_unequal(graph: ReplacementBuilder, left: Operand, right: Operand) -> ir.Value:
    return _test_positive(graph, graph.add_op("Abs", graph.add_op("Sub", left, right)))


def _negate_mask(graph: ReplacementBuilder, mask: ir.Value) -> ir.Value:
    return graph.add_op("Sub", 1.0, mask)


def _truncate_value(graph: ReplacementBuilder, value: ir.Value) -> ir.Value:
    positive = graph.add_op("Floor", graph.add_op("Relu", value))
    return graph.add_op("Add", positive, graph.add_op("Ceil", graph.add_op("Min", value, 0.0)))


def _divide_and_floor(graph: ReplacementBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return floor(left / right) for integers, even if a division is off in its last bit."""
    nudge = graph.add_op("Div", 0.5, graph.add_op("Abs", right))
    return graph.add_op("Floor", graph.add_op("Add", graph.add_op("Div", left, right), nudge))


@define_rule("Cast")
def replace_cast(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Round a float as the cast would, and remove a cast between types that floats represent."""
    source, output = get_input(node, 0), node.outputs[0]
    is_converted = _is_float(source) or is_exact_cast(source.producer())
    if is_exact_cast(node) or (_is_float(output) and not is_converted) or is_shape_arithmetic(node):
        return None
    value = _cast_to_float(graph, source)
    if output.dtype == ir.DataType.BOOL:
        value = _test_positive(graph, graph.add_op("Abs", value))
    elif _is_float(source) and not _is_float(output):
        value = _truncate_value(graph, value)
    return _restore_type(graph, value, output)


@define_rule(*_DATA_OPERATORS, *_ARITHMETIC_OPERATORS)
def replace_integer_operator(graph: ReplacementBuilder, node: ir.Node) -> list[ir.Value] | None:
    """Apply the same operator to floats."""
    if _is_float(node.outputs[0]) or is_shape_arithmetic(node):
        return None
    data_count = 1 if node.op_type in _DATA_OPERATORS else len(node.inputs)
    inputs = [x and _cast_to_float(graph, x) for x in node.inputs[:data_count]]
    inputs += node.inputs[data_count:]
    results = graph.add_node(node.op_type, inputs, get_attributes(node), len(node.outputs))
    return [_restore_type(graph, result, node.outputs[0]) for result in results]


@define_rule("Div", "Mod")
def replace_division(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Compute an integer quotient, or a remainder, with Floor."""
    output = node.outputs[0]
    if (node.op_type == "Div" and _is_float(output)) or is_shape_arithmetic(node):
        return None
    left, right = (_cast_to_float(graph, get_input(node, index)) for index in (0, 1))
    if _is_float(output):
        quotient = _truncate_value(graph, graph.add_op("Div", left, right))
    elif node.op_type == "Div" or node.attributes.get_int("fmod"):
        magnitudes = graph.add_op("Abs", left), graph.add_op("Abs", right)
        signs = (graph.add_op("Clip", value, -1.0, 1.0) for value in (left, right))
        sign = graph.add_op("Mul", *signs)
        quotient = graph.add_op("Mul", _divide_and_floor(graph, *magnitudes), sign)
    else:
        quotient = _divide_and_floor(graph, left, right)
    if node.op_type == "Div":
        return _restore_type(graph, quotient, output)
    remainder = graph.add_op("Sub", left, graph.add_op("Mul", quotient, right))
    return _restore_type(graph, remainder, output)


@define_rule(
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Sign"),
    *("IsInf", "IsNaN", "Xor"),
)
def replace_comparison(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Compute a mask of zeros and ones, from ceil(clip(x, 0, 1)), which tests x > 0."""
    if is_shape_arithmetic(node):
        return None
    inputs = [_cast_to_float(graph, value) for value in filter(None, node.inputs)]
    match node.op_type:
        case "And" | "Or":
            result = graph.add_op("Mul" if node.op_type == "And" else "Max", *inputs)
        case "Equal" | "Xor":
            result = _test_unequal(graph, *inputs)
        case "Greater" | "LessOrEqual":
            result = _test_greater(graph, *inputs)
        case "Less" | "GreaterOrEqual":
            result = _test_greater(graph, *inputs[::-1])
        case "IsInf" | "IsNaN":
            result = graph.add_op("Mul", inputs[0], 0.0)
        case "Sign":
            is_negative = _test_positive(graph, graph.add_op("Neg", inputs[0]))
            result = graph.add_op("Sub", _test_positive(graph, inputs[0]), is_negative)
        case _:
            result = inputs[0]
    if node.op_type in ("Equal", "GreaterOrEqual", "LessOrEqual", "Not"):
        result = _negate_mask(graph, result)
    return _restore_type(graph, result, node.outputs[0])


@define_rule("Where")
def replace_where(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Add the products of the two branches with the mask and with its complement."""
    if is_shape_arithmetic(node):
        return None
    mask = _cast_to_float(graph, get_input(node, 0))
    terms = []
    for index, factor in ((1, mask), (2, _negate_mask(graph, mask))):
        branch = _cast_to_float(graph, get_input(node, index))
        if is_constant(branch) and np.isinf(get_constant_input(node, index)).any():  # type: ignore[arg-type]
            branch = graph.add_op("Clip", branch, _LOWEST_VALUE, -_LOWEST_VALUE)
        terms.append(graph.add_op("Mul", factor, branch))
    return _restore_type(graph, graph.add_op("Add", *terms), node.outputs[0])


@define_rule("ArgMax", "ArgMin")
def replace_argmax(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Move the index of each value that is not the extremum out of range, and reduce them."""
    value, axis = _cast_to_float(graph, get_input(node, 0)), get_axis(node)
    sizes = get_sizes(value)
    (size,) = require_static_sizes([sizes[axis]])
    if node.op_type == "ArgMax":
        is_other = _test_greater(graph, graph.add_op("ReduceMax", value, [axis]), value)
    else:
        is_other = _test_greater(graph, value, graph.add_op("ReduceMin", value, [axis]))
    selects_last = node.attributes.get_int("select_last_index")
    offsets = graph.add_op("Mul", is_other, float(-size if selects_last else size))
    shape = [size if index == axis else 1 for index in range(len(sizes))]
    indices = graph.add_op("Add", offsets, np.arange(size, dtype=float).reshape(shape))
    keeps_axis = node.attributes.get_int("keepdims", 1)
    op_type = "ReduceMax" if selects_last else "ReduceMin"
    result = graph.add_op(op_type, indices, [axis], keepdims=keeps_axis)
    return _restore_type(graph, result, node.outputs[0])


@define_rule("TopK")
def replace_top_k(graph: ReplacementBuilder, node: ir.Node) -> list[ir.Value]:
    """Select by rank. Among over 512 values, equal ones may be selected in any order."""
    value, axis = _cast_to_float(graph, get_input(node, 0)), get_axis(node, -1)
    outer, size, inner = require_static_sizes(merge_around_axis(get_sizes(value), axis))
    count = int(require_constant(node, 1).item())
    rows = graph.add_transpose(graph.add_reshape(value, [1, outer, size, inner]), [0, 1, 3, 2])
    rows = graph.add_reshape(rows, [1, outer * inner, size])
    if not node.attributes.get_int("largest", 1):
        rows = graph.add_op("Neg", rows)
    indices = graph.add_reshape(_find_largest(graph, rows, count), [1, outer, inner, count])
    indices = graph.add_transpose(indices, [0, 1, 3, 2])
    indices = graph.add_reshape(indices, get_sizes(node.outputs[0]))
    values = _gather_elements(graph, value, indices, axis)
    return list(map(_restore_type, (graph, graph), (values, indices), node.outputs))


def _find_largest(graph: ReplacementBuilder, rows: ir.Value, count: int) -> ir.Value:
    """Return the indices of the `count` largest values in each of the [1, rows, size] `rows`."""
    _, row_count, size = get_sizes(rows)
    if size <= max(_MAX_COMPARED_COUNT, _GROUP_SIZE * count):
        return _rank_values(graph, rows, count)
    # The largest values are in the groups with the largest maxima.
    group_count = math.ceil(size / _GROUP_SIZE)
    rows = graph.add_pad(rows, [(0, group_count * _GROUP_SIZE - size)], _LOWEST_VALUE)
    groups = graph.add_reshape(rows, [1, row_count, group_count, _GROUP_SIZE])
    best = _find_largest(graph, graph.add_op("ReduceMax", groups, [3], keepdims=0), count)
    starts = graph.add_op(
        "Mul", graph.add_reshape(best, [1, row_count, count, 1]), 1.0 * _GROUP_SIZE
    )
    members = graph.add_op("Add", starts, np.arange(_GROUP_SIZE, dtype=float).reshape(1, 1, 1, -1))
    members = graph.add_reshape(members, [1, row_count, count * _GROUP_SIZE])
    selected = _rank_values(graph, _gather_elements(graph, rows, members, 2), count)
    return _gather_elements(graph, members, selected, 2)


def _rank_values(graph: ReplacementBuilder, rows: ir.Value, count: int) -> ir.Value:
    """Implement `_find_largest` by counting the larger values, and the equal earlier ones."""
    _, row_count, size = get_sizes(rows)
    positions = np.arange(size, dtype=float).reshape(1, 1, 1, size)
    own_positions = positions.reshape(1, 1, size, 1)
    others = graph.add_reshape(rows, [1, row_count, 1, size])
    differences = graph.add_op("Sub", others, graph.add_reshape(rows, [1, row_count, size, 1]))
    is_equal = _negate_mask(graph, _test_positive(graph, graph.add_op("Abs", differences)))
    leads = graph.add_op("Sub", graph.add_op("Mul", is_equal, own_positions), positions)
    precedes = _test_positive(graph, graph.add_op("Max", differences, leads))
    ranks = graph.add_reshape(graph.add_op("ReduceSum", precedes, [3]), [1, row_count, 1, size])
    is_selected = _negate_mask(graph, _test_unequal(graph, ranks, own_positions[:, :, :count]))
    return graph.add_op("ReduceMax", graph.add_op("Mul", is_selected, positions), [3], keepdims=0)


def _gather_elements(
    graph: ReplacementBuilder, value: ir.Value, indices: ir.Value, axis: int
) -> ir.Value:
    integers = _restore_type(graph, indices, ir.val("indices", ir.DataType.INT64))
    return graph.add_op("GatherElements", value, integers, axis=axis)
