"""Accessors for the sizes and constants that a rule needs."""

import math
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.matching import get_constant_input

DYNAMIC = -1  # The size of an axis that is not static.


class NotStaticError(ValueError):
    """A size or an operand that must be known at export, but is computed at run time."""


def get_sizes(value: ir.Value | None) -> list[int]:
    """Return the shape of `value`, with `DYNAMIC` for each symbolic size."""
    if value is None or value.shape is None:
        raise NotStaticError("the rank of an operand is unknown")
    return [size if isinstance(size, int) else DYNAMIC for size in value.shape]


def require_static_sizes(sizes: list[int]) -> list[int]:
    """Return `sizes`, or raise NotStaticError if one is `DYNAMIC`."""
    if DYNAMIC in sizes:
        raise NotStaticError("it needs a size that is not fixed")
    return sizes


def multiply_sizes(sizes: Iterable[int]) -> int:
    """Return the product of `sizes`, or `DYNAMIC` if one is."""
    sizes = list(sizes)
    return DYNAMIC if DYNAMIC in sizes else math.prod(sizes)


def merge_around_axis(sizes: list[int], axis: int) -> list[int]:
    """Return the product of `sizes` before `axis`, its size, and the product after it."""
    return [multiply_sizes(sizes[:axis]), sizes[axis], multiply_sizes(sizes[axis + 1 :])]


def is_constant(value: ir.Value) -> bool:
    """Return whether `value` is an initializer or the output of a Constant."""
    return ir.convenience.get_const_tensor(value) is not None


def get_optional_constant(node: ir.Node, index: int) -> NDArray[Any] | None:
    """Return input `index` of `node`, or None if it is omitted. It must be constant."""
    if index >= len(node.inputs) or node.inputs[index] is None:
        return None
    return require_constant(node, index)


def require_constant(node: ir.Node, index: int) -> NDArray[Any]:
    """Return input `index` of `node`, or raise NotStaticError if it is not constant."""
    if (array := get_constant_input(node, index)) is None:
        raise NotStaticError(f"its input {index} is computed at run time, and must be constant")
    return array


def get_axis(node: ir.Node, default: int = 0) -> int:
    """Return the `axis` attribute of `node`, as a non-negative axis of its first input."""
    return node.attributes.get_int("axis", default) % len(get_sizes(node.inputs[0]))


def get_permutation(node: ir.Node) -> list[int]:
    """Return the permutation of the Transpose `node`."""
    return list(node.attributes.get_ints("perm") or range(len(get_sizes(node.inputs[0])))[::-1])


def get_reduced_axes(node: ir.Node) -> list[int]:
    """Return the sorted, non-negative axes of the reduction `node`."""
    rank = len(get_sizes(node.inputs[0]))
    axes = get_optional_constant(node, 1)
    if axes is None or not axes.size:
        return [] if node.attributes.get_int("noop_with_empty_axes") else list(range(rank))
    return sorted((axes.ravel() % rank).tolist())


def get_slices(node: ir.Node) -> dict[int, slice]:
    """Return the bounds of the Slice `node`, by non-negative axis."""
    rank = len(get_sizes(node.inputs[0]))
    starts, stops = (require_constant(node, index).tolist() for index in (1, 2))
    axes, steps = (get_optional_constant(node, index) for index in (3, 4))
    slices = map(slice, starts, stops, [1] * len(starts) if steps is None else steps.tolist())
    indices = range(len(starts)) if axes is None else (axes % rank).tolist()
    return dict(zip(indices, slices, strict=True))


def get_pads(node: ir.Node) -> list[tuple[int, int]]:
    """Return the leading and trailing padding of each axis of the Pad `node`."""
    pads = [(0, 0)] * len(get_sizes(node.inputs[0]))
    pairs = require_constant(node, 1).reshape(2, -1).T.tolist()
    axes = get_optional_constant(node, 3)
    for axis, (begin, end) in zip(range(len(pads)) if axes is None else axes, pairs, strict=True):
        pads[axis] = begin, end
    return pads
