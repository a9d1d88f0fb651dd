"""A LiteRT artifact: one FlatBuffer, with the manifest in its metadata."""

import hashlib
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.manifest.schema import MANIFEST_KEY, Manifest, parse_manifest


def import_schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError:
        raise RuntimeUnavailableError(
            "A .tflite file needs LiteRT. Run `pip install ai-edge-litert`."
        ) from None
    return schema_py_generated


def read_manifest(path: Path) -> Manifest:
    parse_model = import_schema().Model.GetRootAs
    with _translate_parse_errors(path):
        model = parse_model(path.read_bytes())
        entries = map(model.Metadata, range(model.MetadataLength()))
        stored = next((x for x in entries if x.Name() == MANIFEST_KEY.encode()), None)
        text = stored and model.Buffers(stored.Buffer()).DataAsNumpy().tobytes()
    if text is None:
        raise InputError(
            f"{path} has no repmaf manifest. Create it with `repmaf export litert CHECKPOINT`."
        )
    return parse_manifest(text, path)


def compute_hashes(path: Path) -> dict[str, str]:
    """Return the SHA-256 of every constant tensor and of all quantization parameters."""
    with _translate_parse_errors(path):
        model = import_schema().ModelT.InitFromPackedBuf(path.read_bytes())
        return {"weights_sha256": _hash_model(model)}


def serialize_model(model: Any, manifest: Manifest) -> bytes:
    """Serialize `model`, a `ModelT`, to a FlatBuffer with `manifest` and the weights' hash."""
    from ai_edge_litert.tools import flatbuffer_utils

    model.metadata = model.metadata or []
    entry = next((x for x in model.metadata if x.name == MANIFEST_KEY.encode()), None)
    if entry is None:
        entry = import_schema().MetadataT(MANIFEST_KEY, len(model.buffers))
        model.metadata.append(entry)
        model.buffers.append(None)
    text = manifest.copy_with(weights_sha256=_hash_model(model)).model_dump_json()
    model.buffers[entry.buffer] = import_schema().BufferT(
        data=np.frombuffer(text.encode(), np.uint8)
    )
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def write_manifest(path: Path, manifest: Manifest) -> None:
    model = import_schema().ModelT.InitFromPackedBuf(path.read_bytes())
    path.write_bytes(serialize_model(model, manifest))


def _hash_model(model: Any) -> str:
    digest = hashlib.sha256()
    for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
        arrays = [(model.buffers[tensor.buffer].data, "u1")]
        if parameters := tensor.quantization:
            arrays += [(parameters.scale, "<f4"), (parameters.zeroPoint, "<i8")]
        for values, dtype in arrays:
            digest.update(b"" if values is None else np.asarray(values, dtype).tobytes())
    return digest.hexdigest()


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, IndexError, TypeError, ValueError, struct.error):
        raise InputError(f"{path} is truncated or corrupt. Copy or export it again.") from None
