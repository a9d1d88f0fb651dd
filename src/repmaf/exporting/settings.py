"""The settings that an export derives from its options, and the checks across options.

An option that the format does not support is rejected, never ignored or changed.
"""

import platform
from dataclasses import dataclass, replace

from repmaf.backends.registry import BACKENDS, get_backend
from repmaf.backends.runtimes import format_runtime_names, get_default_runtime
from repmaf.backends.session import SessionOptions
from repmaf.backends.spec import BackendSpec
from repmaf.errors import InputError, require_range
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import BatchSizeSpec, Manifest
from repmaf.optimization.tuner import TuningTarget
from repmaf.options.export import ExportOptions
from repmaf.types import MAX_SIDE, MAX_SIZES, MIN_SIDE, InputKind, Precision
from repmaf.utils.resources import resolve_thread_count
from repmaf.verification.tolerance import create_tolerance_override

# The precisions in which each of these options applies, if the format supports the option.
_OPTION_PRECISIONS: dict[str, tuple[Precision, ...]] = {
    "tune": ("fp32", "int8"),
    "lowering": ("fp32",),
    "chunk": ("fp32",),
    "form": ("int8",),
    "full_integer": ("int8",),
    "target": ("int8",),
}
_TARGETS = {"aarch64": "arm64", "amd64": "x86", "arm64": "arm64", "x86_64": "x86"}


@dataclass(frozen=True)
class ExportSettings:
    """The options of an export, and the values that are resolved from them and from the source."""

    options: ExportOptions
    backend: BackendSpec
    precision: Precision
    input_kind: InputKind
    batch_sizes: BatchSizeSpec
    threads: int

    @property
    def runtime(self) -> str:
        """The name of the runtime that the artifact is tuned for and checked on."""
        return self.options.runtime or get_default_runtime(self.backend.name)

    @property
    def session_options(self) -> SessionOptions:
        """The options of the sessions that check parity."""
        return SessionOptions(threads=self.threads)

    @property
    def applies_lowering(self) -> bool:
        """Whether the export lowers convolutions or splits batches, or tunes those choices."""
        options = self.options
        return self.precision == "fp32" and bool(options.tune or options.lowering or options.chunk)

    @property
    def tuning_target(self) -> TuningTarget | None:
        """The runtime, batch size and session options that --tune optimizes for, if it is set."""
        if not self.options.tune:
            return None
        session_options = SessionOptions(threads=self.threads, precision=self.precision)
        return TuningTarget(self.runtime, max(self.options.batch_sizes, default=1), session_options)

    def adapt_settings_to_inputs(self, input_spec: InputSpec) -> "ExportSettings":
        """Return the settings adapted to `input_spec`, which may describe non-image inputs."""
        if not input_spec.tensors:
            return self
        if self.options.input == "image":
            raise InputError(
                "--input image requires a model that takes one RGB image, but this model takes "
                f"{'; '.join(map(str, input_spec.tensors))}. Use --input tensor."
            )
        input_count = len(input_spec.tensors)
        batch_sizes = _resolve_batch_sizes(self.options, self.backend, "tensor", input_count)
        return replace(self, input_kind="tensor", batch_sizes=batch_sizes)


def resolve_settings(options: ExportOptions, source_manifest: Manifest | None) -> ExportSettings:
    """Apply the defaults to `options`, and check that they are consistent.

    Args:
        options: The options of the export.
        source_manifest: The manifest of the source, if that is an ONNX export. Its input kind is
            kept, and so is any precision below FP32.

    Returns:
        The settings for a model with one RGB image input. See `adapt_settings_to_inputs`.

    Raises:
        InputError: If the options contradict each other, or the format does not support one.
    """
    backend = get_backend(options.format)
    source_precision = source_manifest.precision if source_manifest else "fp32"
    default_precision = (
        backend.default_precision if source_precision == "fp32" else source_precision
    )
    precision = options.precision or ("int8" if options.is_full_integer else default_precision)
    input_kind = source_manifest.input.kind if source_manifest else options.input
    input_kind = input_kind or backend.default_input
    threads = resolve_thread_count(options.threads)

    create_tolerance_override(options.tolerance)
    _validate_format_options(options, backend, precision)
    _validate_tuning_options(options)
    if options.nms or (source_manifest and source_manifest.postprocessing.nms):
        _validate_nms_support(backend)
    has_dynamic_source = bool(source_manifest and source_manifest.input.dynamic_size)
    if options.is_size_dynamic or has_dynamic_source:
        _validate_size_options(options, backend, precision, has_dynamic_source)
    _validate_int8_options(options, quantizes=precision == "int8" and source_precision != "int8")
    batch_sizes = _resolve_batch_sizes(options, backend, input_kind, input_count=1)
    return ExportSettings(options, backend, precision, input_kind, batch_sizes, threads)


