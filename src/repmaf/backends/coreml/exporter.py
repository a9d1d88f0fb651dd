"""Export to a Core ML package that takes one image, or tensors, at enumerated shapes."""

import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from repmaf.backends.coreml import LABEL_NAME, PROBABILITIES_NAME
from repmaf.backends.coreml.artifact import (
    import_coremltools,
    is_classifier,
    read_manifest,
    write_manifest,
)
from repmaf.backends.coreml.features import get_minimum_target, list_input_features
from repmaf.backends.library_errors import translate_library_errors
from repmaf.errors import InputError
from repmaf.manifest.schema import MANIFEST_KEY, BatchSizeSpec, Manifest, get_installed_versions
from repmaf.manifest.tensors import INPUT_NAME, OUTPUT_NAME
from repmaf.types import InputKind
from repmaf.utils.files import create_temporary_directory
from repmaf.utils.suppression import suppress_library_output
from repmaf.utils.text import format_truncated_list

if TYPE_CHECKING:
    from torch import nn

DEFAULT_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_SOFTMAX_NAME = "class_probabilities"
_MAX_ENUMERATED_SHAPES = 128  # Core ML's limit.
# These create FP32 constants, and so fail on a program that already has FP16 operations.
_FP32_ONLY_PASSES = {"common::fuse_elementwise_to_batchnorm", "common::use_reflection_padding"}
_TEMPORARY_COPY_COUNT = 2
_TEMPORARY_OVERHEAD_BYTES = 500_000
_VISION_OPTIONS = {"stretch": "scaleFill", "pad": "scaleFit", "crop": "centerCrop"}


def require_tools() -> None:
    import_coremltools()


def resolve_batch_sizes(
    input_kind: InputKind, sizes: Sequence[int], max_size: int | None, input_count: int
) -> BatchSizeSpec:
    if max_size is not None:
        raise InputError(
            f"Core ML doesn't support --max-batch {max_size}. "
            "List the batch sizes, as in --batch 1,8."
        )
    if input_kind == "image":
        if set(sizes) - {1}:
            raise InputError(
                f"A package with image input supports only batch 1, not {max(sizes)}. "
                "Add --input tensor."
            )
        return BatchSizeSpec(listed=(1,))
    if input_count > 1 and not sizes:  # Before iOS 18, only one input can have enumerated shapes.
        return BatchSizeSpec(listed=(1,))
    listed = sorted({1, *(sizes or DEFAULT_BATCH_SIZES)})
    if len(listed) > _MAX_ENUMERATED_SHAPES:
        raise InputError(
            f"Core ML accepts at most {_MAX_ENUMERATED_SHAPES} batch sizes, "
            f"but --batch has {len(listed)}."
        )
    return BatchSizeSpec(listed=tuple(listed))


def export_graph(graph: onnx.ModelProto, manifest: Manifest, path: Path, destination: Path) -> None:
    require_tools()  # The next import needs coremltools.
    from repmaf.backends.coreml.program import build_program

    _validate_manifest(manifest)
    with _create_conversion_directory(graph.ByteSize()) as directory:
        # The graph already has each layer's precision.
        _write_package(build_program(graph, manifest), manifest, path, directory, to_fp16=False)
    _finalize_package(path)


def export_module(module: "nn.Module", manifest: Manifest, path: Path) -> None:
    """Write coremltools' own conversion of `module`, which maps NCHW tensors to a tuple, to `path`.

    The default batch sizes are reduced to 1, since few modules convert with a symbolic batch.

    Raises:
        InputError: If torch.export or coremltools doesn't support the module.
    """
    from repmaf.backends.coreml.module_conversion import convert_module

    if manifest.batches.listed == DEFAULT_BATCH_SIZES:
        manifest = manifest.copy_with(batches=BatchSizeSpec(listed=(1,)))
    # The program doesn't name the outputs of the model's blocks, so they can't be checked.
    manifest = manifest.copy_with(reference=manifest.reference.copy_with(blocks={}))
    _validate_manifest(manifest)
    model_bytes = sum(tensor.nbytes for tensor in module.state_dict().values())
    with _create_conversion_directory(model_bytes) as directory:
        program = convert_module(module, manifest)
        _write_package(program, manifest, path, directory, to_fp16=manifest.precision == "fp16")
    _finalize_package(path)


def _validate_manifest(manifest: Manifest) -> None:
    """Raise InputError if a package can't have the inputs or the labels of `manifest`."""
    inputs = list_input_features(manifest)
    if len(inputs) > 1 and manifest.batches.listed != (1,):
        raise InputError(
            f"A package with {len(inputs)} inputs supports only batch 1. Remove --batch."
        )
    if len(names := [feature.name for feature in inputs if len(feature.shapes) > 1]) > 1:
        raise InputError(
            f"Only one input of a package can have several sizes, but {', '.join(names)} would. "
            "Remove --sizes and --dynamic-size."
        )
    if (shape_count := max(len(feature.shapes) for feature in inputs)) > _MAX_ENUMERATED_SHAPES:
        raise InputError(
            f"Core ML accepts at most {_MAX_ENUMERATED_SHAPES} input shapes, but --batch and "
            f"--sizes have {shape_count} combinations. Shorten either list."
        )
    label_counts = Counter(manifest.labels if is_classifier(manifest) else ())
    if duplicates := [label for label, count in label_counts.items() if count > 1]:
        raise InputError(
            "Core ML keys probabilities by label, and these labels are duplicates: "
            f"{format_truncated_list(duplicates)}. Pass distinct labels with --labels, or add "
            "--input tensor."
        )


