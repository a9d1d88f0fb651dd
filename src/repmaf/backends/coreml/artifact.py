"""A Core ML artifact: a package, with the manifest in its model's metadata."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message

from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.manifest.schema import MANIFEST_KEY, Manifest, parse_manifest
from repmaf.utils.files import hash_file, translate_os_errors
from repmaf.utils.suppression import suppress_library_output


def import_coremltools() -> Any:
    try:
        with suppress_library_output("coremltools"):
            import coremltools
    except ImportError:
        raise RuntimeUnavailableError(
            "Core ML needs coremltools, on Linux or macOS. Run `pip install --pre coremltools`."
        ) from None
    return coremltools


def to_mil_name(name: str) -> str:
    """Return the identifier that a package uses for the ONNX value `name`."""
    sanitizer = import_coremltools().converters.mil.mil.passes.defs.preprocess.NameSanitizer
    return str(sanitizer(prefix="var_").sanitize_name(name, allow_prefix_underscore=False))


def is_classifier(manifest: Manifest) -> bool:
    """Return whether `manifest` describes a Core ML classifier, with labels and probabilities."""
    return manifest.input.kind == "image" and manifest.task == "classify"


@dataclass(frozen=True)
class Package:
    spec: Any
    weights_directory: Path
    manifest: Manifest


def read_package(path: Path) -> Package:
    """Parse the package at `path` without MLModel, which writes to the package that it opens."""
    directory = path / "Data" / "com.apple.CoreML"
    spec = import_coremltools().proto.Model_pb2.Model()
    with translate_os_errors("read", directory / "model.mlmodel"):
        try:
            spec.ParseFromString((directory / "model.mlmodel").read_bytes())
        except DecodeError:
            raise InputError(f"{path} is truncated or corrupt. Copy or export it again.") from None
    text = spec.description.metadata.userDefined.get(MANIFEST_KEY)
    if text is None:
        raise InputError(
            f"{path} has no repmaf manifest. Create it with `repmaf export coreml CHECKPOINT`."
        )
    return Package(spec, directory / "weights", parse_manifest(text, path))


def read_manifest(path: Path) -> Manifest:
    return read_package(path).manifest


def compute_hashes(path: Path) -> dict[str, str]:
    return _hash_package(read_package(path))


def _hash_package(package: Package) -> dict[str, str]:
    """Hash the weights file of `package` and its program, which contains the small constants."""
    program = "\n".join(_serialize_message_canonically(package.spec.mlProgram))
    with translate_os_errors("read", weights_path := package.weights_directory / "weight.bin"):
        # A program whose constants are all small has no weights file.
        has_weights = weights_path.name in program
        return {
            "weights_sha256": hash_file(weights_path)
            if has_weights
            else hashlib.sha256().hexdigest(),
            "layers_sha256": hashlib.sha256(program.encode()).hexdigest(),
        }


def write_manifest(path: Path, manifest: Manifest) -> None:
    package = read_package(path)
    text = manifest.copy_with(**_hash_package(package)).model_dump_json()
    package.spec.description.metadata.userDefined[MANIFEST_KEY] = text
    package.weights_directory.with_name("model.mlmodel").write_bytes(
        package.spec.SerializeToString()
    )


def _serialize_message_canonically(value: Any) -> Iterator[str]:
    """Yield the fields of `value` in sorted order, since protobuf serializes maps unordered."""
    if isinstance(value, Message):
        value = {field.number: item for field, item in value.ListFields()}
    if isinstance(value, Mapping):
        for key in sorted(value):
            yield repr(key)
            yield from _serialize_message_canonically(value[key])
    elif isinstance(value, str | bytes | int | float):
        yield repr(value)
    else:
        for item in value:
            yield from _serialize_message_canonically(item)
