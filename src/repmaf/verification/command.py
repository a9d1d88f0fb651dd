"""The `verify` command."""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.backends.artifacts import (
    is_onnx_file,
    read_manifest,
    require_backend,
    require_intact_weights,
)
from repmaf.backends.runtimes import (
    choose_runtime,
    open_session,
    resolve_precision,
    resolve_session_options,
)
from repmaf.errors import ParityError
from repmaf.evaluation.setup import EvaluationSetup, ModelDescription
from repmaf.manifest.schema import Manifest
from repmaf.options.verify import VerifyOptions
from repmaf.utils.records import Record
from repmaf.verification.accuracy import AccuracyReport, measure_accuracy
from repmaf.verification.artifacts import check_artifact
from repmaf.verification.parity import ParityReference, ParityReport
from repmaf.verification.tolerance import create_tolerance_override

if TYPE_CHECKING:
    import onnx

    from repmaf.verification.onnx_source_check import OnnxSourceCheck
    from repmaf.verification.source_check import SourceCheck


class VerifyReport(Record):
    """The result of `verify`."""

    passed: bool
    artifact: Path
    checkpoint: Path | None  # If None, the reference is the outputs stored at export.
    parity: ParityReport
    accuracy: AccuracyReport | None
    notes: tuple[str, ...]


def run_verify(options: VerifyOptions) -> VerifyReport:
    """Check an artifact's hashes, parity and accuracy. Raise ParityError if any check fails."""
    path = Path(options.artifact)
    progress = options.progress
    options.require_data_option(options.data)
    override = create_tolerance_override(options.tolerance)
    manifest, graph = _read_artifact(path)
    runtime = choose_runtime(manifest.format, options.runtime)
    precision = resolve_precision(manifest.precision, options.precision)
    session_options = resolve_session_options(
        runtime, options.threads, options.compute_units, precision
    )
    checkpoint_path = None if options.checkpoint is None else Path(options.checkpoint)
    has_source = bool(checkpoint_path or options.model)
    if not has_source:
        options.require_unset_options("--checkpoint wasn't given")
    setup = files = None
    if options.data is not None:
        setup = EvaluationSetup(ModelDescription.from_manifest(manifest), options)
        files = setup.find_images(Path(options.data), progress)

    hash_failure = _check_hashes(path, manifest, graph)
    expected = ParityReference.from_manifest(manifest)
    tolerance = override or expected.tolerance
    source = None
    if has_source:
        source = _check_source(options, manifest, runtime, session_options.threads)
        if not manifest.quantization:
            expected = source.expected
    expected = expected.replace_tolerance(tolerance)
    parity = check_artifact(path, manifest, runtime, session_options, expected, graph)
    del graph  # Free its memory before the sessions of the accuracy check are opened.

    accuracy = None
    if setup is not None and files is not None:
        metric = setup.metric
        trained = source.compute_trained_predictions(files, metric, progress) if source else None
        reference_context = source.open_session() if source else nullcontext()
        with (
            open_session(runtime, path, session_options) as session,
            reference_context as reference,
        ):
            accuracy = measure_accuracy(
                files,
                manifest,
                setup,
                parity.tolerance,
                session,
                reference,
                progress,
                trained,
                source.compute_margins if source else None,
            )
    if parity.passed:
        failure = hash_failure or (source.failure if source else None)
        if failure is None and accuracy is not None and setup is not None:
            failure = _explain_accuracy_failure(accuracy, options)
    else:
        failure = parity.format_failure(str(path), hash_failure or _suggest_remedy(source))
    report = VerifyReport(
        passed=failure is None,
        artifact=path,
        checkpoint=checkpoint_path,
        parity=parity,
        accuracy=accuracy,
        notes=source.notes if source else (),
    )
    if failure:
        raise ParityError(failure, report)
    return report


def _check_source(
    options: VerifyOptions, manifest: Manifest, runtime: str, threads: int
) -> "SourceCheck | OnnxSourceCheck":
    artifact_path = Path(options.artifact)
    path = None if options.checkpoint is None else Path(options.checkpoint)
    checkpoint_options = options.to_checkpoint_options()
    if path and is_onnx_file(path):
        from repmaf.verification.onnx_source_check import check_onnx_source

        return check_onnx_source(artifact_path, manifest, path, checkpoint_options, threads)
    from repmaf.verification.source_check import check_source  # It imports torch.

    return check_source(artifact_path, manifest, path, checkpoint_options, runtime, threads)


def _read_artifact(path: Path) -> tuple[Manifest, "onnx.ModelProto | None"]:
    """Return the manifest of `path` and, for an ONNX file, its graph, so it is parsed once."""
    backend = require_backend(path)
    if backend.stores_onnx_graph:
        from repmaf.backends.onnx.artifact import read_onnx

        graph, manifest = read_onnx(path)
        if manifest.format == backend.name:  # Otherwise, `read_manifest` raises the error.
            return manifest, graph
    return read_manifest(path), None


def _check_hashes(path: Path, manifest: Manifest, graph: "onnx.ModelProto | None") -> str | None:
    """Return the error message if the weights of `graph` don't match the hash in `manifest`.

    The caller then runs `graph` to locate the modified weights. For a format other than ONNX, raise
    ParityError instead, since its runtime may crash on a corrupt file.
    """
    if graph is None:
        require_intact_weights(path, manifest)
        return None
    from repmaf.backends.onnx.artifact import hash_weights

    try:
        require_intact_weights(path, manifest, {"weights_sha256": hash_weights(graph)})
    except ParityError as error:
        return str(error)
    return None


def _explain_accuracy_failure(accuracy: AccuracyReport, options: VerifyOptions) -> str | None:
    path = Path(options.artifact)
    if accuracy.passed:
        return None
    if accuracy.gate and not accuracy.gate.passed:
        return accuracy.gate.format_failure(str(path))
    if accuracy.error is None or accuracy.tolerance is None or math.isinf(accuracy.error):
        detail = "NaN, inf or wrong shape"
    else:
        detail = f"relative error {accuracy.error:.1e}, tolerance {accuracy.tolerance:.2g}"
    return f"{path} passes parity on its probes but fails on images in {options.data} ({detail})."


def _suggest_remedy(source: "SourceCheck | OnnxSourceCheck | None") -> str:
    if source is not None and source.has_different_hash:
        return "Export this checkpoint, or verify against the one that was exported."
    return (
        "If it passes where it was exported, this runtime or device computes it differently: try "
        "another --runtime or a higher precision. If not, export it again."
    )
