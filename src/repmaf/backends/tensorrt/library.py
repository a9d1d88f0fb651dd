"""TensorRT discovery. Versions 10.3 and 11, and TensorRT-RTX, share the API that repmaf uses."""

import importlib
import importlib.util
from dataclasses import dataclass
from functools import cache
from typing import Any

from repmaf.errors import RuntimeUnavailableError
from repmaf.manifest.schema import LibraryName

_SEARCH_ORDER: tuple[LibraryName, ...] = ("tensorrt", "tensorrt_rtx")


@dataclass(frozen=True)
class Library:
    name: LibraryName
    trt: Any
    logger: Any
    errors: list[str]

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    def pop_errors(self) -> str:
        """Return the first two logged errors on one line, and clear the log."""
        text = " ".join(" ".join(self.errors[:2]).split())
        self.errors.clear()
        return text or "No error was logged."


def find_library(preferred: LibraryName = "tensorrt") -> Library:
    """Load the `preferred` library or else the other, or raise RuntimeUnavailableError."""
    for name in (preferred, *_SEARCH_ORDER):
        if importlib.util.find_spec(name):
            return _load_library(name)
    raise RuntimeUnavailableError(
        "TensorRT is missing. Run `pip install tensorrt`, or `pip install tensorrt-rtx` to "
        "build with no GPU. On Jetson, run `apt install python3-libnvinfer`, and create the "
        "environment with `python3 -m venv --system-site-packages`."
    )


@cache  # TensorRT keeps its first logger for the life of the process.
def _load_library(name: LibraryName) -> Library:
    try:
        trt = importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise RuntimeUnavailableError(f"{name} is installed but doesn't load: {error}.") from None
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 3):
        raise RuntimeUnavailableError(
            f"TensorRT {trt.__version__} is too old. Install 10.3 or later."
        )
    errors: list[str] = []

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                errors.append(message)

    return Library(name, trt, Logger(), errors)
