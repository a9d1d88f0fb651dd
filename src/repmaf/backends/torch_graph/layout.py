"""The PyTorch call for each ONNX operator that only moves values."""

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.graph import matching
from repmaf.graph.decomposition import operands
from repmaf.graph.decomposition.operands import DYNAMIC, get_axis, get_sizes, require_static_sizes

_PAD_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}
_OPEN_END = 2**31 - 1  # A slice that stops here or beyond has no end.
_SCATTER_REDUCTIONS = ("none", "add")


def _apply_reshape(call: Call) -> Any:
    sizes = get_sizes(call.node.outputs[0])
    if sizes.count(DYNAMIC) > 1:
        found = [call.find_output_size(axis) for axis in range(len(sizes))]
        if sum(size is None for size in found) > 1:
            raise ValueError("two of its sizes are computed from the input size")
        sizes = [DYNAMIC if size is None else size for size in found]
    return call.operands[0].reshape(sizes)


def _apply_transpose(call: Call) -> Any:
    permutation = operands.get_permutation(call.node)
    moved = [axis for axis, source in enumerate(permutation) if axis != source]
    x = call.operands[0]  # pnnx recognizes a channel shuffle only as a swap of two axes.
    return x.transpose(*moved) if len(moved) == 2 else x.permute(permutation)


def _apply_expand(call: Call) -> Any:
    rank = len(get_sizes(call.node.outputs[0]))
    return call.operands[0].expand([call.get_output_size(axis) for axis in range(rank)])


def _apply_split(call: Call) -> Any:
    axis = get_axis(call.node)
    sizes = require_static_sizes([get_sizes(output)[axis] for output in call.node.outputs])
    return call.operands[0].split(sizes, axis)


def _starts_at_origin(node: ir.Node) -> bool:
    steps = operands.get_optional_constant(node, 4)
    return not operands.require_constant(node, 1).any() and (steps is None or all(steps == 1))


def _apply_slice(call: Call) -> Any:
    node, x = call.node, call.operands[0]
    sizes = get_sizes(node.inputs[0])
    if matching.get_constant_input(node, 2) is None and _starts_at_origin(node):
        axes = (operands.require_constant(node, 3) % len(sizes)).tolist()
        slices = {axis: slice(0, call.get_output_size(axis), 1) for axis in axes}
    else:
        slices = operands.get_slices(node)
    for axis, bounds in slices.items():
        start, stop, step = bounds.start, bounds.stop, bounds.step
        if step < 0:  # Index i of the input is index -1 - i of its reverse.
            x, start, stop, step = x.flip(axis), -1 - start, -1 - stop, -step
        if sizes[axis] != DYNAMIC:
            start, stop, _ = slice(start, stop).indices(sizes[axis])
        elif isinstance(stop, int) and stop >= _OPEN_END:
            stop = None
        x = x[(*[slice(None)] * axis, slice(start, stop, step))]
    return x


def _apply_pad(call: Call) -> Tensor:
    mode, pairs = call.attributes.get("mode", "constant"), operands.get_pads(call.node)
    if mode not in _PAD_MODES:
        raise ValueError(f"its mode {mode!r} needs a fixed size")
    # PyTorch lists (begin, end) pairs from the last axis. At least the last two are listed.
    while len(pairs) > 2 and not any(pairs[0]):
        del pairs[0]
    fill = operands.get_optional_constant(call.node, 2) if mode == "constant" else None
    pads = [pad for pair in reversed(pairs) for pad in pair]
    value = None if fill is None else fill.item()
    return functional.pad(call.operands[0], pads, _PAD_MODES[mode], value)


def _wrap_indices(call: Call, axis: int) -> Any:
    """Return the second operand with each negative index counted from the end of `axis`."""
    indices, constant = call.operands[1], matching.get_constant_input(call.node, 1)
    if constant is not None and constant.min() >= 0:
        return indices
    return torch.where(indices < 0, indices + get_sizes(call.node.inputs[0])[axis], indices)


def _apply_gather(call: Call) -> Any:
    x, axis = call.operands[0], get_axis(call.node)
    constant = matching.get_constant_input(call.node, 1)
    if constant is not None and not constant.ndim:
        return x.select(axis, int(constant))
    selected = x.index_select(axis, _wrap_indices(call, axis).flatten())
    return selected.reshape(get_sizes(call.node.outputs[0]))


def _apply_gather_elements(call: Call) -> Any:
    axis = get_axis(call.node)
    return call.operands[0].gather(axis, _wrap_indices(call, axis).long())


def _apply_scatter(call: Call) -> Any:
    x, indices, updates = call.operands
    if (reduction := call.attributes.get("reduction", "none")) not in _SCATTER_REDUCTIONS:
        raise ValueError(f"its reduction is {reduction!r}")
    if call.node.op_type == "ScatterND":
        return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")
    axis = get_axis(call.node)
    function = torch.scatter_add if reduction == "add" else torch.scatter
    return function(x, axis, _wrap_indices(call, axis).long(), updates)


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), _apply_reshape),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _apply_scatter),
    "Concat": lambda call: torch.cat(call.operands, call.attributes["axis"]),
    "DepthToSpace": lambda call: functional.pixel_shuffle(
        call.operands[0], call.attributes["blocksize"]
    ),
    "Expand": _apply_expand,
    "Gather": _apply_gather,
    "GatherElements": _apply_gather_elements,
    "Pad": _apply_pad,
    "PixelUnshuffle": lambda call: functional.pixel_unshuffle(
        call.operands[0], call.attributes["blocksize"]
    ),
    "Slice": _apply_slice,
    "Split": _apply_split,
    "Tile": lambda call: call.operands[0].repeat(operands.require_constant(call.node, 1).tolist()),
    "Transpose": _apply_transpose,
}
