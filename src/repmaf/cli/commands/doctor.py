"""`repmaf doctor`."""

from typing import TYPE_CHECKING

from repmaf.cli.command import Command
from repmaf.cli.formatting import format_machine_fields
from repmaf.cli.terminal import print_fields
from repmaf.options.base import Options

if TYPE_CHECKING:
    from repmaf.workflows.diagnostics import DoctorReport


def _render_diagnostics(report: "DoctorReport") -> None:
    fields = format_machine_fields(report.machine)
    for runtime in report.runtimes:
        status = f"works: {runtime.detail}" if runtime.works else runtime.detail
        fields.append((runtime.name, status))
    fields += [("Problem", problem) for problem in report.problems]
    print_fields(fields)


COMMAND = Command(
    name="doctor",
    example="repmaf doctor --json -",
    options_class=Options,
    render=_render_diagnostics,
)
