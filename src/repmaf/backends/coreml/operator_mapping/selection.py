"""Operators that take or return indices: gathers, scatters, sorting and NMS."""

from typing import Any

import numpy as np
import onnx_ir as ir
from coremltools.converters.mil import Builder
from coremltools.converters.mil.mil.block import is_current_opset_version_compatible_with

from repmaf.backends.coreml.artifact import import_coremltools
from repmaf.backends.coreml.operator_mapping.base import (
    INT32_MAX,
    Converter,
    build_vector,
    cast_operand,
    get_element,
    is_array,
    make_scalar,
    narrow_array,
    require_form,
)
from repmaf.backends.coreml.operator_mapping.tensors import slice_axes
from repmaf.graph.decomposition.operands import DYNAMIC, get_axis, get_sizes, require_constant


def _convert_gather(node: ir.Node, x: Any, indices: Any) -> Any:
    axis = get_axis(node)
    if is_array(x) or not is_array(indices) or indices.ndim:
        return Builder.gather(x=x, indices=indices, axis=axis)
    bounds = slice(int(indices), int(indices) + 1 or INT32_MAX, 1)
    return slice_axes(node, x, {axis: bounds}, squeeze_mask=[i == axis for i in range(x.rank)])


def _convert_gather_elements(node: ir.Node, x: Any, indices: Any) -> Any:
    axis = get_axis(node)
    # In ONNX, the indices may be shorter than the input along the other axes.
    pairs = enumerate(zip(get_sizes(node.inputs[0]), get_sizes(node.inputs[1]), strict=True))
    crops = {
        other_axis: slice(0, count, 1)
        for other_axis, (size, count) in pairs
        if other_axis != axis and count not in (size, DYNAMIC)
    }
    source = slice_axes(node, x, crops) if crops else x
    return Builder.gather_along_axis(x=source, indices=indices, axis=axis)


def _convert_gather_nd(node: ir.Node, x: Any, indices: Any) -> Any:
    batch_dims = node.attributes.get_int("batch_dims", 0)
    return Builder.gather_nd(x=x, indices=indices, batch_dims=batch_dims)


def _convert_scatter(node: ir.Node, data: Any, indices: Any, updates: Any) -> Any:
    reduction = node.attributes.get_string("reduction", "none")
    mode = "update" if reduction == "none" else reduction
    if node.op_type == "ScatterND":
        return Builder.scatter_nd(data=data, indices=indices, updates=updates, mode=mode)
    axis = get_axis(node)
    return Builder.scatter_along_axis(
        data=data, indices=indices, updates=updates, axis=axis, mode=mode
    )


def _convert_index_reduction(node: ir.Node, x: Any) -> Any:
    require_form(not node.attributes.get_int("select_last_index"), "it selects the last index")
    function = Builder.reduce_argmax if node.op_type == "ArgMax" else Builder.reduce_argmin
    keep_dims = bool(node.attributes.get_int("keepdims", 1))
    return function(x=x, axis=get_axis(node), keep_dims=keep_dims)


def _convert_top_k(node: ir.Node, x: Any, _: Any) -> Any:
    ascending = not node.attributes.get_int("largest", 1)
    count = require_constant(node, 1).item()
    return Builder.topk(x=x, k=count, axis=get_axis(node, -1), ascending=ascending)


def _convert_one_hot(node: ir.Node, indices: Any, *_: Any) -> Any:
    off_value, on_value = narrow_array(require_constant(node, 2))
    return Builder.one_hot(
        indices=indices,
        one_hot_vector_size=int(require_constant(node, 1).item()),
        axis=node.attributes.get_int("axis", -1),
        on_value=on_value,
        off_value=off_value,
    )


def _convert_nms_mask(node: ir.Node, corners: Any, scores: Any, *_: Any) -> Any:
    """Return 1 for each box that NMS keeps, or else 0. `scores` is [batch, 1, boxes]."""
    first, second = Builder.split(x=corners, num_splits=2, axis=2)
    sizes = Builder.sub(x=second, y=first)
    centers = Builder.add(x=first, y=Builder.mul(x=sizes, y=make_scalar(node, 0.5)))
    boxes = Builder.concat(values=[centers, Builder.abs(x=sizes)], axis=2)
    arguments = {
        "max_boxes": require_constant(node, 2).item(),
        "iou_threshold": make_scalar(node, require_constant(node, 3).item()),
    }
    if is_current_opset_version_compatible_with(import_coremltools().target.iOS17):
        arguments |= {"boxes": Builder.transpose(x=boxes, perm=[0, 2, 1]), "scores": scores}
    else:
        arguments |= {"boxes": boxes, "scores": Builder.transpose(x=scores, perm=[0, 2, 1])}
        arguments["score_threshold"] = make_scalar(node, np.finfo(np.float16).min)
    indices = Builder.non_maximum_suppression(**arguments)[2]
    # An unused row has the index -1. It marks the best box again, which is always kept.
    best = Builder.slice_by_index(x=indices, begin=[0, 0], end=[0, 1], end_mask=[True, False])
    indices = Builder.select(cond=Builder.less(x=indices, y=0), a=best, b=indices)
    box_count = get_element(Builder.shape(x=scores), 2)
    shape = build_vector([get_element(Builder.shape(x=indices), 0), box_count])
    zeros = Builder.fill(shape=shape, value=make_scalar(node, 0))
    ones = Builder.fill_like(ref_tensor=indices, value=make_scalar(node, 1))
    mask = Builder.scatter_along_axis(
        data=zeros, indices=indices, updates=ones, axis=1, mode="update"
    )
    return cast_operand(mask, node.outputs[0].dtype)


CONVERTERS: dict[str, Converter] = {
    "ArgMax": _convert_index_reduction,
    "ArgMin": _convert_index_reduction,
    "Gather": _convert_gather,
    "GatherElements": _convert_gather_elements,
    "GatherND": _convert_gather_nd,
    "NmsMask": _convert_nms_mask,
    "OneHot": _convert_one_hot,
    "ScatterElements": _convert_scatter,
    "ScatterND": _convert_scatter,
    "TopK": _convert_top_k,
}
