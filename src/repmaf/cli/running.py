"""Execution of a command: a progress bar during the API call, then the report as text or JSON."""

import importlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from repmaf.backends.registry import BACKENDS
from repmaf.cli.accuracy import render_int8
from repmaf.cli.command import Command
from repmaf.cli.formatting import format_parity_fields
from repmaf.cli.parameters import JSON_PARAMETER, list_input_paths, parse_values
from repmaf.cli.progress_bar import show_progress_bar
from repmaf.cli.terminal import print_fields
from repmaf.errors import InputError, ParityError
from repmaf.options.base import CommandOptions
from repmaf.progress import SILENT, Progress
from repmaf.utils.files import translate_os_errors, validate_output_path, write_atomically
from repmaf.utils.records import Record

_STANDARD_OUTPUT = Path("-")
_CHECKPOINT_SUFFIX = ".pth"


def run_command(command: Command, values: Mapping[str, Any]) -> None:
    """Call the API function of `command` with the `values` that Typer parsed, and print its report.

    Raises:
        RepmafError: From the API function, after printing the report that the error carries.
    """
    if command.is_distributed and not _is_main_process():
        _call_api_function(command, values, SILENT)
        return
    json_path = values[JSON_PARAMETER.name]
    if json_path not in (None, _STANDARD_OUTPUT):
        _validate_json_path(json_path, list_input_paths(command, values))
    try:
        with show_progress_bar() as progress:
            report = _call_api_function(command, values, progress)
    except (InputError, ParityError) as error:
        _emit_failure_report(command, error, json_path)
        raise
    _write_json(report, json_path)
    if json_path != _STANDARD_OUTPUT:
        command.render(report)


def _is_main_process() -> bool:
    """Return False in the processes of torchrun other than rank 0, which report nothing."""
    return os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _call_api_function(command: Command, values: Mapping[str, Any], progress: Progress) -> Record:
    arguments = parse_values(command, values)
    if issubclass(command.options_class, CommandOptions):
        arguments["progress"] = progress
    name = command.function_name or command.name
    report: Record = getattr(importlib.import_module(f"repmaf.api.{name}"), name)(**arguments)
    return report


def _emit_failure_report(command: Command, error: Exception, json_path: Path | None) -> None:
    """Write and print the report that `error` carries, if it has one."""
    report = getattr(error, "report", None)
    if isinstance(report, Record):
        _write_json(report, json_path)
        if json_path != _STANDARD_OUTPUT:
            _render_failure(command, report)
    elif isinstance(error, ParityError):
        # An earlier report of success must not remain after a failed check.
        _write_json({"passed": False, "error": str(error)}, json_path)


def _render_failure(command: Command, report: Record) -> None:
    """Print `report`. Any command that exports can fail the parity check or the INT8 gate."""
    from repmaf.quantization.report import Int8Report
    from repmaf.verification.parity import ParityReport

    if isinstance(report, ParityReport):
        print_fields(format_parity_fields(report))
    elif isinstance(report, Int8Report):
        render_int8(report)
    else:
        (command.render_failure or command.render)(report)


def _write_json(report: Record | Mapping[str, object], json_path: Path | None) -> None:
    if json_path is None:
        return
    fields = report.model_dump(mode="json") if isinstance(report, Record) else report
    text = json.dumps(fields, indent=2)
    if json_path == _STANDARD_OUTPUT:
        print(text)
    else:
        write_atomically(json_path, f"{text}\n".encode())


def _validate_json_path(path: Path, input_paths: Iterable[Path]) -> None:
    """Raise InputError if writing `path` could overwrite a model, as `--json model.pth` would."""
    validate_output_path(path, input_paths)
    if _is_model_path(path):
        raise InputError(
            f"--json is the report's path, and must not be a model or its manifest: {path}."
        )
    if path.exists():
        with translate_os_errors("read", path), path.open("rb") as file:
            if file.read(1) not in (b"", b"{") and path.suffix.lower() != ".json":
                raise InputError(f"{path} exists and is not a report. Choose another --json path.")


def _is_model_path(path: Path) -> bool:
    """Return whether `path` names a checkpoint, or a file of an artifact in any format."""
    suffixes = [_CHECKPOINT_SUFFIX]
    directory_suffixes: list[str] = []
    for backend in BACKENDS.values():
        for suffix in backend.suffixes:
            suffixes += [suffix, *(suffix + sidecar for sidecar in backend.sidecar_suffixes)]
        if backend.weights_suffix:
            suffixes.append(backend.weights_suffix)
        if backend.directory_marker:
            directory_suffixes += backend.suffixes
    is_in_artifact = any(parent.suffix in directory_suffixes for parent in path.resolve().parents)
    return is_in_artifact or path.name.lower().endswith(tuple(suffixes))
