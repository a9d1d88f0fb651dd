"""Operators that take or return indices: gathers, scatters, sorting and NMS."""

from typing import Any

import numpy as np

from repmaf.backends.coreml.interpreter_operators.base import Array, Operator, require_support

_SCATTER_FUNCTIONS = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def _validate_indices(indices: Array, validate_indices: bool | None) -> None:
    """Reject negative `indices` in the operators of iOS 17, which have `validate_indices`."""
    require_support(validate_indices is None or np.all(indices >= 0), "a negative index")


def _run_gather(
    x: Array, indices: Array, axis: int, batch_dims: int, validate_indices: bool | None = None
) -> Array:
    require_support(not batch_dims, "batch_dims")
    _validate_indices(indices, validate_indices)
    return np.asarray(np.take(x, indices, axis))


def _run_gather_along_axis(
    x: Array, indices: Array, axis: int, validate_indices: bool | None = None
) -> Array:
    _validate_indices(indices, validate_indices)
    other_shapes = {tuple(np.delete(array.shape, axis)) for array in (x, indices)}
    require_support(len(other_shapes) == 1, "broadcasting")
    return np.take_along_axis(x, indices, axis)


def _run_gather_nd(
    x: Array, indices: Array, batch_dims: int, validate_indices: bool | None = None
) -> Array:
    _validate_indices(indices, validate_indices)
    batch_indices = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(x[(*batch_indices, *np.moveaxis(indices, -1, 0))])


def _scatter_values(data: Array, key: tuple[Any, ...], updates: Array, mode: str) -> Array:
    result = np.array(data)
    require_support(result[key].shape == np.shape(updates), "broadcasting")
    if mode == "update":
        result[key] = updates
    else:
        require_support(mode in _SCATTER_FUNCTIONS, f"mode {mode}")
        _SCATTER_FUNCTIONS[mode].at(result, key, updates)
    return result


def _run_scatter(
    data: Array,
    indices: Array,
    updates: Array,
    axis: int,
    mode: str,
    validate_indices: bool | None = None,
) -> Array:
    _validate_indices(indices, validate_indices)
    return _scatter_values(data, (*[slice(None)] * (axis % data.ndim), indices), updates, mode)


def _run_scatter_along_axis(
    data: Array,
    indices: Array,
    updates: Array,
    axis: int,
    mode: str,
    validate_indices: bool | None = None,
) -> Array:
    _validate_indices(indices, validate_indices)
    key: list[Array] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return _scatter_values(data, tuple(key), updates, mode)


def _run_scatter_nd(
    data: Array, indices: Array, updates: Array, mode: str, validate_indices: bool | None = None
) -> Array:
    _validate_indices(indices, validate_indices)
    return _scatter_values(data, tuple(np.moveaxis(indices, -1, 0)), updates, mode)


def _make_index_reduction(function: Operator) -> Operator:
    return lambda x, axis, keep_dims, output_dtype=None: function(x, axis, keepdims=bool(keep_dims))


def _run_argsort(x: Array, axis: int, ascending: bool) -> Array:
    return np.argsort(x if ascending else -x, axis, kind="stable")


def _run_topk(
    x: Array,
    k: int,
    axis: int,
    ascending: bool,
    sort: bool,
    return_indices: bool,
    output_indices_dtype: str | None = None,
) -> tuple[Array, ...]:
    require_support(k <= x.shape[axis], f"k={k} for {x.shape[axis]} values")
    indices = _run_argsort(x, axis, ascending).take(range(k), axis)
    values = np.take_along_axis(x, indices, axis)
    return (values, indices) if return_indices else (values,)


def _run_one_hot(
    indices: Array, one_hot_vector_size: int, axis: int, on_value: Any, off_value: Any
) -> Array:
    is_on = indices[..., None] == np.arange(one_hot_vector_size)
    return np.asarray(np.moveaxis(np.where(is_on, on_value, off_value), -1, axis))


def _select_boxes(boxes: Array, order: Array, iou_threshold: Any, max_boxes: int) -> list[int]:
    """Return the indices of the (x, y, width, height) `boxes` that greedy NMS keeps in `order`."""
    centers, sizes = boxes[:, :2], boxes[:, 2:]
    minima, maxima, areas = centers - sizes / 2, centers + sizes / 2, sizes.prod(1)
    selected: list[int] = []
    while len(order) and len(selected) < max_boxes:
        best, order = order[0], order[1:]
        selected.append(best)
        overlap = np.minimum(maxima[order], maxima[best]) - np.maximum(minima[order], minima[best])
        intersections = overlap.clip(min=0).prod(1)
        ious = intersections / (areas[order] + areas[best] - intersections)
        order = order[~(ious > iou_threshold)]  # Two empty boxes have an IoU of NaN.
    return selected


def _run_non_maximum_suppression(
    boxes: Array,
    scores: Array,
    iou_threshold: Any,
    max_boxes: int,
    per_class_suppression: bool,
    score_threshold: Any = None,
) -> tuple[Array, ...]:
    require_support(not per_class_suppression, "per_class_suppression")
    if score_threshold is None:  # From iOS 17, the boxes are on the last axis.
        *transposed, indices, _ = _run_non_maximum_suppression(
            boxes.mT, scores.mT, iou_threshold, max_boxes, per_class_suppression, -np.inf
        )
        return (*(array.mT for array in transposed), indices)
    indices = np.full((len(boxes), max_boxes), -1)
    for sample, best_scores in enumerate(scores.max(2)):
        order = np.argsort(-best_scores, kind="stable")
        order = order[best_scores[order] >= score_threshold]
        selected = _select_boxes(boxes[sample], order, iou_threshold, max_boxes)
        indices[sample, : len(selected)] = selected
    rows = indices[..., None]
    gathered = (np.where(rows < 0, 0, np.take_along_axis(x, rows, 1)) for x in (boxes, scores))
    return (*gathered, indices, (indices >= 0).sum(1))


OPERATORS: dict[str, Operator] = {
    "argsort": _run_argsort,
    "classify": lambda probabilities, classes: (
        classes[probabilities.argmax()],
        dict(zip(classes, probabilities.ravel(), strict=True)),
    ),
    "gather": _run_gather,
    "gather_along_axis": _run_gather_along_axis,
    "gather_nd": _run_gather_nd,
    "non_maximum_suppression": _run_non_maximum_suppression,
    "non_zero": lambda x: np.argwhere(x),
    "one_hot": _run_one_hot,
    "reduce_argmax": _make_index_reduction(np.argmax),
    "reduce_argmin": _make_index_reduction(np.argmin),
    "scatter": _run_scatter,
    "scatter_along_axis": _run_scatter_along_axis,
    "scatter_nd": _run_scatter_nd,
    "select": lambda cond, a, b: np.where(cond, a, b),
    "topk": _run_topk,
}
