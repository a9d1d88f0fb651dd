"""Text formatting of the values that several reports share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from repmaf.utils.text import format_count, format_truncated_list

if TYPE_CHECKING:
    from repmaf.backends.spec import BackendSpec
    from repmaf.cli.terminal import Field
    from repmaf.evaluation.intervals import PairedDrop, ProportionEstimate
    from repmaf.fusion.report import FusionReport
    from repmaf.manifest.inputs import InputSpec
    from repmaf.manifest.postprocessing import Postprocessing
    from repmaf.manifest.schema import Lowering
    from repmaf.manifest.tensors import TensorSpec
    from repmaf.timing.machine import Machine
    from repmaf.timing.statistics import Estimate
    from repmaf.types import Precision
    from repmaf.verification.parity import ParityReport

_BOX_LAYOUTS = {
    "yolov5": "each row has a center, a size, an objectness and the class scores",
    "yolov8": "each column has a center, a size and the class scores",
    "yolov10": "each row has two corners, a score and a class index",
}


def format_megabytes(byte_count: int) -> str:
    """Return `byte_count` in MB, with three decimals up to 1 MB and one above."""
    decimals = 1 if byte_count > 1e6 else 3
    return f"{byte_count / 1e6:,.{decimals}f} MB"


def format_interval(
    estimate: Estimate | ProportionEstimate | PairedDrop, number_format: str, unit: str = ""
) -> str:
    """Return `estimate` with its confidence interval, as in "1.50x (1.40 to 1.60)"."""
    bounds = f"{estimate.low:{number_format}} to {estimate.high:{number_format}}"
    return f"{estimate.value:{number_format}}{unit} ({bounds})"


def format_speedup(speedup: Estimate | None) -> str:
    """Return the table cell of `speedup`, which is empty for None."""
    return format_interval(speedup, ".3f", "x") if speedup else ""


def format_versions(versions: Mapping[str, str]) -> str:
    """Return each package's name and version, separated by commas."""
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def format_tensors(tensors: Sequence[TensorSpec], backend: BackendSpec) -> str:
    """Return the name, type and shape of each of `tensors`, in the layout of `backend`."""
    return "; ".join(
        f"{tensor.name}: {tensor.dtype} {_format_shape(tensor.shape, backend)}"
        for tensor in tensors
    )


def format_input(spec: InputSpec, backend: BackendSpec) -> str:
    """Return the input that an application must pass to an artifact of `backend`."""
    if spec.tensors:
        return format_tensors(spec.tensors, backend)
    preprocessing = spec.preprocessing
    height, width = preprocessing.size
    resizing = f"{preprocessing.resize_description} ({preprocessing.interpolation_method}), RGB"
    if spec.kind == "tensor":
        normalization = "normalized as in training"
        if preprocessing.mean:
            normalization = f"(pixel / 255 - {preprocessing.mean}) / {preprocessing.std}"
        return f"float32 {_format_shape((3, height, width), backend)}: {resizing}, {normalization}"
    if backend.image_type:
        input_type = f"{backend.image_type}, {height} high and {width} wide"
    else:
        input_type = f"uint8 [{_format_batch_axis(backend)}, {height}, {width}, 3]"
    pixel_range = ", 0 to 255" if backend.image_has_pixel_range else ""
    return f"{input_type}: {resizing}{pixel_range}"


def format_input_sizes(spec: InputSpec, backend: BackendSpec) -> str | None:
    """Return the heights and widths that an artifact of `backend` takes, if there are several."""
    if spec.dynamic_size is None:
        return None
    if backend.size_policy == "listed":
        return ", ".join(f"{height}x{width}" for height, width in spec.sizes)
    heights, widths = zip(*spec.sizes, strict=True)
    text = "any"
    if backend.size_policy == "bounded":
        text = f"{min(heights)}x{min(widths)} to {max(heights)}x{max(widths)}"
    multiple = spec.dynamic_size.multiple
    return f"{text}, in multiples of {multiple}" if multiple > 1 else text


def format_box_fields(postprocessing: Postprocessing) -> list[Field]:
    """Return the box layout of a detector's first output, and where NMS is applied."""
    layout = postprocessing.output_box_layout
    if layout is None:
        return []
    nms_description = "not needed" if layout == "yolov10" else "for the application to apply"
    if nms := postprocessing.nms:
        nms_description = f"included: {nms.max_boxes} boxes, at IoU {nms.iou_threshold:g}"
    return [
        ("Box layout", f"{layout}: {_BOX_LAYOUTS[layout]}, in input pixels"),
        ("NMS", nms_description),
    ]


def _format_batch_axis(backend: BackendSpec) -> str:
    return "1" if backend.is_single_sample else "batch"


