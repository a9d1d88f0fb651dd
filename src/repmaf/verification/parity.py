"""The parity check: whether a session computes the same outputs as the unfused checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from typing_extensions import Self

from repmaf.backends.session import BlockTracer, Session
from repmaf.errors import ParityError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.probes import PROBE_COUNT
from repmaf.manifest.reference import Reference, compute_signature
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import (
    OUTPUT_NAME,
    Tensors,
    concatenate_batches,
    get_batch_size,
    iterate_samples,
    select_samples,
)
from repmaf.types import Evidence, RunPrecision
from repmaf.utils.records import Record
from repmaf.utils.text import format_truncated_list
from repmaf.verification.tolerance import Tolerance, derive_tolerance, get_stored_tolerance

PARITY_BATCH_SIZES = (1, 2, PROBE_COUNT)
# An error of up to this multiple of the tolerance may be a runtime's rounding rather than a fault.
_MAX_ROUNDING_FACTORS = {"fp32": 100, "fp16": 5, "bf16": 5, "int8": 2}
_MAX_ROUNDING_ERROR = 0.6
_ONNX_SOURCE = "the source ONNX file"

ProbeErrors = dict[int, list[float]]  # For each batch size, the relative error of each output.


def describe_origin(reference: Reference) -> str:
    """Return a description of the float model that computed `reference`."""
    if reference.source == "onnx file":
        return f"{_ONNX_SOURCE} on ONNX Runtime without graph optimizations"
    return f"the unfused checkpoint in float{reference.bits}"


@dataclass(frozen=True, eq=False)
class ParityReference:
    """The expected outputs of a model on its probes, and a description of their origin."""

    input: InputSpec
    reference: Reference
    origin: str
    tolerance: Tolerance | None = None  # If None, it is derived from `reference`.

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        """Return the expected outputs and the tolerance that `manifest` stores."""
        if manifest.quantization:
            reference = manifest.quantization.outputs
            origin = "its own INT8 outputs"
        else:
            reference = manifest.reference
            origin = describe_origin(reference)
        tolerance = get_stored_tolerance(manifest)
        return cls(manifest.input, reference, f"{origin}, as stored at export", tolerance)

    @cached_property
    def probes(self) -> Tensors:
        """The synthetic inputs on which the expected outputs were computed."""
        return self.input.generate_probes(self.reference.probes)

    @cached_property
    def other_sizes(self) -> "dict[str, ParityReference]":
        """The reference at each other size of an export with --dynamic-size, by its HxW."""
        return {
            "x".join(map(str, size)): replace(
                self, input=self.input.replace_size(size), reference=reference
            )
            for size, reference in zip(
                self.input.sizes[1:], self.reference.other_sizes, strict=True
            )
        }

    def get_tolerance(self, precision: RunPrecision, device: str = "CPU") -> Tolerance:
        """Return `tolerance` or, if it is None, the default for `precision` on `device`."""
        return self.tolerance or derive_tolerance(self.reference, self.input, precision, device)

    def replace_tolerance(self, tolerance: Tolerance | None) -> Self:
        """Return a copy with `tolerance`."""
        return replace(self, tolerance=tolerance)


class ParityReport(Record):
    """The result of a parity check. All errors are relative."""

    passed: bool
    runtime: str
    device: str
    evidence: Evidence
    reference: str
    precision: RunPrecision
    tolerance: float
    tolerance_origin: str
    error: float  # The maximum of `batch_errors`, `size_errors` and `fp16_error`.
    batch_errors: dict[int, float]  # By batch size: the maximum over the outputs.
    size_errors: dict[str, float] = Field(default_factory=dict)  # By HxW, with --dynamic-size.
    tied_fraction: float = 0  # Of the compared values: those that a near-tie allows to differ.
    fp16_error: float | None = None  # In simulated FP16 arithmetic, which most CPUs don't use.
    output_errors: dict[str, float]  # Empty for a classifier.
    block_errors: dict[str, float]
    first_divergence: str | None

    def format_failure(self, subject: str, remedy: str | None = None) -> str:
        """Return the error message about `subject`. `remedy` defaults to export advice."""
        error = max([self.error, *self.block_errors.values()])
        result = f"relative error {error:.1e}" if np.isfinite(error) else "NaN, inf or wrong shape"
        if self.fp16_error is not None and self.fp16_error >= error:
            result += " in FP16 arithmetic"
        source = _ONNX_SOURCE if self.reference.startswith(_ONNX_SOURCE) else "the checkpoint"
        expected = "its stored outputs" if self.precision == "int8" else source
        sentences = [
            f"{subject} differs from {expected} ({result}, tolerance {self.tolerance:.2g})."
        ]
        if names := _list_failures(self.output_errors, self.tolerance):
            sentences.append(f"The outputs that differ: {format_truncated_list(names)}.")
        if sizes := _list_failures(self.size_errors, self.tolerance):
            sentences.append(f"The other sizes that differ: {format_truncated_list(sizes)}.")
        if self.first_divergence:
            sentences.append(f"The first module that diverges is {self.first_divergence}.")
        return " ".join([*sentences, remedy or self._suggest_export_remedy(error)])

    def require_passed_check(self, subject: str) -> Self:
        """Return this report if it passed, or raise a ParityError about `subject`."""
        if not self.passed:
            raise ParityError(self.format_failure(subject), self)
        return self

    def _suggest_export_remedy(self, error: float) -> str:
        is_fp32 = self.precision == "fp32"
        max_rounding_error = _MAX_ROUNDING_FACTORS[self.precision] * self.tolerance
        if error <= min(max_rounding_error, _MAX_ROUNDING_ERROR):
            opening = "If" if is_fp32 else "Export with --precision fp32 or, if"
            return (
                f"{opening} that error is acceptable, add --tolerance {1.5 * error:.2g} and check "
                "real images with `repmaf verify --checkpoint --data`."
            )
        if not is_fp32:
            return (
                "Export with --precision fp32, or check that --mean and --std, or `example`, give "
                "the model's real input range."
            )
        return (
            "Check that the module is deterministic in eval mode and processes each sample of a "
            "batch independently, or replace it with standard layers."
        )


def compute_relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the largest absolute error in any row, divided by that row's peak in `expected`.

    The divisor is at least the median row's peak, since a row may happen to be near zero. The
    result is infinite if the shapes differ or a value is not finite.
    """
    if actual.shape != expected.shape or not np.isfinite([actual, expected]).all():
        return np.inf
    scale = np.abs(expected).max(axis=1).astype(np.float64)
    scale = scale.clip(np.median(scale)).clip(np.finfo(np.float32).tiny)
    return float((np.abs(actual - expected.astype(np.float64)).max(axis=1) / scale).max())


