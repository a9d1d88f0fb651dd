"""Operator counts and metadata of an `onnx.ModelProto`, without importing onnx_ir."""

from collections import Counter
from collections.abc import Iterator

import onnx


def count_operators(model: onnx.ModelProto) -> Counter[str]:
    """Return the number of nodes of each operator type in `model`, including subgraphs."""
    return Counter(node.op_type for graph in iterate_graphs(model.graph) for node in graph.node)


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph`, then its subgraphs at every depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from iterate_graphs(attribute.g)


def has_fixed_batch_size(model: onnx.ModelProto) -> bool:
    """Return whether the batch axis of the first input of `model` is a constant."""
    return any(x.dim_value for x in model.graph.input[0].type.tensor_type.shape.dim[:1])


def get_metadata(model: onnx.ModelProto) -> dict[str, str]:
    """Return the metadata properties of `model`, by key."""
    return {entry.key: entry.value for entry in model.metadata_props}


def set_metadata(model: onnx.ModelProto, key: str, value: str) -> None:
    """Set the metadata property `key` of `model` to `value`, in place."""
    onnx.helper.set_model_props(model, {**get_metadata(model), key: value})