def _format_shape(sample_shape: tuple[int, ...], backend: BackendSpec) -> str:
    """Format `sample_shape`, which is in CHW order, in the layout of `backend`."""
    sizes: tuple[int | str, ...]
    if backend.layout == "chw":
        sizes = sample_shape or (1,)
    elif backend.layout == "nhwc" and len(sample_shape) == 3:
        sizes = (_format_batch_axis(backend), *sample_shape[1:], sample_shape[0])
    else:
        sizes = (_format_batch_axis(backend), *sample_shape)
    return f"[{', '.join(map(str, sizes))}]"


def format_fusion_fields(report: FusionReport, convolutions_after: int) -> list[Field]:
    """Return the parameter and convolution counts before and after fusion."""

    def format_change(before: int, after: int) -> str:
        if before == after:
            return f"{after:,}"
        return f"{before:,} -> {after:,}" + (" fused" if report.fused else "")

    return [
        ("Parameters", format_change(report.parameters_before, report.parameters_after)),
        ("Convolutions", format_change(report.convolutions_before, convolutions_after)),
    ]


def format_fused_fields(report: FusionReport) -> list[Field]:
    """Return each group of layers that was fused, relative to their common parent module."""
    fields: list[Field] = []
    for module_names in report.fused.values():
        paths = [name.split(".") for name in module_names]
        levels = zip(*(path[:-1] for path in paths), strict=False)
        parent = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        children = ", ".join(".".join(path[len(parent) :]) for path in paths)
        fields.append(("Fused", f"{'.'.join(parent)}: {children}" if parent else children))
    return fields


def format_unfused_fields(report: FusionReport, max_count: int | None = None) -> list[Field]:
    """Return up to `max_count` layers that were not fused, each with the reason."""
    lines = [f"{name}: {reason}" for name, reason in report.unfused.items()]
    if max_count is not None and len(lines) > max_count:
        lines[max_count:] = [f"{len(lines) - max_count} more, which --json lists"]
    return [("Not fused", line) for line in lines]


def format_precision_field(precision: Precision, fp32_layers: Sequence[str]) -> Field:
    """Return `precision`, with the `fp32_layers` of the mixed-precision fallback."""
    text = precision.upper()
    if fp32_layers:
        text += (
            f", but {len(fp32_layers)} layers that exceed its range stay in FP32: "
            f"{format_truncated_list(fp32_layers)}"
        )
    return "Precision", text


def format_lowering_fields(lowering: Lowering) -> list[Field]:
    """Return the stages that use each lowering method, and the micro-batch size."""
    stages_by_method: dict[str, list[str]] = {}
    for stage, method in lowering.convolutions.items():
        stages_by_method.setdefault(method, []).append(stage)
    fields: list[Field] = [
        ("Lowering", f"{method} for {', '.join(stages)}")
        for method, stages in stages_by_method.items()
    ]
    if lowering.chunk:
        fields.append(("Micro-batch", format_count(lowering.chunk, "image")))
    return fields


def format_parity_fields(report: ParityReport) -> list[Field]:
    """Return the result of a parity check, its tolerance, and its runtime and device."""
    result = "passed" if report.passed else "FAILED"
    batch_sizes = ", ".join(map(str, report.batch_errors))
    fields: list[Field] = [
        ("Parity", f"{result}: relative error {report.error:.1e} at batch {batch_sizes}"),
        ("Tolerance", f"{report.tolerance:.2g} ({report.tolerance_origin})"),
    ]
    if sizes := report.size_errors:
        fields.append(("Other sizes", ", ".join(f"{x}: {error:.1e}" for x, error in sizes.items())))
    if report.tied_fraction:
        fields.append(
            ("Near-ties", f"{report.tied_fraction:.1%} of the compared values may differ")
        )
    if report.fp16_error is not None:
        fields.append(("FP16 error", f"{report.fp16_error:.1e} (simulated)"))
    for name, error in report.output_errors.items():
        fields.append(("Output error", f"{name}: {error:.1e}"))
    if errors := report.block_errors:
        fields.append(("Blocks", f"worst of {len(errors)}: {max(errors.values()):.1e}"))
    runtime_label = "Run on" if report.evidence == "run" else "Evaluated by"
    return [
        *fields,
        ("Diverges at", report.first_divergence),
        ("Reference", report.reference),
        (runtime_label, f"{report.runtime}, {report.device}"),
    ]


def format_machine_fields(machine: Machine) -> list[Field]:
    """Return the hardware, the operating system and the package versions of `machine`."""
    cpu = machine.cpu
    if machine.vector_instructions:
        cpu += f" ({', '.join(machine.vector_instructions)})"
    cores = format_count(machine.logical_cores, "logical core")
    return [
        ("Machine", f"{cpu}, {cores}, {machine.memory_bytes / 2**30:.0f} GiB, {machine.system}"),
        ("Versions", format_versions(machine.versions)),
    ]


def format_note_fields(notes: Iterable[str]) -> list[Field]:
    """Return one field for each of `notes`."""
    return [("Note", note) for note in notes]
