"""GridSample as one Gather of the pixels around each point, and their weighted sum."""

import numpy as np
import onnx_ir as ir

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_sizes, require_static_sizes
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_MAX_PIXEL_COUNT = 2**24  # Indices are computed in FP32.
# For each mode, the offsets of its taps from the floored coordinate, and the coefficients of each
# tap's weight as a polynomial in the coordinate's fraction, from the highest degree.
_FILTERS = {
    "linear": ([0.0, 1], [[-1.0, 1], [1.0, 0]]),
    "cubic": (
        [-1.0, 0, 1, 2],
        [[-0.75, 1.25, -1.25, 0.75], [1.5, -2.25, 1.5, -0.75], [-0.75, 0, 0.75, 0], [0.0, 1, 0, 0]],
    ),
}


@define_rule("GridSample")
def decompose_grid_sample(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Gather whole pixels from a table with one row for each, in any 2D mode."""
    image, new_sizes = get_input(node, 0), require_static_sizes(get_sizes(node.outputs[0]))
    if len(new_sizes) != 4 or image.dtype != ir.DataType.FLOAT:
        return None
    batch_size, channels, height, width = require_static_sizes(get_sizes(image))
    if batch_size * height * width > _MAX_PIXEL_COUNT:
        return None
    points = graph.add_reshape(get_input(node, 1), [batch_size, -1, 1, 2])
    columns, column_weights = _compute_taps(graph, node, graph.add_slice(points, 3, 0, 1), width)
    rows, row_weights = _compute_taps(graph, node, graph.add_slice(points, 3, 1, 2), height)
    tap_count = get_sizes(rows)[3]
    row_shape = [batch_size, -1, tap_count, 1]
    starts = graph.add_op("Mul", graph.add_reshape(rows, row_shape), float(width))
    if batch_size > 1:
        offsets = np.arange(batch_size, dtype=float).reshape(-1, 1, 1, 1) * height * width
        starts = graph.add_op("Add", starts, offsets)
    indices = graph.add_op("Cast", graph.add_op("Add", starts, columns), to=ir.DataType.INT32)
    table = graph.add_reshape(graph.add_transpose(image, [0, 2, 3, 1]), [-1, channels])
    pixels = graph.add_op("Gather", table, graph.add_reshape(indices, [-1, tap_count**2]))
    weights = graph.add_op("Mul", graph.add_reshape(row_weights, row_shape), column_weights)
    products = graph.add_op("Mul", pixels, graph.add_reshape(weights, [-1, tap_count**2, 1]))
    sums = graph.add_op("ReduceSum", products, [1], keepdims=0)
    result = graph.add_reshape(sums, [batch_size, *new_sizes[2:], channels])
    return graph.add_transpose(result, [0, 3, 1, 2])


def _compute_taps(
    graph: ReplacementBuilder, node: ir.Node, normalized: ir.Value, size: int
) -> tuple[ir.Value, ir.Value]:
    """Return the positions and the weights, on a last axis, for coordinates from -1 to 1."""
    mode = node.attributes.get_string("mode", "linear").removeprefix("bi")
    padding = node.attributes.get_string("padding_mode", "zeros")
    margin = 0.0 if node.attributes.get_int("align_corners") else 0.5
    span = size - 1 + 2 * margin
    scaled = graph.add_op("Mul", graph.add_op("Add", normalized, 1.0), span / 2)
    coordinates = graph.add_op("Sub", scaled, margin)
    if mode == "nearest":
        taps = graph.add_op("Round", coordinates)
        weights = graph.add_constant(np.ones(get_sizes(taps)))
    else:
        floors = graph.add_op("Floor", coordinates)
        fractions = graph.add_op("Sub", coordinates, floors)
        offsets, (leading, *coefficients) = _FILTERS[mode]
        taps, weights = graph.add_op("Add", floors, offsets), graph.add_constant(leading)
        for coefficient in coefficients:
            weights = graph.add_op("Add", graph.add_op("Mul", fractions, weights), coefficient)
    if padding == "reflection" and size > 1:
        # The position is the distance from the nearest multiple of the period, 2 * span.
        shifted = graph.add_op("Add", taps, margin)
        periods = graph.add_op("Round", graph.add_op("Div", shifted, 2.0 * span))
        distances = graph.add_op("Sub", shifted, graph.add_op("Mul", periods, 2.0 * span))
        taps = graph.add_op("Sub", graph.add_op("Abs", distances), margin)
    positions = graph.add_op("Clip", taps, 0.0, size - 1.0)
    if padding == "zeros":
        overhangs = graph.add_op("Abs", graph.add_op("Sub", taps, positions))
        is_inside = graph.add_op("Relu", graph.add_op("Sub", 1.0, overhangs))
        weights = graph.add_op("Mul", weights, is_inside)
    return positions, weights
