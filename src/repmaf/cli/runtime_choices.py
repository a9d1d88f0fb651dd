"""The values of --runtime that each kind of command takes, for its help."""

from repmaf.backends.registry import RUNTIMES
from repmaf.cli.command import FlagOverride, format_choices

ARTIFACT_RUNTIMES = FlagOverride(
    metavar=format_choices(name for name, runtime in RUNTIMES.items() if runtime.format)
)
TIMED_RUNTIMES = FlagOverride(
    metavar=format_choices(name for name, runtime in RUNTIMES.items() if runtime.evidence == "run")
)
TUNABLE_RUNTIMES = FlagOverride(
    metavar=format_choices(name for name, runtime in RUNTIMES.items() if runtime.is_tunable)
)
