"""An ONNX graph as the FX graph that the graph pass reads. That graph is never executed.

A linear ONNX node becomes its ATen operator, with its constants as arguments. Any other node keeps
only its dependencies.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from repmaf.fusion.diagnosis import ONNX_OPERATOR_KEY
from repmaf.graph.attributes import decode_window_axes, encode_pads, has_default_attributes
from repmaf.graph.dataflow import analyze_dataflow, iterate_inputs
from repmaf.graph.matching import get_constant_input

aten = torch.ops.aten
PADDING_MODES = {"constant": "constant", "edge": "replicate", "reflect": "reflect"}
_ELEMENTWISE_OPERATORS = {
    "Add": aten.add.Tensor,
    "Div": aten.div.Tensor,
    "Mul": aten.mul.Tensor,
    "Neg": aten.neg.default,
    "Sub": aten.sub.Tensor,
}
_DEFAULT_EPSILON = 1e-5

Call = tuple[Any, tuple[Any, ...]]  # A target and its arguments.


def mirror_graph(
    graph: ir.Graph, shapes: Mapping[ir.Value, tuple[int, ...]]
) -> tuple[fx.GraphModule, dict[fx.Node, ir.Value]]:
    """Return the FX form of `graph`, and the ONNX value of each of its nodes.

    `shapes` has the shapes of the activations for one input. A value without one is not fused.
    """
    module = fx.GraphModule(nn.Module(), fx.Graph())
    nodes: dict[ir.Value | None, fx.Node] = {}
    activations = analyze_dataflow(graph).activations

    def register_node(value: ir.Value, node: fx.Node, producer: ir.Node | None) -> None:
        nodes[value] = node
        name = producer.name if producer else value.name
        node.meta["nn_module_stack"] = {name: (name, None)}
        if value in activations:
            node.meta[ONNX_OPERATOR_KEY] = producer.op_type if producer else ""
        if value in shapes and value.dtype == ir.DataType.FLOAT:
            node.meta["val"] = torch.empty(shapes[value], device="meta")

    for value in graph.inputs:
        register_node(value, module.graph.placeholder("input"), None)
    for node in graph:
        operands = tuple(nodes[x] for x in iterate_inputs(node) if x in nodes)
        is_float = node.outputs[0].dtype == ir.DataType.FLOAT and len(node.outputs) == 1
        call = None
        if is_float and operands and len(shapes.get(node.outputs[0], ())) in (2, 4):
            call = _match_linear_call(node, nodes)
        target, arguments = call or (_mark_node_opaque, operands)
        for value in node.outputs:
            if operands:
                register_node(value, module.graph.call_function(target, arguments), node)
            else:
                register_node(value, module.graph.placeholder("source"), node)
    module.graph.output(tuple(nodes[x] for x in graph.outputs if x in nodes))
    return module, {node: value for value, node in nodes.items() if value is not None}


def _mark_node_opaque(*operands: object) -> None:
    """Serve as the target of a node that the graph pass must leave unchanged."""


def _match_linear_call(node: ir.Node, nodes: Mapping[ir.Value | None, fx.Node]) -> Call | None:
    """Return the ATen call that `node` is equivalent to, or None if it has no linear one."""
    operands: list[Any] = [
        nodes.get(value) or _get_constant(node, index) for index, value in enumerate(node.inputs)
    ]
    attributes = node.attributes
    axes = decode_window_axes(node)
    strides = [axis.stride for axis in axes]
    pads = encode_pads(axes)
    has_explicit_pads = has_default_attributes(node, auto_pad="NOTSET")
    match node.op_type, operands:
        case op_type, _ if op_type in _ELEMENTWISE_OPERATORS:
            return _ELEMENTWISE_OPERATORS[op_type], tuple(operands)
        case "Concat", _:
            return aten.cat.default, (operands, attributes.get_int("axis"))
        case "Conv", [source, weight, *biases] if has_explicit_pads:
            geometry = strides, pads, [x.dilation for x in axes], attributes.get_int("group", 1)
            return aten.conv2d.default, (source, weight, next(iter(biases), None), *geometry)
        case "BatchNormalization", _ if not attributes.get_int("training_mode"):
            epsilon = attributes.get_float("epsilon", _DEFAULT_EPSILON)
            return aten.batch_norm.default, (*operands, False, 0.0, epsilon, False)
        case "Gemm", [source, Tensor() as weight, *biases]:
            bias = next(iter(biases), None)
            weight = weight if attributes.get_int("transB") else weight.T
            has_vector_bias = bias is None or getattr(bias, "shape", None) == weight.shape[:1]
            if has_vector_bias and has_default_attributes(node, alpha=1, beta=1, transA=0):
                return aten.linear.default, (source, weight.contiguous(), bias)
        case "AveragePool", [source] if has_explicit_pads and pads[:2] == pads[2:]:
            if has_default_attributes(node, ceil_mode=0):
                window = [axis.kernel_size for axis in axes], strides, pads[:2]
                counts_padding = bool(attributes.get_int("count_include_pad"))
                return aten.avg_pool2d.default, (source, *window, False, counts_padding, None)
        case "Pad", [source, Tensor() as widths, *fills] if len(fills) < 2:
            fill = next(iter(fills), None)
            mode = PADDING_MODES.get(attributes.get_string("mode", "constant"))
            if mode and not isinstance(fill, fx.Node):
                # ATen lists both widths of each axis, starting from the last axis.
                sides = widths.view(2, -1).T.flip(0).flatten().tolist()
                return aten.pad.default, (source, sides, mode, fill is not None and fill.item())
    return None


def _get_constant(node: ir.Node, index: int) -> Tensor | None:
    array = get_constant_input(node, index)
    return None if array is None else torch.from_numpy(np.array(array))
