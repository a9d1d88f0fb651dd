"""Edits to a converted LiteRT model: float inputs and outputs, FP16 weights, and tensor names."""

import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from repmaf.backends.litert.artifact import serialize_model
from repmaf.backends.torch_graph.quantization import SCALE_BARRIER
from repmaf.errors import ParityError
from repmaf.graph.fp16_range import MAX_FP16_MAGNITUDE, MIN_FP16_MAGNITUDE
from repmaf.manifest.schema import Manifest

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType
_CONVERTING_OPERATORS = (_OPERATORS.DEQUANTIZE, _OPERATORS.QUANTIZE)
_COPYING_OPERATORS = (_OPERATORS.CONCATENATION, _OPERATORS.RESHAPE, _OPERATORS.TRANSPOSE)
_MIN_FP16_WEIGHT_SIZE = 64  # A smaller constant may be an epsilon, and saves little.


def postprocess_model(content: bytes, manifest: Manifest) -> bytes:
    """Return the converter's FlatBuffer `content` as an artifact that embeds `manifest`."""
    model = flatbuffer_utils.read_model_from_bytearray(bytearray(content))
    graph, (signature,) = model.subgraphs[0], model.signatureDefs
    if manifest.precision == "fp16":
        _convert_weights_to_fp16(model)
    if manifest.quantization:
        _remove_scale_barriers(model)
    graph.inputs = _bind_signature(
        model, signature.inputs, manifest.input.names, _OPERATORS.QUANTIZE
    )
    outputs = [output.name for output in manifest.outputs]
    graph.outputs = _bind_signature(model, signature.outputs, outputs, _OPERATORS.DEQUANTIZE)
    if manifest.quantization and manifest.quantization.full_integer:
        if manifest.input.kind == "image":
            _convert_input_to_uint8(graph)
        _require_integer_operators(model)
    return serialize_model(model, manifest)


def _remove_scale_barriers(model: Any) -> None:
    """Remove each ADD of `SCALE_BARRIER`, which only the converter needs."""
    graph, barrier = model.subgraphs[0], np.float32(SCALE_BARRIER).tobytes()
    sources: dict[int, int] = {}
    for operator in list(graph.operators):
        operator.inputs = [sources.get(index, index) for index in operator.inputs]
        is_add = model.operatorCodes[operator.opcodeIndex].builtinCode == _OPERATORS.ADD
        data = model.buffers[graph.tensors[operator.inputs[1]].buffer].data if is_add else None
        if data is not None and bytes(data) == barrier and operator.outputs[0] not in graph.outputs:
            sources[operator.outputs[0]] = operator.inputs[0]
            graph.operators.remove(operator)


def _convert_input_to_uint8(graph: Any) -> None:
    """Make the input, from which a QUANTIZE computes int8 pixels, uint8 instead of float."""
    tensor = graph.tensors[graph.inputs[0]]
    tensor.type = _TYPES.UINT8
    tensor.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[0])


def list_float_operators(model: Any) -> list[str]:
    """Return the operators of `model` that compute on floats, other than at its interface.

    The interface is the quantization of the inputs, and the dequantization and copying of outputs.
    """
    graph, names = model.subgraphs[0], []
    interface = {*graph.inputs, *graph.outputs}
    for operator in reversed(graph.operators):
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        indices = (index for index in (*operator.inputs, *operator.outputs) if index >= 0)
        floats = {index for index in indices if graph.tensors[index].type == _TYPES.FLOAT32}
        if code in _COPYING_OPERATORS and interface.issuperset(operator.outputs):
            interface |= floats
        elif floats and not (code in _CONVERTING_OPERATORS and floats <= interface):
            names.append(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex))
    return names


def _require_integer_operators(model: Any) -> None:
    if names := list(dict.fromkeys(list_float_operators(model))):
        raise ParityError(
            f"Nothing was written: LiteRT's converter left {', '.join(names)} in float. Use "
            "--precision int8 without --full-integer."
        )


def _bind_signature(model: Any, entries: list[Any], names: list[str], conversion: int) -> list[int]:
    """Sort a signature's `entries`, rename them to `names`, and return their tensor indices.

    The converter leaves an INT8 model's inputs and outputs as integers, so the `conversion`
    operator is added for each of those.
    """
    graph = model.subgraphs[0]
    entries.sort(key=lambda entry: int(entry.name.rpartition(b"_")[2]))
    for entry, name in zip(entries, names, strict=True):
        inner = entry.tensorIndex
        if graph.tensors[inner].type == _TYPES.INT8:
            entry.tensorIndex = outer = _copy_tensor(graph, inner, _TYPES.FLOAT32)
            if conversion == _OPERATORS.QUANTIZE:
                graph.operators.insert(0, _build_operator(model, conversion, 1, outer, inner))
            else:
                graph.operators.append(_build_operator(model, conversion, 2, inner, outer))
        entry.name = graph.tensors[entry.tensorIndex].name = name
    return [entry.tensorIndex for entry in entries]


def _convert_weights_to_fp16(model: Any) -> None:
    """Store the weights of `model` in FP16, with DEQUANTIZE operators that run at load time."""
    graph = model.subgraphs[0]
    fp16_buffers: dict[int, int] = {}
    for index, tensor in enumerate(list(graph.tensors)):
        data = model.buffers[tensor.buffer].data
        if tensor.type != _TYPES.FLOAT32 or data is None:
            continue
        values = np.frombuffer(data, np.float32)
        if (
            values.size >= _MIN_FP16_WEIGHT_SIZE
            and MIN_FP16_MAGNITUDE < np.abs(values).max() < MAX_FP16_MAGNITUDE
        ):
            fp16_index = _copy_tensor(graph, index, _TYPES.FLOAT16)
            if tensor.buffer not in fp16_buffers:
                buffer = schema.BufferT(data=values.astype(np.float16).view(np.uint8))
                fp16_buffers[tensor.buffer] = _append_entry(model.buffers, buffer)
            graph.tensors[fp16_index].buffer = fp16_buffers[tensor.buffer]
            tensor.buffer = 0
            graph.operators.insert(
                0, _build_operator(model, _OPERATORS.DEQUANTIZE, 3, fp16_index, index)
            )
    used_buffers = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
    for index in fp16_buffers.keys() - used_buffers:
        model.buffers[index].data = None


def _copy_tensor(graph: Any, index: int, dtype: int) -> int:
    tensor = copy.copy(graph.tensors[index])
    tensor.type, tensor.quantization, tensor.buffer = dtype, None, 0
    return _append_entry(graph.tensors, tensor)


def _build_operator(model: Any, code: int, version: int, source: int, result: int) -> Any:
    codes = [(entry.builtinCode, entry.version) for entry in model.operatorCodes]
    if (code, version) not in codes:
        codes.append((code, version))
        model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code, version=version)
        )
    return schema.OperatorT(codes.index((code, version)), [source], [result])


def _append_entry(entries: list[Any], entry: Any) -> int:
    entries.append(entry)
    return len(entries) - 1
