"""The metric interface, and top-1 accuracy."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.geometry import SourceImage
from repmaf.evaluation.intervals import (
    PairedDrop,
    ProportionEstimate,
    estimate_proportion,
    estimate_proportion_drop,
)
from repmaf.types import MAX_BATCH
from repmaf.utils.records import Record

PERCENT = "%"

Outputs = Mapping[str, NDArray[Any]]  # A batch of a model's outputs, by name.
# One entry per sample along axis 0. Targets have the same form, so predictions can replace them.
Predictions = NDArray[Any]
# One entry per sample along axis 0, whose size doesn't depend on the image's.
Statistics = NDArray[Any]


class Score(Record):
    """A model's score with its 95% confidence interval, and any comparison with the reference."""

    name: str
    unit: str = PERCENT
    value: float
    low: float
    high: float
    reference: ProportionEstimate | None = None  # The reference model's score on the same images.
    drop: PairedDrop | None = None  # The reference's score minus this one.

    @property
    def estimate(self) -> ProportionEstimate:
        """The value and its interval."""
        return ProportionEstimate(value=self.value, low=self.low, high=self.high)


class Recall(Record):
    """The recall of one class in percent, for the reference (`before`) and the candidate."""

    label: str
    images: int
    before: float
    after: float


class Metric(ABC):
    """One or more scores, higher is better, of a model's outputs against targets.

    Outputs become predictions, and each prediction and its target become statistics, which are all
    that an evaluation retains. Without targets, `agreement` compares with a reference model.

    Attributes:
        name: The name of the primary score, on which the accuracy gate decides.
        max_batch_size: The number of samples whose predictions may be in memory at once.
        undefined_reason: The clause that explains why `estimate_scores` returned no score.
    """

    name: str
    max_batch_size = 1
    undefined_reason = "it is not finite"

    @property
    def agreement(self) -> "Metric":
        """The metric whose targets are a reference's predictions. It has the same predictions."""
        return self

    @property
    def gate_metric(self) -> "Metric":
        """The metric of the accuracy gate. It has the same statistics, and a score in percent."""
        return self

    @abstractmethod
    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> Predictions:
        """Convert a batch of model outputs to predictions.

        Args:
            outputs: The result of `Session.run`.
            sources: The image of each sample, which masks and boxes are mapped to.

        Returns:
            One prediction per sample. The prediction for a non-finite output matches no target.
        """

    def load_targets(self, targets: NDArray[Any], sources: Sequence[SourceImage]) -> Predictions:
        """Convert a dataset's `targets` for `sources` to the form of predictions.

        Raises:
            InputError: If a target is unreadable, or doesn't have the size of its image.
        """
        return targets

    @abstractmethod
    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        """Reduce each prediction and its target to the values that the scores depend on.

        Args:
            predictions: The result of `compute_predictions`.
            targets: The result of `load_targets`, or a reference model's predictions.
        """

    @abstractmethod
    def estimate_scores(
        self, statistics: Statistics, reference: Statistics | None = None
    ) -> tuple[Score, ...]:
        """Estimate the scores on the population that the samples were drawn from.

        Args:
            statistics: The result of `compute_statistics` for a whole dataset.
            reference: A reference model's statistics for the same samples and targets.

        Returns:
            The scores that are defined for these samples, starting with the primary one. With
            `reference`, each also has that model's score and the paired drop.
        """

    def estimate_score(self, predictions: Predictions, targets: Predictions) -> ProportionEstimate:
        """Return the primary score of `predictions` against `targets`, with its interval."""
        return self.estimate_scores(self.compute_statistics(predictions, targets))[0].estimate

    def compute_score(self, predictions: Predictions, targets: Predictions) -> float:
        """Return the primary score of `predictions` against `targets`."""
        return self.estimate_score(predictions, targets).value

    def estimate_drop(
        self, reference: Predictions, candidate: Predictions, targets: Predictions | None
    ) -> PairedDrop:
        """Estimate the drop of the primary score from `reference` to `candidate`.

        Args:
            reference: The reference model's predictions.
            candidate: The candidate model's predictions for the same samples.
            targets: The ground truth, or None for the drop of `agreement`.
        """
        metric = self.agreement if targets is None else self
        targets = resolve_targets(targets, reference)
        statistics = (metric.compute_statistics(x, targets) for x in (candidate, reference))
        drop = metric.estimate_scores(*statistics)[0].drop
        assert drop is not None
        return drop

    def compute_chance_score(self, statistics: Statistics) -> float:
        """Return the expected score of the predictions in `statistics` if they were shuffled.

        The accuracy gate requires a reference model to exceed it. The default is 0.
        """
        return 0.0

    def compute_recalls(
        self, reference: Statistics, candidate: Statistics, labels: Sequence[str]
    ) -> tuple[Recall, ...]:
        """Return both models' recall of each of `labels` that has targets. The default is ()."""
        return ()


