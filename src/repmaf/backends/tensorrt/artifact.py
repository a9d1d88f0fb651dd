"""A TensorRT artifact: the engine, with its manifest in a sidecar."""

from pathlib import Path

from repmaf.backends import sidecar
from repmaf.manifest.schema import Manifest
from repmaf.utils.files import hash_file

read_manifest = sidecar.read_manifest


def write_manifest(path: Path, manifest: Manifest) -> None:
    sidecar.write_manifest(path, manifest.copy_with(**compute_hashes(path)))


def compute_hashes(path: Path) -> dict[str, str]:
    return {"weights_sha256": hash_file(path)}
