"""`repmaf tune`."""

from repmaf.cli.command import Command
from repmaf.cli.commands.export import render_export
from repmaf.cli.runtime_choices import TUNABLE_RUNTIMES
from repmaf.options.export import TuneOptions

COMMAND = Command(
    name="tune",
    example="repmaf tune model.onnx --batch 64",
    options_class=TuneOptions,
    render=render_export,
    flag_overrides={"runtime": TUNABLE_RUNTIMES},
)
