"""Running sessions on a dataset, and scoring them against a reference model."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from repmaf.data.images import ImageArray
from repmaf.data.preprocessing import Pixels
from repmaf.evaluation.datasets import Dataset, count_images, iterate_batches, slice_dataset
from repmaf.evaluation.evaluation import Evaluation
from repmaf.evaluation.gate import GateReport, evaluate_accuracy_gate
from repmaf.evaluation.intervals import PairedDrop, ProportionEstimate
from repmaf.evaluation.metrics import Metric, Predictions
from repmaf.evaluation.user_metric import UserMetric
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import Tensors, concatenate_batches, get_batch_size, select_samples
from repmaf.progress import SILENT, Progress

if TYPE_CHECKING:
    from repmaf.backends.session import Session

_MAX_CACHE_BYTES = 2**28


class Evaluator:
    """A dataset, its metric, and the cached outputs of a reference model on it.

    `evaluate_session` scores any task, and retains only small statistics for each image.

    The other methods hold every prediction in memory, which suits a classifier. The `compute_`
    methods run sessions. The scoring methods take the predictions for any prefix of the dataset,
    and run the reference only on the images of that prefix that are not cached.

    Args:
        dataset: The images, in memory or in files.
        input_spec: The input spec of the reference, and by default of every other session.
        metric: The metric of the model's task.
        reference: The reference model's session, which must be open whenever an uncached image is
            scored. Not needed if `reference_outputs` covers those images, or to score predictions
            against the targets alone.
        reference_outputs: The reference's precomputed outputs for a prefix of `dataset`.
        user_metric: The function of --metric, which `evaluate_session` also applies.
    """

    def __init__(
        self,
        dataset: Dataset,
        input_spec: InputSpec,
        metric: Metric,
        reference: "Session | None" = None,
        reference_outputs: Tensors | None = None,
        user_metric: UserMetric | None = None,
    ) -> None:
        self.dataset = dataset
        self.input_spec = input_spec
        self.metric = metric
        self._user_metric = user_metric
        self._reference = reference
        self._reference_outputs = reference_outputs or {}

    def __len__(self) -> int:
        return count_images(self.dataset)

    def iterate_outputs(
        self,
        session: "Session",
        progress: Progress = SILENT,
        description: str = "",
        *,
        start: int = 0,
        stop: int | None = None,
    ) -> Iterator[Tensors]:
        """Yield the outputs of `session`, one batch at a time.

        Args:
            session: The model to run.
            progress: Updated before each batch.
            description: The label of the progress bar.
            start: The index of the first image.
            stop: The index after the last image. By default, the end of the dataset.
        """
        input_spec = self.input_spec
        images = slice_dataset(self.dataset, start, stop)
        for batch in iterate_batches(images, input_spec.preprocessing, progress, description):
            yield session.run(input_spec.prepare_inputs(batch.pixels))

    def evaluate_session(
        self,
        session: "Session | None",
        progress: Progress = SILENT,
        description: str = "",
        *,
        stop: int | None = None,
        input_spec: InputSpec | None = None,
        reference_predictions: Predictions | None = None,
        check_outputs: Callable[[Pixels, Tensors, Tensors | None], None] | None = None,
    ) -> Evaluation:
        """Score `session` against the targets and the reference, whichever there are.

        Each image is decoded once for both models, so their input specs must have the same
        resizing. The reference runs on the images that it has not cached, and caches none.

        Args:
            session: The model to score, or None to score the reference against the targets.
            progress: Updated before each batch.
            description: The label of the progress bar.
            stop: The index after the last image. By default, the end of the dataset.
            input_spec: The input spec of `session`, if it differs from the reference's.
            reference_predictions: Predictions to score instead of those of the reference.
            check_outputs: Called with each batch's pixels, and the outputs of both models.

        Raises:
            InputError: If an image or its ground truth is invalid, or the user's metric fails.
        """
        input_spec = input_spec or self.input_spec
        evaluation = Evaluation(self.metric, self._user_metric, reference_predictions)
        images = slice_dataset(self.dataset, 0, stop)
        for batch in iterate_batches(images, input_spec.preprocessing, progress, description):
            expected = self._get_reference_batch(batch, evaluation.image_count)
            if session is None:
                assert expected is not None
                evaluation.add_batch(batch, expected, None)
                continue
            actual = session.run(input_spec.prepare_inputs(batch.pixels))
            if check_outputs:
                check_outputs(batch.pixels, actual, expected)
            evaluation.add_batch(batch, actual, expected)
        return evaluation

    def cache_reference_outputs(self, progress: Progress = SILENT, description: str = "") -> None:
        """Cache the reference's outputs for as many images as fit in a fixed memory budget."""
        sample_bytes = sum(x.nbytes for x in self.compute_reference_outputs(stop=1).values())
        self.compute_reference_outputs(progress, description, stop=_MAX_CACHE_BYTES // sample_bytes)

    def compute_outputs(
        self,
        session: "Session",
        progress: Progress = SILENT,
        description: str = "",
        *,
        start: int = 0,
        stop: int | None = None,
    ) -> Tensors:
        """Return the concatenated batches of `iterate_outputs`."""
        batches = self.iterate_outputs(session, progress, description, start=start, stop=stop)
        return concatenate_batches(list(batches))

    def compute_predictions(
        self,
        session: "Session",
        progress: Progress = SILENT,
        description: str = "",
        *,
        start: int = 0,
        stop: int | None = None,
    ) -> Predictions:
        """Return the metric's predictions for the batches of `iterate_outputs`."""
        batches = self.iterate_outputs(session, progress, description, start=start, stop=stop)
        return np.concatenate([self.metric.compute_predictions(outputs) for outputs in batches])

    def compute_reference_outputs(
        self, progress: Progress = SILENT, description: str = "", *, stop: int | None = None
    ) -> Tensors:
        """Return the reference's outputs for the images before index `stop`, and cache them."""
        stop = len(self) if stop is None else min(stop, len(self))
        cached = self._reference_outputs
        cached_count = get_batch_size(cached) if cached else 0
        if cached_count < stop:
            assert self._reference is not None
            outputs = self.compute_outputs(
                self._reference, progress, description, start=cached_count, stop=stop
            )
            self._reference_outputs = concatenate_batches([cached, outputs]) if cached else outputs
        return select_samples(self._reference_outputs, slice(stop))

    def compute_reference_predictions(
        self, progress: Progress = SILENT, description: str = "", *, stop: int | None = None
    ) -> Predictions:
        """Return the metric's predictions for the result of `compute_reference_outputs`."""
        outputs = self.compute_reference_outputs(progress, description, stop=stop)
        return self.metric.compute_predictions(outputs)

    def estimate_score(self, predictions: Predictions) -> ProportionEstimate:
        """Return the score of `predictions`, against the reference if the dataset is unlabeled."""
        targets = self._get_targets(len(predictions))
        if targets is None:
            targets = self.compute_reference_predictions(stop=len(predictions))
        return self.metric.estimate_score(predictions, targets)

    def estimate_drop(self, predictions: Predictions) -> PairedDrop:
        """Return the score drop of `predictions` relative to the reference, on the same images."""
        reference = self.compute_reference_predictions(stop=len(predictions))
        return self.metric.estimate_drop(
            reference, predictions, self._get_targets(len(predictions))
        )

    def evaluate_accuracy_gate(
        self, predictions: Predictions, labels: Sequence[str], max_drop: float
    ) -> GateReport:
        """Check that `predictions` score at most `max_drop` points lower than the reference."""
        reference = self.compute_reference_predictions(stop=len(predictions))
        targets = self._get_targets(len(predictions))
        return evaluate_accuracy_gate(
            self.metric, reference, predictions, targets, labels, max_drop
        )

    def _get_reference_batch(self, batch: ImageArray, start: int) -> Tensors | None:
        """Return the reference's outputs for the `batch` at index `start`, if there is one."""
        cached = self._reference_outputs
        stop = start + len(batch)
        if cached and get_batch_size(cached) >= stop:
            return select_samples(cached, slice(start, stop))
        if self._reference is None:
            return None
        return self._reference.run(self.input_spec.prepare_inputs(batch.pixels))

    def _get_targets(self, count: int) -> Predictions | None:
        targets = self.dataset.targets
        return None if targets is None else targets[:count]
