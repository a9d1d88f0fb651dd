"""The teacher's logits, computed once for as many images as the time budget allows."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.backends.session import Session
from repmaf.compression.resume_state import TEST_SPLIT, TRAIN_SPLIT, VALIDATION_SPLIT, ResumeState
from repmaf.data.images import ImageArray
from repmaf.data.preprocessing import Pixels, get_max_images_in_memory
from repmaf.data.splits import Splits
from repmaf.errors import InputError
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import TOP1, get_logits
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import OUTPUT_NAME
from repmaf.progress import Progress

_CHUNK_SIZE = 128
_BUDGET_FRACTIONS = {VALIDATION_SPLIT: 0.08, TEST_SPLIT: 0.08, TRAIN_SPLIT: 0.2}


@dataclass(frozen=True)
class Teacher:
    """A session of the uncompressed model, whose logits are cached in `state`."""

    session: Session
    input_spec: InputSpec
    state: ResumeState
    budget_seconds: float
    progress: Progress

    def cache_logits(self, splits: Splits) -> Pixels:
        """Fill `state.teacher_logits` for `splits`. Return the training images that have logits."""
        for split_name, images in (
            (VALIDATION_SPLIT, splits.validation),
            (TEST_SPLIT, splits.test),
        ):
            self._cache_split_logits(split_name, _iterate_chunks(images), len(images))
        memory_limit = get_max_images_in_memory(self.input_spec.preprocessing.size) // 2
        chunks = filter(len, splits.iterate_training_batches(_CHUNK_SIZE))
        return self._cache_split_logits(TRAIN_SPLIT, chunks, min(splits.train_count, memory_limit))

    def _cache_split_logits(
        self, split_name: str, chunks: Iterable[ImageArray], max_count: int
    ) -> Pixels:
        """Cache the logits of `chunks` under `split_name`, and return the images that have logits.

        The cache is not extended once a round has started.
        """
        timeout = _BUDGET_FRACTIONS[split_name] * self.budget_seconds
        start_time = time.monotonic()
        cached = self.state.teacher_logits.get(split_name, ())
        logits = [cached] if len(cached) else []
        pixels = []
        image_count = 0
        try:
            for chunk in chunks:
                fraction = max(image_count / max_count, (time.monotonic() - start_time) / timeout)
                if image_count >= len(cached):
                    if image_count and (fraction >= 1 or self.state.rounds):
                        break
                    logits.append(self._compute_logits(chunk))
                self.progress.update("Computing the teacher's logits", fraction)
                pixels.append(chunk.pixels)
                image_count += len(chunk)
        finally:
            if logits:
                self.state.teacher_logits[split_name] = np.concatenate(logits)
        return np.concatenate(pixels)

    def _compute_logits(self, images: ImageArray) -> NDArray[Any]:
        logits = get_logits(Evaluator(images, self.input_spec, TOP1).compute_outputs(self.session))
        if invalid_count := np.count_nonzero(~np.isfinite(logits).all(axis=1)):
            raise InputError(
                f"The checkpoint's logits are NaN or infinite for {invalid_count} of a batch of "
                f"{len(images)} images, so it can't be distilled. Check its weights, mean and std."
            )
        return logits


def build_teacher_evaluator(
    images: ImageArray, input_spec: InputSpec, teacher_logits: NDArray[Any]
) -> Evaluator:
    """Return an evaluator against `teacher_logits`, on the prefix of `images` that they cover."""
    reference_outputs = {OUTPUT_NAME: teacher_logits}
    return Evaluator(
        images[: len(teacher_logits)], input_spec, TOP1, reference_outputs=reference_outputs
    )


def _iterate_chunks(images: ImageArray) -> Iterator[ImageArray]:
    return (images[start : start + _CHUNK_SIZE] for start in range(0, len(images), _CHUNK_SIZE))
