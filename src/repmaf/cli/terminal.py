"""Text output. Reports go to standard output, and errors and progress to standard error."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

Field = tuple[str, str | None]  # A name and its value. None omits the line.

_FIELD_NAME_WIDTH = 14
_TABLE_WIDTH = 1000


def create_console(*, stderr: bool = False) -> "Console":
    """Return a Rich console that never interprets labels or file names as markup."""
    from rich.console import Console  # Imported late, so that `--help` is fast.

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def escape_control_characters(text: object) -> str:
    """Return `text` with control characters and undecodable bytes as escape sequences."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in str(text)
    )


def print_line(text: str, *, stderr: bool = False) -> None:
    """Print `text`, with its control characters escaped."""
    print(escape_control_characters(text), file=sys.stderr if stderr else sys.stdout)


def print_fields(fields: Iterable[Field]) -> None:
    """Print one aligned line for each of `fields` whose value is not None."""
    for name, value in fields:
        if value is not None:
            print_line(f"{name:<{_FIELD_NAME_WIDTH}}{value}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `rows` under `headings` at full width, so that no number is truncated."""
    from rich.table import Column, Table

    first_heading, *other_headings = headings
    columns = (Column(heading, justify="right") for heading in other_headings)
    table = Table(first_heading, *columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    console = create_console()
    console.width = _TABLE_WIDTH
    console.print(table)
