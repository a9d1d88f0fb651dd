"""LiteRT's built-in operators that litert-torch doesn't always produce, such as NMS and GELU.

A rule marks the nodes, and their translation calls a PyTorch operator that only converts.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_axis, get_sizes, require_constant
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input


@define_rule("DepthToSpace")
def fuse_channel_order(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Reorder the filters of the Conv before a pixel shuffle, to the order of DEPTH_TO_SPACE."""
    x, block = get_input(node, 0), node.attributes.get_int("blocksize", 1)
    conv = x.producer()
    if not (conv and conv.op_type == "Conv" and conv.attributes.get_int("group", 1) == 1):
        return None
    if len(x.uses()) > 1 or x.is_graph_output():
        return None
    order = np.arange(get_sizes(x)[1]).reshape(-1, block * block).T.ravel()
    parameters = (require_constant(conv, index)[order] for index in range(1, len(conv.inputs)))
    reordered = graph.add_op("Conv", conv.inputs[0], *parameters, **get_attributes(conv))
    return graph.add_op("ChannelsLastDepthToSpace", reordered, blocksize=block)


def _apply_nms_mask(call: Call) -> Any:
    boxes, scores = call.get_operands(2)
    max_boxes, iou_threshold = (require_constant(call.node, index).item() for index in (2, 3))
    box_count = boxes.shape[1]
    indices, count = _define_builtin("non_max_suppression_v4")(
        boxes[0],
        scores.flatten(),
        torch.tensor(max_boxes, dtype=torch.int32),
        torch.tensor(iou_threshold),
        torch.tensor(torch.finfo(torch.float32).min),
        max_boxes,
    )
    # The indices beyond `count` are 0, and SCATTER_ND adds their updates.
    updates = (torch.arange(max_boxes, dtype=torch.int32) < count).float()
    shape = torch.tensor([box_count], dtype=torch.int32)
    return _define_builtin("scatter_nd")(indices[:, None], updates, shape, box_count)[None]


def _apply_depth_to_space(call: Call) -> Any:
    x = call.operands[0].permute(0, 2, 3, 1).contiguous()
    return _define_builtin("depth_to_space")(x, call.attributes["blocksize"]).permute(0, 3, 1, 2)


def _apply_gelu(call: Call) -> Any:
    """Apply GELU in its producer's layout. litert-torch 0.10 fails on PyTorch's with JAX 0.12."""
    x, producer = call.operands[0], get_input(call.node, 0).producer()
    is_approximate = int(call.attributes.get("approximate") == "tanh")
    if x.ndim != 4 or (producer and producer.op_type in ("LayerNormalization", "Linear")):
        return _define_builtin("gelu")(x, is_approximate)
    channels_last = x.permute(0, 2, 3, 1).contiguous()
    return _define_builtin("gelu")(channels_last, is_approximate).permute(0, 3, 1, 2)


def _apply_top_k(call: Call) -> tuple[Tensor, Tensor]:
    """Apply TOPK_V2, which takes the largest values along the last axis, and can sort them all."""
    count, axis = require_constant(call.node, 1).item(), get_axis(call.node, -1)
    x, is_largest = call.operands[0].movedim(axis, -1), call.attributes.get("largest", 1)
    limit = torch.tensor(count, dtype=torch.int32)
    values, indices = _define_builtin("topk_v2")(x if is_largest else -x, limit, count)
    return (values if is_largest else -values).movedim(-1, axis), indices.movedim(-1, axis).long()


def _infer_top_k_outputs(x: Tensor, limit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(*x.shape[:-1], count), limit.new_empty(*x.shape[:-1], count)


def _infer_shuffled_output(x: Tensor, block: int) -> Tensor:
    batch_size, height, width, channels = x.shape
    return x.new_empty(batch_size, height * block, width * block, channels // block**2)


# Each operator's schema, the function that returns empty outputs, and its options. The last
# argument is an integer, which is not an input in LiteRT.
_BUILTINS: dict[str, tuple[str, Callable[..., Any], str]] = {
    "depth_to_space": (
        "(Tensor x, int block) -> Tensor",
        _infer_shuffled_output,
        "block_size = {} : i32",
    ),
    "gelu": (
        "(Tensor x, int approximate) -> Tensor",
        lambda x, approximate: x.new_empty(x.shape),
        "approximate = {} : i1",
    ),
    "non_max_suppression_v4": (
        "(Tensor boxes, Tensor scores, Tensor limit, Tensor iou, Tensor score, int size)"
        " -> (Tensor, Tensor)",
        lambda boxes, scores, limit, iou, score, size: (limit.new_empty(size), limit.new_empty(())),
        "",
    ),
    "scatter_nd": (
        "(Tensor indices, Tensor updates, Tensor shape, int size) -> Tensor",
        lambda indices, updates, shape, size: updates.new_empty(size),
        "",
    ),
    "topk_v2": ("(Tensor x, Tensor limit, int k) -> (Tensor, Tensor)", _infer_top_k_outputs, ""),
}


@cache
def _define_builtin(name: str) -> Any:
    """Return a PyTorch operator that litert-torch converts to LiteRT's operator `name`."""
    from litert_converter.mlir.dialects import stablehlo
    from litert_converter.mlir.ir import StringAttr
    from litert_torch.backend import lowerings

    schema, infer_outputs, options = _BUILTINS[name]
    torch.library.define(f"repmaf_litert::{name}", schema)
    torch.library.register_fake(f"repmaf_litert::{name}", infer_outputs)
    operator = getattr(torch.ops.repmaf_litert, name).default

    def lower_call(context: Any, *arguments: Any) -> Any:
        # The converter reads a custom call named "tfl.NAME" as that built-in operator.
        *inputs, integer = arguments
        types = lowerings.utils.node_meta_to_ir_types(context.node)
        config = StringAttr.get(f"{{{options.format(integer)}}}")
        return stablehlo.custom_call(types, inputs, f"tfl.{name}", backend_config=config)

    lowerings.lower(operator)(lower_call)
    return operator


TRANSLATIONS: dict[str, Translation] = {
    "ChannelsLastDepthToSpace": _apply_depth_to_space,
    "Gelu": _apply_gelu,
    "NmsMask": _apply_nms_mask,
    "TopK": _apply_top_k,
}
