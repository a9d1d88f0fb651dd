"""Generation of a command's Typer parameters from the fields of its options class."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields
from inspect import Parameter, get_annotations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import typer

from repmaf.backends.registry import RUNTIMES
from repmaf.cli.command import Command, FlagOverride
from repmaf.options.metadata import Argument, Flag, find_metadata, strip_metadata
from repmaf.types import StrPath

JSON_PARAMETER = Parameter(
    "json_path",
    Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        Path | None,
        typer.Option(
            "--json", metavar="FILE", help="Also write the report as JSON. With -, print only that."
        ),
    ],
)


class _CommandField(NamedTuple):
    """A field of an options class that the command line exposes."""

    field: "Field[Any]"
    declaration: Argument | Flag

    @property
    def parameter_name(self) -> str:
        """The name of the callback's parameter, which Typer shows for an argument."""
        if isinstance(self.declaration, Argument) and self.declaration.name:
            return self.declaration.name
        return self.field.name


def build_parameters(command: Command) -> list[Parameter]:
    """Return the parameters of the Typer callback of `command`, in the order of its help."""
    parameters = [_build_parameter(command, entry) for entry in _iterate_fields(command)]
    return [*parameters, JSON_PARAMETER]


def parse_values(command: Command, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the API function's keyword arguments for the `values` that Typer parsed.

    Raises:
        InputError: If a flag's parser rejects its text.
    """
    arguments = dict(command.fixed_options)
    for entry in _iterate_fields(command):
        field, declaration = entry
        value = values[entry.parameter_name]
        if isinstance(declaration, Flag) and declaration.parse and value is not None:
            value = declaration.parse(_get_flag_names(field, declaration)[0], value)
        arguments[field.name] = value
    return arguments


def list_input_paths(command: Command, values: Mapping[str, Any]) -> list[Path]:
    """Return the input files among the `values` that Typer parsed."""
    paths: list[Path] = []
    for entry in _iterate_fields(command):
        value = values[entry.parameter_name]
        if entry.declaration.is_input_file and value is not None:
            paths += map(Path, value if isinstance(value, list) else [value])
    return paths


def _iterate_fields(command: Command) -> Iterator[_CommandField]:
    """Yield the command's own fields, then those that it inherits from the checkpoint options."""
    field_by_name = {field.name: field for field in fields(command.options_class)}
    for base_class in command.options_class.__mro__:
        for name in get_annotations(base_class):
            field = field_by_name.get(name)  # None for the KW_ONLY marker.
            declaration = field and (find_metadata(field, Argument) or find_metadata(field, Flag))
            if field and declaration:
                yield _CommandField(field, declaration)


def _build_parameter(command: Command, entry: _CommandField) -> Parameter:
    field, declaration = entry
    if isinstance(declaration, Argument):
        typer_parameter = typer.Argument(help=declaration.help)
    else:
        override = command.flag_overrides.get(field.name, FlagOverride())
        typer_parameter = typer.Option(
            *_get_flag_names(field, declaration),
            help=override.help or declaration.help,
            metavar=override.metavar or declaration.metavar,
            hidden=override.is_hidden,
        )
    default = _get_default(field)
    value_type = _get_value_type(entry)
    if default is None:
        value_type = value_type | None
    return Parameter(
        entry.parameter_name,
        Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[value_type, typer_parameter],
    )


def _get_flag_names(field: "Field[Any]", flag: Flag) -> tuple[str, ...]:
    """Return the spellings of `flag`. A Boolean has a --no- form unless it defaults to False."""
    if flag.names:
        return flag.names
    name = field.name.replace("_", "-")
    is_boolean = strip_metadata(field.type) in (bool, bool | None)
    if is_boolean and field.default is not False:
        return (f"--{name}/--no-{name}",)
    return (f"--{name}",)


def _get_default(field: "Field[Any]") -> Any:
    """Return the default of `field`. A field that accepts None defaults to None implicitly."""
    if field.default is not MISSING:
        return field.default
    return None if type(None) in get_args(strip_metadata(field.type)) else Parameter.empty


def _get_value_type(entry: _CommandField) -> Any:
    """Return the type to which Typer converts the command-line value of `entry`."""
    field, declaration = entry
    if declaration.value_type:
        return declaration.value_type
    if isinstance(declaration, Flag) and declaration.parse:
        return str
    # The options layer can't import the registry, so it declares `str`.
    if field.name == "runtime":
        return Literal[tuple(RUNTIMES)]
    value_type = strip_metadata(field.type)
    return Path if value_type in (StrPath, StrPath | None) else value_type
