"""Disjoint training (or calibration), validation and test sets from a data directory."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from repmaf.data.directories import ImageFiles, list_split
from repmaf.data.duplicates import (
    hash_file_head,
    read_signatures,
    remove_duplicates,
    select_candidate_sources,
)
from repmaf.data.holdout import HeldOutLimits, split_held_out
from repmaf.data.images import ImageArray, load_image_array
from repmaf.data.layout import find_splits
from repmaf.data.partitioning import (
    MAX_VALIDATION_COUNT,
    extend_test_set,
    partition_files,
    split_in_half,
)
from repmaf.data.preprocessing import Pixels, Preprocessing, require_memory
from repmaf.data.scanning import SkippedPaths, list_images
from repmaf.errors import InputError
from repmaf.progress import SILENT, Progress
from repmaf.utils.records import Record

_SUFFICIENT_VALIDATION_COUNT = 1000


class SplitsReport(Record):
    """The origin of each set, and the counts of excluded files."""

    fitting: str  # The origin of the training or calibration set.
    choice: str  # The origin of the validation set.
    report: str  # The origin of the test set.
    choice_images: int  # The size of the validation set.
    duplicates: int  # The number of images excluded because they are also in another set.
    held_out: bool  # False if the checkpoint may have been trained on the test set.
    notes: tuple[str, ...] = ()  # Counts of the files that were skipped or excluded.


class LabeledModel(Protocol):
    """The fields of a checkpoint or a manifest that map a data directory to its classes."""

    @property
    def labels(self) -> tuple[str, ...]: ...

    @property
    def held_out(self) -> HeldOutLimits: ...

    @property
    def explicit_labels(self) -> bool: ...


class Splits:
    """Disjoint training, validation and test sets, of which the last two are held in memory.

    Duplicates of training images are excluded from the validation and test sets. Any other image
    that is in two sets is kept in the test set, or else in the validation set.

    Args:
        root: The data directory.
        labels: The model's labels, in the order of its outputs.
        preprocessing: The input size and resize mode.
        held_out: The rank limits of the images that training held out.
        progress: The receiver of progress updates and notes.
        explicit_labels: Whether `labels` were read from a --labels file.
        min_test_count: The target size to which a smaller test set is extended, if possible.
        listed_splits: The files of each split, if `root` is not a classifier's directory.

    Raises:
        InputError: If the layout is invalid, an image is unreadable, or a set would be empty.
    """

    def __init__(
        self,
        root: Path,
        labels: Sequence[str],
        preprocessing: Preprocessing,
        held_out: HeldOutLimits = (),
        progress: Progress = SILENT,
        explicit_labels: bool = False,
        min_test_count: int = 0,
        listed_splits: dict[str, ImageFiles] | None = None,
    ) -> None:
        self.root = root
        self.is_prelisted = listed_splits is not None
        self._preprocessing = preprocessing
        self._duplicate_paths: set[Path] = set()
        self._evaluation_digests: set[bytes] = set()

        skipped = SkippedPaths()
        splits = listed_splits or {
            name: list_split(directory, labels, skipped, explicit_labels, allow_unlabeled=True)
            for name, directory in find_splits(
                root, allow_unlabeled=True, labels=labels, skipped=skipped
            ).items()
        }
        directory_count = len(splits)
        self.notes = skipped.format_notes()
        listed_count = _count_files(splits)
        if "train" in splits:
            splits, copy_notes = _select_evaluation_splits(splits, held_out, progress)
            self.notes += copy_notes
        self._training_copy_count = listed_count - _count_files(splits)
        for note in self.notes:
            progress.log(note)

        train, validation, test = partition = partition_files(splits)
        self._is_test_held_out = splits.keys() != {"train"}
        if len(test.paths) < min_test_count and "train" in splits and directory_count < 3:
            unseen_count = len(test.paths) + len(validation.paths)
            train, validation, test = extend_test_set(
                partition, min_test_count, may_use_training=directory_count == 1
            )
            self._is_test_held_out &= len(test.paths) <= unseen_count
        validation_count = min(len(validation.paths), MAX_VALIDATION_COUNT)
        validation = validation.select_subset(np.arange(validation_count))

        require_memory(validation_count + len(test.paths), preprocessing.size)
        self.test = self._load_evaluation_set(test, progress)
        self.validation = self._load_evaluation_set(validation, progress)
        if "train" not in splits or len(splits) == 1:  # The sets are subsets of one directory.
            train = self._remove_identical_files(train, [*validation.paths, *test.paths], progress)
        self._train_files = train
        self.train_count = len(train.paths)
        self._validation_origin = validation.origin
        self._test_origin = test.origin
        if not (
            len(self.test)
            and len(self.validation)
            and any(map(len, self.iterate_training_batches(64)))
        ):
            raise InputError(
                f"{root} has too few distinct images for disjoint calibration, validation and test "
                f"sets ({self.build_report().duplicates} are in two sets). Add more images."
            )

    @classmethod
    def for_model(
        cls,
        root: Path,
        model: LabeledModel,
        preprocessing: Preprocessing,
        progress: Progress = SILENT,
        min_test_count: int = 0,
    ) -> "Splits":
        """Split the images under `root` for the classes and held-out set of `model`."""
        return cls(
            root,
            model.labels,
            preprocessing,
            model.held_out,
            progress,
            model.explicit_labels,
            min_test_count,
        )

    def iterate_training_batches(self, batch_size: int) -> Iterator[ImageArray]:
        """Yield lazily decoded training batches of up to `batch_size` images, in a seeded order."""
        for start in range(0, self.train_count, batch_size):
            indices = np.arange(start, min(start + batch_size, self.train_count))
            yield self._load_non_evaluation_images(self._train_files.select_subset(indices), SILENT)

    def build_report(self) -> SplitsReport:
        """Return the report of the sets, which counts the duplicates found so far."""
        return SplitsReport(
            fitting=self._train_files.origin,
            choice=self._validation_origin,
            report=self._test_origin,
            choice_images=len(self.validation),
            duplicates=len(self._duplicate_paths) + self._training_copy_count,
            held_out=self._is_test_held_out,
            notes=self.notes,
        )

    def _load_evaluation_set(self, files: ImageFiles, progress: Progress) -> ImageArray:
        """Load `files`, and exclude their images from every set that is loaded later."""
        images = self._load_non_evaluation_images(files, progress)
        self._evaluation_digests.update(map(_hash_pixels, images.pixels))
        return images

    def _load_non_evaluation_images(self, files: ImageFiles, progress: Progress) -> ImageArray:
        """Load the images of `files` that are in no evaluation set, and record the others."""
        images = load_image_array(files.paths, files.targets, self._preprocessing, progress)
        indices = [
            index
            for index, pixels in enumerate(images.pixels)
            if _hash_pixels(pixels) not in self._evaluation_digests
        ]
        self._duplicate_paths |= set(files.paths) - {files.paths[index] for index in indices}
        return images if len(indices) == len(images) else images[indices]

    def _remove_identical_files(
        self, files: ImageFiles, evaluation_paths: Sequence[Path], progress: Progress
    ) -> ImageFiles:
        """Return `files` without duplicates of `evaluation_paths`, decoding only likely matches.

        `iterate_training_batches` also skips files with the same pixels in another encoding.
        """
        head_hashes = set(map(hash_file_head, evaluation_paths))
        kept_indices = []
        for index, path in enumerate(files.paths):
            progress.update("Looking for duplicates", index / len(files.paths))
            if hash_file_head(path) in head_hashes:
                candidate = files.select_subset(np.array([index]))
                if not len(self._load_non_evaluation_images(candidate, SILENT)):
                    continue
            kept_indices.append(index)
        return files.select_subset(np.array(kept_indices, np.int64))


def find_evaluation_files(
    root: Path,
    labels: Sequence[str],
    held_out: HeldOutLimits,
    progress: Progress = SILENT,
    explicit_labels: bool = False,
) -> ImageFiles:
    """Return the first of the test, validation and held-out sets that has non-training images.

    If `root` has none of those sets, return every image. `progress` logs the result's `notes`.
    """
    skipped = SkippedPaths()
    directories = find_splits(root, labels=labels, skipped=skipped)
    training = directories.pop("train", None)
    notes: tuple[str, ...] = ()

    def iterate_candidates() -> Iterator[tuple[ImageFiles, Sequence[Path]]]:
        """Yield each candidate set with the training paths, listing the files lazily."""
        if directories:
            paths = list_images([training], skipped)[training].images if training else []
            for name in sorted(directories):  # "test" sorts before "val".
                yield list_split(directories[name], labels, skipped, explicit_labels), paths
        if training:
            files = list_split(training, labels, skipped, explicit_labels)
            if subsets := split_held_out(files, held_out):
                held_out_files, training_files = subsets
                yield held_out_files, training_files.paths
            elif not directories:
                yield files, []

    for candidate, training_paths in iterate_candidates():
        sources = select_candidate_sources(training_paths, candidate.paths)
        compared_paths = [*sources, *candidate.paths] if sources else []
        files = remove_duplicates(candidate, sources, read_signatures(compared_paths, progress))
        notes += files.notes
        if files.paths:
            notes = skipped.format_notes() + notes
            for note in notes:
                progress.log(note)
            return replace(files, notes=notes)
    raise _build_all_duplicates_error(notes)


def _build_all_duplicates_error(notes: Sequence[str]) -> InputError:
    message = "Every validation and test image is a copy of a training image. Add other images."
    return InputError(" ".join([message, *notes]))


def _count_files(splits: dict[str, ImageFiles]) -> int:
    return sum(len(files.paths) for files in splits.values())


def _hash_pixels(pixels: Pixels) -> bytes:
    return hashlib.sha256(pixels).digest()


def _select_evaluation_splits(
    splits: dict[str, ImageFiles], held_out: HeldOutLimits, progress: Progress
) -> tuple[dict[str, ImageFiles], tuple[str, ...]]:
    """Return `splits` without the duplicates of training images, and notes that count them.

    The held-out set replaces a missing `val`. If it is too small, half of `test` is moved to it.
    """
    training = splits["train"]
    subsets = None if "val" in splits else split_held_out(training, held_out)
    if len(splits) == 1 and not subsets:
        return splits, ()
    other_paths = [x for name, files in splits.items() if name != "train" for x in files.paths]
    other_paths += subsets[0].paths if subsets else []
    sources = select_candidate_sources(training.paths, other_paths)
    signatures = read_signatures([*sources, *other_paths] if sources else [], progress)
    unseen = {
        name: remove_duplicates(files, training.paths, signatures)
        for name, files in splits.items()
        if name != "train"
    }
    notes = tuple(note for files in unseen.values() for note in files.notes)
    if "val" in unseen and not unseen["val"].paths:
        subsets = split_held_out(training, held_out)
    if subsets:
        held_out_files, training = subsets
        unseen["val"] = remove_duplicates(held_out_files, training.paths, signatures)
        notes += unseen["val"].notes
    unseen = {name: files for name, files in unseen.items() if files.paths}
    if not unseen:
        raise _build_all_duplicates_error(notes)
    if subsets and "val" in unseen and "test" in unseen:
        min_count = min(_SUFFICIENT_VALIDATION_COUNT, len(unseen["test"].paths) // 2)
        if len(unseen["val"].paths) < min_count:
            half, unseen["test"] = split_in_half(unseen["test"])
            unseen["val"] += half
    return {"train": training, **unseen}, notes
