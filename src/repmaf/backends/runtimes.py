"""Selecting a runtime and opening its sessions. A runtime is imported only when it is used."""

from collections.abc import Callable
from pathlib import Path

from repmaf.backends.registry import RUNTIMES, get_backend, get_runtime
from repmaf.backends.session import Session, SessionOptions
from repmaf.backends.spec import RuntimeSpec, import_object
from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.types import ComputeUnits, RunPrecision
from repmaf.utils.records import drop_none
from repmaf.utils.resources import resolve_thread_count


def load_session_class(runtime: str) -> type[Session]:
    """Import the session class of `runtime`.

    Raises:
        InputError: If `runtime` is unknown.
        RuntimeUnavailableError: If it can't run on this machine.
    """
    spec = get_runtime(runtime)
    try:
        session_class: type[Session] = import_object(spec.session_class)
        session_class.describe_runtime()
    except ImportError as error:
        reason = f"{error}. Run `pip install {spec.package}`."
    except RuntimeUnavailableError as error:
        reason = str(error)
    else:
        return session_class
    raise RuntimeUnavailableError(f"The {runtime} runtime is unavailable on this machine: {reason}")


def explain_unavailability(runtime: str) -> str | None:
    """Return why `runtime` can't run on this machine, or None if it can."""
    try:
        load_session_class(runtime)
    except RuntimeUnavailableError as error:
        return str(error)
    return None


def get_default_runtime(format: str) -> str:
    """Return the first runtime of `format` or, if that is unavailable, its interpreter if any."""
    first, *others = get_backend(format).runtimes
    interpreter = next((runtime for runtime in others if runtime.evidence == "interpreted"), None)
    return interpreter.name if interpreter and explain_unavailability(first.name) else first.name


def choose_runtime(format: str, requested_runtime: str | None = None) -> str:
    """Return `requested_runtime`, or the default runtime of `format`.

    Raises:
        InputError: If the runtime doesn't open files of `format`.
        RuntimeUnavailableError: If it can't run on this machine.
    """
    name = requested_runtime or get_default_runtime(format)
    if get_runtime(name).format != format:
        choices = format_runtime_names(lambda runtime: runtime.format == format)
        raise InputError(
            f"The {name} runtime doesn't open {format} files. Use --runtime {choices}."
        )
    load_session_class(name)
    return name


def format_runtime_names(predicate: Callable[[RuntimeSpec], bool], separator: str = " or ") -> str:
    """Return the names of the runtimes that satisfy `predicate`, for a message."""
    return separator.join(name for name, spec in RUNTIMES.items() if predicate(spec))


def open_session(runtime: str, source: Path | bytes, options: SessionOptions) -> Session:
    """Load `source`, a path or a serialized ONNX model, on `runtime`."""
    return load_session_class(runtime).load_model(source, options)


def resolve_session_options(
    runtime: str,
    threads: int | None,
    compute_units: ComputeUnits | None,
    precision: RunPrecision | None,
) -> SessionOptions:
    """Return session options with defaults, or raise InputError if `runtime` can't apply one."""
    spec = get_runtime(runtime)
    if compute_units is not None and not spec.supports_compute_units:
        names = format_runtime_names(lambda other: other.supports_compute_units)
        raise InputError(f"--compute-units requires the {names} runtime, not {runtime}.")
    if precision == "bf16" and not spec.supports_bf16:
        names = format_runtime_names(lambda other: other.supports_bf16)
        raise InputError(f"--precision bf16 requires the {names} runtime, not {runtime}.")
    fields = drop_none({"compute_units": compute_units, "precision": precision})
    return SessionOptions.parse({"threads": resolve_thread_count(threads), **fields}, "options")


def resolve_precision(
    model_precision: RunPrecision, requested_precision: RunPrecision | None
) -> RunPrecision:
    """Return `requested_precision`, or `model_precision` by default.

    Raises:
        InputError: If they differ, unless an FP32 model is to run in BF16.
    """
    precision = requested_precision or model_precision
    if precision != model_precision and (model_precision, precision) != ("fp32", "bf16"):
        raise InputError(f"This model runs in {model_precision}, not in {precision}.")
    return precision
