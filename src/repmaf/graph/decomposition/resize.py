"""Resize as products with constant interpolation matrices.

Every mode of Resize is linear and separable, so resizing an identity matrix along one axis gives
the matrix for that axis.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import (
    DYNAMIC,
    get_sizes,
    merge_around_axis,
    require_static_sizes,
)
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_constant_input, get_input


def get_coordinate_mode(node: ir.Node) -> str:
    """Return the `coordinate_transformation_mode` of the Resize `node`."""
    return node.attributes.get_string("coordinate_transformation_mode", "half_pixel")


def get_scales(node: ir.Node) -> list[float] | None:
    """Return the scale of every axis of the Resize `node`, or None if it takes sizes instead."""
    scales = get_constant_input(node, 2)
    if scales is None or not scales.size:
        return None
    result = np.ones(len(get_sizes(node.inputs[0])))
    result[list(node.attributes.get_ints("axes", range(len(result))))] = scales
    return list(result.tolist())


def is_standard_resize(node: ir.Node) -> bool:
    """Return whether the Resize `node` equals a runtime's 2D resize to its output size.

    Those are nearest-neighbor with floored coordinates, and bilinear or bicubic (a = -0.75) with
    aligned corners or half-pixel centers. All derive the scale from the sizes.
    """
    sizes, new_sizes = get_sizes(node.inputs[0]), get_sizes(node.outputs[0])
    if len(sizes) != 4 or sizes[:2] != new_sizes[:2]:
        return False
    attributes, coordinates = get_attributes(node), get_coordinate_mode(node)
    has_exact_scales = all(
        scale.is_integer() if size == DYNAMIC else size * scale == new_size
        for size, scale, new_size in zip(sizes, get_scales(node) or (), new_sizes, strict=False)
    )
    if attributes.get("mode", "nearest") == "nearest":
        is_floored = (coordinates, attributes.get("nearest_mode")) == ("asymmetric", "floor")
        return is_floored and has_exact_scales
    if attributes.get("antialias") or attributes.get("exclude_outside"):
        return False
    if attributes["mode"] == "cubic" and attributes.get("cubic_coeff_a", -0.75) != -0.75:
        return False
    if coordinates == "pytorch_half_pixel" and 1 not in new_sizes[2:]:
        coordinates = "half_pixel"
    return coordinates == "align_corners" or (coordinates == "half_pixel" and has_exact_scales)


@define_rule("Resize")
def decompose_resize(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Resize each axis with one MatMul."""
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    if get_coordinate_mode(node) == "tf_crop_and_resize" or policy != "stretch":
        return None
    value, new_sizes, scales = get_input(node, 0), get_sizes(node.outputs[0]), get_scales(node)
    if new_sizes == get_sizes(value) and DYNAMIC not in new_sizes[1:]:
        return value
    for axis, new_size in reversed(list(enumerate(new_sizes))):
        sizes = get_sizes(value)
        scale = scales[axis] if scales else None
        if scale == 1 or (scale is None and new_size == sizes[axis] and axis < 2):
            continue
        require_static_sizes([sizes[axis], new_size])
        matrix = compute_resize_matrix(node, sizes[axis], new_size, scale)
        if np.array_equal(matrix, np.eye(new_size)):
            continue
        if axis == len(sizes) - 1:
            value = graph.add_op("MatMul", value, matrix.T)
        elif axis == len(sizes) - 2:
            value = graph.add_op("MatMul", matrix, value)
        else:
            merged = graph.add_reshape(value, [1, *merge_around_axis(sizes, axis)])
            sizes[axis] = new_size
            value = graph.add_reshape(graph.add_op("MatMul", matrix, merged), sizes)
    return value


def compute_resize_matrix(
    node: ir.Node, size: int, new_size: int, scale: float | None
) -> NDArray[Any]:
    """Return the [new_size, size] matrix of `node`, with ONNX Runtime's rounding of coordinates."""
    import onnxruntime

    # Each channel is one column. It is widened, since a Resize that keeps its shape only copies.
    inputs: dict[str, NDArray[Any]] = {"x": np.eye(size, dtype=np.float32)[None, :, :, None]}
    if scale is None:
        inputs["sizes"] = np.array([1, size, new_size, 2], np.int64)
    else:
        inputs["scales"] = np.array([1, 1, scale, 2], np.float32)
    attributes = {name: value for name, value in get_attributes(node).items() if name != "axes"}
    names = ["x", "", *(name if name in inputs else "" for name in ("scales", "sizes"))]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Resize", names, ["y"], **attributes)],
        "resize",
        [],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 19)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return np.asarray(session.run(None, {})[0][0, :, :, 0].T)
