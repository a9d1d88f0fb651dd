"""Assignment of image files to disjoint training, validation and test sets, without decoding."""

from typing import NamedTuple

import numpy as np

from repmaf.data.directories import ImageFiles

MAX_VALIDATION_COUNT = 5000
_MIN_VALIDATION_COUNT = 32


class Partition(NamedTuple):
    """The files of the three sets. `train` is also the calibration set."""

    train: ImageFiles
    validation: ImageFiles
    test: ImageFiles


def partition_files(splits: dict[str, ImageFiles]) -> Partition:
    """Return the three sets in a seeded order, dividing `splits` if it has fewer than three."""
    evaluation_sets = [splits[name] for name in ("val", "test") if name in splits]
    if "train" in splits and evaluation_sets:
        train = splits["train"]
    elif len(evaluation_sets) == 2:
        train, evaluation_sets[0] = split_in_half(evaluation_sets[0])
    else:
        (files,) = splits.values()
        step = max(2, len(files.paths) // (2 * MAX_VALIDATION_COUNT))
        held_out_files, train = files.split_stratified(
            step, ("a held-out part of ", "the rest of ")
        )
        evaluation_sets = [held_out_files]
    if len(evaluation_sets) == 1:
        evaluation_sets = list(split_in_half(evaluation_sets[0]))
    return Partition(*(files.shuffle_files() for files in (train, *evaluation_sets)))


def split_in_half(files: ImageFiles) -> tuple[ImageFiles, ImageFiles]:
    """Return two halves of `files` with the same class distribution."""
    return files.split_stratified(2, ("half of ", "the other half of "))


def extend_test_set(partition: Partition, min_count: int, may_use_training: bool) -> Partition:
    """Move validation images to the test set of `partition` until it has `min_count` images.

    If they are too few and `may_use_training` is set, training images are also moved. The
    validation set is then refilled to its minimum size from the training set, which keeps at least
    a third of its images. The sets remain disjoint.
    """
    train, validation, test = partition
    has_consistent_labeling = (train.targets is None) == (test.targets is None)
    spare_count = len(train.paths) * 2 // 3 - _MIN_VALIDATION_COUNT
    if spare_count < 0 or not has_consistent_labeling:
        return partition
    moved, validation = _split_at_index(validation, min_count - len(test.paths))
    test += moved
    if may_use_training and len(test.paths) < min_count:
        moved, train = _split_at_index(train, min(min_count - len(test.paths), spare_count))
        test += moved
    if len(validation.paths) < _MIN_VALIDATION_COUNT:
        moved, train = _split_at_index(train, _MIN_VALIDATION_COUNT - len(validation.paths))
        validation = validation + moved if validation.paths else moved
    return Partition(train, validation, test)


def _split_at_index(files: ImageFiles, index: int) -> tuple[ImageFiles, ImageFiles]:
    head, tail = np.split(np.arange(len(files.paths)), [index])
    origin_prefix = f"{len(head)} images of " if tail.size else ""
    return files.select_subset(head, origin_prefix), files.select_subset(tail)
