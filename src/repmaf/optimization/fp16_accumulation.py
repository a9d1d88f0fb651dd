"""A statistical model of convolutions and linear layers that accumulate in FP16, as on Arm CPUs.

An output y = b + sum of K products rounds each partial sum, so its error has variance
ROUNDING_RMS**2 * sum(partial_sum**2). With the partial sums as a random walk from b to y, that is

    ROUNDING_RMS**2 * K * ((b*b + b*y + y*y) / 3 + sum(product**2) / 6)

A convolution that the runtime computes by Winograd F(6, 3) has a multiple of that error.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.attributes import get_attributes
from repmaf.graph.builder import GraphBuilder, redirect_uses, run_cleanup_passes

_ROUNDING_RMS = 2.1e-4  # The relative RMS error of one FP16 rounding.
_PHASE_SCALE = 61.0
# The ratio of the errors with and without F(6, 3), measured on an emulated Cortex-A76.
_WINOGRAD63_GAIN = 3.0
_MAX_WINOGRAD63_CHANNELS = 128  # Above this, the runtime selects the more accurate F(4, 3).


def add_accumulation_error(simulation: ir.Model) -> ir.Model:
    """Return a copy of `simulation`, from `simulate_fp16`, with FP16 accumulation error added."""
    model = simulation.clone()
    builder = GraphBuilder(model.graph, "accumulation/")
    for node in list(model.graph):
        is_rounded = any(
            consumer.attributes.get_int("to") == ir.DataType.FLOAT16
            for consumer in node.outputs[0].consumers()
        )
        weight = matching.get_constant_input(node, 1)
        if node.op_type in ("Conv", "Gemm", "MatMul") and is_rounded and weight is not None:
            _add_layer_error(builder, node, weight)
    return run_cleanup_passes(model)


def _add_layer_error(builder: GraphBuilder, node: ir.Node, weight: NDArray[Any]) -> None:
    source = matching.get_input(node, 0)
    output = node.outputs[0]
    uses = list(output.uses())
    attributes = get_attributes(node)
    bias = matching.get_constant_input(node, 2)
    if bias is None:
        bias = np.zeros((), np.float32)
    if node.op_type == "Conv":
        term_count = weight[0].size
        bias = bias.reshape(-1, *[1] * (weight.ndim - 2))
    else:
        term_count = weight.shape[-1 if attributes.get("transB") else -min(2, weight.ndim)]

    squares = builder.add_op("Mul", source, source)
    products = builder.add_op(node.op_type, squares, np.square(weight) / 6, **attributes)
    # (b*b + b*y + y*y) / 3 = (y + b/2)**2 / 3 + b*b / 4, whose terms can't be negative.
    shifted = builder.add_op("Add", output, np.asarray(bias / 2))
    drift = builder.add_op("Div", builder.add_op("Mul", shifted, shifted), np.array(3.0))
    floor = np.asarray(np.square(bias) / 4 + np.finfo(np.float32).tiny)
    mean_square = builder.add_op("Add", builder.add_op("Add", products, drift), floor)
    is_winograd63 = (
        matching.is_winograd_conv(node) and max(weight.shape[:2]) <= _MAX_WINOGRAD63_CHANNELS
    )
    gain = _WINOGRAD63_GAIN if is_winograd63 else 1
    # The factor of 2 compensates for the sine's RMS of 1 / sqrt(2).
    scale = np.array(gain * _ROUNDING_RMS * math.sqrt(2 * term_count))
    amplitude = builder.add_op("Mul", builder.add_op("Sqrt", mean_square), scale)
    # The error is a hash of the value. Equal inputs, as in a flat region, have equal errors.
    phase = builder.add_op("Mul", builder.add_op("Div", output, amplitude), np.array(_PHASE_SCALE))
    error = builder.add_op("Mul", builder.add_op("Sin", phase), amplitude)
    redirect_uses(uses, builder.add_op("Add", output, error))