@contextmanager
def _create_conversion_directory(model_bytes: int) -> Iterator[Path]:
    """Yield a temporary directory, and translate coremltools' exceptions to InputError."""
    with suppress_library_output("coremltools"), create_temporary_directory() as directory:
        # coremltools' native code doesn't report a failed write as an OSError.
        required_bytes = _TEMPORARY_COPY_COUNT * model_bytes + _TEMPORARY_OVERHEAD_BYTES
        if (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
            raise InputError(
                f"Can't write {tempfile.gettempdir()}: the Core ML conversion needs "
                f"{required_bytes / 1e6:.1f} MB, and {free_bytes / 1e6:.1f} MB of space is left. "
                "Free some, or set TMPDIR to another directory."
            )
        with translate_library_errors("coremltools", "convert"):
            yield directory


def _write_package(
    program: Any, manifest: Manifest, path: Path, directory: Path, *, to_fp16: bool
) -> None:
    """Optimize `program` in the temporary `directory`, and save it to `path` with `manifest`."""
    ct = import_coremltools()
    classifier = None
    if is_classifier(manifest):
        _append_softmax(program.functions["main"])
        classifier = ct.ClassifierConfig(list(manifest.labels), LABEL_NAME, _SOFTMAX_NAME)
    fp16_precision = ct.transform.FP16ComputePrecision(lambda op: op.name != _SOFTMAX_NAME)
    passes = ct.PassPipeline.DEFAULT
    if manifest.precision != "fp32" and not to_fp16:
        passes.remove_passes(_FP32_ONLY_PASSES)
    model = ct.convert(
        program,
        inputs=[feature.build_type() for feature in list_input_features(manifest)],
        classifier_config=classifier,
        compute_precision=fp16_precision if to_fp16 else ct.precision.FLOAT32,
        pass_pipeline=passes,
        convert_to="mlprogram",
        minimum_deployment_target=get_minimum_target(manifest),
        skip_model_load=True,
        # The default directory is not removed if the process is killed.
        package_dir=str(directory / "model.mlpackage"),
    )
    tools = manifest.tools | get_installed_versions("coremltools")
    _set_descriptions(model, manifest.copy_with(tools=tools))
    model.save(str(path))


def _append_softmax(function: Any) -> None:
    """Also return the softmax of the first output: a classifier's outputs derive from it."""
    mil = import_coremltools().converters.mil.mil
    logits = function.outputs[0]
    # Each operation in the program of a module must have a source location.
    scopes = [mil.scope.ScopeInfo(source, data) for source, data in logits.scopes.items()]
    with function, mil.Builder.scope(*scopes):
        function.set_outputs([*function.outputs, mil.Builder.softmax(x=logits, name=_SOFTMAX_NAME)])


def _finalize_package(path: Path) -> None:
    """Add the hashes to the manifest of the package at `path`, and set its permissions."""
    write_manifest(path, read_manifest(path))
    # Some files of the package were created as temporary files, with owner-only permissions.
    for part in path.rglob("*"):
        shutil.copymode(path / ("Data" if part.is_dir() else "Manifest.json"), part)


def _set_descriptions(model: Any, manifest: Manifest) -> None:
    """Store `manifest` in `model`, and set the descriptions that Xcode displays."""
    preprocessing = manifest.input.preprocessing
    labels = manifest.labels if manifest.task == "classify" else ()
    kind = f" image classifier, {len(labels)} classes" if labels else ""
    model.short_description = (
        f"{manifest.source.architecture}{kind}, {manifest.precision.upper()}, exported by repmaf."
    )
    model.version = manifest.source.sha256[:12]
    model.user_defined_metadata[MANIFEST_KEY] = manifest.model_dump_json()
    if labels:
        model.output_description[OUTPUT_NAME] = "The score of each class, before the softmax."
    if is_classifier(manifest):
        model.user_defined_metadata["com.apple.coreml.model.preview.type"] = "imageClassifier"
        model.output_description[LABEL_NAME] = "The most probable class."
        model.output_description[PROBABILITIES_NAME] = "The probability of each class."
    if manifest.input.kind == "image":
        # Vision can't crop a margin, or pad with a gray level.
        has_option = preprocessing.scaled_size == preprocessing.size and not preprocessing.fill
        option = f" ({_VISION_OPTIONS[preprocessing.resize]})" if has_option else ""
        model.input_description[INPUT_NAME] = f"RGB: {preprocessing.resize_description}{option}."
    elif not manifest.input.tensors:
        scaling = (
            f"(pixel / 255 - {preprocessing.mean}) / {preprocessing.std}"
            if preprocessing.mean
            else "normalized"
        )
        model.input_description[INPUT_NAME] = f"RGB images as NCHW, {scaling}."