class Top1Accuracy(Metric):
    """The percentage of samples whose largest logit is that of the target class."""

    name = "top-1"
    max_batch_size = MAX_BATCH

    def predict_classes(self, logits: NDArray[Any]) -> NDArray[np.int64]:
        """Return the argmax of each row of `logits`, or -1 for a row that is not finite."""
        return np.where(np.isfinite(logits).all(1), logits.argmax(1), -1)

    def compute_predictions(
        self, outputs: Outputs, sources: Sequence[SourceImage] = ()
    ) -> NDArray[np.int64]:
        return self.predict_classes(get_logits(outputs))

    def compute_statistics(self, predictions: Predictions, targets: Predictions) -> Statistics:
        return np.stack([predictions, targets], axis=1)

    def estimate_scores(
        self, statistics: Statistics, reference: Statistics | None = None
    ) -> tuple[Score, ...]:
        is_correct = np.equal(*statistics.T)
        score = Score(name=self.name, **dict(_estimate_accuracy(is_correct)))
        if reference is None:
            return (score,)
        was_correct = np.equal(*reference.T)
        lost_count = int((was_correct & ~is_correct).sum())
        gained_count = int((is_correct & ~was_correct).sum())
        drop = estimate_proportion_drop(lost_count, gained_count, len(reference))
        return (score.copy_with(reference=_estimate_accuracy(was_correct), drop=drop),)

    def compute_chance_score(self, statistics: Statistics) -> float:
        predicted_counts: Counter[int] = Counter(statistics[:, 0].tolist())
        target_counts: Counter[int] = Counter(statistics[:, 1].tolist())
        match_count = sum(count * target_counts[index] for index, count in predicted_counts.items())
        return 100 * match_count / len(statistics) ** 2

    def compute_recalls(
        self, reference: Statistics, candidate: Statistics, labels: Sequence[str]
    ) -> tuple[Recall, ...]:
        targets = reference[:, 1]

        def count_by_class(mask: NDArray[np.bool_]) -> NDArray[np.int64]:
            return np.bincount(targets[mask & (targets >= 0)], minlength=len(labels))

        totals = count_by_class(np.ones(len(targets), bool))
        reference_counts = count_by_class(np.equal(*reference.T))
        candidate_counts = count_by_class(np.equal(*candidate.T))
        rows = zip(labels, totals, reference_counts, candidate_counts, strict=True)
        return tuple(
            Recall(
                label=label, images=total, before=100 * before / total, after=100 * after / total
            )
            for label, total, before, after in rows
            if total
        )

    @property
    def agreement(self) -> Metric:
        return _Top1Agreement()


class _Top1Agreement(Top1Accuracy):
    name = "agreement"


TOP1 = Top1Accuracy()


def find_score(scores: Sequence[Score], name: str) -> Score | None:
    """Return the first of `scores` that is called `name`, or None."""
    return next((score for score in scores if score.name == name), None)


def get_logits(outputs: Outputs) -> NDArray[Any]:
    """Return the first of `outputs`, which the task describes. A classifier has no others."""
    return next(iter(outputs.values()))


def resolve_targets(targets: Predictions | None, reference: Predictions) -> Predictions:
    """Return `targets`, or the predictions in `reference` if the dataset is unlabeled."""
    return reference if targets is None else targets


def _estimate_accuracy(is_correct: NDArray[np.bool_]) -> ProportionEstimate:
    return estimate_proportion(100 * float(is_correct.sum()) / len(is_correct), len(is_correct))
