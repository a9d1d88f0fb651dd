"""Conversion of an ONNX graph to a MIL program. Importing it imports coremltools."""

from typing import Any

import onnx
import onnx_ir as ir
from coremltools.converters.mil import mil

from repmaf.backends.coreml.artifact import to_mil_name
from repmaf.backends.coreml.features import (
    InputFeature,
    get_feature_dtype,
    get_minimum_target,
    list_input_features,
)
from repmaf.backends.coreml.operator_mapping import CONVERTERS
from repmaf.backends.coreml.operator_mapping.base import cast_operand, is_array, narrow_array
from repmaf.backends.coreml.preparation import MAX_RANK, prepare_graph
from repmaf.errors import UnsupportedOperatorError
from repmaf.graph.decomposition.builder import VIEW_OPERATORS, get_original_name
from repmaf.manifest.schema import Manifest

# What the converters and coremltools' type inference raise for the operands of a node.
_UNSUPPORTED_FORM_ERRORS = (
    AssertionError,
    AttributeError,
    IndexError,
    NotImplementedError,
    TypeError,
    ValueError,
)


def build_program(model: onnx.ModelProto, manifest: Manifest) -> Any:
    """Return the MIL program of `model`, for the input shapes of `manifest`.

    Raises:
        UnsupportedOperatorError: If Core ML can't represent a node.
    """
    graph = prepare_graph(model, manifest)
    _validate_graph(graph)
    batch = mil.get_new_symbol()
    inputs = {x.name: _build_placeholder(x, batch) for x in list_input_features(manifest)}
    with mil.Function(inputs, opset_version=get_minimum_target(manifest)) as main:
        values: dict[ir.Value, Any] = {
            value: cast_operand(var, value.dtype) if value.dtype == ir.DataType.BOOL else var
            for value, var in zip(graph.inputs, main.inputs.values(), strict=True)
        }
        for weight in graph.initializers.values():
            assert weight.const_value is not None
            values[weight] = narrow_array(weight.const_value.numpy())
        for node in graph:
            operands = [None if value is None else values[value] for value in node.inputs]
            for value, result in zip(node.outputs, _convert_node(node, operands), strict=False):
                values[value] = result
                # The names identify the model's blocks in the parity check, and layers in Xcode.
                if not (is_array(result) or any(result is operand for operand in operands)):
                    _rename_variable(result, to_mil_name(str(value.name)))
        main.set_outputs([_build_output(value, values[value]) for value in graph.outputs])
    program = mil.Program()
    program.add_function("main", main)
    return program


def _validate_graph(graph: ir.Graph) -> None:
    """Raise UnsupportedOperatorError for an operator with no mapping, or else for a high rank."""
    for node in graph:
        if node.domain or node.op_type not in CONVERTERS:
            raise _build_error(node, "repmaf has no Core ML form for it")
    for value in graph.inputs:
        if (rank := len(value.shape or ())) > MAX_RANK:
            raise UnsupportedOperatorError(f"the input {value.name} {_describe_rank(rank)}")
    # The last such node is the one that needs the rank. Earlier ones only reshape for it.
    for node in reversed(graph):
        values = filter(None, (*node.inputs, *node.outputs))
        rank = max(len(value.shape or ()) for value in values)
        is_view = node.op_type in VIEW_OPERATORS and len(node.outputs[0].shape or ()) <= MAX_RANK
        if rank > MAX_RANK and not is_view:
            raise _build_error(node, f"it {_describe_rank(rank)}")


def _describe_rank(rank: int) -> str:
    return f"has rank {rank}, and Core ML supports at most rank {MAX_RANK}"


def _build_placeholder(feature: InputFeature, batch: Any) -> Any:
    shape = list(feature.shapes[0])
    for axis in feature.dynamic_axes:
        shape[axis] = mil.get_new_symbol() if axis else batch
    dtype = mil.types.type_mapping.numpy_type_to_builtin_type(get_feature_dtype(feature.dtype))
    return mil.Builder.placeholder(tuple(shape), dtype)


def _convert_node(node: ir.Node, operands: list[Any]) -> list[Any]:
    try:
        results = CONVERTERS[node.op_type](node, *operands)
    except _UNSUPPORTED_FORM_ERRORS as error:
        raise _build_error(node, str(error) or "coremltools rejects its operands") from None
    results = list(results) if isinstance(results, list | tuple) else [results]
    if any(value.uses() or value.is_graph_output() for value in node.outputs[len(results) :]):
        raise _build_error(node, f"Core ML doesn't compute its output {len(results) + 1}")
    return results


def _build_error(node: ir.Node, cause: str) -> UnsupportedOperatorError:
    message = f"its {node.op_type} can't be converted: {cause}"
    return UnsupportedOperatorError(message, get_original_name(node.outputs[0]))


def _rename_variable(var: Any, name: str) -> None:
    var.set_name(name)
    if var is var.op.outputs[0]:
        var.op.name = name


def _build_output(value: ir.Value, result: Any) -> Any:
    """Return `result` with the name of `value`, in a type that a package can return."""
    name = to_mil_name(str(value.name))
    if value.dtype == ir.DataType.BOOL:
        return mil.Builder.cast(x=result, dtype="int32", name=name)
    if is_array(result) or result.name != name:
        return mil.Builder.identity(x=result, name=name)
    return result
