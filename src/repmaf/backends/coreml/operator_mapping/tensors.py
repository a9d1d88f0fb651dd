"""Operators that create, reshape, slice or join tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from coremltools.converters.mil import Builder

from repmaf.backends.coreml.operator_mapping.base import (
    INT32_MAX,
    Converter,
    build_vector,
    get_element,
    is_array,
    make_scalar,
    narrow_array,
    require_form,
)
from repmaf.graph.decomposition.operands import (
    DYNAMIC,
    get_axis,
    get_optional_constant,
    get_pads,
    get_permutation,
    get_sizes,
)
from repmaf.graph.matching import get_constant_input, get_input

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}


def _convert_view(node: ir.Node, x: Any, operand: Any = None) -> Any:
    """Reshape `x`. `operand` is the shape of a Reshape, or the axes of a Squeeze or Unsqueeze."""
    sizes = get_sizes(node.outputs[0])
    if not sizes:
        return Builder.squeeze(x=x) if x.shape else x
    if not x.shape:
        return Builder.expand_dims(x=x, axes=list(range(len(sizes))))
    if sizes.count(DYNAMIC) <= 1:
        return Builder.reshape(x=x, shape=sizes)
    if node.op_type in ("Squeeze", "Unsqueeze"):
        function = Builder.squeeze if node.op_type == "Squeeze" else Builder.expand_dims
        return function(x=x, axes=operand)
    if node.op_type == "Flatten":
        bounds = {"begin": [0], "end": [node.attributes.get_int("axis", 1)]}
        leading_sizes = Builder.slice_by_index(x=Builder.shape(x=x), **bounds)
        row_count = Builder.reduce_prod(x=leading_sizes, keep_dims=True)
        return Builder.reshape(x=x, shape=build_vector([row_count, DYNAMIC]))
    source_symbols = list(get_input(node, 0).shape or ())
    elements: list[Any] = list(sizes)
    for axis, symbol in enumerate(node.outputs[0].shape or ()):
        if isinstance(symbol, int):
            continue
        if symbol.value is not None and symbol in source_symbols:
            elements[axis] = get_element(Builder.shape(x=x), source_symbols.index(symbol))
        elif not is_array(operand):
            elements[axis] = get_element(operand, axis)
    return Builder.reshape(x=x, shape=build_vector(elements))


def _convert_expand(node: ir.Node, x: Any, shape: Any) -> Any:
    sizes, new_sizes = get_sizes(node.inputs[0]), get_sizes(node.outputs[0])
    if added_count := len(new_sizes) - len(sizes):
        x = Builder.expand_dims(x=x, axes=list(range(added_count)))
    repeats: list[Any] = [1] * len(new_sizes)
    for axis in range(-len(new_sizes), 0):
        if -axis > len(sizes) or sizes[axis] == 1:
            is_static = new_sizes[axis] != DYNAMIC
            repeats[axis] = new_sizes[axis] if is_static else get_element(shape, axis)
    return Builder.tile(x=x, reps=build_vector(repeats))


def _convert_shape(node: ir.Node, x: Any) -> Any:
    bounds = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    start, stop, _ = bounds.indices(len(x.shape))
    return Builder.slice_by_index(x=Builder.shape(x=x), begin=[start], end=[stop])


def _convert_constant_of_shape(node: ir.Node, shape: Any) -> Any:
    tensor = node.attributes.get_tensor("value")
    value = np.float32(0) if tensor is None else narrow_array(tensor.numpy()).ravel()[0]
    sizes = enumerate(get_sizes(node.outputs[0]))
    elements = [get_element(shape, axis) if size == DYNAMIC else size for axis, size in sizes]
    return Builder.fill(shape=build_vector(elements), value=value)


def slice_axes(node: ir.Node, x: Any, slices: Mapping[int, slice], **options: Any) -> Any:
    """Apply `slices` to `x`, the first input of `node`. A bound may be a vector of length 1."""
    sizes = get_sizes(node.inputs[0])
    bounds = [slices.get(axis, slice(0, INT32_MAX, 1)) for axis in range(len(x.shape))]
    begins, ends = [axis.start for axis in bounds], [axis.stop for axis in bounds]
    end_mask = [isinstance(end, int) and end == INT32_MAX for end in ends]
    for axis, size in enumerate(sizes):
        if isinstance(begins[axis], int) and isinstance(ends[axis], int) and size != DYNAMIC:
            begins[axis], ends[axis], _ = bounds[axis].indices(size)
    return Builder.slice_by_index(
        x=x,
        begin=build_vector(begins),
        end=build_vector([0 if mask else end for end, mask in zip(ends, end_mask, strict=True)]),
        stride=[axis.step for axis in bounds],
        # With a computed bound, coremltools infers static sizes only for fully masked axes.
        begin_mask=[isinstance(begin, int) and begin == 0 for begin in begins],
        end_mask=end_mask,
        **options,
    )


def _convert_slice(node: ir.Node, x: Any, starts: Any, stops: Any, *_: Any) -> Any:
    axes, steps = (get_optional_constant(node, index) for index in (3, 4))
    slices = {}
    for index in range(starts.shape[0]):
        axis = int(index if axes is None else axes[index]) % len(x.shape)
        step = 1 if steps is None else int(steps[index])
        bounds = [int(y[index]) if is_array(y) else get_element(y, index) for y in (starts, stops)]
        if step < 0:  # Position i of the reversed axis is -1 - i.
            x = Builder.reverse(x=x, axes=[axis])
            bounds = [_reverse_bound(bound) for bound in bounds]
        slices[axis] = slice(bounds[0], bounds[1], abs(step))
    return slice_axes(node, x, slices)


def _reverse_bound(bound: Any) -> Any:
    if not isinstance(bound, int):
        return Builder.sub(x=-1, y=bound)
    return -bound if abs(bound) == INT32_MAX else -1 - bound


def _convert_split(node: ir.Node, x: Any, split_sizes: Any = None) -> Any:
    axis = get_axis(node)
    sizes = [get_sizes(output)[axis] for output in node.outputs]
    if len(sizes) == 1:
        return x
    if DYNAMIC not in sizes:
        return Builder.split(x=x, split_sizes=sizes, axis=axis)
    if split_sizes is None:
        return Builder.split(x=x, num_splits=len(sizes), axis=axis)
    stops = Builder.cumsum(x=split_sizes)
    bounds = [0, *(get_element(stops, index) for index in range(len(sizes)))]
    return [
        slice_axes(node, x, {axis: slice(bounds[i], bounds[i + 1], 1)}) for i in range(len(sizes))
    ]


def _convert_concat(node: ir.Node, *operands: Any) -> Any:
    axis = get_axis(node)
    # Core ML has no empty tensors.
    parts = [x for x, value in zip(operands, node.inputs, strict=True) if all(get_sizes(value))]
    if node.outputs[0].dtype != ir.DataType.INT8:
        return parts[0] if len(parts) == 1 else Builder.concat(values=parts, axis=axis)
    # MIL's concat rejects int8, so the parts are joined in float with their shared scale.
    quantizer = node
    while quantizer.op_type != "QuantizeLinear":
        quantizer = quantizer.predecessors()[0]
    scale = np.asarray(get_constant_input(quantizer, 1))[()]
    floats = [Builder.dequantize(input=part, scale=scale) for part in parts]
    joined = Builder.concat(values=floats, axis=axis)
    return Builder.quantize(input=joined, scale=scale, output_dtype="int8")


def _convert_pad(node: ir.Node, x: Any, *_: Any) -> Any:
    mode, pads = node.attributes.get_string("mode", "constant"), np.array(get_pads(node))
    require_form(mode in _PAD_MODES, f"Core ML has no {mode} padding")
    if crops := {
        axis: slice(max(-begin, 0), end if end < 0 else INT32_MAX, 1)
        for axis, (begin, end) in enumerate(pads.tolist())
        if min(begin, end) < 0
    }:
        x, pads = slice_axes(node, x, crops), pads.clip(min=0)
    fill = get_optional_constant(node, 2)
    return Builder.pad(
        x=x,
        pad=pads[min(np.argmax(pads.any(1)), len(pads) - 2) :].ravel().tolist(),
        mode=_PAD_MODES[mode],
        constant_val=make_scalar(node, 0 if fill is None else fill.item()),
    )


def _convert_block_shuffle(node: ir.Node, x: Any) -> Any:
    size = node.attributes["blocksize"].as_int()
    if node.op_type == "PixelUnshuffle":
        return Builder.pixel_unshuffle(x=x, downscale_factor=np.uint32(size))
    if node.op_type == "SpaceToDepth":
        return Builder.space_to_depth(x=x, block_size=size)
    if node.attributes.get_string("mode", "DCR") == "CRD":
        return Builder.pixel_shuffle(x=x, upscale_factor=size)
    return Builder.depth_to_space(x=x, block_size=size)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth", "PixelUnshuffle"), _convert_block_shuffle),
    **dict.fromkeys(("Dropout", "Identity"), lambda node, x, *_: x),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _convert_view),
    "Concat": _convert_concat,
    "ConstantOfShape": _convert_constant_of_shape,
    "Expand": _convert_expand,
    "Pad": _convert_pad,
    "Range": lambda node, start, end, step: Builder.range_1d(start=start, end=end, step=step),
    "Shape": _convert_shape,
    "Size": lambda node, x: Builder.reduce_prod(x=Builder.shape(x=x)),
    "Slice": _convert_slice,
    "Split": _convert_split,
    "Tile": lambda node, x, repeats: Builder.tile(x=x, reps=repeats),
    "Transpose": lambda node, x: Builder.transpose(x=x, perm=get_permutation(node)),
}
