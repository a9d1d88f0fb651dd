"""`repmaf export`, which has one subcommand for each backend in the registry."""

from typing import TYPE_CHECKING

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND
from repmaf.backends.spec import BackendSpec
from repmaf.cli import formatting
from repmaf.cli.accuracy import render_int8
from repmaf.cli.command import Command, CommandGroup, FlagOverride, format_choices
from repmaf.cli.runtime_choices import TUNABLE_RUNTIMES
from repmaf.cli.terminal import Field, print_fields, print_line
from repmaf.options.export import ExportOptions
from repmaf.utils.text import format_count

if TYPE_CHECKING:
    from repmaf.exporting.schema import ExportReport
    from repmaf.optimization.tuner import TuningReport

_MAX_UNFUSED_LAYERS = 3
_INT8_OPTIONS = ("data", "max_drop", "minutes", "masks", "annotations")
_SIZES_HELP = {
    "bounded": "The smallest and the largest size. Implies --dynamic-size.",
    "listed": "The other sizes to support. Implies --dynamic-size.",
}
_NOT_RUN = "built, not run. Its ONNX file was checked, below. Run `repmaf verify` on the device."
_TUNING_HINT = (
    "For speed, add --tune --batch N: it times exact rewrites here and keeps the fastest."
)


def render_export(report: "ExportReport") -> None:
    """Print the artifact's interface, its parity, and the results of quantization and tuning."""
    backend = BACKENDS[report.format]
    fields: list[Field] = [
        ("Wrote", f"{report.path} ({formatting.format_megabytes(report.file_bytes)})"),
        ("Model", report.source.architecture),
        ("Task", report.task),
        *formatting.format_note_fields(report.notes),
    ]
    if report.fusion:
        fields += formatting.format_fusion_fields(report.fusion, report.convolutions)
        fields += formatting.format_unfused_fields(report.fusion, _MAX_UNFUSED_LAYERS)
    has_fp32_layers = report.precision == "fp32" or report.kept_fp32
    fields += [
        formatting.format_precision_field(report.precision, report.kept_fp32),
        ("Note", backend.fp32_note if has_fp32_layers else None),
        *formatting.format_lowering_fields(report.lowering),
        ("Engine", _NOT_RUN if report.evidence == "built, not run" else None),
        *formatting.format_parity_fields(report.parity),
        ("Input", formatting.format_input(report.input, backend)),
        ("Input sizes", formatting.format_input_sizes(report.input, backend)),
        ("Batch sizes", str(report.batches)),
        ("Output", _format_outputs(report, backend)),
        *formatting.format_box_fields(report.postprocessing),
    ]
    print_fields(fields)
    if report.int8:
        render_int8(report.int8)
    is_tunable = "tune" in backend.export_options and report.precision == "fp32"
    is_tunable &= not report.input.dynamic_size
    if report.tuning:
        print_fields([("Tuned", _format_tuning(report.tuning))])
    elif is_tunable and not report.lowering.convolutions:
        print_line(_TUNING_HINT)


def _format_outputs(report: "ExportReport", backend: BackendSpec) -> str:
    if report.task == "classify" and report.input.kind == "image" and backend.classifier_outputs:
        classes = format_count(report.classes, "class", "classes")
        return f"{', '.join(backend.classifier_outputs)} and logits, for {classes}"
    return formatting.format_tensors(report.outputs, backend)


def _format_tuning(tuning: "TuningReport") -> str:
    result = "no candidate was faster than the plain file, so it was kept"
    if tuning.speedup:
        result = f"{formatting.format_interval(tuning.speedup, '.2f', 'x')} the plain file's speed"
    threads = format_count(tuning.threads, "thread")
    search = f"{format_count(tuning.candidates, 'candidate')} in {tuning.seconds:.0f} s"
    return f"for {tuning.runtime} at batch {tuning.batch} on {threads}: {result}; {search}"


def _build_flag_overrides(backend: BackendSpec) -> dict[str, FlagOverride]:
    """Return the overrides that limit the help to the options and values of `backend`."""
    overrides = {
        "precision": FlagOverride(
            f"Default: {backend.default_precision}.", format_choices(backend.precisions)
        ),
        "input": FlagOverride(
            f"Normalized float32, or 8-bit RGB. Default: {backend.default_input}."
        ),
        "runtime": TUNABLE_RUNTIMES,
    }
    for name, option_help in backend.option_help.items():
        overrides[name] = FlagOverride(option_help.help, option_help.metavar)
    unsupported = {name for other in BACKENDS.values() for name in other.export_options}
    unsupported -= backend.export_options
    if "int8" not in backend.precisions:
        unsupported.update(_INT8_OPTIONS)
    if backend.size_policy == "fixed":
        unsupported.update(("dynamic_size", "sizes"))
    elif backend.size_policy != "any":
        overrides["sizes"] = FlagOverride(_SIZES_HELP[backend.size_policy])
    if not backend.supports_nms:
        unsupported.update(("nms", "nms_iou"))
    return overrides | dict.fromkeys(unsupported, FlagOverride(is_hidden=True))


def _build_subcommand(backend: BackendSpec) -> Command:
    return Command(
        name=backend.name,
        example=f"repmaf export {backend.name} model.pth -o model{backend.suffixes[0]}",
        options_class=ExportOptions,
        render=render_export,
        function_name="export",
        fixed_options={"format": backend.name},
        flag_overrides=_build_flag_overrides(backend),
    )


COMMAND = CommandGroup(
    example=f"repmaf export {GRAPH_BACKEND.name} model.pth",
    subcommands=[(_build_subcommand(backend), backend.summary) for backend in BACKENDS.values()],
)
