"""Simulation of FP16 arithmetic. CPU runtimes compute FP16 graphs in FP32, which hides overflow."""

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import redirect_uses

_FP32 = ir.DataType.FLOAT
_FP16 = ir.DataType.FLOAT16


def simulate_fp16(model: ir.Model) -> ir.Model:
    """Return an FP32 model that rounds each FP16 value of `model` as soon as it is computed."""
    simulation = model.clone()
    graph = simulation.graph
    for weight in graph.initializers.values():
        if weight.dtype == _FP16 and weight.const_value is not None:
            weight.const_value = ir.tensor(weight.const_value.numpy().astype(np.float32))
            weight.type = ir.TensorType(_FP32)
    for node in list(graph):
        for value in node.outputs:
            if value.dtype == _FP16:
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", _FP32.value)
                _insert_rounding(graph, node, value)
    return simulation


def _insert_rounding(graph: ir.Graph, producer: ir.Node, value: ir.Value) -> None:
    name = value.name
    uses = list(value.uses())
    value.name = f"{name}/unrounded"
    value.type = ir.TensorType(_FP32)
    rounded = ir.val(f"{name}/rounded", _FP16, value.shape)
    widened = ir.val(name, _FP32, value.shape)
    casts = [
        ir.node("Cast", [value], {"to": _FP16.value}, outputs=[rounded]),
        ir.node("Cast", [rounded], {"to": _FP32.value}, outputs=[widened]),
    ]
    graph.insert_after(producer, casts)
    redirect_uses(uses, widened)
