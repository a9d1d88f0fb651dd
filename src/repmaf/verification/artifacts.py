"""The parity check of an artifact on disk, in any format."""

import hashlib
import platform
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.backends.registry import get_backend
from repmaf.backends.runtimes import open_session
from repmaf.backends.session import BlockTracer, Session, SessionOptions, TensorInspector
from repmaf.manifest.schema import Manifest
from repmaf.utils.resources import describe_cpu_kernels, start_cpu_query
from repmaf.verification.divergence import add_divergence
from repmaf.verification.parity import (
    PARITY_BATCH_SIZES,
    ParityReference,
    ParityReport,
    build_parity_report,
    check_parity,
    compute_block_signatures,
    measure_probe_errors,
    measure_size_errors,
    run_probes,
)
from repmaf.verification.tolerance import REPLAY_TOLERANCE, has_fp16_arithmetic

if TYPE_CHECKING:
    import onnx


def check_artifact(
    path: Path,
    manifest: Manifest,
    runtime: str,
    options: SessionOptions,
    expected: ParityReference,
    graph: "onnx.ModelProto | None" = None,
) -> ParityReport:
    """Check the parity of an artifact and, if it fails, locate the first module that diverges.

    Args:
        path: The artifact.
        manifest: The artifact's manifest.
        runtime: The name of the runtime to run it on.
        options: The options of that runtime's sessions.
        expected: The probes, their expected outputs, and any fixed tolerance.
        graph: The contents of `path`, if it is an ONNX file that the caller has already parsed.

    Returns:
        The report, whether or not the check passed.
    """
    if manifest.quantization:
        start_cpu_query()  # For the replay check.
    if get_backend(manifest.format).stores_onnx_graph:
        # Imported here, since the other formats don't require the onnx package.
        from repmaf.backends.onnx.artifact import read_onnx
        from repmaf.verification.onnx_parity import check_onnx_parity

        graph = read_onnx(path)[0] if graph is None else graph
        report = check_onnx_parity(graph, manifest, options, expected, runtime)
    else:
        report = _check_converted_artifact(path, manifest, runtime, options, expected)
    if report.passed and not _has_tolerance_override(expected):
        report = _check_int8_replay(path, manifest, runtime, options, expected) or report
    if report.passed or report.first_divergence:
        return report

    if manifest.quantization:  # Only the float model's module outputs are stored.
        expected = replace(expected, reference=manifest.reference)
    if graph is not None:
        from repmaf.verification.onnx_parity import locate_divergence

        return locate_divergence(report, graph, expected, options, runtime)
    with open_session(runtime, path, options) as session:
        if isinstance(session, TensorInspector):
            return add_divergence(report, expected, session.iterate_tensors)
    return report


def record_int8_outputs(
    path: Path, manifest: Manifest, runtime: str, options: SessionOptions
) -> Manifest:
    """Return the `manifest` of an INT8 artifact, with its outputs on `runtime` recorded."""
    assert manifest.quantization is not None
    expected = ParityReference.from_manifest(manifest)
    with open_session(runtime, path, options.copy_with(threads=1)) as session:
        logits, _ = run_probes(session, expected)
        quantization = manifest.quantization.copy_with(
            outputs=expected.reference.copy_with(logits=logits),
            runtime=_describe_runtime(session),
            kernels_sha256=_hash_kernels(session),
        )
    return manifest.copy_with(quantization=quantization)


def _check_converted_artifact(
    path: Path, manifest: Manifest, runtime: str, options: SessionOptions, expected: ParityReference
) -> ParityReport:
    """Check an artifact that is not an ONNX graph, at the batch sizes that it accepts."""
    batch_sizes = sorted(set(map(manifest.batches.get_largest_batch_size, PARITY_BATCH_SIZES)))
    block_names = list(expected.reference.blocks)
    with open_session(runtime, path, options) as session:
        signatures = None
        if isinstance(session, BlockTracer) and block_names:
            signatures = compute_block_signatures(session, expected.probes, block_names)
        errors = measure_probe_errors(session, expected, batch_sizes)
        size_errors = measure_size_errors(session, expected)
        report = build_parity_report(
            session, expected, manifest.precision, errors, signatures, size_errors
        )
    if manifest.fp16_error is not None:
        error = max(report.error, manifest.fp16_error)
        passed = report.passed and error <= report.tolerance
        report = report.copy_with(fp16_error=manifest.fp16_error, error=error, passed=passed)

    # The stored tolerance allows for FP16 accumulation. An x86 CPU accumulates in FP32, so there
    # the outputs must also be within the ordinary FP16 tolerance.
    has_wide_tolerance = manifest.accumulates_in_fp16 and not _has_tolerance_override(expected)
    if not has_wide_tolerance or has_fp16_arithmetic(report.device):
        return report
    strict = build_parity_report(
        session, expected.replace_tolerance(None), "fp16", {1: errors[1]}, None, size_errors
    )
    origin = f"{report.tolerance_origin}; {strict.tolerance:.2g} for this CPU's own outputs"
    return report.copy_with(tolerance_origin=origin) if strict.passed else strict


def _check_int8_replay(
    path: Path, manifest: Manifest, runtime: str, options: SessionOptions, expected: ParityReference
) -> ParityReport | None:
    """Check that the kernels that computed the stored INT8 outputs reproduce them exactly.

    Return None if the artifact is not INT8, or this runtime or CPU has different kernels.
    """
    quantization = manifest.quantization
    if quantization is None or not quantization.kernels_sha256:
        return None
    with open_session(runtime, path, options.copy_with(threads=1)) as session:
        if (
            _describe_runtime(session) != quantization.runtime
            or _hash_kernels(session) != quantization.kernels_sha256  # Slower, so checked second.
        ):
            return None
        exact = expected.replace_tolerance(REPLAY_TOLERANCE)
        return check_parity(session, exact, manifest.precision, batches=[1])


def _has_tolerance_override(expected: ParityReference) -> bool:
    return expected.tolerance is not None and expected.tolerance.is_override


def _describe_runtime(session: Session) -> str:
    return f"{session.runtime} on {platform.machine()}"


def _hash_kernels(session: Session) -> str:
    """Return a hash of the kernels that `session` runs, or "" if they may be nondeterministic."""
    if not session.device.startswith("CPU"):
        return ""
    description = f"{session.device} {describe_cpu_kernels()}"
    return hashlib.sha256(description.encode()).hexdigest()
