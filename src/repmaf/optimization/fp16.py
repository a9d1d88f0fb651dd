"""Conversion from FP32 to FP16, with a mixed-precision fallback for layers out of FP16's range."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx import FULL_RANGE_KEY
from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.builder import GraphBuilder, run_cleanup_passes
from repmaf.graph.decomposition.inference import find_schema
from repmaf.graph.fp16_range import MAX_FP16_MAGNITUDE, MIN_FP16_MAGNITUDE
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.tensors import Tensors, iterate_samples

_FP32 = ir.DataType.FLOAT
_FP16 = ir.DataType.FLOAT16
_MIN_NORMAL_FP16 = 2**-14
# These operators' output type doesn't depend on a float input. They stay in FP32, and their
# consumers cast the output.
_SOURCE_OPERATORS = "Cast", "Constant", "ConstantOfShape", "Range"
_DECODING_BOUNDARY_OPERATORS = "Conv", "ConvTranspose", "Gemm", "MatMul", "Shape"
_QDQ_OPERATORS = "QuantizeLinear", "DequantizeLinear"  # Core ML has their FP16 forms.
_FP32_INPUT_INDICES = {"Resize": (1, 2)}  # ONNX requires FP32 for these inputs.


def convert_to_fp16(
    model: ir.Model, samples: Tensors, threads: int
) -> tuple[ir.Model, tuple[str, ...]]:
    """Convert a copy of `model` to FP16, keeping the types of its inputs and outputs.

    Args:
        model: An FP32 model.
        samples: The inputs on which the range of each activation is measured.
        threads: The thread count for that measurement.

    Returns:
        The converted model, and the output name of each node that stays in FP32 because one of
        its tensors is out of FP16's range.
    """
    out_of_range = _find_out_of_range_values(model, samples, threads)
    converted = model.clone()
    graph = converted.graph
    builder = GraphBuilder(graph, "half/")
    fallback_names = []
    box_nodes = _find_box_decoding_nodes(graph)
    for node in list(graph):
        values = filter(None, (*node.inputs, *node.outputs))
        needs_fallback = any(value.name in out_of_range for value in values)
        if needs_fallback:
            fallback_names.append(str(node.outputs[0].name))
        keeps_fp32 = needs_fallback or node.op_type in _SOURCE_OPERATORS or node in box_nodes
        keeps_fp32 = keeps_fp32 or not _accepts_fp16(node, converted.opset_imports[""])
        _set_node_precision(builder, node, _FP32 if keeps_fp32 else _FP16)
    for index, output in enumerate(graph.outputs):
        if output.dtype == _FP16:
            fp32_output = _cast_value(builder, output, _FP32)
            graph.outputs[index] = fp32_output
            fp32_output.name, output.name = output.name, f"{output.name}/half"
    return run_cleanup_passes(converted), tuple(fallback_names)


def _accepts_fp16(node: ir.Node, opset: int) -> bool:
    """Return False if the first input of `node` may be FP32 but not FP16, as that of Celu."""
    schema = find_schema(node, opset)
    types = schema.inputs[0].types if schema and schema.inputs else set()
    return (
        "tensor(float)" not in types or "tensor(float16)" in types or node.op_type in _QDQ_OPERATORS
    )


def _find_box_decoding_nodes(graph: ir.Graph) -> set[ir.Node]:
    """Return each NMS node and its ancestors after the last layer, which need FP32's precision."""
    nodes = set()
    stack = [node for node in graph if node.op_type == "NonMaxSuppression"]
    while stack:
        node = stack.pop()
        if node not in nodes and node.op_type not in _DECODING_BOUNDARY_OPERATORS:
            nodes.add(node)
            stack += node.predecessors()
    return nodes


def _set_node_precision(builder: GraphBuilder, node: ir.Node, dtype: ir.DataType) -> None:
    for index, value in enumerate(node.inputs):
        requires_fp32 = index in _FP32_INPUT_INDICES.get(node.op_type, ())
        if value is not None and value.dtype in (_FP32, _FP16) and not requires_fp32:
            node.replace_input_with(index, _cast_value(builder, value, dtype))
    for value in node.outputs:
        if value.dtype == _FP32:
            value.type = ir.TensorType(dtype)


def _cast_value(builder: GraphBuilder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if value.dtype == dtype:
        return value
    if value.const_value is not None:
        return builder.add_constant(value.const_value.numpy().astype(dtype.numpy()))
    cast = builder.add_op("Cast", value, to=dtype.value)
    cast.type = ir.TensorType(dtype)
    cast.shape = value.shape
    return cast


def _find_out_of_range_values(model: ir.Model, samples: Tensors, threads: int) -> set[str]:
    """Return the names of the activations and initializers that FP16 can't represent."""
    activations = [value for node in model.graph for value in node.outputs if value.type]
    names = [value.name for value in dict.fromkeys([*model.graph.outputs, *activations])]
    out_of_range = set()
    # ONNX Runtime can't optimize a graph that returns its full-range INT8 weights.
    optimize = FULL_RANGE_KEY not in model.metadata_props
    with OrtSession(serialize_model(model, filter(None, names)), threads, optimize) as session:
        peaks = [
            {name: _compute_peak_magnitude(array) for name, array in session.run(sample).items()}
            for sample in iterate_samples(samples)
        ]
    for name in peaks[0]:
        peak = np.max([sample_peaks[name] for sample_peaks in peaks])
        if peak > MAX_FP16_MAGNITUDE or 0 < peak < MIN_FP16_MAGNITUDE:
            out_of_range.add(name)
    for name, initializer in model.graph.initializers.items():
        assert initializer.const_value is not None
        array = initializer.const_value.numpy()
        peak = _compute_peak_magnitude(array)
        is_small_scalar = array.ndim == 0 and 0 < peak < _MIN_NORMAL_FP16  # Such as an epsilon.
        if peak > MAX_FP16_MAGNITUDE or is_small_scalar:
            out_of_range.add(name)
    return out_of_range


def _compute_peak_magnitude(array: NDArray[Any]) -> float:
    """Return the largest magnitude in `array`, or 0 if it is not floating-point."""
    return float(np.abs(array).max(initial=0)) if array.dtype.kind == "f" else 0.0
