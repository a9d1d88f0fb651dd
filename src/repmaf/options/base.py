"""The base of every options dataclass, and the decorator that builds an API function from one."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeVar

from repmaf.errors import InputError
from repmaf.options.metadata import Validated, find_metadata, strip_metadata
from repmaf.progress import SILENT, Progress

if TYPE_CHECKING:
    from typing_extensions import Self

    from repmaf.utils.records import Record

Parameters = ParamSpec("Parameters")
OptionsT = TypeVar("OptionsT", bound="Options")
ReportT = TypeVar("ReportT")


@dataclass(frozen=True)
class Options:
    """Immutable options. Construction validates and converts each field marked `Validated`.

    Raises:
        InputError: If the value of such a field has the wrong type or is out of bounds.
    """

    def __post_init__(self) -> None:
        values = {}
        for field in fields(self):
            rule = find_metadata(field, Validated)
            value = getattr(self, field.name)
            if rule is not None and value is not None:
                is_scalar = rule.is_sequence and isinstance(value, int | str)
                values[field.name] = (value,) if is_scalar else value
        if values:
            options_class: type = type(self)
            record = _build_validator(options_class).parse(values, "options")
            for name in values:
                object.__setattr__(self, name, getattr(record, name))

    def to_dict(self) -> dict[str, Any]:
        """Return every field by name, without copying the values."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def copy_with(self, **changes: Any) -> "Self":
        """Return a validated copy in which `changes`, including None, replace the fields."""
        _reject_unknown_keywords(type(self), changes)
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True)
class CommandOptions(Options):
    """The options of a command that reports its progress."""

    progress: Progress = SILENT


def expand_options(
    options_class: Callable[Parameters, OptionsT],
) -> Callable[[Callable[[OptionsT], ReportT]], Callable[Parameters, ReportT]]:
    """Return a decorator that replaces a function's options parameter with the options' fields.

    Args:
        options_class: The dataclass that the decorated function takes.

    Returns:
        The decorator. The function that it returns has the signature of `options_class`, for type
        checkers and for `inspect.signature`, and raises InputError for an unknown keyword.
    """

    def decorate_function(function: Callable[[OptionsT], ReportT]) -> Callable[Parameters, ReportT]:
        @functools.wraps(function)
        def call_with_options(*args: Parameters.args, **kwargs: Parameters.kwargs) -> ReportT:
            _reject_unknown_keywords(options_class, kwargs)
            return function(options_class(*args, **kwargs))

        parameters = [
            parameter.replace(annotation=strip_metadata(parameter.annotation))
            for parameter in inspect.signature(options_class).parameters.values()
        ]
        signature = inspect.signature(function).replace(parameters=parameters)
        call_with_options.__signature__ = signature  # type: ignore[attr-defined]
        call_with_options.__annotations__ = {
            **{parameter.name: parameter.annotation for parameter in parameters},
            "return": signature.return_annotation,
        }
        return call_with_options

    return decorate_function


def _reject_unknown_keywords(options_class: Any, keywords: Iterable[str]) -> None:
    names = [field.name for field in fields(options_class)]
    for keyword in keywords:
        if keyword not in names:
            from repmaf.utils.text import suggest_close_match

            hint = suggest_close_match(keyword, names) or f" Keys: {', '.join(names)}."
            raise InputError(f"Invalid options: unknown key {keyword!r}.{hint}")


@functools.cache
def _build_validator(options_class: Any) -> "type[Record]":
    """Return a pydantic model of the fields of `options_class` that are marked `Validated`."""
    from pydantic import Field, create_model

    from repmaf.utils.records import Record

    definitions: dict[str, Any] = {}
    for field in fields(options_class):
        if rule := find_metadata(field, Validated):
            item: Any = Annotated[rule.value_type, Field(ge=rule.minimum, le=rule.maximum)]
            definitions[field.name] = (tuple[item, ...] if rule.is_sequence else item, None)
    return create_model(options_class.__name__, __base__=Record, **definitions)
