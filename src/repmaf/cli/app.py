"""The entry point of the `repmaf` command."""

import gc
import importlib
import inspect
import io
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from repmaf.cli.commands import SUMMARIES
from repmaf.cli.terminal import print_line
from repmaf.errors import RepmafError, RuntimeUnavailableError
from repmaf.version import __version__

if TYPE_CHECKING:
    from repmaf.cli.command import Command

_HELP = """Fuse re-parameterizable vision networks, and export, verify and benchmark them.

Exit codes: 0 success, 1 a check failed, 2 invalid input, 3 the runtime is unavailable.
"""
_EXAMPLE = "repmaf export onnx model.pth"
_DEVICE_EXTRA_MODULES = ("onnx", "onnx_ir", "onnxruntime")  # Python modules, not format names.
_TYPER_SETTINGS: dict[str, Any] = {
    "add_completion": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
    "no_args_is_help": True,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,  # Importing Rich would more than double the time of `--help`.
}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, or in `sys.argv`, and exit with its exit code."""
    # Importing PyTorch and tracing create millions of objects, which the GC would rescan.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may not be encodable.
    try:
        _run_app(arguments)
    except RepmafError as error:
        sys.stdout.flush()
        print_line(f"Error: {error}", stderr=True)
        sys.exit(error.exit_code)


def build_app(command_names: Collection[str] = tuple(SUMMARIES)) -> typer.Typer:
    """Return the Typer application, in which only `command_names` can be invoked.

    The other commands are listed but not imported, since that would dominate the start-up time.
    """
    app = typer.Typer(help=_HELP, epilog=_format_example(_EXAMPLE), **_TYPER_SETTINGS)
    app.callback()(_declare_global_options)
    for name, summary in SUMMARIES.items():
        if name in command_names:
            _load_command(app, name, summary)
        else:
            app.command(name, help=summary)(lambda: None)
    return app


def _run_app(arguments: Sequence[str] | None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    # No global option takes a value, so the first word that is not an option names the command.
    app = build_app([word for word in words if not word.startswith("-")][:1])
    try:
        app(arguments, prog_name="repmaf")
    except ModuleNotFoundError as error:
        package = (error.name or "repmaf").partition(".")[0]
        if package == "repmaf":
            raise
        requirement = '"./device[onnx]"' if package in _DEVICE_EXTRA_MODULES else "."
        raise RuntimeUnavailableError(
            f"This command requires {package}, which is not installed. In the repository, run "
            f"`pip install {requirement}`."
        ) from None


def _load_command(app: typer.Typer, name: str, summary: str) -> None:
    from repmaf.cli.command import CommandGroup

    command = importlib.import_module(f"repmaf.cli.commands.{name}").COMMAND
    if isinstance(command, CommandGroup):
        group = typer.Typer(
            help=summary, epilog=_format_example(command.example), **_TYPER_SETTINGS
        )
        for subcommand, subcommand_summary in command.subcommands:
            _register_command(group, subcommand, subcommand_summary)
        app.add_typer(group, name=name)
    else:
        _register_command(app, command, summary)


def _register_command(app: typer.Typer, command: "Command", summary: str) -> None:
    from repmaf.cli.parameters import build_parameters

    def invoke_command(**values: Any) -> None:
        from repmaf.cli.running import run_command  # Imported late, so that `--help` is fast.

        run_command(command, values)

    parameters = build_parameters(command)
    invoke_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke_command.__annotations__ = {entry.name: entry.annotation for entry in parameters}
    epilog = _format_example(command.example)
    app.command(command.name, help=summary, epilog=epilog)(invoke_command)


def _format_example(example: str) -> str:
    return f"\b\nExample:\n  {example}"  # \b stops Typer from rewrapping the paragraph.


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"repmaf {__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass
