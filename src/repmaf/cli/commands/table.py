"""`repmaf table`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.terminal import print_line, print_table
from repmaf.options.train import TableOptions

if TYPE_CHECKING:
    from repmaf.training.schema import RowResult, TableReport


def _render_table(report: "TableReport") -> None:
    print_line(report.title)
    print_table(
        ("Row", "Paper", "Median here", "95% CI", "Seeds"),
        (_format_row(row, report.seeds) for row in report.rows),
    )
    print_line(f"Top-1 on the test set of {report.data}. The paper's is on {report.paper_data}.")
    if report.changes:
        print_line(f"Not comparable with the paper: the {', '.join(report.changes)} were changed.")


def _format_row(row: "RowResult", seed_count: int) -> tuple[str, ...]:
    seeds = f"{len(row.seeds)} of {seed_count}"
    if row.diverged:
        seeds += f", {row.diverged} diverged"
    return (
        row.name,
        "none" if row.paper_top1 is None else _format_top1(row.paper_top1),
        "not run" if row.top1 is None else _format_top1(row.top1),
        "" if row.interval is None else f"{row.interval.low:.1f} to {row.interval.high:.1f}",
        seeds,
    )


def _format_top1(top1: float | str) -> str:
    return top1 if isinstance(top1, str) else f"{top1:.2f}"


COMMAND = Command(
    name="table",
    example="repmaf table train/table1.toml --data cifar10 --out runs/table1",
    options_class=TableOptions,
    render=_render_table,
    is_distributed=True,
)
