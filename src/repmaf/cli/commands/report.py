"""`repmaf report`."""

from typing import TYPE_CHECKING

from repmaf.backends.registry import BACKENDS
from repmaf.cli.accuracy import format_score
from repmaf.cli.command import Command, FlagOverride
from repmaf.cli.formatting import format_note_fields, format_speedup
from repmaf.cli.terminal import Field, print_fields, print_table
from repmaf.options.report import ReportOptions
from repmaf.utils.text import format_count, format_title

if TYPE_CHECKING:
    from repmaf.reporting.schema import ComparisonReport, ReportEntry


def _render_comparison(report: "ComparisonReport") -> None:
    names = dict.fromkeys(score.name for entry in report.entries for score in entry.scores)
    other_names = [name for name in names if name not in (report.metric, "agreement")]
    print_table(
        (
            "",
            "runtime",
            "status",
            "ms",
            "vs stock (95% CI)",
            report.metric_title,
            *other_names,
            "file MB",
        ),
        (
            (
                entry.name,
                entry.runtime,
                entry.status,
                f"{entry.compute_latency_ms(report.batch):.2f}" if entry.timing else "",
                format_speedup(entry.speedup),
                *(_format_cell(entry, name) for name in (report.metric, *other_names)),
                f"{entry.file_bytes / 1e6:.2f}" if entry.file_bytes else "",
            )
            for entry in report.entries
        ),
    )
    images = format_count(report.images, "image")
    if score := report.checkpoint_score:
        images += f"; the checkpoint has {score.value:.2f}%"
    fields: list[Field] = [
        (f"{format_title(report.metric_title)} on" if score else "Scored on", images),
        *format_note_fields(report.notes),
    ]
    for entry in report.entries:
        if entry.status == "failed":
            fields.append(("Failed", f"{entry.name}: {entry.problem}"))
    if report.fastest_exact is not None and report.fastest_exact != report.fastest:
        fields.append(("Fastest FP32", report.entries[report.fastest_exact].command))
    if report.fastest is not None:
        fields.append(("Fastest", report.entries[report.fastest].command))
    fields.append(("Wrote", f"{report.page} and {report.page.with_suffix('.json')}"))
    print_fields(fields)


def _format_cell(entry: "ReportEntry", score_name: str) -> str:
    """Return the score called `score_name` of a timed `entry`, without a percent sign."""
    scores = [score for score in entry.scores if score.name == score_name and entry.timing]
    return format_score(scores[0], has_interval=False).removesuffix("%") if scores else ""


COMMAND = Command(
    name="report",
    example="repmaf report model.pth --data photos",
    options_class=ReportOptions,
    render=_render_comparison,
    flag_overrides={"formats": FlagOverride(f"Any of {', '.join(BACKENDS)}. Default: all.")},
)
