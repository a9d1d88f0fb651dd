"""The scores of an artifact on images, against their ground truth and against its checkpoint."""

import math

from repmaf.backends.session import Session
from repmaf.data.directories import ImageFiles
from repmaf.evaluation.gate import GateReport
from repmaf.evaluation.metrics import TOP1, Predictions, Score, find_score
from repmaf.evaluation.setup import EvaluationSetup, describe_missing_comparison
from repmaf.manifest.schema import Manifest
from repmaf.progress import Progress
from repmaf.utils.records import Record
from repmaf.verification.image_parity import ImageParityCheck, MarginFunction
from repmaf.verification.tolerance import IMAGE_TOLERANCE_FACTOR

PROGRESS_DESCRIPTION = "Scoring images"


class AccuracyReport(Record):
    """Scores in percent. The comparison fields are None if no checkpoint was passed."""

    passed: bool
    folder: str  # A description of the directory, or of the split of it that was used.
    images: int
    artifact_top1: float | None  # None except for a classifier on labeled images.
    checkpoint_top1: float | None = None
    agreement: float | None = None  # Of a classifier's top-1 class.
    error: float | None = None
    tolerance: float | None  # None for INT8, which must pass `gate` instead.
    gate: GateReport | None = None
    scores: tuple[Score, ...] = ()  # Against the ground truth, the checkpoint, and by --metric.
    notes: tuple[str, ...] = ()


def measure_accuracy(
    files: ImageFiles,
    manifest: Manifest,
    setup: EvaluationSetup,
    parity_tolerance: float,
    artifact: Session,
    checkpoint: Session | None,
    progress: Progress,
    trained_predictions: Predictions | None = None,
    compute_margins: MarginFunction | None = None,
) -> AccuracyReport:
    """Score an artifact on images, and compare its outputs with the checkpoint's.

    Args:
        files: The images, with any ground truth. Each is decoded once for both sessions.
        manifest: The artifact's manifest.
        setup: The metric of the artifact's task, and any metric of the user's.
        parity_tolerance: The artifact's tolerance on the probes.
        artifact: The session under test.
        checkpoint: The unfused checkpoint's session, or None to score only the artifact.
        progress: Updated before each batch.
        trained_predictions: The checkpoint's predictions with its training preprocessing, if that
            differs from the artifact's. They replace those of `checkpoint` in the scores.
        compute_margins: Finds the checkpoint's near-ties, at which discrete outputs may differ.

    Returns:
        The report. It fails if an output is not finite, the error exceeds the tolerance, or the
        INT8 accuracy gate fails.

    Raises:
        InputError: If an image or its ground truth is invalid, or the user's metric fails.
    """
    parity = ImageParityCheck(manifest, IMAGE_TOLERANCE_FACTOR * parity_tolerance)
    evaluation = setup.create_evaluator(files, checkpoint).evaluate_session(
        artifact,
        progress,
        PROGRESS_DESCRIPTION,
        input_spec=manifest.input,
        reference_predictions=trained_predictions,
        check_outputs=parity.check_outputs,
    )
    if compute_margins:
        parity.check_near_ties(compute_margins)
    quantization = manifest.quantization
    tolerance = None if quantization else IMAGE_TOLERANCE_FACTOR * parity_tolerance
    gate = None
    if quantization:
        gate = evaluation.evaluate_accuracy_gate(manifest.labels, quantization.max_drop)
    error = parity.error
    is_within_tolerance = math.isfinite(error) and (tolerance is None or error <= tolerance)
    top1 = find_score(evaluation.accuracy_scores, TOP1.name)
    agreement = find_score(evaluation.agreement_scores, TOP1.agreement.name)
    has_comparison = checkpoint or evaluation.scores or files.targets is not None
    return AccuracyReport(
        passed=is_within_tolerance and (gate is None or gate.passed),
        gate=gate,
        tolerance=tolerance,
        folder=files.origin,
        images=evaluation.image_count,
        artifact_top1=top1.value if top1 else None,
        checkpoint_top1=top1.reference.value if top1 and top1.reference else None,
        agreement=agreement.value if agreement else None,
        error=error if checkpoint else None,
        scores=evaluation.scores,
        notes=evaluation.notes if has_comparison else (describe_missing_comparison(manifest.task),),
    )
