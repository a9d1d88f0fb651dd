"""Reducing a model's traces on the probes to a `Reference`, for a checkpoint or an ONNX file."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.probes import PROBE_COUNT, ProbeSet
from repmaf.manifest.reference import (
    Floats,
    ModuleOutput,
    Reference,
    RoundingErrors,
    compute_signature,
    compute_sketch,
    project_tensor,
)
from repmaf.manifest.tensors import Tensors, TensorSpec, iterate_samples
from repmaf.verification.parity import compute_output_errors, compute_relative_error
from repmaf.verification.scales import ColumnStatistics, compute_scales, measure_columns

Arrays = list[NDArray[Any]]


@dataclass(frozen=True)
class ModuleCall:
    """A summary of one output tensor of one module call."""

    name: str
    size: int
    norm: float
    projection: float
    parents: tuple[int, ...]


# For one sample: the output of each block followed by the model's outputs, and the module calls.
Trace = tuple[Arrays, list[ModuleCall]]


def summarize_call(name: str, values: NDArray[Any], parents: tuple[int, ...]) -> ModuleCall:
    """Return the summary of `values`, the output of the module `name` for one sample."""
    flat_values = values.ravel("K")
    # Not np.linalg.norm, whose BLAS threads would spin and starve the runtime's.
    norm = math.sqrt(np.einsum("i,i", flat_values, flat_values))
    return ModuleCall(name, values.size, norm, project_tensor(values), parents)


@dataclass
class _TraceSketcher:
    """An accumulator that reduces each probe's trace to block signatures and an output sketch."""

    block_names: Sequence[str]
    output_specs: tuple[TensorSpec, ...]
    periods: tuple[int, ...]
    samples_integers: bool
    _rows: list[Arrays] = field(default_factory=list)

    def add_trace(self, trace: Arrays) -> None:
        """Add one probe's `trace`: the output of each block, followed by the model's outputs."""
        feature_maps = trace[: len(self.block_names)]
        outputs = trace[len(self.block_names) :]
        sketch = outputs[0]
        if self.output_specs:
            sketch = compute_sketch(outputs, self.output_specs, self.periods, self.samples_integers)
        self._rows.append([*map(compute_signature, feature_maps), sketch])

    def stack_rows(self) -> tuple[NDArray[Any], dict[str, NDArray[Any]]]:
        """Return the output sketch and each block's signature, with one row per probe."""
        *signatures, sketch = map(np.concatenate, zip(*self._rows, strict=True))
        return sketch, dict(zip(self.block_names, signatures, strict=True))


class RoundingMeasurement:
    """An accumulator of each probe's traces in FP32 and at FP16's precision.

    Args:
        block_names: The blocks whose outputs precede the model's in a trace.
        output_specs: The model's outputs, or () for a classifier.
        periods: See `Reference.periods`.
        margins: See `Reference.margins`.
        is_numeric: Whether the integer outputs are rounded numbers, and not indices.
    """

    def __init__(
        self,
        block_names: Sequence[str],
        output_specs: tuple[TensorSpec, ...],
        periods: tuple[int, ...],
        margins: Floats | None,
        is_numeric: bool,
    ) -> None:
        self._block_count = len(block_names)
        self._output_specs = output_specs
        self._periods = periods
        self._margins = margins
        self._is_numeric = is_numeric
        self._fp32_sketcher, self._fp16_sketcher = (
            _TraceSketcher(block_names, output_specs, periods, margins is not None)
            for _ in range(2)
        )
        self._statistics: list[list[ColumnStatistics]] = []
        self._fp16_calls: list[list[ModuleCall]] = []

    def add_probe(self, fp32_values: Arrays, fp16_trace: Trace) -> None:
        """Add the next probe's block and model outputs in FP32, and its trace in FP16."""
        self._fp32_sketcher.add_trace(fp32_values)
        outputs = fp32_values[self._block_count :]
        statistics = map(measure_columns, outputs, self._output_specs, self._periods)
        self._statistics.append(list(statistics))
        self._fp16_sketcher.add_trace(fp16_trace[0])
        self._fp16_calls.append(fp16_trace[1])

    def build_layout(self, probe_set: ProbeSet) -> Reference:
        """Return a reference with the sketch's layout, and the FP32 outputs."""
        return Reference(
            probes=probe_set,
            logits=self._fp32_sketcher.stack_rows()[0],
            blocks={},
            outputs=self._output_specs,
            periods=self._periods,
            margins=self._margins,
        )

    def complete_reference(self, reference: Reference) -> Reference:
        """Return `reference`, which has the expected values, with scales and rounding errors."""
        if self._output_specs:
            differences = reference.split_by_output(
                self._fp16_sketcher.stack_rows()[0] - reference.logits
            )
            statistics_by_output = zip(*self._statistics, strict=True)
            scales = np.concatenate(list(map(compute_scales, statistics_by_output, differences)))
            parts = reference.split_by_output(scales), reference.split_by_output(reference.logits)
            for spec, output_scales, values in zip(self._output_specs, *parts, strict=True):
                if spec.dtype != "float32":  # Any other index or class is an error of 1.
                    output_scales[:] = max(np.abs(values).max(), 1) if self._is_numeric else 1
            reference = reference.copy_with(scales=scales)
        fp16_error = _measure_error(self._fp16_sketcher, reference)
        # A float32 reference can't measure the FP32 error, so that is extrapolated from FP16's.
        is_float64 = reference.bits == 64
        fp32_error = (
            _measure_error(self._fp32_sketcher, reference) if is_float64 else fp16_error / 2**12
        )
        return reference.copy_with(
            rounding=RoundingErrors(fp32=fp32_error, fp16=fp16_error),
            modules=_add_module_errors(reference.modules, _merge_calls(self._fp16_calls)),
        )


