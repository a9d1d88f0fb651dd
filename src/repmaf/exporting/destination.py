"""Choosing the output path of an export, which must not overwrite an input or an unrelated file."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from repmaf.backends.artifacts import list_companion_files, read_manifest, require_intact_weights
from repmaf.backends.sidecar import get_sidecar_path
from repmaf.errors import InputError, ParityError
from repmaf.exporting.settings import ExportSettings
from repmaf.exporting.sources import ExportSource
from repmaf.options.export import ExportOptions
from repmaf.utils.files import validate_output_path
from repmaf.utils.naming import get_default_stem


@dataclass(frozen=True)
class Destination:
    """A validated output path."""

    path: Path
    # Set if the source is the artifact's own ONNX sidecar, which is then not overwritten.
    preserved_sidecar_suffix: str | None


def resolve_destination(settings: ExportSettings, onnx_source: ExportSource | None) -> Destination:
    """Return the output path of an export, or raise InputError if it must not be written.

    `onnx_source` is the source, if that is an ONNX file.
    """
    options = settings.options
    backend = settings.backend
    source = get_source_path(options)
    source_manifest = onnx_source.manifest if onnx_source else None
    inputs = [source, options.labels, *(onnx_source.data_paths if onnx_source else ())]
    if options.output:
        path = Path(options.output)
    else:
        path = _get_default_path(settings, is_from_onnx=onnx_source is not None)
    validate_output_path(path, inputs, directory_marker=backend.directory_marker)
    if path.suffix.lower() not in backend.suffixes:
        raise InputError(
            f"--output must end in {backend.suffixes[0]} for {backend.title}, but it is {path}."
        )
    if options.output is None and path.exists() and not _is_artifact(path):
        raise InputError(
            f"The default output {path} exists, and is not a repmaf artifact. Set the output with "
            "-o, which may overwrite that file."
        )

    preserved_suffix = None
    preserved_path = None
    has_same_precision = source_manifest and source_manifest.precision == settings.precision
    if source and has_same_precision and backend.onnx_sidecar_suffix:
        sidecar_path = get_sidecar_path(path, backend.onnx_sidecar_suffix)
        if source.resolve() == sidecar_path.resolve():
            preserved_suffix = backend.onnx_sidecar_suffix
            preserved_path = sidecar_path
    for companion in list_companion_files(backend, path):
        if companion != preserved_path:
            validate_output_path(companion, inputs)
        # A checkpoint or another tool's file may have the same name as a weights file.
        if companion.exists() and not (path.exists() or companion.name.startswith(path.name)):
            raise InputError(
                f"{companion} exists, and is not part of an earlier export. Choose another -o."
            )
    return Destination(path, preserved_suffix)


def get_source_path(options: ExportOptions) -> Path | None:
    """Return `options.source` as a Path, or None if the source is not a file."""
    return Path(options.source) if isinstance(options.source, str | PathLike) else None


def _get_default_path(settings: ExportSettings, is_from_onnx: bool) -> Path:
    stem = get_default_stem(get_source_path(settings.options), settings.options.model)
    suffixes = settings.backend.suffixes
    if is_from_onnx and settings.backend.stores_onnx_graph:
        variant = "tuned" if settings.applies_lowering else settings.precision
        return Path(f"{stem}.{variant}{suffixes[0]}")
    if is_from_onnx and stem.name.lower().endswith(suffixes):
        return stem  # The source is a sidecar: model.engine.onnx maps to model.engine.
    return Path(f"{stem}{suffixes[0]}")


def _is_artifact(path: Path) -> bool:
    """Return whether `path` has a manifest that describes it."""
    try:
        manifest = read_manifest(path)
        if manifest.engine:  # Another tool may have replaced the engine, and left the sidecar.
            require_intact_weights(path, manifest)
    except (InputError, ParityError):
        return False
    return True
