"""Formatting of counts, lists and spelling suggestions for messages."""

import difflib
from collections.abc import Iterable


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return `count` with `noun`, as in "1,024 threads". Pass `plural` for an irregular noun."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def format_title(name: str) -> str:
    """Return `name` capitalized, unless it has capitals of its own, as "mIoU" does."""
    return name.capitalize() if name.islower() else name


def format_truncated_list(items: Iterable[object], max_count: int = 4) -> str:
    """Return the first `max_count` of `items`, comma-separated, and the count of the others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def suggest_close_match(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean X?" for the candidate closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name.lower(), candidates, n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
