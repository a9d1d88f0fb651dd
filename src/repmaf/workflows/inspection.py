"""Inspection of a checkpoint or an artifact. Only a checkpoint needs PyTorch."""

from pathlib import Path

from repmaf.backends.artifacts import detect_backend, get_artifact_size, read_manifest
from repmaf.backends.registry import FormatName, get_backend
from repmaf.ensembles.reports import ExitsReport, PathsReport, plot_reports
from repmaf.errors import InputError
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import BatchSizeSpec, Engine, IntegerCoverage, Lowering, Source
from repmaf.manifest.tensors import TensorSpec
from repmaf.options.inspect import InspectOptions
from repmaf.types import Evidence, LayerTransformation, Precision, Target, Task
from repmaf.utils.files import validate_output_path
from repmaf.utils.naming import get_default_stem
from repmaf.utils.records import Record


class FileInfo(Record):
    """The properties that checkpoints and artifacts share."""

    path: Path | None  # None for a model that --model names, with no file.
    file_bytes: int
    source: Source
    input: InputSpec
    task: Task
    postprocessing: Postprocessing
    labels: tuple[str, ...]
    outputs: tuple[TensorSpec, ...]


class CheckpointInfo(FileInfo):
    """The result of `repmaf.inspect` for a checkpoint."""

    widths: tuple[int, ...]  # Empty for an external model.
    depths: tuple[int, ...]
    fused: bool
    fusion: FusionReport
    resumable: bool
    notes: tuple[str, ...]
    paths: PathsReport | None
    exits: ExitsReport | None
    plot: Path | None


class OnnxInfo(Record):
    """The versions and the operator counts of an ONNX graph."""

    ir_version: int
    opset: int
    operators: dict[str, int]


class ArtifactInfo(FileInfo):
    """The result of `repmaf.inspect` for an artifact."""

    format: FormatName
    precision: Precision
    kept_fp32: tuple[str, ...]
    int8_layers: dict[str, tuple[LayerTransformation, ...]]
    int8_coverage: IntegerCoverage | None
    int8_target: Target | None
    batches: BatchSizeSpec
    lowering: Lowering
    evidence: Evidence  # At export.
    tools: dict[str, str]
    engine: Engine | None
    onnx: OnnxInfo | None


def run_inspect(options: InspectOptions) -> CheckpointInfo | ArtifactInfo:
    """Describe `options.file`, as `repmaf.inspect` documents."""
    path = None if options.file is None else Path(options.file)
    plot_path = _resolve_plot_path(path, options)
    if not (path and detect_backend(path)):
        return _inspect_checkpoint(path, plot_path, options)
    if plot_path:
        raise InputError(f"--paths and --exits need the checkpoint, and {path} is an artifact.")
    options.require_unset_options(f"{path} is an artifact")
    return _inspect_artifact(path)


def _resolve_plot_path(checkpoint_path: Path | None, options: InspectOptions) -> Path | None:
    """Return the plot file of --paths and --exits, or None if neither is set."""
    if not (options.paths or options.exits):
        if options.data is not None or options.plot:
            raise InputError("--data and --plot require --paths or --exits.")
        return None
    path = Path(options.plot or f"{get_default_stem(checkpoint_path, options.model)}.paths.png")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must end in .png, .svg or .pdf, but is {path}.")
    validate_output_path(path, [checkpoint_path])
    if options.data is None:
        raise InputError("--paths and --exits need --data. Add --data DIR.")
    return path


def _inspect_artifact(path: Path) -> ArtifactInfo:
    manifest = read_manifest(path)
    quantization = manifest.quantization
    return ArtifactInfo(
        path=path,
        file_bytes=get_artifact_size(path),
        outputs=manifest.outputs,
        int8_layers=quantization.layers if quantization else {},
        int8_coverage=quantization.coverage if quantization else None,
        int8_target=quantization.target if quantization else None,
        onnx=_read_onnx_info(path) if get_backend(manifest.format).stores_onnx_graph else None,
        **{name: value for name, value in manifest if name in ArtifactInfo.model_fields},
    )


def _read_onnx_info(path: Path) -> OnnxInfo:
    # Imported late, since a device that runs another format may not have onnx.
    from repmaf.backends.onnx.artifact import read_onnx
    from repmaf.graph.protos import count_operators

    model, _ = read_onnx(path)
    return OnnxInfo(
        ir_version=model.ir_version,
        opset=max((entry.version for entry in model.opset_import), default=0),
        operators=dict(count_operators(model).most_common()),
    )


def _inspect_checkpoint(
    path: Path | None, plot_path: Path | None, options: InspectOptions
) -> CheckpointInfo:
    from repmaf.checkpoints.resolution import resolve_checkpoint  # Imports PyTorch.

    checkpoint = resolve_checkpoint(path, options.to_checkpoint_options())
    paths_report = exits_report = None
    if plot_path and options.data:
        from repmaf.benchmarking.exits import measure_exits
        from repmaf.ensembles.ablation import measure_paths

        if options.paths:
            paths_report = measure_paths(checkpoint, Path(options.data), options.progress)
        if options.exits:
            exits_report = measure_exits(checkpoint, Path(options.data), options.progress)
        plot_reports(plot_path, paths_report, exits_report)
    model = checkpoint.model
    return CheckpointInfo(
        path=path,
        file_bytes=path.stat().st_size if path else 0,
        source=checkpoint.source,
        input=model.get_input_spec(checkpoint.preprocessing),
        task=model.task,
        postprocessing=model.postprocessing,
        labels=checkpoint.labels,
        outputs=model.get_output_specs(checkpoint.preprocessing),
        widths=model.stage_widths,
        depths=model.stage_depths,
        fused=model.has_fused_weights,
        fusion=model.fuse(checkpoint.preprocessing)[1],
        resumable=bool(checkpoint.trainer),
        notes=checkpoint.notes,
        paths=paths_report,
        exits=exits_report,
        plot=plot_path,
    )
