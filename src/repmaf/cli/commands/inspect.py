"""`repmaf inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND
from repmaf.cli import formatting
from repmaf.cli.accuracy import format_transformation_fields, render_coverage
from repmaf.cli.command import Command
from repmaf.cli.terminal import Field, print_fields, print_line, print_table
from repmaf.options.inspect import InspectOptions
from repmaf.utils.text import format_truncated_list

if TYPE_CHECKING:
    from repmaf.backends.spec import BackendSpec
    from repmaf.ensembles.reports import ExitsReport, PathsReport
    from repmaf.workflows.inspection import ArtifactInfo, CheckpointInfo, FileInfo

_MAX_LABELS = 10


def _render_info(info: CheckpointInfo | ArtifactInfo) -> None:
    from repmaf.workflows.inspection import ArtifactInfo  # Imported late, so that `--help` is fast.

    if isinstance(info, ArtifactInfo):
        _render_artifact(info)
    else:
        _render_checkpoint(info)


def _format_file_fields(info: FileInfo, backend: BackendSpec) -> list[Field]:
    size = formatting.format_megabytes(info.file_bytes)
    fields: list[Field] = [
        ("File", f"{info.path} ({size})" if info.path else None),
        ("Model", info.source.architecture),
        ("Checkpoint", f"SHA-256 {info.source.sha256}" if info.source.sha256 else None),
        ("Weights", info.source.weights or None),
        ("Task", info.task),
        ("Input", formatting.format_input(info.input, backend)),
        ("Input sizes", formatting.format_input_sizes(info.input, backend)),
    ]
    if info.task != "classify":
        fields.append(("Output", formatting.format_tensors(info.outputs, backend)))
    fields += formatting.format_box_fields(info.postprocessing)
    if info.labels:
        labels = format_truncated_list(info.labels, _MAX_LABELS)
        fields.append(("Labels", f"{len(info.labels)}: {labels}"))
    return fields


def _render_artifact(info: ArtifactInfo) -> None:
    format_description = info.format
    operators = None
    if graph := info.onnx:
        format_description += f", opset {graph.opset}, IR version {graph.ir_version}"
        operators = ", ".join(f"{count} {name}" for name, count in graph.operators.items())
    if engine := info.engine:
        format_description += f", built by {engine.library} {engine.version} for {engine.gpu}"
    print_fields(
        [
            *_format_file_fields(info, BACKENDS[info.format]),
            ("Format", format_description),
            formatting.format_precision_field(info.precision, info.kept_fp32),
            ("Batch sizes", str(info.batches)),
            ("Operators", operators),
            *format_transformation_fields(info.int8_layers),
            *formatting.format_lowering_fields(info.lowering),
            ("At export", info.evidence),
            ("Versions", formatting.format_versions(info.tools)),
            ("Target", info.int8_target),
        ]
    )
    if info.int8_coverage:
        render_coverage(info.int8_coverage)


def _render_checkpoint(info: CheckpointInfo) -> None:
    fields = _format_file_fields(info, GRAPH_BACKEND)
    if info.widths:
        stages = zip(info.depths, info.widths, strict=True)
        sizes = ", ".join(f"{depth} x {width}" for depth, width in stages)
        fields.append(("Stages", f"{sizes} (blocks x width)"))
        fields.append(("Form", "fused" if info.fused else "training"))
    fields += [
        *formatting.format_fusion_fields(info.fusion, info.fusion.convolutions_after),
        *formatting.format_fused_fields(info.fusion),
        *formatting.format_unfused_fields(info.fusion),
        ("Resumable", "yes" if info.resumable else "no"),
        *formatting.format_note_fields(info.notes),
        ("Plot", str(info.plot) if info.plot else None),
    ]
    print_fields(fields)
    if info.paths:
        _render_paths(info.paths)
    if info.exits:
        _render_exits(info.exits)


def _render_paths(report: PathsReport) -> None:
    top1 = formatting.format_interval(report.top1, ".2f", "%")
    print_line(f"Top-1 is {top1} on {report.images:,} images in {report.folder}.")
    print_table(
        ("Path", "Top-1 alone (95% CI)", "Without it", "Points lost (95% CI)"),
        (
            (
                path.name,
                formatting.format_interval(path.alone, ".1f"),
                f"{path.without.value:.1f}",
                formatting.format_interval(path.drop, ".1f"),
            )
            for path in report.paths
        ),
    )


def _render_exits(report: ExitsReport) -> None:
    metric = "Top-1" if report.labelled else "Agreement"
    score = formatting.format_interval(report.top1, ".2f", "%")
    print_line(f"{metric} is {score} on {report.images:,} images. Timed on {report.runtime}.")
    print_table(
        ("Exit", f"{metric}, refitted (95% CI)", "p50 ms", "Speed over the last"),
        (
            (
                str(early_exit.block),
                formatting.format_interval(early_exit.top1, ".1f"),
                f"{early_exit.p50_ms:.2f}",
                f"{early_exit.speedup.value:.2f}x",
            )
            for early_exit in report.exits
        ),
    )


COMMAND = Command(
    name="inspect",
    example="repmaf inspect model.onnx",
    options_class=InspectOptions,
    render=_render_info,
)
