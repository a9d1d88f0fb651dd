"""Translation of the exceptions of runtimes and converters."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from repmaf.errors import InputError, RepmafError

_MAX_REASON_LENGTH = 300
# OpenVINO's messages have lines that contain only a source location.
_LOCATION_PREFIXES = ("Exception from", "Check '")


@contextmanager
def translate_library_errors(library: str, action: str) -> Iterator[None]:
    """Raise InputError, with a one-line reason, for an exception of `library` during `action`."""
    try:
        yield
    except (RepmafError, OSError):
        raise
    except Exception as error:  # The libraries' exceptions share no base class.
        lines = str(error).strip().splitlines()
        text = " ".join(line for line in lines if not line.startswith(_LOCATION_PREFIXES))
        reason = textwrap.shorten(text, _MAX_REASON_LENGTH)
        raise InputError(f"{library} can't {action} the model: {reason}") from None
