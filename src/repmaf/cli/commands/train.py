"""`repmaf train`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.terminal import print_fields
from repmaf.options.train import TrainOptions
from repmaf.utils.text import format_count

if TYPE_CHECKING:
    from repmaf.training.schema import TrainReport


def render_training(report: "TrainReport") -> None:
    """Print the checkpoints of a run and their top-1 accuracy."""
    last_epoch = report.history[-1].epoch
    print_fields(
        [
            ("Best", f"{report.best} (epoch {report.best_epoch:g} of {last_epoch:g})"),
            ("Last", str(report.last)),
            ("Validation", _format_top1(report.val_top1, report.val_images)),
            ("Test", _format_top1(report.test_top1, report.test_images)),
            ("Charts", f"metrics and plots are in {report.best.parent}"),
        ]
    )


def _format_top1(top1: float | None, image_count: int) -> str | None:
    return None if top1 is None else f"top-1 {top1:.2f}% on {format_count(image_count, 'image')}"


COMMAND = Command(
    name="train",
    example="repmaf train --data photos --out runs/photos --minutes 10",
    options_class=TrainOptions,
    render=render_training,
    is_distributed=True,
)
