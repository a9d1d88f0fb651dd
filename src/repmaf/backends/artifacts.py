"""Operations on an artifact of any format. A format's library is imported only when needed."""

import mmap
from pathlib import Path

from repmaf.backends.registry import BACKENDS, get_backend
from repmaf.backends.sidecar import get_sidecar_path, get_weights_path
from repmaf.backends.spec import BackendSpec
from repmaf.errors import InputError, ParityError
from repmaf.manifest.schema import MANIFEST_KEY, Manifest
from repmaf.utils.files import get_size_on_disk, read_header_bytes


def detect_backend(path: Path) -> BackendSpec | None:
    """Return the backend of the artifact at `path`, or None for another file such as a checkpoint.

    Raises:
        InputError: If `path` is missing, unreadable or empty.
    """
    backends = BACKENDS.values()
    for backend in backends:
        if backend.directory_marker and (path / backend.directory_marker).is_file():
            return backend
    header = read_header_bytes(path)
    for backend in backends:
        is_detected_by_suffix = not (backend.signature or backend.directory_marker)
        if is_detected_by_suffix and path.suffix.lower() in backend.suffixes:
            return backend
    # Test in reverse order: the first backend's signature is one byte, which others may match.
    return next((x for x in reversed(backends) if x.signature and x.signature(header)), None)


def is_onnx_file(path: Path) -> bool:
    """Return whether `path` is an ONNX file, or raise InputError if it is unreadable or empty."""
    backend = detect_backend(path)
    return backend is not None and backend.stores_onnx_graph


def is_onnx_source(path: Path) -> bool:
    """Return whether `path` is an ONNX file without a manifest, which another tool wrote.

    Raises:
        InputError: If `path` is missing, unreadable or empty.
    """
    if not is_onnx_file(path):
        return False
    # A search is faster than parsing the model. The metadata is near the end of the file.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(MANIFEST_KEY.encode()) < 0


def require_backend(path: Path) -> BackendSpec:
    """Return the backend of the artifact at `path`, or raise InputError for any other file."""
    if backend := detect_backend(path):
        return backend
    for backend in BACKENDS.values():
        main_path = path.with_suffix(backend.suffixes[0])
        if path.suffix == backend.weights_suffix and main_path.exists():
            raise InputError(f"{path} contains only the weights. Pass {main_path} instead.")
    raise InputError(f"{path} is not an artifact. Create one with `repmaf export onnx CHECKPOINT`.")


def read_manifest(path: Path) -> Manifest:
    """Return the manifest of the artifact at `path`, or raise InputError if missing or invalid."""
    backend = require_backend(path)
    manifest = backend.artifact.read_manifest(path)
    if manifest.format != backend.name:
        raise InputError(
            f"{path} has the manifest of another artifact: its format is {manifest.format}, not "
            f"{backend.name}."
        )
    return manifest


def store_manifest(path: Path, manifest: Manifest) -> None:
    """Store `manifest`, with the current weight hashes, in the staged artifact at `path`."""
    get_backend(manifest.format).artifact.write_manifest(path, manifest)


def require_intact_weights(
    path: Path, manifest: Manifest, hashes: dict[str, str] | None = None
) -> None:
    """Raise ParityError if the weights at `path` don't match the hashes in `manifest`.

    A parity check alone may miss a changed weight, if the outputs stay within tolerance. A caller
    that has already parsed the artifact passes its `hashes`.
    """
    if not (manifest.weights_sha256 or manifest.layers_sha256):
        return  # Manifest format 1 has no hashes for some formats.
    hashes = hashes or get_backend(manifest.format).artifact.compute_hashes(path)
    if any(getattr(manifest, field) not in ("", actual) for field, actual in hashes.items()):
        raise ParityError(
            f"The weights in {path} are not those that were exported: their SHA-256 differs "
            "from the manifest's. Copy or export it again."
        )


def list_companion_files(backend: BackendSpec, path: Path) -> list[Path]:
    """Return the paths of the weights file and sidecars that `backend` writes for `path`."""
    weights_paths = (
        [get_weights_path(path, backend.weights_suffix)] if backend.weights_suffix else []
    )
    return [*weights_paths, *(get_sidecar_path(path, x) for x in backend.sidecar_suffixes)]


def get_artifact_size(path: Path) -> int:
    """Return the size in bytes of the artifact at `path`, including its weights file, if any."""
    weights_paths = [
        get_weights_path(path, backend.weights_suffix)
        for backend in BACKENDS.values()
        if backend.weights_suffix and path.suffix.lower() in backend.suffixes
    ]
    return sum(map(get_size_on_disk, (path, *weights_paths)))