def compute_output_errors(
    actual: NDArray[Any], expected: NDArray[Any], reference: Reference
) -> list[float]:
    """Return the relative error of each output, from sketches in the layout of `reference`.

    The rows cycle through the probes. A value that a near-tie changes has the error of its margin.
    """
    if actual.shape != expected.shape:
        return [np.inf] * max(1, len(reference.outputs))
    if reference.scales is None:
        actual_parts = reference.split_by_output(actual)
        expected_parts = reference.split_by_output(expected)
        return list(map(compute_relative_error, actual_parts, expected_parts))
    with np.errstate(invalid="ignore"):
        errors = np.abs(actual - expected.astype(np.float64)) / reference.scales
    errors[np.isnan(errors)] = np.inf
    if reference.margins is not None:
        margins = reference.margins[np.arange(len(errors)) % PROBE_COUNT]
        errors = np.where(np.isfinite(errors), np.minimum(errors, margins), errors)
    return [float(part.max()) for part in reference.split_by_output(errors)]


def explain_source_mismatch(
    artifact_path: Path, manifest: Manifest, checkpoint_name: str, expected: ParityReference
) -> str | None:
    """Return the error message if the outputs in `manifest` are not `expected`, or None."""
    # The FP16 tolerance is too wide to distinguish checkpoints of consecutive epochs.
    tolerance = expected.get_tolerance("fp32").value
    stored = manifest.reference
    error = max(compute_output_errors(expected.reference.logits, stored.logits, stored))
    if error > tolerance:
        return (
            f"{artifact_path} was exported from another checkpoint than {checkpoint_name}: its "
            f"stored outputs have a relative error of {error:.1e}, over the tolerance of "
            f"{tolerance:.2g}. Export this checkpoint, or verify against the exported one."
        )
    return None


def compute_block_signatures(
    session: BlockTracer, probes: Tensors, block_names: Sequence[str]
) -> Tensors:
    """Return the signatures of `block_names`, running one probe at a time to limit memory use."""
    signatures = []
    for sample in iterate_samples(probes):
        feature_maps = session.trace_blocks(sample, block_names)
        signatures.append({name: compute_signature(x) for name, x in feature_maps.items()})
    return concatenate_batches(signatures)


