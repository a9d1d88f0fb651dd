"""`repmaf bench`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from repmaf.cli.accuracy import format_score
from repmaf.cli.command import Command
from repmaf.cli.formatting import (
    format_interval,
    format_machine_fields,
    format_note_fields,
    format_speedup,
)
from repmaf.cli.runtime_choices import TIMED_RUNTIMES
from repmaf.cli.terminal import Field, print_fields, print_table
from repmaf.options.bench import BenchOptions
from repmaf.utils.text import format_count

if TYPE_CHECKING:
    from repmaf.benchmarking.schema import BenchReport, Measurement


def render_benchmark(report: "BenchReport") -> None:
    """Print the benchmark's setup, one row per measurement, and the changes from the baseline."""
    print_fields(_format_setup_fields(report))
    has_device_timings = not all(entry.host_copies for entry in report.measurements)
    peers = sorted({name for entry in report.measurements for name in entry.peer_speedups})
    rows = [_format_row(entry, peers, has_device_timings) for entry in report.measurements]
    all_headings = dict.fromkeys(heading for row in rows for heading in row)
    headings = [heading for heading in all_headings if any(row.get(heading) for row in rows)]
    print_table(headings, ([row.get(heading, "") for heading in headings] for row in rows))
    for change in report.changes:
        if change.slower:
            print_fields([("SLOWER", str(change))])
        else:
            print_fields([("Baseline", f"{change}: passed, within the limit or the noise")])


def _format_setup_fields(report: "BenchReport") -> list[Field]:
    model = report.model
    if not report.input.tensors:
        height, width = report.input.preprocessing.size
        model += f" at {height}x{width}"
    is_other_task = report.images and not report.top1_images
    parities = {entry.name: entry.parity for entry in report.measurements}
    return [
        ("Model", f"{model}, {format_count(report.threads, 'thread')}"),
        *format_note_fields(report.notes),
        *format_machine_fields(report.machine),
        ("Top-1 on", format_count(report.top1_images, "image") if report.top1_images else None),
        ("Images", f"{report.images:,} in {report.data}" if is_other_task else None),
        *(
            ("Run on", f"{name}: {parity.runtime}, {parity.device}")
            for name, parity in parities.items()
        ),
    ]


def _format_row(
    measurement: "Measurement", peers: Sequence[str], has_device_timings: bool
) -> dict[str, str]:
    """Return the cells of `measurement` by column heading. A cell that does not apply is empty."""
    timing = measurement.timing
    other_scores = measurement.scores[measurement.top1 is not None :]
    host_copies = "with" if measurement.host_copies else "without"
    return {
        "": measurement.name,
        "batch": str(measurement.batch),
        "precision": measurement.parity.precision,
        "host copies": host_copies if has_device_timings else "",
        "images/s (95% CI)": format_interval(timing.images_per_second, ",.1f"),
        "vs stock (95% CI)": format_speedup(measurement.speedup),
        **{f"vs {peer}": format_speedup(measurement.peer_speedups.get(peer)) for peer in peers},
        "top-1": "" if measurement.top1 is None else f"{measurement.top1:.2f}",
        **{f"{score.name} (95% CI)": format_score(score) for score in other_scores},
        "p50 ms": f"{timing.p50_ms:.2f}",
        "p90 ms": f"{timing.p90_ms:.2f}",
        "p99 ms": f"{timing.p99_ms:.2f}",
        "calls": str(timing.calls),
        "load s": f"{measurement.footprint.load_seconds:.2f}",
        "peak MB": f"{measurement.footprint.peak_memory_bytes / 1e6:,.0f}",
        "file MB": f"{measurement.file_bytes / 1e6:.1f}",
        "error": f"{measurement.parity.error:.1e}",
    }


COMMAND = Command(
    name="bench",
    example="repmaf bench model.pth --batch 1,64 --compare",
    options_class=BenchOptions,
    render=render_benchmark,
    flag_overrides={"runtime": TIMED_RUNTIMES},
)
