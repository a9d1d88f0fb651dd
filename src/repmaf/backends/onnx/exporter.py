"""Export to one ONNX file, with the manifest in its metadata."""

from collections.abc import Sequence
from pathlib import Path

import onnx

from repmaf.backends.onnx.artifact import embed_manifest
from repmaf.errors import InputError
from repmaf.manifest.schema import BatchSizeSpec, Manifest
from repmaf.types import InputKind


def require_tools() -> None:
    """Do nothing, since this format needs no converter."""


def resolve_batch_sizes(
    input_kind: InputKind, sizes: Sequence[int], max_size: int | None, input_count: int
) -> BatchSizeSpec:
    if sizes or max_size:
        raise InputError("An ONNX file takes any batch size. --batch applies only with --tune.")
    return BatchSizeSpec()


def export_graph(graph: onnx.ModelProto, manifest: Manifest, path: Path, destination: Path) -> None:
    embed_manifest(graph, manifest)
    path.write_bytes(graph.SerializeToString())
