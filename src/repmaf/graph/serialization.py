"""Serialization of an in-memory model, for a session or a file."""

from collections.abc import Iterable

import onnx
import onnx_ir as ir


def serialize_model(model: ir.Model, output_names: Iterable[str] | None = None) -> bytes:
    """Return `model` in ONNX's binary format.

    `output_names` replace the graph's outputs, so that a session returns intermediate values.
    """
    proto = ir.to_proto(model)
    if output_names is not None:
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names)
    return proto.SerializeToString()
