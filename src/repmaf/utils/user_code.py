"""Import of a user's model factory, and translation of the exceptions that user code raises."""

import importlib
import importlib.machinery
import importlib.util
import logging
import sys
import sysconfig
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from repmaf.errors import InputError, RepmafError
from repmaf.utils.files import hash_file
from repmaf.utils.suppression import restore_log_level
from repmaf.utils.text import suggest_close_match

_MAX_MESSAGE_LENGTH = 240
_TORCH_SPEC = importlib.machinery.PathFinder.find_spec("torch")  # A device has no torch.
_TORCH_DIRECTORIES = _TORCH_SPEC.submodule_search_locations if _TORCH_SPEC else None
_INTERNAL_DIRECTORIES = Path(__file__).parents[1], *(Path(x) for x in _TORCH_DIRECTORIES or ())
_SITE_DIRECTORIES = tuple(Path(sysconfig.get_path(name)) for name in ("purelib", "platlib"))
_LIBRARY_DIRECTORIES = (Path(sysconfig.get_path("stdlib")), *_SITE_DIRECTORIES)


class _SourceLocation(NamedTuple):
    filename: str
    line_number: int | None

    def is_under_directories(self, directories: tuple[Path, ...]) -> bool:
        return any(Path(self.filename).is_relative_to(directory) for directory in directories)


@contextmanager
def translate_user_errors(
    action: str, code: object = None, include_location: bool = True
) -> Iterator[None]:
    """Convert an exception in the block to a one-line InputError.

    Args:
        action: The phrase that follows "Can't" in the message.
        code: A function or class, whose location is used if the traceback has no user code.
        include_location: Whether the message includes the file and line number.
    """
    try:
        with redirect_stdout(sys.stderr):  # Output of user code must not corrupt a JSON report.
            yield
    except RepmafError:
        raise
    except (Exception, SystemExit) as error:  # A script may parse arguments on import.
        location = _format_error_location(error, code) if include_location else ""
        raise InputError(f"Can't {action}: {location}{_format_root_cause(error)}") from None


@contextmanager
def import_factory(
    name: str, usage: str = "--model takes timm:NAME, file.py:factory or package.module:factory"
) -> Iterator[Callable[..., Any]]:
    """Yield the factory that `name` specifies as `file.py:factory` or `package.module:factory`.

    Within the block, `sys.path` starts with the file's directory, or for a module, the working
    directory. `usage` starts the error message for a malformed `name`.
    """
    module_name, _, attribute = name.rpartition(":")
    if not (module_name and all(part.isidentifier() for part in attribute.split("."))):
        raise InputError(f"{usage}, not {name!r}.")
    path = Path(module_name).expanduser().absolute() if module_name.endswith(".py") else None
    directory = str(path.parent if path else Path.cwd())
    sys.path.insert(0, directory)
    try:
        # A `logging.basicConfig` call in user code would enable every library's INFO messages.
        with restore_log_level(logging.root):
            with translate_user_errors(f"import {module_name}"):
                module = _import_file(path) if path else importlib.import_module(module_name)
            try:
                factory = attrgetter(attribute)(module)
            except AttributeError:
                hint = suggest_close_match(attribute, vars(module))
                raise InputError(
                    f"{module_name} has no attribute named {attribute}.{hint}"
                ) from None
            yield factory
    finally:
        # The directory moves to the end, so that a file such as onnx.py can't shadow a library.
        sys.path.remove(directory)
        if directory not in sys.path:
            sys.path.append(directory)


def _import_file(path: Path) -> ModuleType:
    """Import the file at `path`, once for each version of its content."""
    if not path.is_file():
        raise InputError(f"Can't import {path}: there is no such file.")
    name = f"_model_{hash_file(path)[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = importlib.util.module_from_spec(spec)
        sys.modules[name] = module
        try:
            # The loader is bypassed, since its bytecode cache misses edits within one second.
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _format_error_location(error: BaseException, code: object) -> str:
    """Return the innermost location in user code, or else in an installed package, or else ""."""
    external_locations = [
        location
        for location in _iterate_locations(error, code)
        if not location.filename.startswith("<")
        and not location.is_under_directories(_INTERNAL_DIRECTORIES)
    ]
    user_locations = [
        x for x in external_locations if not x.is_under_directories(_LIBRARY_DIRECTORIES)
    ]
    package_locations = [x for x in external_locations if x.is_under_directories(_SITE_DIRECTORIES)]
    locations = user_locations or package_locations
    if not locations:
        return ""
    return f"{locations[-1].filename}, line {locations[-1].line_number}: "


def _iterate_locations(error: BaseException, code: object) -> Iterator[_SourceLocation]:
    """Yield the location of `code`, and then those of `error` from outermost to innermost."""
    function = getattr(code, "__init__", None) if isinstance(code, type) else code
    if code_object := getattr(function, "__code__", None):
        yield _SourceLocation(code_object.co_filename, code_object.co_firstlineno)
    for cause in _iterate_causes(error):
        for frame in traceback.extract_tb(cause.__traceback__):
            yield _SourceLocation(frame.filename, frame.lineno)
    if isinstance(error, SyntaxError) and error.filename:
        yield _SourceLocation(error.filename, error.lineno)


def _format_root_cause(error: BaseException) -> str:
    """Return the root cause of `error` in one line, with a remedy for known tracing errors."""
    *_, cause = _iterate_causes(error)
    text = cause.msg if isinstance(cause, SyntaxError) else str(cause).strip().partition("\n")[0]
    if type(cause).__name__ == "GuardOnDataDependentSymNode":
        return (
            "its control flow depends on the input's values, which a static graph can't represent. "
            "Rewrite it with torch.where."
        )
    if "Constraints violated" in text:
        return (
            "it supports only one batch size. Read the batch size as x.shape[0], not len(x), and "
            "don't branch or loop on it."
        )
    return f"{type(cause).__name__}: {textwrap.shorten(text, _MAX_MESSAGE_LENGTH).rstrip('.')}."


def _iterate_causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__:
        yield from _iterate_causes(error.__cause__)
