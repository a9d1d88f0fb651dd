"""The declaration of a command, from which its flags and its help are generated."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from repmaf.options.base import Options


class FlagOverride(NamedTuple):
    """A command's changes to the help of one flag. None keeps the options class's value."""

    help: str | None = None
    metavar: str | None = None
    is_hidden: bool = False  # The flag is still parsed, so that the error can explain its use.


@dataclass(frozen=True)
class Command:
    """A command that calls one API function and prints its report.

    Attributes:
        name: The subcommand's name.
        example: A complete command line, for its help.
        options_class: The dataclass whose `Argument` and `Flag` fields become its parameters.
        render: Prints the report that the API function returns.
        render_failure: Prints the report that an error carries, if `render` can't print its type.
        function_name: The API function. Default: `name`.
        fixed_options: The API function's arguments that the subcommand's name implies.
        flag_overrides: Changes to the help, by field name.
        is_distributed: Whether torchrun may start it in several processes.
    """

    name: str
    example: str
    options_class: type[Options]
    render: Callable[[Any], None]
    render_failure: Callable[[Any], None] | None = None
    function_name: str | None = None
    fixed_options: Mapping[str, Any] = field(default_factory=dict)
    flag_overrides: Mapping[str, FlagOverride] = field(default_factory=dict)
    is_distributed: bool = False


class CommandGroup(NamedTuple):
    """A command that only has subcommands."""

    example: str
    subcommands: Sequence[tuple[Command, str]]  # Pairs of a subcommand and its summary.


def format_choices(choices: Iterable[str]) -> str:
    """Return the metavar of a flag that takes one of `choices`, in Typer's notation."""
    return f"<{'|'.join(choices)}>"
