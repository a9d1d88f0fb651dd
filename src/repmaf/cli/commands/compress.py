"""`repmaf compress`."""

from typing import TYPE_CHECKING

from repmaf.cli.accuracy import format_split_fields, render_gate
from repmaf.cli.command import Command
from repmaf.cli.formatting import format_interval, format_note_fields
from repmaf.cli.terminal import print_fields, print_line, print_table
from repmaf.options.compress import CompressOptions

if TYPE_CHECKING:
    from repmaf.compression.schema import CompressionCandidate, CompressReport


def _render_compression(report: "CompressReport") -> None:
    print_table(
        ["blocks", "parameters", "INT8 MB", "minutes", "speed", "points lost (95% CI)", ""],
        (
            [
                candidate.shape,
                f"{candidate.parameters:,}",
                f"{candidate.int8_bytes / 1e6:.2f}",
                f"{candidate.seconds / 60:.1f}",
                f"{candidate.speedup:.1f}x",
                format_interval(candidate.drop, ".2f"),
                "chosen" if candidate == report.chosen else _format_status(candidate),
            ]
            for candidate in report.candidates
        ),
    )
    print_line(
        "Speed is in INT8, relative to the original in INT8. Points are lost on the validation set."
    )
    test_count = report.gate.images if report.gate else 0
    print_fields(
        [
            ("Wrote", str(report.path) if report.path else None),
            ("Duration", f"{report.seconds / 60:.1f} minutes on {report.device}"),
            *format_note_fields(report.notes),
            *format_split_fields(report.splits, "Distillation", report.training_images, test_count),
        ]
    )
    if report.gate:
        render_gate(report.gate, "original", "compressed INT8")


def _format_status(candidate: "CompressionCandidate") -> str:
    if candidate.speedup <= 1:
        return "not faster"
    return "passed" if candidate.passed else "failed"


COMMAND = Command(
    name="compress",
    example="repmaf compress model.pth --data photos --minutes 30",
    options_class=CompressOptions,
    render=_render_compression,
)
