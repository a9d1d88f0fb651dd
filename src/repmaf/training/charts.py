"""A run's metrics and confusion matrix, as CSV files and plots."""

import csv
import io
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from repmaf.data.holdout import Int64Array
from repmaf.training.run_directory import CONFUSION_CSV, CONFUSION_PLOT, CURVES_PLOT, METRICS_CSV
from repmaf.training.state import Epoch
from repmaf.utils.files import stage_output, write_atomically

_MAX_PLOTTED_CLASSES = 50
_MAX_ANNOTATED_CLASSES = 20
_MAX_LABEL_LENGTH = 30


def write_metrics(run_directory: Path, history: Sequence[Epoch]) -> None:
    """Write `metrics.csv`, with one row for each epoch in `history`."""
    rows = (epoch.model_dump().values() for epoch in history)
    _write_csv(run_directory / METRICS_CSV, [Epoch.model_fields, *rows])


def plot_curves(run_directory: Path, history: Sequence[Epoch]) -> None:
    """Write `curves.png`, with the training loss and any validation top-1 in `history`."""
    curves = {"Training loss": [epoch.loss for epoch in history]}
    if top1 := [epoch.val_top1 for epoch in history if epoch.val_top1 is not None]:
        curves["Validation top-1 (%)"] = top1
    figure = Figure((5 * len(curves), 3.5), layout="constrained")
    for index, (title, values) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(1, len(curves), index, title=title, xlabel="Epoch")
        axes.plot([epoch.epoch for epoch in history], values, marker=".")
        axes.grid(alpha=0.3)
    _save_figure(figure, run_directory / CURVES_PLOT)


def write_confusion_matrix(
    run_directory: Path,
    split_name: str,
    labels: Sequence[str],
    targets: Int64Array,
    predictions: Int64Array,
) -> None:
    """Write `confusion.csv` and `confusion.svg` for `predictions` against `targets`."""
    # The CSV file is sparse, because a dense matrix can have more cells than there are images.
    pair_counts = Counter(zip(targets.tolist(), predictions.tolist(), strict=True))
    names = {index: _escape_formula(label) for index, label in enumerate(labels)}
    names[-1] = "(non-finite logits)"
    rows = [
        (names[target], names[prediction], count)
        for (target, prediction), count in sorted(pair_counts.items())
    ]
    _write_csv(run_directory / CONFUSION_CSV, [("true", "predicted", "images"), *rows])

    error_counts = np.bincount(targets[targets != predictions], minlength=len(labels))
    classes = sorted(np.argsort(-error_counts, kind="stable")[:_MAX_PLOTTED_CLASSES].tolist())
    matrix = np.array([[pair_counts[row, column] for column in classes] for row in classes])
    title = f"{len(targets):,} {split_name} images"
    if len(classes) < len(labels):
        title += f", the {len(classes)} classes with most errors"
    figure = _plot_confusion_matrix(matrix, [labels[index] for index in classes], title)
    _save_figure(figure, run_directory / CONFUSION_PLOT)


def _plot_confusion_matrix(matrix: NDArray[Any], labels: Sequence[str], title: str) -> Figure:
    class_count = len(labels)
    figure = Figure((3.5 + 0.35 * class_count, 3.3 + 0.35 * class_count), layout="constrained")
    axes = figure.add_subplot(title=title)
    axes.imshow(matrix, cmap="Blues", vmin=0)
    ticks = ["".join(filter(str.isprintable, label))[:_MAX_LABEL_LENGTH] for label in labels]
    axes.set_xticks(range(class_count), ticks, rotation=90, parse_math=False)
    axes.set_yticks(range(class_count), ticks, parse_math=False)
    axes.set(xlabel="Predicted", ylabel="True")
    if class_count <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(matrix):
            count = matrix[row, column]
            color = "white" if count > matrix.max() / 2 else "black"
            axes.text(column, row, count, color=color, size=8, ha="center", va="center")
    return figure


def _escape_formula(label: str) -> str:
    """Prefix `label` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    write_atomically(path, text.getvalue().encode())


def _save_figure(figure: Figure, path: Path) -> None:
    # An SVG keeps labels as text, so the viewer can render glyphs that Matplotlib's fonts lack.
    keep_text = matplotlib.rc_context({"svg.fonttype": "none"})
    with stage_output(path) as staged_path, keep_text, warnings.catch_warnings(action="ignore"):
        figure.savefig(staged_path)
