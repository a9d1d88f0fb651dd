"""Parsers from the text of a command-line flag to the value of its options field."""

import ast
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from repmaf.errors import InputError
from repmaf.types import RGB, Size

NumberT = TypeVar("NumberT", int, float)


def parse_key_value_pairs(flag: str, pairs: Iterable[str]) -> dict[str, Any]:
    """Parse KEY=VALUE `pairs`. A value is a Python literal, true, false, or else a string."""
    values: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not (separator and key.isidentifier()):
            raise InputError(f"{flag} takes KEY=VALUE, as in num_classes=5, not {pair!r}.")
        literal = text.title() if text.lower() in ("true", "false") else text
        try:
            values[key] = ast.literal_eval(literal)
        except (SyntaxError, ValueError):
            values[key] = text
    return values


def parse_integers(flag: str, text: str) -> tuple[int, ...]:
    """Parse `text` as integers that are separated by commas or spaces."""
    return _parse_numbers(flag, text, int, "integers, as in 1,64")


def parse_integer_ranges(flag: str, text: str) -> tuple[int, ...]:
    """Parse the integers and inclusive ranges in `text`, such as 0,3-7.

    Return the sorted, unique integers that they cover.
    """
    numbers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:[-\u2013]\s*(\d{1,4})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"{flag} takes numbers and ranges, as in 0,3-7, not {text!r}.")
        numbers.update(span)
    return tuple(sorted(numbers))


def parse_names(flag: str, text: str) -> list[str]:
    """Parse `text` as case-insensitive names that are separated by commas or spaces."""
    return text.lower().replace(",", " ").split()


def parse_size(flag: str, text: str) -> Size:
    """Parse `text` as HxW, or one number for a square, into (height, width)."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX,\u00d7]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"{flag} takes height and width, as in 32x32, not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def parse_sizes(flag: str, text: str) -> tuple[Size, ...]:
    """Parse `text` as HxW sizes that are separated by commas."""
    return tuple(parse_size(flag, part) for part in parse_list(flag, text))


def parse_list(flag: str, text: str) -> tuple[str, ...]:
    """Parse `text` as case-sensitive entries that are separated by commas."""
    entries = tuple(part.strip() for part in text.split(",") if part.strip())
    if not entries:
        raise InputError(f"{flag} takes a comma-separated list, not {text!r}.")
    return entries


def parse_rgb(flag: str, text: str) -> RGB:
    """Parse `text` as one number for each of the red, green and blue channels."""
    expected = "three numbers, as in 0.485,0.456,0.406"
    match _parse_numbers(flag, text, float, expected):
        case (red, green, blue):
            return red, green, blue
    raise InputError(f"{flag} takes {expected}, not {text!r}.")


def _parse_numbers(
    flag: str, text: str, number_type: Callable[[str], NumberT], expected: str
) -> tuple[NumberT, ...]:
    try:
        # A value that is pasted from Python includes its brackets.
        return tuple(map(number_type, re.split(r"\s*,\s*|\s+", text.strip(" ()[]"))))
    except ValueError:
        raise InputError(f"{flag} takes {expected}, not {text!r}.") from None
