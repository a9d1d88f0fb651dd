"""The `Annotated` metadata of an options field: its command-line form and its validation."""

from collections.abc import Callable
from dataclasses import Field
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin

MetadataT = TypeVar("MetadataT")


class Argument(NamedTuple):
    """A positional command-line argument."""

    help: str
    name: str | None = None  # Default: the field's name.
    value_type: Any = None  # The type that the command line parses. Default: the field's.
    is_input_file: bool = True  # Whether --json must not overwrite it.


class Flag(NamedTuple):
    """A named command-line option."""

    help: str
    metavar: str | None = None
    names: tuple[str, ...] = ()  # Default: the field's name, with hyphens.
    value_type: Any = None  # Default: `str` if there is a `parse`, otherwise the field's type.
    parse: Callable[[str, Any], Any] | None = None  # Called with the flag's name and value.
    is_input_file: bool = False  # Whether --json must not overwrite it.


class Validated(NamedTuple):
    """The type that a value other than None is converted to, and its inclusive bounds."""

    value_type: Any
    minimum: float | None = None
    maximum: float | None = None
    is_sequence: bool = False  # Whether the value is a tuple of `value_type`, or a single item.


def find_metadata(field: "Field[Any]", metadata_type: type[MetadataT]) -> MetadataT | None:
    """Return the last `metadata_type` instance in the annotation of `field`, or None."""
    entries = reversed(getattr(field.type, "__metadata__", ()))
    return next((entry for entry in entries if isinstance(entry, metadata_type)), None)


def strip_metadata(annotation: Any) -> Any:
    """Return `annotation` without its `Annotated` wrapper."""
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
