"""`repmaf ensemble`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.formatting import format_interval, format_note_fields
from repmaf.cli.terminal import print_fields
from repmaf.options.ensemble import EnsembleOptions

if TYPE_CHECKING:
    from repmaf.ensembles.reports import EnsembleReport


def _render_ensemble(report: "EnsembleReport") -> None:
    head_accuracy = None
    if refit := report.refit:
        metric = "top-1" if refit.labelled else "agreement"
        head_accuracy = (
            f"{metric} {format_interval(refit.after, '.2f', '%')} on {refit.images:,} images; "
            f"the full model has {format_interval(refit.before, '.2f', '%')}"
        )
    print_fields(
        [
            ("Wrote", str(report.path)),
            ("Model", f"{report.model}, {report.parameters:,} parameters"),
            ("Paths", f"{len(report.paths)}: {', '.join(report.paths)}"),
            ("New head", head_accuracy),
            *format_note_fields(report.notes),
        ]
    )


COMMAND = Command(
    name="ensemble",
    example="repmaf ensemble timm:deit_tiny_patch16_224 -o ensemble.pth --scale",
    options_class=EnsembleOptions,
    render=_render_ensemble,
)
