"""Suppression of library diagnostics that a user can't act on."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

_STDERR_DESCRIPTOR = 2


@contextmanager
def suppress_library_output(library: str) -> Iterator[None]:
    """Suppress the logs, warnings and progress bars of `library`. Exceptions still propagate."""
    logger = logging.getLogger(library)
    with (
        restore_log_level(logger),
        restore_log_level(logging.root),
        warnings.catch_warnings(),
        redirect_stderr(io.StringIO()),
    ):
        logger.setLevel(logging.CRITICAL)
        logging.root.setLevel(logging.CRITICAL)  # The library's dependencies inherit this level.
        warnings.simplefilter("ignore")
        yield


@contextmanager
def restore_log_level(logger: logging.Logger) -> Iterator[None]:
    """Reset `logger` to its current level on exit."""
    level = logger.level
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def capture_native_stderr() -> Iterator[Callable[[], str]]:
    """Capture native writes to standard error, and yield a function that reads the first line."""
    with tempfile.TemporaryFile() as capture_file:

        def read_first_line() -> str:
            capture_file.seek(0)
            return capture_file.readline().decode(errors="replace").strip()

        saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(capture_file.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield read_first_line
        finally:
            os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
            os.close(saved_descriptor)
