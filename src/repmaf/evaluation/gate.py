"""The accuracy gate: a limit on a candidate's score drop relative to its reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from repmaf.errors import ParityError
from repmaf.evaluation.intervals import PairedDrop, ProportionEstimate
from repmaf.evaluation.metrics import (
    TOP1,
    Metric,
    Predictions,
    Recall,
    Score,
    Statistics,
    resolve_targets,
)
from repmaf.utils.records import Record

# The test set must rule out a drop that exceeds the limit by this many points, or by the limit
# itself if that is larger.
_MIN_DETECTABLE_EXCESS = 5.0
# With fewer images, such a drop would go undetected over 5% of the time.
MIN_GATE_IMAGES = 60
PREFERRED_GATE_IMAGES = 120  # Sufficient if one prediction in ten changes.
_MIN_KAPPA = 0.1  # Cohen's kappa between the reference's predictions and the targets.
_DISABLED_MAX_DROP = 100  # No drop exceeds this --max-drop.


class PairedComparison(NamedTuple):
    """The statistics of a reference and a candidate on the same images, and their paired score."""

    metric: Metric
    reference: Statistics
    candidate: Statistics
    score: Score
    is_labeled: bool  # If False, the targets are the reference's predictions.
    agreement: float | None


class GateReport(Record):
    """The scores of the reference (`before`) and the candidate (`after`), in percent.

    If the images are unlabeled, the reference's predictions replace the targets.
    """

    passed: bool
    metric: str = TOP1.name  # The name of the score.
    max_drop: float
    images: int
    labelled: bool
    before: float
    after: float
    agreement: float | None  # None if it is undefined, as for detectors that find nothing.
    drop: PairedDrop
    # The image count that would narrow the interval to `max_drop`, or None if it is not wider.
    images_to_settle: int | None
    recalls: tuple[Recall, ...]
    inconclusive: str | None = None  # The reason that the images can't establish a small drop.

    def format_failure(self, subject: str) -> str:
        """Return the error message for a failed gate, starting with `subject`."""
        if self.inconclusive:
            return f"{subject} can't be checked: {self.inconclusive}"
        drop = f"{self.drop.value:.2f} points ({self.drop.low:.2f} to {self.drop.high:.2f})"
        message = (
            f"{subject} loses {drop} of {self.metric} on {self.images:,} images, "
            f"over --max-drop {self.max_drop:g}."
        )
        if not self.labelled and self.metric == TOP1.agreement.name:
            message += " With no labels, every changed prediction counts as an error."
        return message


def evaluate_accuracy_gate(
    metric: Metric,
    reference: Predictions,
    candidate: Predictions,
    targets: Predictions | None,
    labels: Sequence[str],
    max_drop: float,
) -> GateReport:
    """Check that a candidate model scores at most `max_drop` points lower than a reference.

    Args:
        metric: The metric that made the predictions.
        reference: The reference model's predictions.
        candidate: The candidate model's predictions for the same images.
        targets: The ground truth, or None if the images are unlabeled.
        labels: The class names, by index.
        max_drop: The limit, in percentage points.

    Returns:
        The report. The gate also fails if there are too few images, or the reference scores near
        chance level.
    """
    agreement = metric.agreement.compute_score(candidate, reference)
    is_labeled = targets is not None
    metric = metric if is_labeled else metric.agreement
    targets = resolve_targets(targets, reference)
    before, after = (metric.compute_statistics(x, targets) for x in (reference, candidate))
    score = metric.estimate_scores(after, before)[0]
    comparison = PairedComparison(metric, before, after, score, is_labeled, agreement)
    return evaluate_comparison(comparison, labels, max_drop)


def evaluate_comparison(
    comparison: PairedComparison, labels: Sequence[str], max_drop: float
) -> GateReport:
    """Return the result of `evaluate_accuracy_gate` for the statistics in `comparison`."""
    score = comparison.score
    drop = score.drop
    assert drop is not None
    assert score.reference is not None
    image_count = len(comparison.candidate)

    inconclusive = None
    if max_drop < _DISABLED_MAX_DROP and drop.low <= max_drop:
        required_count = _count_required_images(image_count, drop, max_drop)
        inconclusive = (
            _describe_insufficient_sample(image_count, MIN_GATE_IMAGES, max_drop)
            or _describe_chance_level_score(comparison, score.reference)
            or _describe_insufficient_sample(image_count, required_count, max_drop)
        )
    interval_width = drop.high - drop.low
    images_to_settle = None
    if interval_width > max_drop > 0:
        images_to_settle = math.ceil(image_count * (interval_width / max_drop) ** 2)
    return GateReport(
        passed=drop.value <= max_drop and not inconclusive,
        metric=score.name,
        inconclusive=inconclusive,
        max_drop=max_drop,
        images=image_count,
        labelled=comparison.is_labeled,
        before=score.reference.value,
        after=score.value,
        agreement=comparison.agreement,
        drop=drop,
        images_to_settle=images_to_settle,
        recalls=comparison.metric.compute_recalls(
            comparison.reference, comparison.candidate, labels
        ),
    )


def require_sample_size(image_count: int, max_drop: float, subject: str) -> None:
    """Raise ParityError if `image_count` is too small for the gate to pass at `max_drop`.

    Call it before expensive computation. The error message starts with `subject`.
    """
    reason = _describe_insufficient_sample(image_count, MIN_GATE_IMAGES, max_drop)
    if reason and max_drop < _DISABLED_MAX_DROP:
        raise ParityError(f"{subject} can't be checked: {reason}")


def _get_detectable_drop(max_drop: float) -> float:
    return min(max_drop + max(_MIN_DETECTABLE_EXCESS, max_drop), 100)


def _count_required_images(image_count: int, drop: PairedDrop, max_drop: float) -> int:
    """Return the image count at which the interval of `drop` excludes the detectable drop.

    Return 0 if `drop` exceeds `max_drop`.
    """
    if drop.value > max_drop:
        return 0
    ratio = (drop.high - drop.value) / (_get_detectable_drop(max_drop) - drop.value)
    return math.ceil(image_count * ratio**2)


def _describe_insufficient_sample(
    image_count: int, required_count: int, max_drop: float
) -> str | None:
    if image_count >= required_count:
        return None
    return (
        f"the accuracy gate needs at least {required_count:,} test images to detect a loss of "
        f"{_get_detectable_drop(max_drop):g} points, and has {image_count:,}. "
        "Add images to --data, or to its test directory."
    )


def _describe_chance_level_score(
    comparison: PairedComparison, score: ProportionEstimate
) -> str | None:
    """Return the reason for failing if the reference's `score` is near chance, or else None."""
    metric = comparison.metric
    chance = metric.compute_chance_score(comparison.reference)
    if score.low > chance and score.value - chance >= _MIN_KAPPA * (100 - chance):
        return None
    if not comparison.is_labeled:
        return (
            "the float model predicts one class for nearly every image, so there is no accuracy to "
            "lose. Use --data with several classes, and check --mean and --std."
        )
    return (
        f"the float model's {metric.name} is {score.value:.1f}%, and chance is {chance:.1f}%, "
        "so there is no accuracy to lose. Check --labels, --mean, --std and the checkpoint's "
        "weights, and that --data has several classes."
    )