def _resolve_batch_sizes(
    options: ExportOptions, backend: BackendSpec, input_kind: InputKind, input_count: int
) -> BatchSizeSpec:
    # With --tune, --batch is the size to optimize for, and does not restrict the artifact.
    sizes = () if options.tune else options.batch_sizes
    return backend.exporter.resolve_batch_sizes(input_kind, sizes, options.max_batch, input_count)


def _validate_format_options(
    options: ExportOptions, backend: BackendSpec, precision: Precision
) -> None:
    if precision not in backend.precisions:
        raise InputError(
            f"For {backend.name}, --precision is {' or '.join(backend.precisions)}, "
            f"not {precision}."
        )
    for name, precisions in _OPTION_PRECISIONS.items():
        is_supported = name in backend.export_options and precision in precisions
        if getattr(options, name) and not is_supported:
            titles = [other.title for other in BACKENDS.values() if name in other.export_options]
            flag = f"--{name.replace('_', '-')}"
            raise InputError(
                f"{flag} is for {' or '.join(titles)} in "
                f"{' or '.join(map(str.upper, precisions))}, not for {backend.title} in "
                f"{precision.upper()}. Remove {flag}."
            )


def _validate_nms_support(backend: BackendSpec) -> None:
    if not backend.supports_nms:
        titles = [other.title for other in BACKENDS.values() if other.supports_nms]
        raise InputError(
            f"{backend.title} has no NMS operator. Export without --nms and apply NMS in the app, "
            f"or export to {' or '.join(titles)}."
        )


def _validate_size_options(
    options: ExportOptions, backend: BackendSpec, precision: Precision, has_dynamic_source: bool
) -> None:
    if backend.size_policy == "fixed":
        raise InputError(
            f"{backend.title} files have one input size. Export each size with --input-size, from "
            "a source without --dynamic-size."
        )
    if backend.size_policy == "listed" and not (options.sizes or has_dynamic_source):
        raise InputError(f"{backend.title} needs a list of sizes. Add --sizes HxW,HxW.")
    if precision == "int8" or options.tune or options.lowering or options.chunk:
        raise InputError(
            "--precision int8, --tune, --lowering and --chunk require one input size. Remove them, "
            "or export without --dynamic-size and --sizes."
        )
    sizes = options.sizes or ()
    if len(sizes) > MAX_SIZES:
        raise InputError(f"--sizes accepts at most {MAX_SIZES} sizes, but has {len(sizes)}.")
    for side in (side for size in sizes for side in size):
        require_range("Each side in --sizes", side, MIN_SIDE, MAX_SIDE)


def _validate_tuning_options(options: ExportOptions) -> None:
    if options.tune and (options.lowering or options.chunk or options.form):
        raise InputError(
            "--tune chooses --lowering, --chunk and --form itself. Remove --tune or those options."
        )
    runtimes = get_backend(options.format).runtimes
    is_tunable = any(x.is_tunable and x.name == options.runtime for x in runtimes)
    if options.runtime and not (options.tune and is_tunable):
        names = format_runtime_names(lambda runtime: runtime.is_tunable)
        raise InputError(
            f"--runtime requires --tune and must be {names}, but it is {options.runtime}"
            f"{'' if options.tune else ' without --tune'}."
        )
    if options.tune and len(options.batch_sizes) > 1:
        raise InputError(
            f"--tune takes one --batch, not {len(options.batch_sizes)}. The tuned file still runs "
            "any batch size."
        )


def _validate_int8_options(options: ExportOptions, quantizes: bool) -> None:
    if quantizes and options.data is None:
        raise InputError(
            "--precision int8 requires images for calibration and for the accuracy gate. "
            "Add --data DIR."
        )
    values = options.data, options.max_drop, options.minutes, options.masks, options.annotations
    has_options = options.full_integer or options.target or any(x is not None for x in values)
    if has_options and not quantizes:
        raise InputError(
            "--data, --masks, --annotations, --max-drop, --minutes, --target and --full-integer "
            "apply only when a float model is quantized to INT8. Remove them, or export a float "
            "model with --precision int8."
        )
    backend = get_backend(options.format)
    if options.is_full_integer and "full_integer" not in backend.export_options:
        raise InputError(
            f"--target npu implies --full-integer, which {backend.title} doesn't support. Use "
            "--target arm64, or another format."
        )
    if options.tune and options.target not in (None, _TARGETS.get(platform.machine().lower())):
        raise InputError(
            f"--tune specializes the file for this {platform.machine()} CPU, and not for --target "
            f"{options.target}. Remove one of them."
        )
