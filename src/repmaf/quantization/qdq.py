"""Insertion of QuantizeLinear and DequantizeLinear (Q/DQ) nodes around the integer operators."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.builder import GraphBuilder, redirect_uses, run_cleanup_passes
from repmaf.graph.decomposition.operands import get_optional_constant, require_constant
from repmaf.quantization.affine import get_sole_consumer
from repmaf.quantization.layers import is_weighted_layer
from repmaf.quantization.parameters import (
    QuantizationParameters,
    compute_scale_and_zero_point,
    get_range,
)
from repmaf.quantization.regions import IntegerRegions

# The metadata of a QuantizeLinear node and of a layer: its key in `QuantizationParameters`.
RANGE_KEY, LAYER_KEY = "repmaf.range", "repmaf.layer"
_LAYOUT_OPERATORS = ("Concat", "Reshape", "Transpose")
_MAX_INT32 = 2**31 - 1


def insert_qdq(
    model: ir.Model,
    regions: IntegerRegions,
    parameters: QuantizationParameters,
    symmetric: bool,
    moves_integers: bool = False,
) -> ir.Model:
    """Convert a float model to Q/DQ form, in place.

    Args:
        model: The float model.
        regions: Its integer operators.
        parameters: The ranges and the weights of `regions`.
        symmetric: Whether activations are int8 with a zero point of 0, and biases are float.
            Otherwise activations are uint8, and biases are int32.
        moves_integers: Whether Concat, Reshape and Transpose read quantized values directly.
            Between DQ and Q, ONNX Runtime runs some of them in float.

    Returns:
        `model`. Its Q/DQ nodes have metadata that `finalize_qdq` removes.
    """
    inserter = _QdqInserter(model.graph, regions, parameters, symmetric)
    for node, indices in regions.input_indices.items():
        if is_weighted_layer(node):
            inserter.quantize_weight_and_bias(node)
        for index in indices:
            value = matching.get_input(node, index)
            if (constant := matching.get_constant_input(node, index)) is not None:
                node.replace_input_with(index, inserter.quantize_constant(constant))
            elif value not in regions.outputs:
                node.replace_input_with(index, inserter.add_qdq_pair(value))
    for node in regions.input_indices:
        for output in filter(regions.outputs.__contains__, node.outputs):
            inserter.quantize_output(output, moves_integers and node.op_type in _LAYOUT_OPERATORS)
    return run_cleanup_passes(model)


def finalize_qdq(model: ir.Model) -> ir.Model:
    """Remove the metadata of `insert_qdq`, and each Clip that saturation makes redundant."""
    for node in model.graph:
        node.metadata_props.clear()
        consumer = get_sole_consumer(node.outputs[0])
        if node.op_type == "Clip" and consumer and _saturates_within_bounds(consumer, node):
            consumer.replace_input_with(0, node.inputs[0])
    return run_cleanup_passes(model)


def get_clip_bounds(node: ir.Node) -> tuple[float, float]:
    """Return the constant minimum and maximum of the Clip `node`, which may be infinite."""
    low, high = (get_optional_constant(node, index) for index in (1, 2))
    return -np.inf if low is None else low.item(), np.inf if high is None else high.item()


def _saturates_within_bounds(quantize: ir.Node, clip: ir.Node) -> bool:
    producer = matching.get_input(clip, 0).producer()
    if quantize.op_type != "QuantizeLinear" or not producer or producer.op_type.endswith("Linear"):
        return False
    if any(x is not None and not x.is_initializer() for x in clip.inputs[1:]):
        return False
    scale, zero_point = (require_constant(quantize, index) for index in (1, 2))
    limits = np.iinfo(zero_point.dtype)
    low, high = np.array(get_clip_bounds(clip)) / scale + zero_point
    return bool(low < limits.min + 0.5 and high > limits.max - 0.5)


def _choose_constant_range(values: NDArray[Any]) -> tuple[float, float]:
    """Return a range for `values` that represents them exactly if they lie on a short grid."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 0)
    step = np.diff(np.unique(np.append(values, 0))).min(initial=high - low)
    if step and (high - low) / step <= 255 and np.allclose(values / step, np.rint(values / step)):
        step /= 255 // round((high - low) / step)
        return low, low + 255 * step
    return low, high


