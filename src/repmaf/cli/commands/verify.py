"""`repmaf verify`."""

from typing import TYPE_CHECKING

from repmaf.cli.accuracy import format_score_fields, render_gate
from repmaf.cli.command import Command
from repmaf.cli.formatting import format_note_fields, format_parity_fields
from repmaf.cli.runtime_choices import ARTIFACT_RUNTIMES
from repmaf.cli.terminal import Field, print_fields
from repmaf.options.verify import VerifyOptions

if TYPE_CHECKING:
    from repmaf.verification.accuracy import AccuracyReport
    from repmaf.verification.command import VerifyReport


def render_verification(report: "VerifyReport") -> None:
    """Print the parity of an artifact and, if it was measured, its accuracy."""
    print_fields(
        [
            ("Artifact", str(report.artifact)),
            ("Checkpoint", str(report.checkpoint) if report.checkpoint else None),
            *format_note_fields(report.notes),
            *format_parity_fields(report.parity),
        ]
    )
    if report.accuracy is not None:
        _render_accuracy(report.accuracy)


def _render_accuracy(accuracy: "AccuracyReport") -> None:
    print_fields([("Images", f"{accuracy.images:,} in {accuracy.folder}")])
    if accuracy.gate:
        render_gate(accuracy.gate, "checkpoint", "artifact")
    else:
        print_fields(_format_comparison_fields(accuracy))
    # A classifier's scores come first, and are printed above.
    printed_count = (accuracy.artifact_top1 is not None) + (accuracy.agreement is not None)
    print_fields(format_score_fields(accuracy.scores[printed_count:]))
    print_fields(format_note_fields(accuracy.notes))


def _format_comparison_fields(accuracy: "AccuracyReport") -> list[Field]:
    top1 = error = None
    if accuracy.artifact_top1 is not None:
        top1 = f"artifact {accuracy.artifact_top1:.2f}%"
    if accuracy.checkpoint_top1 is not None:
        top1 = f"{top1}, checkpoint {accuracy.checkpoint_top1:.2f}%"
    if accuracy.error is not None and accuracy.tolerance is not None:
        error = f"worst relative error {accuracy.error:.1e} (tolerance {accuracy.tolerance:.0e})"
    if accuracy.agreement is None:
        return [("Top-1", top1), ("On images", error)]
    return [("Top-1", top1), ("Agreement", f"{accuracy.agreement:.2f}%; {error}")]


COMMAND = Command(
    name="verify",
    example="repmaf verify model.onnx --checkpoint model.pth --data photos",
    options_class=VerifyOptions,
    render=render_verification,
    flag_overrides={"runtime": ARTIFACT_RUNTIMES},
)