def record_traces(
    trace_sample: Callable[[Tensors], Trace],
    block_names: Sequence[str],
    input_spec: InputSpec,
    layout: Reference,
) -> Reference:
    """Return `layout` with the values that `trace_sample` returns for its probes, at each size."""
    sketcher = _TraceSketcher(
        block_names, layout.outputs, layout.periods, layout.margins is not None
    )
    calls_by_probe = []
    for sample in iterate_samples(input_spec.to_tensor_input().generate_probes(layout.probes)):
        trace, calls = trace_sample(sample)
        sketcher.add_trace(trace)
        calls_by_probe.append(calls)
    sketch, signatures = sketcher.stack_rows()
    fp16_errors = {(module.name, module.parents): module.fp16_error for module in layout.modules}
    modules = [
        module.copy_with(fp16_error=fp16_errors.get((module.name, module.parents), 0))
        for module in _merge_calls(calls_by_probe)
    ]
    other_sizes = [
        record_traces(trace_sample, block_names, input_spec.replace_size(size), other).copy_with(
            blocks={}, modules=()
        )
        for size, other in zip(input_spec.sizes[1:], layout.other_sizes, strict=True)
    ]
    return layout.copy_with(
        logits=sketch, blocks=signatures, modules=modules, other_sizes=other_sizes
    )


def merge_size_references(references: Sequence[Reference]) -> Reference:
    """Return the first of `references`, with the others as its other sizes."""
    default, *others = references
    errors = [x.rounding for x in references if x.rounding]
    return default.copy_with(
        rounding=RoundingErrors(fp32=max(x.fp32 for x in errors), fp16=max(x.fp16 for x in errors)),
        other_sizes=[other.copy_with(blocks={}, modules=()) for other in others],
    )


def _measure_error(sketcher: _TraceSketcher, reference: Reference) -> float:
    """Return the largest error of any output or block, to 3 significant digits, capped at 1."""
    sketch, signatures = sketcher.stack_rows()
    errors = compute_output_errors(sketch, reference.logits, reference)
    errors += map(compute_relative_error, signatures.values(), reference.blocks.values())
    return min(float(f"{max(errors):.3g}"), 1)


def _merge_calls(calls_by_probe: Sequence[Sequence[ModuleCall]]) -> list[ModuleOutput]:
    """Combine each module call over the probes. Return [] if control flow depends on the input."""
    if len({tuple((call.name, call.size) for call in calls) for calls in calls_by_probe}) > 1:
        return []
    return [
        ModuleOutput(
            name=calls[0].name,
            size=calls[0].size,
            norm=float(f"{np.nan_to_num(max(call.norm for call in calls), posinf=0):.3g}"),
            projections=np.array([call.projection for call in calls]),
            parents=calls[0].parents,
        )
        for calls in zip(*calls_by_probe, strict=True)
    ]


def _add_module_errors(
    exact: Sequence[ModuleOutput], rounded: Sequence[ModuleOutput]
) -> Sequence[ModuleOutput]:
    """Return `exact` with each module's `fp16_error`, measured against `rounded`."""
    if [module.name for module in exact] != [module.name for module in rounded]:
        return exact
    modules = []
    for module, rounded_module in zip(exact, rounded, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):  # A mask may contain infinity.
            differences = np.nan_to_num(rounded_module.projections - module.projections)
            difference = np.linalg.norm(differences)
        error = difference / math.sqrt(PROBE_COUNT) / (module.norm or 1)
        modules.append(module.copy_with(fp16_error=float(f"{min(error, 1):.2g}")))
    return modules
