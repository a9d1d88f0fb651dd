"""Files that accompany an artifact, such as the manifest of a format that has no metadata."""

from pathlib import Path

from repmaf.backends.spec import MANIFEST_SUFFIX
from repmaf.errors import InputError
from repmaf.manifest.schema import Manifest, parse_manifest
from repmaf.utils.files import read_text, write_atomically

_MAX_MANIFEST_BYTES = 64 << 20


def get_sidecar_path(artifact: Path, suffix: str) -> Path:
    """Return the path of `artifact`, or of its link target, with `suffix` appended."""
    artifact = artifact.resolve() if artifact.is_symlink() else artifact
    return artifact.with_name(artifact.name + suffix)


def get_weights_path(artifact: Path, suffix: str) -> Path:
    """Return the path of `artifact`, or of its link target, with the suffix set to `suffix`."""
    return get_sidecar_path(artifact, "").with_suffix(suffix)


def read_manifest(artifact: Path) -> Manifest:
    """Return the manifest in the sidecar of `artifact`, or raise InputError if it is missing."""
    path = get_sidecar_path(artifact, MANIFEST_SUFFIX)
    if not path.exists():
        raise InputError(
            f"{artifact} needs its manifest, {path.name}, in the same directory. Copy both."
        )
    return parse_manifest(read_text(path, _MAX_MANIFEST_BYTES, "a manifest"), path)


def write_manifest(artifact: Path, manifest: Manifest) -> None:
    """Write `manifest` to the sidecar of `artifact`."""
    content = manifest.model_dump_json(indent=2).encode()
    write_atomically(get_sidecar_path(artifact, MANIFEST_SUFFIX), content)
