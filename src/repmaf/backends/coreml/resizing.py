"""The resizes that Core ML has, and a rewrite of the others for enumerated input sizes."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.inference import get_example_sizes
from repmaf.graph.decomposition.operands import DYNAMIC, get_sizes
from repmaf.graph.decomposition.resize import (
    compute_resize_matrix,
    get_coordinate_mode,
    get_scales,
    is_standard_resize,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input


def find_integer_scales(node: ir.Node) -> list[int] | None:
    """Return the Resize `node`'s factors of height and width, if all sizes share whole ones."""
    sizes, new_sizes = _get_example_sizes([get_input(node, 0), node.outputs[0]])
    ratios = new_sizes / sizes
    is_valid = len(ratios) == 4 and (ratios == ratios[:, :1].round()).all()
    return ratios[2:, 0].astype(int).tolist() if is_valid and (ratios[:2] == 1).all() else None


def is_native_resize(node: ir.Node) -> bool:
    """Return whether a MIL operator's documented sampling grid is that of the Resize `node`."""
    mode = node.attributes.get_string("mode", "nearest")
    if mode == "linear":
        has_static_size = DYNAMIC not in get_sizes(node.outputs[0])[2:]
        return is_standard_resize(node) and (has_static_size or bool(find_integer_scales(node)))
    if mode != "nearest" or not (scales := find_integer_scales(node)):
        return False
    # Many pairs of coordinate and rounding modes repeat each pixel.
    sizes = _get_example_sizes([get_input(node, 0), node.outputs[0]])[0]
    return is_standard_resize(node) or all(
        np.array_equal(matrix, np.eye(len(matrix.T)).repeat(scale, 0))
        for axis, scale in enumerate(scales, 2)
        for matrix in _compute_matrices(node, axis, sizes[axis], sizes[axis] * scale)
    )


@define_rule("Resize")
def tabulate_resize(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Sum weighted gathers along each axis, from tables that have the rows of every input size.

    Core ML resizes only to a constant size or by a constant factor.
    """
    if get_coordinate_mode(node) == "tf_crop_and_resize" or node.graph is None:
        return None
    value = get_input(node, 0)
    source = next((x for x in node.graph.inputs if DYNAMIC in get_sizes(x)[1:]), None)
    if source is None:
        return None
    sizes, new_sizes, source_sizes = _get_example_sizes([value, node.outputs[0], source])
    example_index = _find_example_index(graph, source, source_sizes)
    for axis in np.flatnonzero((sizes != new_sizes).any(1)).tolist():
        matrices = _compute_matrices(node, axis, sizes[axis], new_sizes[axis])
        tap_count = max(np.count_nonzero(matrix, axis=1).max() for matrix in matrices)
        indices, weights = zip(*(_list_taps(x, tap_count) for x in matrices), strict=True)
        row_counts = list(map(len, matrices))
        stops = np.cumsum(row_counts)
        bounds = [graph.add_op("Gather", x, example_index) for x in (stops - row_counts, stops)]
        trailing_axes = tuple(range(2, len(sizes) + 1 - axis))
        tables = np.concatenate(indices), np.expand_dims(np.concatenate(weights), trailing_axes)
        rows = [graph.add_op("Slice", table, *bounds, [0]) for table in tables]
        for row, table in zip(rows, tables, strict=True):
            row.shape = ir.Shape([None, *table.shape[1:]])
        taps = graph.add_op("Mul", graph.add_op("Gather", value, rows[0], axis=axis), rows[1])
        value = graph.add_op("ReduceSum", taps, [axis + 1], keepdims=0)
    return value


def _compute_matrices(node: ir.Node, axis: int, sizes: Any, new_sizes: Any) -> list[NDArray[Any]]:
    scales = get_scales(node)
    return [
        compute_resize_matrix(node, int(size), int(new_size), scales[axis] if scales else None)
        for size, new_size in zip(sizes, new_sizes, strict=True)
    ]


def _list_taps(matrix: NDArray[Any], tap_count: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the columns and the values of `tap_count` entries per row, including every nonzero."""
    matrix = np.pad(matrix, [(0, 0), (0, tap_count)])
    columns = np.argsort(matrix == 0, axis=1, kind="stable")[:, :tap_count]
    weights = np.take_along_axis(matrix, columns, 1)
    return np.where(weights == 0, 0, columns), weights


def _find_example_index(
    graph: ReplacementBuilder, source: ir.Value, sizes: NDArray[Any]
) -> ir.Value:
    """Return a vector with the index of the example that has the size of the input `source`."""
    differences = graph.add_op("Sub", graph.add_op("Shape", source, start=1), sizes[1:].T)
    distances = graph.add_op("ReduceSum", graph.add_op("Abs", differences), [1], keepdims=0)
    return graph.add_op("ArgMin", distances)


def _get_example_sizes(values: list[ir.Value]) -> list[NDArray[Any]]:
    """Return the sizes of each of `values` as [axis, example]."""
    sizes = list(map(get_example_sizes, values))
    count = max(len(axis) for value in sizes for axis in value)
    return [np.array([np.resize(axis, count) for axis in value]) for value in sizes]