class _QdqInserter:
    """An in-place editor that adds Q/DQ nodes to `graph`."""

    def __init__(
        self,
        graph: ir.Graph,
        regions: IntegerRegions,
        parameters: QuantizationParameters,
        symmetric: bool,
    ) -> None:
        self._graph = graph
        self._builder = GraphBuilder(graph, "q")
        self._layers = parameters.layers
        self._symmetric = symmetric
        values = regions.list_activations()
        self._range_keys = {x: str(regions.find_range_source(x).name) for x in values}
        self._parameters = {
            x: compute_scale_and_zero_point(get_range(regions, parameters.ranges, x), symmetric)
            for x in values
        }
        self._quantized: dict[ir.Value | None, ir.Value] = {}  # Keyed by the DQ node's output.

    def add_qdq_pair(self, value: ir.Value) -> ir.Value:
        """Quantize and dequantize `value`, and return the result."""
        quantized = self._builder.add_op("QuantizeLinear", value, *self._parameters[value])
        node = quantized.producer()
        assert node is not None
        node.metadata_props[RANGE_KEY] = self._range_keys[value]
        return self._dequantize_activation(quantized, value)

    def quantize_output(self, output: ir.Value, reads_integers: bool) -> None:
        """Make the consumers of `output` read it after quantization.

        The dequantized value takes the output's name, so that the parity check of a block reads
        the same value as the next block.
        """
        node = output.producer()
        assert node is not None
        uses = list(output.uses())
        if node.op_type == "Cast":  # The pixels are already quantized.
            dequantized = self._dequantize_activation(matching.get_input(node, 0), output)
        elif reads_integers and self._has_shared_parameters(node):
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, self._quantized.get(value, value))
            dtype = self._parameters[output].zero_point.dtype
            output.type = ir.TensorType(ir.DataType.from_numpy(dtype))
            dequantized = self._dequantize_activation(output, output)
        else:
            dequantized = self.add_qdq_pair(output)
        redirect_uses(uses, dequantized)
        # A runtime fuses a DequantizeLinear only into its sole consumer.
        redirect_uses([x for x in uses if x.node.op_type == "Shape"], self._quantized[dequantized])
        if output.is_graph_output():
            self._graph.outputs[self._graph.outputs.index(output)] = dequantized
        dequantized.name, output.name = output.name, dequantized.name

    def quantize_weight_and_bias(self, node: ir.Node) -> None:
        """Replace the weight and the bias of the layer `node` with their quantized values."""
        key = str(node.outputs[0].name)
        weight, scales, bias = self._layers[key]
        input_scale = self._parameters[matching.get_input(node, 0)].scale
        node.resize_inputs(3)
        node.replace_input_with(1, self._dequantize_channels(weight, scales))
        if self._symmetric:
            node.replace_input_with(2, self._builder.add_constant(bias.astype(np.float32)))
        else:
            bias_scales = input_scale * scales
            steps = np.rint(bias / bias_scales.astype(np.float64)).clip(-_MAX_INT32, _MAX_INT32)
            node.replace_input_with(
                2, self._dequantize_channels(steps.astype(np.int32), bias_scales)
            )
        node.metadata_props[LAYER_KEY] = key

    def quantize_constant(self, values: NDArray[Any]) -> ir.Value:
        """Return the constant operand `values` after quantization with one scale."""
        value_range = _choose_constant_range(values)
        scale, zero_point = compute_scale_and_zero_point(value_range, self._symmetric)
        limits = np.iinfo(zero_point.dtype)
        steps = (np.rint(values / scale) + zero_point).clip(limits.min, limits.max)
        quantized = self._builder.add_constant(np.asarray(steps, zero_point.dtype))
        return self._dequantize_constant(quantized, scale, zero_point)

    def _has_shared_parameters(self, node: ir.Node) -> bool:
        """Return whether each data input of `node` has the parameters of its output."""
        inputs = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        expected = list(map(self._builder.add_constant, self._parameters[node.outputs[0]]))
        producers = (x.producer() if x and x in self._quantized else None for x in inputs)
        return all(producer and list(producer.inputs[1:]) == expected for producer in producers)

    def _dequantize_activation(self, quantized: ir.Value, original: ir.Value) -> ir.Value:
        """Dequantize `quantized` with the parameters and shape of `original`."""
        result = self._builder.add_op("DequantizeLinear", quantized, *self._parameters[original])
        result.type = ir.TensorType(ir.DataType.FLOAT)
        result.shape = original.shape
        self._quantized[result] = quantized
        return result

    def _dequantize_channels(self, quantized: NDArray[Any], scales: NDArray[Any]) -> ir.Value:
        # ONNX Runtime can't convert shared constants to the unsigned ones that never saturate.
        name = f"q{len(self._graph.initializers)}"
        integers, zero_points = (
            self._builder.add_weight(f"{name}{suffix}", values, quantized.dtype)
            for suffix, values in (("w", quantized), ("z", np.zeros(len(scales))))
        )
        return self._dequantize_constant(integers, scales, zero_points, axis=0)

    def _dequantize_constant(
        self, quantized: ir.Value, *parameters: Any, **attributes: int
    ) -> ir.Value:
        result = self._builder.add_op("DequantizeLinear", quantized, *parameters, **attributes)
        result.type = ir.TensorType(ir.DataType.FLOAT)
        result.shape = quantized.shape
        return result
