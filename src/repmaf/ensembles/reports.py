"""The reports of `ensemble`, `inspect --paths` and `inspect --exits`, and their plot."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.ensembles.spec import EnsembleSpec
from repmaf.evaluation.intervals import PairedDrop, ProportionEstimate
from repmaf.timing.statistics import Estimate
from repmaf.utils.files import write_atomically
from repmaf.utils.records import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class HeadRefit(Record):
    """The top-1 accuracy of the full model (`before`), and of its refitted early exit."""

    labelled: bool  # If false, the full model's predictions are the targets.
    images: int
    before: ProportionEstimate
    after: ProportionEstimate


class EnsembleReport(Record):
    """The result of `repmaf.ensemble`."""

    path: Path
    model: str
    spec: EnsembleSpec
    paths: tuple[str, ...]
    parameters: int
    refit: HeadRefit | None
    notes: tuple[str, ...]


class PathContribution(Record):
    """The top-1 accuracy of one path alone and of all other paths, with the original head."""

    name: str
    alone: ProportionEstimate
    without: ProportionEstimate
    drop: PairedDrop  # The accuracy drop when the path is removed.


class PathsReport(Record):
    """The ablation of every path."""

    folder: str
    images: int
    top1: ProportionEstimate
    paths: tuple[PathContribution, ...]


class EarlyExit(Record):
    """The accuracy and latency of the model that ends after `block`, with a refitted head."""

    block: int
    top1: ProportionEstimate
    p50_ms: float
    speedup: Estimate  # Relative to the last exit.


class ExitsReport(Record):
    """The accuracy and latency of every early exit."""

    runtime: str
    labelled: bool  # If false, each top-1 is the agreement with the full model.
    images: int
    top1: ProportionEstimate  # Of the full model, with its original head.
    exits: tuple[EarlyExit, ...]


def plot_reports(file: Path, paths: PathsReport | None, exits: ExitsReport | None) -> None:
    """Plot the reports that are not None to `file`, whose suffix selects the image format."""
    from matplotlib.figure import Figure  # Imported lazily, since the import is slow.

    panel_count = (2 if paths else 0) + (1 if exits else 0)
    figure = Figure((9, 3.2 * panel_count), layout="constrained")
    panels = list(figure.subplots(panel_count, squeeze=False).flat)
    if paths:
        names = [path.name for path in paths.paths]
        _plot_bars(panels[0], names, [path.alone for path in paths.paths], "top-1 alone (%)")
        _plot_bars(panels[1], names, [path.drop for path in paths.paths], "points lost without it")
    if exits:
        _plot_exits(panels[-1], exits)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file.suffix[1:].lower())
    write_atomically(file, buffer.getbuffer())


def _plot_bars(
    axes: "Axes", names: list[str], estimates: Sequence[ProportionEstimate | PairedDrop], label: str
) -> None:
    axes.bar(names, [x.value for x in estimates], yerr=_compute_error_bars(estimates))
    axes.set_ylabel(label)
    axes.tick_params("x", labelrotation=60)


def _plot_exits(axes: "Axes", report: ExitsReport) -> None:
    latencies = [point.p50_ms for point in report.exits]
    estimates = [point.top1 for point in report.exits]
    values = [x.value for x in estimates]
    axes.errorbar(latencies, values, yerr=_compute_error_bars(estimates), marker="o")
    axes.set(
        xlabel=f"ms on {report.runtime}", ylabel="top-1 (%)" if report.labelled else "agreement (%)"
    )
    for point in report.exits:
        axes.annotate(f" {point.block}", (point.p50_ms, point.top1.value), va="top")


def _compute_error_bars(estimates: Sequence[ProportionEstimate | PairedDrop]) -> list[list[float]]:
    return [
        [max(0, x.value - x.low) for x in estimates],
        [max(0, x.high - x.value) for x in estimates],
    ]
