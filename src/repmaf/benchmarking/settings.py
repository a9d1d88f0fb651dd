"""The settings that `bench` derives from its options, and the checks across options."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import get_args

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND, get_backend, get_runtime
from repmaf.backends.runtimes import (
    choose_runtime,
    format_runtime_names,
    load_session_class,
    resolve_precision,
    resolve_session_options,
)
from repmaf.backends.session import SessionOptions
from repmaf.backends.spec import RuntimeSpec
from repmaf.errors import InputError, RuntimeUnavailableError, require_choice, require_range
from repmaf.manifest.schema import BatchSizeSpec, Manifest
from repmaf.options.bench import BenchOptions
from repmaf.types import MAX_BATCH, RunPrecision

_DEFAULT_BATCH_SIZES = (1, 64)
_DEFAULT_MAX_SLOWDOWN = 10.0


@dataclass(frozen=True)
class BenchSettings:
    """The options of a benchmark, and the values that are resolved from them."""

    options: BenchOptions
    runtime: RuntimeSpec
    batch_sizes: list[int]
    precision: RunPrecision | None  # None selects the default of each candidate.
    session_options: SessionOptions


def resolve_settings(options: BenchOptions, manifest: Manifest | None) -> BenchSettings:
    """Apply the defaults to `options`, for a checkpoint or for the artifact with `manifest`.

    Raises:
        InputError: If the options contradict each other, or the runtime does not support one.
        RuntimeUnavailableError: If the runtime or its stock quantizer is not installed.
    """
    runtime = _resolve_runtime(options.runtime, manifest)
    batch_sizes = _resolve_batch_sizes(options, runtime, manifest)
    precision = _resolve_precision(options.precision, runtime, manifest)
    session_options = resolve_session_options(
        runtime.name, options.threads, options.compute_units, precision
    )
    if options.tune and not (runtime.is_tunable and precision in (None, "fp32")):
        names = format_runtime_names(lambda other: other.is_tunable)
        raise InputError(
            f"--tune requires the {names} runtime in FP32, not {runtime.name} in "
            f"{session_options.precision.upper()}."
        )
    if precision == "int8":
        _validate_int8_options(options, runtime, has_artifact=manifest is not None)
    _validate_checkpoint_options(options, has_artifact=manifest is not None)
    session_options = session_options.copy_with(factory=options.factory)
    return BenchSettings(options, runtime, batch_sizes, precision, session_options)


def resolve_max_slowdown(options: BenchOptions) -> float:
    """Return the validated `options.max_slowdown` or its default, in percent."""
    if options.max_slowdown is None:
        return _DEFAULT_MAX_SLOWDOWN
    if options.baseline is None:
        raise InputError("--max-slowdown requires --baseline.")
    require_range("--max-slowdown", options.max_slowdown, 0, 99)
    return options.max_slowdown


def _resolve_runtime(requested_runtime: str | None, manifest: Manifest | None) -> RuntimeSpec:
    backend = get_backend(manifest.format) if manifest else GRAPH_BACKEND
    runtime = get_runtime(requested_runtime or backend.runtimes[0].name)
    load_session_class(runtime.name)
    if runtime.evidence != "run":
        raise InputError(
            f"The {runtime.name} runtime is a reference interpreter, so its speed is not "
            "representative. Choose another --runtime."
        )
    if manifest:
        choose_runtime(manifest.format, runtime.name)
    return runtime


def _resolve_batch_sizes(
    options: BenchOptions, runtime: RuntimeSpec, manifest: Manifest | None
) -> list[int]:
    if manifest:
        supported = manifest.batches
    elif runtime.format and get_backend(runtime.format).is_single_sample:
        supported = BatchSizeSpec(listed=(1,))
    else:
        supported = BatchSizeSpec()
    if options.batch is None:
        return list(dict.fromkeys(map(supported.get_largest_batch_size, _DEFAULT_BATCH_SIZES)))
    sizes = [options.batch] if isinstance(options.batch, int) else options.batch
    for size in sizes:
        require_range("--batch", size, 1, MAX_BATCH)
        if supported.get_largest_batch_size(size) != size:
            raise InputError(
                f"The artifact can't run batch size {size}. Choose --batch from: {supported}."
            )
    return list(dict.fromkeys(sizes))


def _resolve_precision(
    requested_precision: RunPrecision | None, runtime: RuntimeSpec, manifest: Manifest | None
) -> RunPrecision | None:
    if requested_precision is not None:
        require_choice("--precision", requested_precision, get_args(RunPrecision))
    fixed_precision = manifest.precision if manifest else runtime.fixed_precision
    if fixed_precision:
        return resolve_precision(fixed_precision, requested_precision)
    return requested_precision


def _validate_int8_options(options: BenchOptions, runtime: RuntimeSpec, has_artifact: bool) -> None:
    if runtime.format is None or "int8" not in get_backend(runtime.format).precisions:
        raise InputError(f"The {runtime.name} runtime does not support --precision int8.")
    quantizer = runtime.stock_quantizer
    if options.compare and quantizer is None:
        titles = [
            backend.title
            for backend in BACKENDS.values()
            if any(other.stock_quantizer for other in backend.runtimes)
        ]
        raise InputError(
            f"--compare has stock INT8 pipelines for {' and '.join(titles)} only, not for "
            f"{runtime.title}. Remove --compare."
        )
    if (options.compare or not has_artifact) and options.data is None:
        raise InputError("INT8 quantization requires calibration images. Add --data DIR.")
    if options.compare and quantizer and quantizer.package and not find_spec(quantizer.package):
        raise RuntimeUnavailableError(
            f"{runtime.title}'s stock quantizer, {quantizer.title}, is not installed. "
            f"Run `pip install {quantizer.package}`."
        )


def _validate_checkpoint_options(options: BenchOptions, has_artifact: bool) -> None:
    if options.checkpoint is not None and not has_artifact:
        raise InputError(
            "--checkpoint applies only if MODEL is an artifact. Pass the checkpoint as MODEL."
        )
    if has_artifact and not (options.checkpoint or options.factory):
        options.to_checkpoint_options().require_unset_options("--checkpoint is not set")
        if options.compare:
            raise InputError(
                "--compare builds the stock export from the artifact's checkpoint. "
                "Add --checkpoint or --model."
            )
