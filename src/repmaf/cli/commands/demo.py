"""`repmaf demo`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.commands.bench import render_benchmark
from repmaf.cli.commands.export import render_export
from repmaf.cli.commands.train import render_training
from repmaf.cli.commands.verify import render_verification
from repmaf.cli.terminal import print_line
from repmaf.options.demo import DemoOptions

if TYPE_CHECKING:
    from repmaf.workflows.demo import DemoReport


def _render_demo(report: "DemoReport") -> None:
    print_line("== Training")
    render_training(report.training)
    print_line("== Export")
    render_export(report.export)
    print_line("== Verification")
    render_verification(report.verification)
    print_line("== Benchmark")
    render_benchmark(report.benchmark)
    if not report.files_kept:
        print_line("The files were temporary. `repmaf demo --out DIR` keeps them.")


COMMAND = Command(
    name="demo",
    example="repmaf demo --out demo",
    options_class=DemoOptions,
    render=_render_demo,
    render_failure=render_verification,
)
