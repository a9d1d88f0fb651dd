"""Text rendering of scores, INT8 quantization, data splits and the accuracy gate."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from repmaf.cli.formatting import format_interval
from repmaf.cli.terminal import Field, print_fields, print_line, print_table

if TYPE_CHECKING:
    from repmaf.data.splits import SplitsReport
    from repmaf.evaluation.gate import GateReport
    from repmaf.evaluation.metrics import Score
    from repmaf.manifest.schema import IntegerCoverage
    from repmaf.quantization.report import Int8Report
    from repmaf.types import FloatReason, LayerTransformation

_MAX_CLASS_ROWS = 20
# The technical names of the values that manifests and JSON reports store.
_TRANSFORMATION_NAMES: Mapping[LayerTransformation, str] = {
    "equalised": "cross-layer equalization",
    "centre split": "center split",
    "bias corrected": "bias correction",
    "kept in float": "mixed-precision fallback",
}
_REASONS: Mapping[FloatReason, str] = {
    "fallback": "accuracy",
    "minor": "too small to gain",
    "no kernel": "no integer kernel",
    "float input": "float input",
    "output": "after the last layer",
    "joins outputs": "copies outputs of different scales",
}


def format_score(score: Score, has_interval: bool = True) -> str:
    """Return `score` with its unit, as in "71.50% (70.10 to 72.80)"."""
    number_format = _get_number_format(score)
    unit = score.unit if score.unit in ("", "%") else f" {score.unit}"
    if has_interval:
        return format_interval(score.estimate, number_format, unit)
    return f"{score.value:{number_format}}{unit}"


def format_score_fields(scores: Sequence[Score]) -> list[Field]:
    """Return a field for each of `scores`, with any score of the checkpoint and the drop."""
    fields: list[Field] = []
    for score in scores:
        text = f"{score.name} {format_score(score)}"
        if score.reference and score.drop:
            number_format = _get_number_format(score)
            text += f"; checkpoint {score.reference.value:{number_format}}{score.unit}"
            text += f", drop {format_interval(score.drop, number_format)}"
        fields.append(("Score", text))
    return fields


def _get_number_format(score: Score) -> str:
    return ".2f" if score.unit else ".4g"  # A user's metric has no unit, and any magnitude.


def render_int8(report: Int8Report) -> None:
    """Print the data splits, the calibration, the accuracy recovery and the gate of `report`."""
    divergences = ", ".join(f"{name} {value:.1e}" for name, value in report.calibrators.items())
    calibrator: str = report.calibrator
    if divergences:
        calibrator += f" (divergence before accuracy recovery: {divergences})"
    learning = None
    if work := report.learning:
        learning = (
            f"{work.blocks} blocks reconstructed and {work.distillation_steps:,} distillation "
            f"steps, in {work.seconds:.0f} s on {work.device}"
        )
    print_fields(
        [
            *format_split_fields(
                report.splits, "Calibration", report.calibration_images, report.gate.images
            ),
            ("Calibrator", calibrator),
            ("Form", report.form),
            ("Target", report.target),
            *format_transformation_fields(report.layers),
            ("Learning", learning),
        ]
    )
    render_coverage(report.coverage)
    render_gate(report.gate, "float", "INT8")


def render_coverage(coverage: IntegerCoverage) -> None:
    """Print the share of the multiplications in integers, and a table of the float operators."""
    rows = coverage.float_operators
    summary = f"{math.floor(100 * coverage.multiplications) / 100:.2f}% of the multiplications"
    print_fields([("In integers", summary if rows else f"{summary}, and every other operator")])
    if rows:
        print_table(
            ["in float: the layer, or after it", "operator", "count", "multiplications", "reason"],
            (
                [x.name, x.operator, str(x.count), f"{x.multiplications:.2f}%", _REASONS[x.reason]]
                for x in rows
            ),
        )


def render_gate(report: GateReport, reference_name: str, candidate_name: str) -> None:
    """Print the result of an accuracy gate, and the classes whose recall dropped the most."""
    scores = f"{reference_name} {report.before:.2f}%, {candidate_name} {report.after:.2f}%"
    metric = report.metric if report.labelled else f"{report.metric} (the images have no labels)"
    result = "passed" if report.passed else "FAILED"
    fields: list[Field] = [
        (report.metric.replace("top-1", "Top-1"), scores if report.labelled else None),
        ("Agreement", None if report.agreement is None else f"{report.agreement:.2f}%"),
        (
            "Gate",
            f"{result}: {format_interval(report.drop, '.2f')} points of {metric} lost, with a 95% "
            f"interval (limit {report.max_drop:g})",
        ),
    ]
    if report.images_to_settle and not report.inconclusive:
        required = f"A conclusive result needs about {report.images_to_settle:,} images."
        fields.append(("Note", f"The interval is wider than the limit. {required}"))
    print_fields(fields)

    if not report.recalls:
        return
    recalls = sorted(report.recalls, key=lambda recall: recall.after - recall.before)
    print_table(
        ["class", "images", f"{reference_name} recall", f"{candidate_name} recall"],
        (
            [recall.label, f"{recall.images:,}", f"{recall.before:.1f}", f"{recall.after:.1f}"]
            for recall in recalls[:_MAX_CLASS_ROWS]
        ),
    )
    if len(recalls) > _MAX_CLASS_ROWS:
        print_line(f"These classes have the largest drop. --json lists all {len(recalls):,}.")


def format_transformation_fields(
    transformations: Mapping[str, Sequence[LayerTransformation]],
) -> list[Field]:
    """Return one field per combination of `transformations`, with the layers that have it."""
    layers_by_treatment: dict[str, list[str]] = {}
    for layer, layer_transformations in transformations.items():
        names = ", ".join(_TRANSFORMATION_NAMES.get(name, name) for name in layer_transformations)
        layers_by_treatment.setdefault(names, []).append(layer)
    return [
        ("Layers", f"{names}: {', '.join(layers)}") for names, layers in layers_by_treatment.items()
    ]


def format_split_fields(
    splits: SplitsReport, training_set_name: str, training_count: int, test_count: int
) -> list[Field]:
    """Return the size and the source of each split. `training_set_name` labels the first one."""
    fields: list[Field] = [
        (training_set_name, f"{training_count:,} images from {splits.fitting}"),
        ("Validation", f"up to {splits.choice_images:,} images from {splits.choice}"),
    ]
    if test_count:
        fields.append(("Test", f"{test_count:,} images from {splits.report}"))
    if splits.duplicates:
        duplicates = (
            f"{splits.duplicates:,} images were in two of these sets, and were used in one."
        )
        fields.append(("Duplicates", duplicates))
    if not splits.held_out:
        leakage = "With no val or test directory, the model may have been trained on the test set."
        fields.append(("Note", leakage))
    return fields
