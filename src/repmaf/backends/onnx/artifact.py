"""An ONNX artifact: one file, with the manifest in its metadata."""

import hashlib
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic import TypeAdapter

from repmaf.errors import InputError
from repmaf.graph.protos import get_metadata, iterate_graphs, set_metadata
from repmaf.manifest.schema import MANIFEST_KEY, Manifest, parse_manifest

ROW_ORDERS_KEY = "repmaf.row_orders"
_ORDERS = TypeAdapter(dict[str, list[list[int]]])


def read_onnx(path: Path) -> tuple[onnx.ModelProto, Manifest]:
    """Return the model at `path` and its manifest, or raise InputError if they don't match."""
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise InputError(f"{path} is truncated or corrupt. Copy or export it again.") from None
    text = get_metadata(model).get(MANIFEST_KEY)
    if text is None:
        raise InputError(
            f"{path} has no repmaf manifest. Convert it with `repmaf export onnx {path}`."
        )
    manifest = parse_manifest(text, path)
    # A symbolic size is read as 0.
    shapes = [
        tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:])
        for value in model.graph.input
    ]
    expected_shapes = [
        tuple(0 if axis in dynamic_axes else size for axis, size in enumerate(shape, 1))
        for shape, dynamic_axes in manifest.input.list_sample_shapes()
    ]
    if shapes != expected_shapes:
        raise InputError(
            f"{path} has the input shapes {shapes}, but its manifest has {expected_shapes}. "
            "Export it again."
        )
    return model, manifest


def read_manifest(path: Path) -> Manifest:
    return read_onnx(path)[1]


def write_manifest(path: Path, manifest: Manifest) -> None:
    model = read_onnx(path)[0]
    embed_manifest(model, manifest)
    path.write_bytes(model.SerializeToString())


def compute_hashes(path: Path) -> dict[str, str]:
    return {"weights_sha256": hash_weights(read_onnx(path)[0])}


def embed_manifest(model: onnx.ModelProto, manifest: Manifest) -> None:
    """Store `manifest` in `model`, with the hash of its weights."""
    manifest = manifest.copy_with(weights_sha256=hash_weights(model))
    set_metadata(model, MANIFEST_KEY, manifest.model_dump_json())


def hash_weights(model: onnx.ModelProto) -> str:
    """Return the SHA-256 of the constants of `model`, so that other tools may add metadata."""
    digest = hashlib.sha256()
    for graph in iterate_graphs(model.graph):
        attributes = (x.t for node in graph.node for x in node.attribute if x.HasField("t"))
        for tensor in (*graph.initializer, *attributes):
            digest.update(tensor.SerializeToString())
    return digest.hexdigest()


def read_row_orders(model: onnx.ModelProto) -> dict[str, NDArray[np.int64]]:
    """Return the row index of each pixel, for each block with a pixel-major output."""
    try:
        orders = _ORDERS.validate_json(get_metadata(model).get(ROW_ORDERS_KEY, "{}"))
        return {name: np.array(order, np.int64, ndmin=2) for name, order in orders.items()}
    except (OverflowError, ValueError):
        raise InputError(f"The model's {ROW_ORDERS_KEY} is corrupt. Export it again.") from None