def run_probes(
    session: Session, expected: ParityReference, batch_size: int = 1
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Run every probe in batches of exactly `batch_size`. Return the sketches and probe indices."""
    batch_count = -(-PROBE_COUNT // batch_size)
    indices = np.arange(batch_count * batch_size) % PROBE_COUNT
    sketches = [
        _sketch_outputs(session.run(select_samples(expected.probes, batch)), expected.reference)
        for batch in indices.reshape(batch_count, batch_size)
    ]
    return np.concatenate(sketches), indices


def measure_probe_errors(
    session: Session, expected: ParityReference, batch_sizes: Sequence[int]
) -> ProbeErrors:
    """Run the probes at each of `batch_sizes`, and return each output's relative error."""
    reference = expected.reference
    errors = {}
    for batch_size in batch_sizes:
        actual, indices = run_probes(session, expected, batch_size)
        errors[batch_size] = compute_output_errors(actual, reference.logits[indices], reference)
    return errors


def measure_size_errors(session: Session, expected: ParityReference) -> dict[str, float]:
    """Return the largest error at batch 1 for each other size of an export with --dynamic-size."""
    return {
        name: max(measure_probe_errors(session, reference, [1])[1])
        for name, reference in expected.other_sizes.items()
    }


def check_parity(
    session: Session,
    expected: ParityReference,
    precision: RunPrecision,
    block_signatures: Mapping[str, NDArray[Any]] | None = None,
    batches: Sequence[int] = PARITY_BATCH_SIZES,
) -> ParityReport:
    """Run the probes on `session`, and compare its outputs with `expected` by name.

    Args:
        session: The model under test.
        expected: The probes, their expected outputs, and any fixed tolerance.
        precision: The precision that `session` computes in, which selects the default tolerance.
        block_signatures: The model's block signatures, or None to skip the per-block check.
        batches: The batch sizes to run.

    Returns:
        The report, whether or not the check passed.
    """
    errors = measure_probe_errors(session, expected, batches)
    size_errors = measure_size_errors(session, expected)
    return build_parity_report(session, expected, precision, errors, block_signatures, size_errors)


def build_parity_report(
    session: Session,
    expected: ParityReference,
    precision: RunPrecision,
    errors: ProbeErrors,
    block_signatures: Mapping[str, NDArray[Any]] | None = None,
    size_errors: Mapping[str, float] | None = None,
) -> ParityReport:
    """Compare the errors and `block_signatures` with the tolerance, without running `session`."""
    reference = expected.reference
    tolerance = expected.get_tolerance(precision, session.device)
    batch_errors = {batch_size: max(values) for batch_size, values in errors.items()}
    output_errors = {
        output.name: max(values[index] for values in errors.values())
        for index, output in enumerate(reference.outputs)
    }
    block_errors = {}
    if block_signatures is not None:
        block_errors = {
            name: compute_relative_error(block_signatures.get(name, np.empty(0)), signature)
            for name, signature in reference.blocks.items()
        }
    size_errors = dict(size_errors or {})
    error = max([*batch_errors.values(), *size_errors.values()])
    margins = reference.margins
    failures = _list_failures(block_errors | {"head": error}, tolerance.value)
    return ParityReport(
        passed=not failures,
        runtime=session.runtime,
        device=session.device,
        evidence=session.evidence,
        reference=expected.origin,
        precision=precision,
        tolerance=tolerance.value,
        tolerance_origin=tolerance.origin,
        error=error,
        batch_errors=batch_errors,
        size_errors=size_errors,
        tied_fraction=0 if margins is None else float((margins <= tolerance.value).mean()),
        output_errors=output_errors,
        block_errors=block_errors,
        first_divergence=failures[0] if failures and block_errors else None,
    )


def _sketch_outputs(outputs: Tensors, reference: Reference) -> NDArray[Any]:
    """Return the sketch of `outputs`, or NaN if their names are not those of `reference`."""
    names = [output.name for output in reference.outputs]
    if names and outputs.keys() == set(names):
        return reference.sketch_outputs([outputs[name] for name in names])
    if not names and OUTPUT_NAME in outputs:
        return outputs[OUTPUT_NAME]
    return np.full((get_batch_size(outputs), reference.logits.shape[1]), np.nan)


def _list_failures(errors: Mapping[str, float], tolerance: float) -> list[str]:
    return [name for name, error in errors.items() if error > tolerance]
