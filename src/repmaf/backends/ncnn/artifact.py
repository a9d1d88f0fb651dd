"""An ncnn artifact: a .param file of layers, a .bin file of weights, and a manifest sidecar."""

import hashlib
from pathlib import Path

from repmaf.backends import sidecar
from repmaf.backends.ncnn import WEIGHTS_SUFFIX
from repmaf.errors import InputError
from repmaf.manifest.schema import Manifest
from repmaf.utils.files import hash_file, translate_os_errors


def get_weights_path(param_path: Path) -> Path:
    return sidecar.get_weights_path(param_path, WEIGHTS_SUFFIX)


def read_manifest(path: Path) -> Manifest:
    """Return the manifest of `path` after checking both hashes: a mismatch may crash ncnn."""
    weights_path = get_weights_path(path)
    if not weights_path.is_file():
        raise InputError(
            f"{path} needs its weights, {weights_path.name}, in the same directory. Copy both."
        )
    manifest, hashes = sidecar.read_manifest(path), compute_hashes(path)
    for field, file in (("layers_sha256", path), ("weights_sha256", weights_path)):
        if getattr(manifest, field) != hashes[field]:
            raise InputError(
                f"{file} doesn't match its manifest: {field} differs. "
                f"Copy {path.name}, its weights and its manifest again."
            )
    return manifest


def write_manifest(path: Path, manifest: Manifest) -> None:
    sidecar.write_manifest(path, manifest.copy_with(**compute_hashes(path)))


def compute_hashes(path: Path) -> dict[str, str]:
    with translate_os_errors("read", path):
        # Whitespace is normalized, since Git may change a text file's line endings.
        layers = b" ".join(path.read_bytes().split())
        return {
            "layers_sha256": hashlib.sha256(layers).hexdigest(),
            "weights_sha256": hash_file(get_weights_path(path)),
        }
