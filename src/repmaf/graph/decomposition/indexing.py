"""Gathers and scatters as slices, as a Gather along one axis, or as nearest-neighbor sampling."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    get_axis,
    get_permutation,
    get_sizes,
    merge_around_axis,
    require_constant,
    require_static_sizes,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_MAX_RUN_COUNT = 16
_MAX_SAMPLED_SIZE = 2**20  # Along a longer axis, an FP32 coordinate may select its neighbor.


@define_rule("Gather")
def slice_constant_gather(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Concatenate a slice for each run of consecutive indices, if there are few runs."""
    value, axis, indices = get_input(node, 0), get_axis(node), require_constant(node, 1)
    runs = _find_runs(indices.ravel() % require_static_sizes([get_sizes(value)[axis]])[0])
    if len(runs) > _MAX_RUN_COUNT:
        return None
    result = graph.add_concat([graph.add_slice(value, axis, *run) for run in runs], axis)
    return result if indices.ndim == 1 else graph.add_reshape(result, get_sizes(node.outputs[0]))


@define_rule("ScatterND")
def decompose_constant_scatter(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Compute an assignment at constant indices by concatenating the kept and the new slices."""
    if node.attributes.get_string("reduction", "none") != "none":
        return None
    value, indices, updates = get_input(node, 0), require_constant(node, 1), get_input(node, 2)
    sizes, depth = get_sizes(value), indices.shape[-1]
    positions = _flatten_indices(indices, require_static_sizes(sizes[:depth])).ravel()
    size = math.prod(sizes[:depth])
    sources = np.arange(size)
    sources[positions] = size + np.arange(len(positions))
    # PyTorch transposes the assigned axis to the front. Its source layout needs no transposes.
    permutation = list(range(len(sizes) - depth + 1))
    if indices.shape[1:] == (1,):
        permutation = _split_transpose(updates)[1]
    else:
        value = graph.add_reshape(value, [size, *sizes[depth:]])
        updates = graph.add_reshape(updates, [len(positions), *sizes[depth:]])
    axis, inverse = permutation[0], np.argsort(permutation).tolist()
    value, updates = graph.add_transpose(value, inverse), graph.add_transpose(updates, inverse)
    runs = _find_runs(sources + (sources >= size))  # The offset ends a run at the boundary.
    if len(runs) > _MAX_RUN_COUNT:
        result = graph.add_op(
            "Gather", graph.add_concat([value, updates], axis), sources, axis=axis
        )
    else:
        parts = [
            graph.add_slice(value, axis, start, stop)
            if start < size
            else graph.add_slice(updates, axis, start - size - 1, stop - size - 1)
            for start, stop in runs
        ]
        result = graph.add_concat(parts, axis)
    result = graph.add_transpose(result, permutation)
    return result if depth == 1 else graph.add_reshape(result, sizes)


@define_rule("ScatterElements")
def decompose_constant_scatter_elements(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Assign whole slices with ScatterND if only the axis varies, or else single values."""
    value, indices, updates = get_input(node, 0), require_constant(node, 1), get_input(node, 2)
    axis, sizes = get_axis(node), get_sizes(value)
    reduction = node.attributes.get_string("reduction", "none")
    rows = np.moveaxis(indices, axis, 0).reshape(indices.shape[axis], -1)
    if (rows == rows[:, :1]).all() and rows.shape[1] == np.prod(np.delete(sizes, axis)):
        permutation = [axis, *range(axis), *range(axis + 1, len(sizes))]
        value, updates = (graph.add_transpose(x, permutation) for x in (value, updates))
        result = graph.add_op("ScatterND", value, rows[:, :1], updates, reduction=reduction)
        return graph.add_transpose(result, np.argsort(permutation).tolist())
    coordinates = np.indices(indices.shape, np.int64)
    coordinates[axis] = indices
    positions = np.moveaxis(coordinates, 0, -1)
    return graph.add_op("ScatterND", value, positions, updates, reduction=reduction)


@define_rule("GatherND")
def separate_constant_gather(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Gather along each indexed axis in turn, if the constant indices are an outer product.

    PyTorch exports adaptive pools and `x[:, :, rows, columns]` in this form.
    """
    components = list(np.moveaxis(require_constant(node, 1), -1, 0))
    rank = components[0].ndim
    varying = [[i for i in range(rank) if np.diff(x, axis=i).any()] for x in components]
    varying[0] = sorted({*range(rank)}.difference(*varying[1:]) | {*varying[0]})
    if node.attributes.get_int("batch_dims") or sum(map(len, varying)) > rank:
        return None
    value, permutation = _split_transpose(get_input(node, 0))
    output_axes: list[int] = []  # The axis of the output for each gathered axis of `value`.
    for index in np.argsort(permutation).tolist():
        if index >= len(components):
            output_axes.append(rank + index - len(components))
            continue
        selection = tuple(slice(None) if i in varying[index] else 0 for i in range(rank))
        value = graph.add_op("Gather", value, components[index][selection], axis=len(output_axes))
        output_axes += varying[index]
    return graph.add_transpose(value, np.argsort(output_axes).tolist())


@define_rule("GatherND")
def decompose_gather_nd(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Merge the indexed axes, and gather along that one axis."""
    if node.attributes.get_int("batch_dims"):
        return None
    value, indices = get_input(node, 0), get_input(node, 1)
    sizes, depth = get_sizes(value), require_static_sizes(get_sizes(indices)[-1:])[0]
    indexed = require_static_sizes(sizes[:depth])
    strides = [math.prod(indexed[axis + 1 :]) for axis in range(depth)]
    offsets = graph.add_op("Mul", graph.add_op("Mod", indices, indexed), strides)
    positions = graph.add_op("ReduceSum", offsets, [-1], keepdims=0)
    merged = graph.add_reshape(value, [math.prod(indexed), *sizes[depth:]])
    return graph.add_op("Gather", merged, positions)


@define_rule("Gather", "GatherElements")
def sample_gather(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Read the float values with a nearest-neighbor GridSample, in which each index is a row."""
    value, indices, axis = get_input(node, 0), get_input(node, 1), get_axis(node)
    if value.dtype != ir.DataType.FLOAT:
        return None
    new_sizes = require_static_sizes(get_sizes(node.outputs[0]))
    if node.op_type == "GatherElements":
        for other_axis, new_size in enumerate(new_sizes):
            value = value if other_axis == axis else graph.add_slice(value, other_axis, 0, new_size)
    outer, size, width = require_static_sizes(merge_around_axis(get_sizes(value), axis))
    count = math.prod(new_sizes) // (outer * width)
    if node.op_type == "Gather":
        channels, height, rows, index_width = outer, size, np.zeros(count), 1
    else:
        channels, height, index_width = 1, outer * size, width
        rows = np.repeat(np.arange(outer) * size, count)
    if max(height, width) > _MAX_SAMPLED_SIZE:
        return None
    origins = np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (rows + 0.5) / height), -1)
    positions = graph.add_op("Cast", indices, to=ir.DataType.FLOAT)
    is_negative = graph.add_op("Clip", graph.add_op("Neg", positions), 0.0, 1.0)
    positions = graph.add_op("Add", positions, graph.add_op("Mul", is_negative, float(size)))
    positions = graph.add_reshape(positions, [1, len(rows), index_width, 1])
    offsets = graph.add_op("Mul", positions, np.reshape([0, 2 / height], (1, 1, 1, 2)))
    grid = graph.add_op("Add", offsets, 2 * origins[None] - 1)
    image = graph.add_reshape(value, [1, channels, height, width])
    return graph.add_reshape(graph.add_op("GridSample", image, grid, mode="nearest"), new_sizes)


def _split_transpose(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """Return the source and the permutation of a transposed `value`, or it and the identity."""
    if (producer := value.producer()) and producer.op_type == "Transpose":
        return get_input(producer, 0), get_permutation(producer)
    return value, list(range(len(get_sizes(value))))


def _find_runs(indices: NDArray[Any]) -> list[tuple[int, int]]:
    """Return the start and the stop of each run of consecutive `indices`."""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]


def _flatten_indices(indices: NDArray[Any], sizes: list[int]) -> NDArray[Any]:
    return np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), sizes, "wrap"))
