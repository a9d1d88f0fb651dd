"""Q/DQ nodes as the PyTorch operators from which LiteRT's converter makes an INT8 model."""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.ao.quantization.fx._decomposed  # Registers torch.ops.quantized_decomposed.
from numpy.typing import NDArray
from torch import Tensor

from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.graph.builder import copy_type_and_shape
from repmaf.graph.decomposition.operands import require_constant

# Adding this stops LiteRT's converter from propagating a scale. Adding 0 would be optimized away.
SCALE_BARRIER = 1e-20


def needs_scale_barrier(value: ir.Value | None, consumer: ir.Node) -> bool:
    """Return whether `value` is a part of a split or a concatenation that has its own scale.

    LiteRT's converter would assign the range of one part to all parts, which clips the others.
    """
    producer_type = _get_producer_type(value)
    if consumer.op_type == "Concat" and producer_type == "DequantizeLinear":
        return not any(node.op_type == "QuantizeLinear" for node in consumer.successors())
    if consumer.op_type == "QuantizeLinear" and producer_type in ("Slice", "Split"):
        return _get_producer_type(consumer.predecessors()[0].inputs[0]) != "DequantizeLinear"
    return False


def duplicate_dequantizations(graph: ir.Graph) -> None:
    """Give each consumer its own DequantizeLinear, in place.

    LiteRT's converter changes the layout of a shared one for all of its consumers.
    """
    for node in [node for node in graph if node.op_type == "DequantizeLinear"]:
        output = node.outputs[0]
        if node.inputs[0] and node.inputs[0].is_initializer():
            continue
        for consumer, index in list(output.uses())[1:]:
            copy = ir.Value(name=f"{output.name}/{len(output.uses())}")
            copy_type_and_shape(output, copy)
            node.append(ir.node(node.op_type, node.inputs, node.attributes, outputs=[copy]))
            consumer.replace_input_with(index, copy)


def dequantize_constant(node: ir.Node) -> NDArray[Any]:
    """Return the output of a DequantizeLinear `node` with one scale, or with scales on axis 0."""
    quantized, scales, zero_points = (require_constant(node, index) for index in range(3))
    return np.asarray(((quantized.T.astype(np.float64) - zero_points) * scales).T)


def fake_quantize_weight(weight: Tensor, scales: Tensor, zero_points: Tensor) -> Tensor:
    """Quantize `weight` to int8 per output channel, and dequantize it.

    A bias is returned unchanged, since the converter quantizes it with the same parameters.
    """
    if weight.ndim == 1:
        return weight
    parameters = scales, zero_points, 0, -127, 127, torch.int8
    operators = torch.ops.quantized_decomposed
    quantized = operators.quantize_per_channel(weight, *parameters)
    dequantized: Tensor = operators.dequantize_per_channel(quantized, *parameters)
    return dequantized


def _get_producer_type(value: ir.Value | None) -> str | None:
    producer = None if value is None else value.producer()
    return None if producer is None else producer.op_type


def apply_qdq_pair(call: Call) -> Any:
    """Apply a uint8 Q/DQ pair as int8 with the same scale, at its DequantizeLinear node."""
    scale, zero_point = (require_constant(call.node, index) for index in (1, 2))
    parameters = float(scale), int(zero_point) - 128, -128, 127, torch.int8
    operators = torch.ops.quantized_decomposed
    quantized = operators.quantize_per_tensor(call.operands[0], *parameters)
    return operators.dequantize_per_tensor(quantized, *parameters)


TRANSLATIONS: dict[str, Translation] = {
    "DequantizeLinear": apply_qdq_pair,
    "QuantizeLinear": lambda call: call.operands[0],
}
