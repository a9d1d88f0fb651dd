"""The images on which `bench` and `report` score their candidates."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repmaf.backends.registry import GRAPH_BACKEND
from repmaf.backends.session import Session
from repmaf.data.splits import Splits
from repmaf.evaluation.datasets import Dataset
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.setup import EvaluationSetup
from repmaf.progress import Progress

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint
    from repmaf.verification.onnx_source import SourceModel


@dataclass(frozen=True)
class ScoredImages:
    """The images to score, and any disjoint sets that INT8 also needs."""

    images: Dataset
    origin: str
    splits: Splits | None = None
    notes: tuple[str, ...] = ()
    available_count: int = 0  # Without `splits`, the number of images before sampling.


def load_test_set(
    root: Path,
    setup: EvaluationSetup,
    progress: Progress,
    max_count: int | None = None,
    quantizes: bool = False,
) -> ScoredImages:
    """Return the test set under `root`, or a seeded sample of `max_count` of its images.

    If `quantizes` is set, or for a classifier, it excludes the images that INT8 makes choices on.

    Raises:
        InputError: If the images or their ground truth are invalid.
    """
    if quantizes or setup.model.task == "classify":
        splits = setup.load_splits(root, progress)
        return ScoredImages(splits.test[:max_count], splits.build_report().report, splits)
    files = setup.find_images(root, progress)
    indices = np.arange(len(files.paths))[:max_count]
    # Shuffled, so that any prefix is representative.
    return ScoredImages(
        files.shuffle_files().select_subset(indices),
        files.origin,
        notes=files.notes,
        available_count=len(files.paths),
    )


def open_evaluator(
    stack: ExitStack,
    setup: EvaluationSetup,
    test_set: ScoredImages,
    checkpoint: "Checkpoint | SourceModel | None",
    threads: int,
    progress: Progress,
) -> Evaluator:
    """Return the evaluator of `test_set`, whose reference, `checkpoint`, is open on `stack`."""
    reference = _open_reference(checkpoint, threads)
    if reference is None:
        return setup.create_evaluator(test_set.images, None)
    evaluator = setup.create_evaluator(test_set.images, stack.enter_context(reference))
    evaluator.cache_reference_outputs(progress, "The checkpoint")
    return evaluator


def _open_reference(checkpoint: "Checkpoint | SourceModel | None", threads: int) -> Session | None:
    if checkpoint is None:
        return None
    from repmaf.verification.onnx_source import SourceModel

    if isinstance(checkpoint, SourceModel):
        return checkpoint.open_session(threads)
    from repmaf.verification.checkpoint_reference import open_reference_session  # Imports torch.

    return open_reference_session(GRAPH_BACKEND.runtimes[0].name, checkpoint, threads)
