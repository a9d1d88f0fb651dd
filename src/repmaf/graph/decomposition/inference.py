"""Shape inference and constant folding, one node at a time."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.builder import run_cleanup_passes
from repmaf.graph.decomposition.operands import NotStaticError, is_constant

_MAX_SHAPE_DATA_SIZE = 64  # A larger constant is a weight, which no output shape depends on.
_POOL_OPSET = 22  # From this on, `ceil_mode` drops a window as ONNX Runtime and PyTorch do.
_SYMBOL_PREFIX = "size"
_UNFOLDED_OPERATORS = ("DequantizeLinear", "QuantizeLinear", "If", "Loop", "Scan")


def find_schema(node: ir.Node, opset: int) -> onnx.defs.OpSchema | None:
    """Return the schema of `node` at `opset`, or the latest if its operator is newer."""
    for version in (opset, onnx.defs.onnx_opset_version()):
        if onnx.defs.has(node.op_type, version, node.domain):
            return onnx.defs.get_schema(node.op_type, version, node.domain)
    return None


def infer_outputs(node: ir.Node, opset: int) -> None:
    """Set the type and shape of each output of `node` from those of its inputs, where possible."""
    inputs = list(filter(None, node.inputs))
    schema = find_schema(node, _POOL_OPSET if node.op_type.endswith("Pool") else opset)
    if schema is None or any(value.type is None for value in inputs):
        return
    types = {str(value.name): ir.serde.serialize_value(value).type for value in inputs}
    tensors = {str(value.name): ir.convenience.get_const_tensor(value) for value in inputs}
    constants = {
        name: ir.serde.serialize_tensor(tensor)
        for name, tensor in tensors.items()
        if tensor is not None and tensor.size <= _MAX_SHAPE_DATA_SIZE
    }
    proto = ir.serde.serialize_node(node)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, constants)
    for value in node.outputs:
        if value.name in inferred:
            value.type = ir.serde.deserialize_type_proto_for_type(inferred[value.name])
            value.shape = ir.serde.deserialize_type_proto_for_shape(inferred[value.name])


def evaluate_node(node: ir.Node, opset: int) -> list[NDArray[Any]] | None:
    """Return the outputs of `node` if constants and static shapes determine them, or else None."""
    inputs = list(filter(None, node.inputs))
    if node.op_type in ("Shape", "Size") and inputs[0].shape is not None:
        bounds = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        sizes = list(inputs[0].shape)[bounds]
        if not all(isinstance(size, int) for size in sizes):
            return None
        shape = np.array(sizes, np.int64)
        return [shape if node.op_type == "Shape" else np.array(shape.prod())]
    if node.domain or node.op_type in _UNFOLDED_OPERATORS or not all(map(is_constant, inputs)):
        return None
    from onnx.reference import ReferenceEvaluator  # Slow to import.

    tensors = {str(value.name): ir.convenience.get_const_tensor(value) for value in inputs}
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets={"": opset})
            results = evaluator.run(None, arrays)
    except (RuntimeError, TypeError, ValueError):  # The evaluator lacks this operator or form.
        return None
    return None if any(isinstance(x, list) for x in results) else list(map(np.asarray, results))


def set_input_shapes(model: ir.Model, examples: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Specialize `model` to the input shapes in `examples`, in place, and fold its constants.

    A size or a value that is the same in every example becomes static. Any other size gets a
    symbol, which it shares with the sizes that equal it in every example.
    """
    graph = model.graph
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    results = [_propagate_shapes(model, values, shapes) for shapes in examples]
    for value, result in zip(values, zip(*results, strict=True), strict=True):
        shapes, tensors = zip(*result, strict=True)
        if all(shape is not None for shape in shapes):
            value.shape = ir.Shape(map(_merge_sizes, zip(*shapes, strict=True)))
        if tensors[0] is None or value.is_graph_output():
            continue
        if all(np.array_equal(x.numpy(), tensors[0].numpy()) for x in tensors[1:]):
            constant = ir.val(value.name, value.dtype, value.shape, const_value=tensors[0])
            value.name = None
            value.replace_all_uses_with(constant)
            graph.register_initializer(constant)
    run_cleanup_passes(model)


def get_example_sizes(value: ir.Value) -> list[list[int]]:
    """Return, for each axis, the static size of `value` or its sizes in `set_input_shapes`."""
    words = [str(size).removeprefix(f"{_SYMBOL_PREFIX}_").split("_") for size in value.shape or ()]
    if not all(word.isdigit() for axis_words in words for word in axis_words):
        raise NotStaticError("its shape depends on the data")
    return [list(map(int, axis_words)) for axis_words in words]


def _propagate_shapes(
    model: ir.Model, values: list[ir.Value], shapes: Mapping[str, Sequence[int]]
) -> list[tuple[ir.Shape | None, Any]]:
    """Return the shape of each of `values` for the input `shapes`, and its tensor if constant."""
    opset = model.opset_imports[""]
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    for node in model.graph:
        if (arrays := evaluate_node(node, opset)) is None:
            with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
                infer_outputs(node, opset)
            continue
        for value, array in zip(node.outputs, arrays, strict=False):
            value.const_value = tensor = ir.tensor(array, name=value.name)
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(array.shape)
    results = [(value.shape, value.const_value) for value in values]
    for value in values:
        value.const_value = None
    return results


def _merge_sizes(sizes: tuple[Any, ...]) -> int | str | None:
    if not all(isinstance(size, int) for size in sizes):
        return None
    return sizes[0] if len(set(sizes)) == 1 else "_".join(map(str, (_SYMBOL_PREFIX, *sizes)))
