"""Loading the model that `bench` measures: an artifact, its source, or both."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.backends.artifacts import is_onnx_file, is_onnx_source, require_intact_weights
from repmaf.backends.registry import get_backend
from repmaf.benchmarking.settings import BenchSettings
from repmaf.data.splits import LabeledModel
from repmaf.errors import InputError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Manifest
from repmaf.verification.parity import ParityReference, describe_origin

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint
    from repmaf.verification.onnx_source import SourceModel


@dataclass(frozen=True)
class BenchmarkSubject:
    """The model under test. Its description comes from the artifact, if there is one."""

    architecture: str
    task: str
    input_spec: InputSpec
    labeled_model: LabeledModel
    parity_reference: ParityReference
    checkpoint: "Checkpoint | None" = None
    artifact_path: Path | None = None
    manifest: Manifest | None = None  # Of the artifact, or of an export of `onnx_source`.
    onnx_source: "SourceModel | None" = None
    notes: tuple[str, ...] = ()


def load_artifact_subject(
    path: Path, manifest: Manifest, settings: BenchSettings
) -> BenchmarkSubject:
    """Load the artifact at `path`. Its checkpoint, if specified, is the parity reference."""
    require_intact_weights(path, manifest)
    stored_reference = ParityReference.from_manifest(manifest)
    subject = BenchmarkSubject(
        architecture=manifest.source.architecture,
        task=manifest.task,
        input_spec=manifest.input,
        labeled_model=manifest,
        parity_reference=stored_reference,
        artifact_path=path,
        manifest=manifest,
    )
    options = settings.options
    if not (options.checkpoint or options.factory):
        return subject
    checkpoint_path = None if options.checkpoint is None else Path(options.checkpoint)
    threads = settings.session_options.threads
    tolerance = None if manifest.quantization else stored_reference.tolerance
    if checkpoint_path and is_onnx_file(checkpoint_path):
        from repmaf.verification.onnx_source_check import check_onnx_source

        checkpoint_options = options.to_checkpoint_options()
        check = check_onnx_source(path, manifest, checkpoint_path, checkpoint_options, threads)
        return replace(
            subject,
            parity_reference=check.expected.replace_tolerance(tolerance),
            onnx_source=check.model,
            notes=(*check.notes, *_validate_onnx_baseline(check.model, settings)),
        )

    # These modules import torch, which timing an artifact alone does not require.
    from repmaf.checkpoints.resolution import resolve_artifact_source
    from repmaf.verification.checkpoint_reference import compute_parity_reference

    checkpoint = resolve_artifact_source(checkpoint_path, manifest, options.to_checkpoint_options())
    reference = compute_parity_reference(
        settings.runtime.name, checkpoint, manifest.input, threads, manifest.reference
    )
    return replace(
        subject, checkpoint=checkpoint, parity_reference=reference.replace_tolerance(tolerance)
    )


def load_onnx_subject(path: Path, settings: BenchSettings) -> BenchmarkSubject:
    """Load the source ONNX file at `path`, which is its own parity reference."""
    from repmaf.exporting.from_onnx import build_source_manifest
    from repmaf.verification.onnx_source import load_source_model

    if settings.runtime.format is None:
        raise InputError(
            f"The {settings.runtime.name} runtime runs a PyTorch checkpoint, but {path} is an ONNX "
            "file. Choose another --runtime."
        )
    threads = settings.session_options.threads
    model = load_source_model(path, settings.options.to_checkpoint_options(), threads)
    notes = _validate_onnx_baseline(model, settings)
    manifest = build_source_manifest(model, model.inputs.spec, threads)
    reference = manifest.reference
    return BenchmarkSubject(
        architecture=manifest.source.architecture,
        task=manifest.task,
        input_spec=manifest.input,
        labeled_model=manifest,
        parity_reference=ParityReference(manifest.input, reference, describe_origin(reference)),
        manifest=manifest,
        onnx_source=model,
        notes=notes,
    )


def _validate_onnx_baseline(model: "SourceModel", settings: BenchSettings) -> tuple[str, ...]:
    """Return the notes on `model` as the baseline of --compare, or raise InputError."""
    if not settings.options.compare:
        return ()
    from repmaf.exporting.onnx_baseline import find_fixed_batch_size

    assert settings.runtime.format is not None
    backend = get_backend(settings.runtime.format)
    batch_size = find_fixed_batch_size(model)
    cause = None
    if backend.converts_from_pytorch:
        cause = f"the stock converter of {backend.title} needs a PyTorch checkpoint"
    elif not is_onnx_source(model.file.path):
        cause = "it is repmaf's own export"
    elif model.postprocessing.nms:
        cause = "it doesn't have the NMS of --nms"
    elif batch_size not in (None, 1):
        cause = f"its batch size is fixed at {batch_size}, and must be 1 or dynamic"
    if cause:
        raise InputError(
            f"--compare can't use {model.file.path} as the baseline: {cause}. Remove --compare."
        )
    if batch_size and max(settings.batch_sizes) > 1:
        return (f"{model.file.path} has a batch size of 1, so stock runs one sample at a time.",)
    return ()


def load_checkpoint_subject(path: Path | None, settings: BenchSettings) -> BenchmarkSubject:
    """Load the checkpoint at `path`, the model that --model names, or else a seeded model."""
    # These modules import torch, which timing an artifact alone does not require.
    from repmaf.checkpoints.resolution import build_seeded_checkpoint, resolve_checkpoint
    from repmaf.verification.checkpoint_reference import compute_parity_reference

    checkpoint_options = settings.options.to_checkpoint_options()
    if path or settings.options.factory:
        checkpoint = resolve_checkpoint(path, checkpoint_options)
    else:
        checkpoint = build_seeded_checkpoint(checkpoint_options)
    input_spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
    threads = settings.session_options.threads
    reference = compute_parity_reference(settings.runtime.name, checkpoint, input_spec, threads)
    return BenchmarkSubject(
        architecture=checkpoint.source.architecture,
        task=checkpoint.model.task,
        input_spec=input_spec,
        labeled_model=checkpoint,
        parity_reference=reference,
        checkpoint=checkpoint,
        notes=checkpoint.notes,
    )
