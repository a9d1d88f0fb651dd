"""The scores of one model on a dataset, from statistics that are collected batch by batch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np

from repmaf.data.images import ImageArray
from repmaf.evaluation.bootstrap import MIN_BOOTSTRAP_IMAGES, BootstrapEstimator
from repmaf.evaluation.gate import GateReport, PairedComparison, evaluate_comparison
from repmaf.evaluation.metrics import PERCENT, Metric, Predictions, Score, Statistics
from repmaf.evaluation.user_metric import UserMetric
from repmaf.manifest.tensors import Tensors, select_samples
from repmaf.utils.numerics import build_object_array
from repmaf.utils.text import format_count

_Comparison = Literal["accuracy", "agreement", "user"]
_Model = Literal["candidate", "reference"]


class Evaluation:
    """A candidate model's scores against the ground truth and against a reference model.

    Read the scores only after the last `add_batch`, since they are cached.

    Args:
        metric: The metric of the model's task.
        user_metric: The function of --metric, if any.
        reference_predictions: The reference's predictions for the whole dataset, if they aren't
            those of the outputs that `add_batch` receives.
    """

    def __init__(
        self,
        metric: Metric,
        user_metric: UserMetric | None = None,
        reference_predictions: Predictions | None = None,
    ) -> None:
        self.metric = metric
        self.image_count = 0
        self._user_metric = user_metric
        self._reference_predictions = reference_predictions
        self._batches: dict[tuple[_Comparison, _Model], list[Statistics]] = defaultdict(list)

    def add_batch(self, images: ImageArray, actual: Tensors, expected: Tensors | None) -> None:
        """Add the statistics of the candidate's `actual` and the reference's `expected` outputs."""
        for start in range(0, len(images), self.metric.max_batch_size):
            indices = slice(start, start + self.metric.max_batch_size)
            outputs: dict[_Model, Tensors] = {"candidate": select_samples(actual, indices)}
            if expected:
                outputs["reference"] = select_samples(expected, indices)
            self._add_samples(images[indices], outputs)

    @cached_property
    def accuracy_scores(self) -> tuple[Score, ...]:
        """The scores against the ground truth. Empty if there is none."""
        return self._estimate_scores("accuracy", self.metric)

    @cached_property
    def user_scores(self) -> tuple[Score, ...]:
        """The scores of --metric."""
        return self._estimate_scores("user", self._user_metric) if self._user_metric else ()

    @property
    def agreement_scores(self) -> tuple[Score, ...]:
        """The scores against the reference's predictions. Empty if there is no reference."""
        return tuple(x.copy_with(reference=None, drop=None) for x in self._paired_agreement_scores)

    @property
    def scores(self) -> tuple[Score, ...]:
        """The scores against the ground truth, then against the reference, then of --metric."""
        return (*self.accuracy_scores, *self.agreement_scores, *self.user_scores)

    @property
    def notes(self) -> tuple[str, ...]:
        """The reason for each missing score, and a warning if the intervals are unreliable."""
        notes = []
        results: list[tuple[_Comparison, Metric, Sequence[Score]]] = [
            ("accuracy", self.metric, self.accuracy_scores),
            ("agreement", self.metric.agreement, self.agreement_scores),
        ]
        for comparison, metric, scores in results:
            if (comparison, "candidate") in self._batches and not scores:
                notes.append(f"There is no score for {metric.name}: {metric.undefined_reason}.")
        if self._user_metric and not self.user_scores:
            notes.append(f"There is no score for {self._user_metric.name}: it skipped every image.")
        is_resampled = self._user_metric or isinstance(self.metric, BootstrapEstimator)
        if is_resampled and self.scores and self.image_count < MIN_BOOTSTRAP_IMAGES:
            images = format_count(self.image_count, "image")
            notes.append(f"With only {images}, the bootstrap intervals are too narrow.")
        return tuple(notes)

    def evaluate_accuracy_gate(self, labels: Sequence[str], max_drop: float) -> GateReport | None:
        """Check that the primary score is at most `max_drop` points lower than the reference's.

        Without ground truth, that score is the agreement. Return None if there is no reference, or
        the score is undefined.
        """
        is_labeled = ("accuracy", "candidate") in self._batches
        comparison: _Comparison = "accuracy" if is_labeled else "agreement"
        scores = self.accuracy_scores if is_labeled else self._paired_agreement_scores
        metric = self.metric if is_labeled else self.metric.agreement
        if scores and (gate_metric := metric.gate_metric) is not metric:
            scores = self._estimate_scores(comparison, gate_metric)
        if not scores or scores[0].drop is None:
            return None
        paired = PairedComparison(
            metric=metric,
            reference=np.concatenate(self._batches[comparison, "reference"]),
            candidate=np.concatenate(self._batches[comparison, "candidate"]),
            score=scores[0],
            is_labeled=is_labeled,
            agreement=next((x.value for x in self.agreement_scores if x.unit == PERCENT), None),
        )
        return evaluate_comparison(paired, labels, max_drop)

    @cached_property
    def _paired_agreement_scores(self) -> tuple[Score, ...]:
        return self._estimate_scores("agreement", self.metric.agreement)

    def _estimate_scores(
        self, comparison: _Comparison, estimator: Metric | UserMetric
    ) -> tuple[Score, ...]:
        candidate = self._batches.get((comparison, "candidate"))
        reference = self._batches.get((comparison, "reference"))
        if not candidate:
            return ()
        return estimator.estimate_scores(
            np.concatenate(candidate), np.concatenate(reference) if reference else None
        )

    def _add_samples(self, images: ImageArray, outputs: dict[_Model, Tensors]) -> None:
        metric = self.metric
        sources = [] if images.sources is None else list(images.sources)
        targets = None if images.targets is None else metric.load_targets(images.targets, sources)
        predictions = {x: metric.compute_predictions(outputs[x], sources) for x in outputs}
        start = self.image_count
        self.image_count += len(images)
        if self._user_metric:
            self._add_user_scores(self._user_metric, images, outputs, predictions, targets)
        if self._reference_predictions is not None:
            predictions["reference"] = self._reference_predictions[start : self.image_count]
        for model, values in predictions.items():
            if targets is not None:
                self._batches["accuracy", model].append(metric.compute_statistics(values, targets))
            if "reference" in predictions:
                statistics = metric.agreement.compute_statistics(values, predictions["reference"])
                self._batches["agreement", model].append(statistics)

    def _add_user_scores(
        self,
        user_metric: UserMetric,
        images: ImageArray,
        outputs: dict[_Model, Tensors],
        predictions: dict[_Model, Predictions],
        targets: Predictions | None,
    ) -> None:
        def select_sample(model: _Model, index: int) -> dict[str, Any]:
            return {name: values[index] for name, values in outputs.get(model, {}).items()}

        assert images.sources is not None
        models = list(outputs)
        if user_metric.uses_reference:  # The reference is not compared with itself.
            models = ["candidate"] if "reference" in outputs else []
        for model in models:
            scores = [
                user_metric.score_image(
                    outputs=select_sample(model, index),
                    prediction=predictions[model][index],
                    image=source.path,
                    target=None if targets is None else targets[index],
                    reference=select_sample("reference", index),
                )
                for index, source in enumerate(images.sources)
            ]
            self._batches["user", model].append(build_object_array(scores))
