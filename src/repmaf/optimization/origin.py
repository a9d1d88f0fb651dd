"""Storage of the plain graph in a lowered model's metadata, so that the model can be tuned again.

The stored graph omits the data of the initializers that the lowered model also has.
"""

import base64
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from repmaf.errors import InputError

_METADATA_KEY = "repmaf.plain_graph"


def embed_origin(lowered: ir.Model, plain: ir.Model) -> ir.Model:
    """Return a copy of `lowered` whose metadata contains the graph of `plain`."""
    shared = _collect_initializers(lowered)
    graph = ir.to_proto(plain.graph)
    initializers = [
        onnx.TensorProto(name=tensor.name) if tensor.name in shared else tensor
        for tensor in graph.initializer
    ]
    # An initializer's own type and shape make its value_info redundant.
    value_info = [info for info in graph.value_info if info.name not in plain.graph.initializers]
    stored = onnx.helper.make_graph(
        graph.node, graph.name, graph.input, graph.output, initializers, value_info=value_info
    )
    result = lowered.clone()
    result.metadata_props[_METADATA_KEY] = base64.b64encode(stored.SerializeToString()).decode()
    return result


def restore_origin(lowered: ir.Model, path: Path) -> ir.Model:
    """Return the plain model that `embed_origin` stored in `lowered`.

    Raises:
        InputError: The stored graph is missing or corrupt. The message names `path`.
    """
    shared = _collect_initializers(lowered)
    opsets = [onnx.helper.make_opsetid(*opset) for opset in lowered.opset_imports.items()]
    plain = onnx.ModelProto(ir_version=lowered.ir_version, opset_import=opsets)
    try:
        plain.graph.ParseFromString(base64.b64decode(lowered.metadata_props[_METADATA_KEY]))
        for tensor in plain.graph.initializer:
            if not tensor.data_type:
                tensor.CopyFrom(ir.to_proto(shared[tensor.name]))
        return ir.from_proto(plain)
    except (DecodeError, KeyError, ValueError, ir.serde.SerdeError):
        raise InputError(
            f"{path} is tuned, but the plain graph in its {_METADATA_KEY} metadata is missing or "
            "corrupt. Export it again."
        ) from None


def _collect_initializers(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    """Return the initializers of `model` and its subgraphs, by name."""
    return {
        name: value.const_value
        for graph in model.graphs()
        for name, value in graph.initializers.items()
        if value.const_value is not None
    }
