"""The conversion of ncnn's float layers to INT8 ones, with the integers of a Q/DQ graph.

An INT8 layer of ncnn quantizes its own input, symmetrically, and returns floats. So the graph is
converted without its Q/DQ nodes, and each layer's weight is then replaced in the .bin file.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.ncnn.param import Layer
from repmaf.backends.ncnn.precision import FP32_TAG
from repmaf.backends.torch_graph.quantization import dequantize_constant
from repmaf.errors import InputError
from repmaf.graph.builder import GraphBuilder, run_cleanup_passes
from repmaf.graph.decomposition.operands import require_constant
from repmaf.graph.matching import get_constant_input, get_input

_INT8_TAG = (0x000D4B38).to_bytes(4, "little")
_SCALE_TERM_KEY = "8"
_REQUANTIZATION_TERM = 100  # Added to the scale term of a layer that returns int8.
_CONVOLUTION_TYPES = ("Convolution", "ConvolutionDepthWise")
_BIAS_KEYS = {**dict.fromkeys(_CONVOLUTION_TYPES, "5"), "InnerProduct": "1"}


class IntegerWeight(NamedTuple):
    """A layer's float weight and, unless the layer stays in float, its quantization."""

    values: NDArray[np.float32]
    integers: NDArray[np.int8] | None = None
    scales: NDArray[Any] | None = None
    input_scale: float = 0


def remove_qdq(proto: onnx.ModelProto) -> tuple[onnx.ModelProto, list[IntegerWeight]]:
    """Return the float graph with the rounded weights of `proto`, and each layer's weight."""
    model = ir.from_proto(proto)
    builder, weights = GraphBuilder(model.graph, "dequantized"), []
    for node in model.graph:
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            continue
        source, dequantize = (get_input(node, index).producer() for index in (0, 1))
        if (constant := get_constant_input(node, 1)) is not None:
            weights.append(IntegerWeight(constant))
        elif source and dequantize and get_constant_input(dequantize, 0) is not None:
            values = dequantize_constant(dequantize).astype(np.float32)
            node.replace_input_with(1, builder.add_constant(values))
            integers, scales = (require_constant(dequantize, index) for index in (0, 1))
            weights.append(
                IntegerWeight(values, integers, scales, require_constant(source, 1).item())
            )
    for node in model.graph:
        if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
            node.outputs[0].replace_all_uses_with(get_input(node, 0))
    return ir.to_proto(run_cleanup_passes(model)), weights


def convert_layers_to_int8(
    layers: list[Layer], weights_path: Path, weights: Sequence[IntegerWeight]
) -> None:
    """Make each of `layers` that has a quantized weight an INT8 layer, and rewrite `weights_path`.

    Raises:
        InputError: If pnnx changed or dropped a quantized weight.
    """
    content = weights_path.read_bytes()
    matches = _match_weights(layers, content, weights)
    input_scales = {layer: weight.input_scale for layer, (_, weight) in matches.items()}
    consumers = {name: layer for layer in layers for name in layer.inputs}  # A blob has only one.
    parts, position = [], 0
    for layer, (start, weight) in matches.items():
        assert weight.integers is not None
        assert weight.scales is not None
        bias_start = start + len(FP32_TAG) + weight.values.nbytes
        if layer.type == "Gemm":
            bias_start += _convert_gemm_to_inner_product(layer, weight)
        has_bias = layer.parameters.get(_BIAS_KEYS[layer.type]) == "1"
        stop = bias_start + 4 * len(weight.values) * has_bias
        group_count = (
            int(layer.parameters["7"])
            if layer.type == "ConvolutionDepthWise"
            else len(weight.scales)
        )
        scales = [*weight.scales.reshape(group_count, -1)[:, 0], weight.input_scale]
        term = 1
        consumer = consumers.get(layer.outputs[0])
        if consumer in input_scales and {layer.type, consumer.type} <= {*_CONVOLUTION_TYPES}:
            scales.append(input_scales[consumer])
            term += _REQUANTIZATION_TERM
        layer.parameters[_SCALE_TERM_KEY] = str(term)
        padding = bytes(-weight.integers.size % 4)
        parts += [content[position:start], _INT8_TAG, weight.integers.tobytes(), padding]
        parts += [content[bias_start:stop], (1 / np.array(scales)).astype("<f4").tobytes()]
        position = stop
    weights_path.write_bytes(b"".join([*parts, content[position:]]))


def _match_weights(
    layers: list[Layer], content: bytes, weights: Sequence[IntegerWeight]
) -> dict[Layer, tuple[int, IntegerWeight]]:
    """Return the offset in `content` and the weight of each INT8 layer, in the order of the file.

    pnnx renames and reorders the layers, so each is identified by its weight's values.
    """
    offsets: dict[bytes, int] = {}
    located = []
    for weight in weights:
        stored = FP32_TAG + weight.values.tobytes()
        offsets[stored] = content.find(stored, offsets.get(stored, -1) + 1)
        if offsets[stored] >= 0 or weight.integers is not None:
            located.append((offsets[stored], weight))
    pending = sorted(located, key=lambda entry: entry[0])
    matches: dict[Layer, tuple[int, IntegerWeight]] = {}
    for layer in layers:
        # A float weight may be only a part of its layer's, so it can be skipped.
        for index, (offset, weight) in enumerate(pending):
            if offset >= 0 and weight.values.size == layer.weight_count:
                matches |= {} if weight.integers is None else {layer: (offset, weight)}
                del pending[: index + 1]
                break
            if weight.integers is not None:
                break
    if shapes := [x.values.shape for _, x in pending if x.integers is not None]:
        raise InputError(
            f"pnnx changed a weight of shape {shapes[0]}, so its layer can't be made INT8. Use "
            "--precision fp16."
        )
    return matches


def _convert_gemm_to_inner_product(layer: Layer, weight: IntegerWeight) -> int:
    """Use the layer that takes a calibrated input scale. Return the size of Gemm's bias tag."""
    has_bias = layer.parameters.get("10", "-1") != "-1"
    mask = {key: value for key, value in layer.parameters.items() if key == "31"}
    sizes = {"0": len(weight.values), "1": int(has_bias), "2": weight.values.size}
    layer.type, layer.parameters = "InnerProduct", {x: str(y) for x, y in sizes.items()} | mask
    return len(FP32_TAG) * has_bias
