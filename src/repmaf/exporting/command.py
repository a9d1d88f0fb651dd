"""The `export` and `tune` commands."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.backends.artifacts import (
    detect_backend,
    get_artifact_size,
    is_onnx_file,
    is_onnx_source,
)
from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.registry import get_backend
from repmaf.backends.runtimes import load_session_class
from repmaf.data.splits import Splits
from repmaf.errors import InputError
from repmaf.evaluation.gate import PREFERRED_GATE_IMAGES
from repmaf.evaluation.setup import EvaluationSetup, ModelDescription
from repmaf.evaluation.tasks import require_image_input
from repmaf.exporting.destination import get_source_path, resolve_destination
from repmaf.exporting.pipeline import ExportResult, run_export_pipeline
from repmaf.exporting.schema import ExportReport
from repmaf.exporting.settings import ExportSettings, resolve_settings
from repmaf.exporting.sources import ExportSource, OnnxSource, SourceGraph
from repmaf.graph.protos import count_operators, has_fixed_batch_size
from repmaf.manifest.schema import BatchSizeSpec
from repmaf.options.evaluation import EvaluationOptions
from repmaf.options.export import ExportOptions, TuneOptions
from repmaf.utils.resources import resolve_thread_count, start_cpu_query

if TYPE_CHECKING:
    from repmaf.verification.onnx_source import SourceModel


def run_export(options: ExportOptions, splits: Splits | None = None) -> ExportReport:
    """Export the source in `options`, as `repmaf.export` documents.

    A caller that has already decoded `options.data` for an accuracy gate passes it as `splits`.
    """
    get_backend(options.format)
    path = get_source_path(options)
    if path and is_onnx_source(path):
        return export_source_model(_load_source_model(path, options), options, splits)
    return _export_source(options, _read_onnx_source(options), splits)


def export_source_model(
    model: "SourceModel", options: ExportOptions, splits: Splits | None = None
) -> ExportReport:
    """Export a loaded source ONNX file. Its own settings replace those of a checkpoint."""
    from repmaf.exporting.from_onnx import OnnxFileSource

    if model.inputs.is_uint8 and options.input is None:
        options = options.copy_with(input="image")
    return _export_source(options, OnnxFileSource(model), splits)


def run_tune(options: TuneOptions) -> ExportReport:
    """Tune the FP32 ONNX file in `options`, as `repmaf.tune` documents."""
    path = Path(options.artifact)
    if not is_onnx_file(path):
        raise InputError(
            f"{path} is not an ONNX file. Create one with `repmaf export onnx CHECKPOINT`."
        )
    export_options = ExportOptions(
        path,
        options.output,
        tune=True,
        batch=options.batch,
        runtime=options.runtime,
        threads=options.threads,
        progress=options.progress,
    )
    if is_onnx_source(path):
        return run_export(export_options)
    proto, manifest = read_onnx(path)
    if manifest.precision != "fp32":
        raise InputError(
            f"{path} is {manifest.precision.upper()}, but only FP32 files can be tuned. "
            "Pass an FP32 export."
        )
    export_options = export_options.copy_with(tolerance=manifest.tolerance)
    return _export_source(export_options, OnnxSource(path, proto, manifest), None)


def _export_source(
    options: ExportOptions, onnx_source: ExportSource | None, splits: Splits | None
) -> ExportReport:
    """Export `onnx_source` or, if it is None, the checkpoint in `options`.

    `options` are validated before the checkpoint is loaded.
    """
    source_manifest = onnx_source.manifest if onnx_source else None
    settings = resolve_settings(options, source_manifest)
    if options.source is None and options.model is None:
        raise InputError("No model was given. Pass a checkpoint, or name a model with --model.")
    destination = resolve_destination(settings, onnx_source)
    settings.backend.exporter.require_tools()
    if options.runtime:
        load_session_class(options.runtime)

    if settings.precision == "int8":
        start_cpu_query()  # The stored outputs depend on the CPU.
    source = onnx_source or _load_checkpoint_source(options)
    settings = settings.adapt_settings_to_inputs(source.input_spec)
    if options.data is not None:
        require_image_input(source.input_spec, "INT8")
    graph = source.build_graph(settings)
    if options.data is not None and splits is None:
        ground_truth = EvaluationOptions(masks=options.masks, annotations=options.annotations)
        setup = EvaluationSetup(ModelDescription.from_manifest(graph.manifest), ground_truth)
        splits = setup.load_splits(Path(options.data), options.progress, PREFERRED_GATE_IMAGES)
    if has_fixed_batch_size(graph.proto):
        settings = _restrict_to_single_sample(settings)
    result = run_export_pipeline(graph, settings, destination, splits)
    return _build_report(destination.path, graph, result)


def _read_onnx_source(options: ExportOptions) -> OnnxSource | None:
    """Return the source in `options` if it is an ONNX export, or None if it is not an artifact."""
    path = get_source_path(options)
    backend = detect_backend(path) if path else None
    if path is None or backend is None:
        return None
    options.require_unset_options(f"{path} is an artifact")
    if not backend.stores_onnx_graph:
        raise InputError(
            f"{path} is in the {backend.title} format, which can't be converted. Export from the "
            "checkpoint or from an ONNX export."
        )
    source = OnnxSource(path, *read_onnx(path))
    source.require_convertible_graph(options)
    return source


def _load_source_model(path: Path, options: ExportOptions) -> "SourceModel":
    from repmaf.verification.onnx_source import load_source_model

    if options.example is not None:
        raise InputError(f"`example` is for a PyTorch model, but {path} is an ONNX file.")
    threads = resolve_thread_count(options.threads)
    return load_source_model(path, options.to_checkpoint_options(), threads)


def _restrict_to_single_sample(settings: ExportSettings) -> ExportSettings:
    """Return `settings` for a graph whose batch size is fixed at 1."""
    options = settings.options
    if max(*options.batch_sizes, options.max_batch or 1, 1) > 1 or options.chunk:
        raise InputError(
            f"The graph of {options.source} is valid only for a batch size of 1. Remove --batch, "
            "--max-batch and --chunk, or export the file with a dynamic batch size."
        )
    is_range = settings.batch_sizes.largest is not None
    batch_sizes = BatchSizeSpec(largest=1, optimum=1) if is_range else BatchSizeSpec(listed=(1,))
    return replace(settings, batch_sizes=batch_sizes)


def _load_checkpoint_source(options: ExportOptions) -> ExportSource:
    from repmaf.exporting.from_checkpoint import CheckpointSource  # Imports torch.

    return CheckpointSource(options)


def _build_report(path: Path, source: SourceGraph, result: ExportResult) -> ExportReport:
    manifest = result.manifest
    return ExportReport(
        path=path,
        format=manifest.format,
        precision=manifest.precision,
        file_bytes=get_artifact_size(path),
        source=manifest.source,
        input=manifest.input,
        batches=manifest.batches,
        task=manifest.task,
        postprocessing=manifest.postprocessing,
        classes=len(manifest.labels),
        outputs=manifest.outputs,
        fusion=source.fusion,
        convolutions=count_operators(source.proto)["Conv"],
        kept_fp32=manifest.kept_fp32,
        lowering=manifest.lowering,
        tuning=result.tuning,
        int8=result.int8,
        evidence=manifest.evidence,
        parity=result.parity,
        notes=(*source.notes, *result.notes),
    )
