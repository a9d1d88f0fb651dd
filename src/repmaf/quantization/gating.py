"""Gated activations, `x * gate(x)`: hard-swish and SiLU, in their plain and equalized forms."""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.decomposition.builder import VIEW_OPERATORS
from repmaf.graph.decomposition.operands import is_constant
from repmaf.quantization.affine import get_bias, get_sole_consumer
from repmaf.quantization.layers import is_weighted_layer

# The input below which each gate is 0. A sigmoid then rounds to 0 in 8 bits.
_GATE_THRESHOLDS = {"Clip": 0.0, "HardSwish": -3.0, "Sigmoid": -6.3}
_GATE_OPERATORS = ("Clip", "HardSigmoid", "Sigmoid", "Softmax")
_FLOOR_MARGIN = 1.02  # The rounding of a zero point may shift a range by half a step.


class GatedActivation(NamedTuple):
    """The node that reads a value for its gate, and the value of each channel that closes it."""

    gate_node: ir.Node  # A HardSwish, a Sigmoid, or the depthwise layer of an equalized gate.
    floor: NDArray[Any]


def match_gated_activation(value: ir.Value) -> GatedActivation | None:
    """Return the gated activation that is the only consumer of `value`, if there is one."""
    consumers = list(value.consumers())
    if value.is_graph_output():
        return None
    if [node.op_type for node in consumers] == ["HardSwish"]:
        return GatedActivation(consumers[0], np.array(_GATE_THRESHOLDS["HardSwish"]))
    if len(consumers) != 2:
        return None
    gate_node, product = sorted(consumers, key=lambda node: node.op_type == "Mul")
    slope, offset = np.array(1.0), np.array(0.0)
    function: ir.Node | None = gate_node
    if is_weighted_layer(gate_node) and matching.get_weight(gate_node)[0].size == 1:
        slope, offset = matching.get_weight(gate_node).ravel(), get_bias(gate_node)
        function = get_sole_consumer(gate_node.outputs[0])
    if product.op_type != "Mul" or function is None or not _is_zero_below_threshold(function):
        return None
    channel_count = value.shape[1] if value.shape and len(value.shape) > 1 else None
    if get_sole_consumer(function.outputs[0]) is not product or slope.min() <= 0:
        return None
    floor = (_GATE_THRESHOLDS[function.op_type] - offset) / slope
    return GatedActivation(gate_node, floor) if floor.size in (1, channel_count) else None


def _is_zero_below_threshold(node: ir.Node) -> bool:
    return node.op_type == "Sigmoid" or (
        node.op_type == "Clip" and matching.get_constant_input(node, 1) == 0
    )


def find_activation_floors(graph: ir.Graph) -> dict[str, NDArray[Any]]:
    """Return, for each gated activation's input, the values to which clipping changes no result."""
    matches = {str(x.name): match_gated_activation(x) for node in graph for x in node.outputs}
    return {
        name: np.minimum(match.floor * _FLOOR_MARGIN, 0).astype(np.float32)
        for name, match in matches.items()
        if match
    }


def is_gate(value: ir.Value) -> bool:
    """Return whether `value` is a constant or a bounded factor, rather than a feature map."""
    while (node := value.producer()) and node.op_type in (*VIEW_OPERATORS, "Slice", "Split"):
        value = matching.get_input(node, 0)
    return is_constant(value) or (node is not None and node.op_type in _GATE_OPERATORS)
