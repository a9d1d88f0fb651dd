"""Lists of labeled image files from directories with the layout `DIR/<class>/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.data.labels import map_class_indices, require_unambiguous_order
from repmaf.data.layout import require_link_targets
from repmaf.data.scanning import (
    DirectoryEntries,
    SkippedPaths,
    SkipReason,
    list_images,
    scan_directory,
)
from repmaf.errors import InputError
from repmaf.utils.text import format_truncated_list

_MAX_RUN_IMAGES = 4  # A directory with more images per run is a class, not training output.

ClassImages = dict[str, list[Path]]  # By class directory name, in sorted order.


@dataclass(frozen=True)
class ImageFiles:
    """Image paths with their targets: class indices, or one `MaskFile` or `BoxAnnotation` each."""

    origin: str  # A description of the source, for reports.
    paths: Sequence[Path]
    targets: NDArray[Any] | None  # None for unlabeled images.
    notes: tuple[str, ...] = ()  # Counts of the files that were skipped or excluded.

    def select_subset(self, indices: NDArray[np.int64], origin_prefix: str = "") -> "ImageFiles":
        """Return the files at `indices`, with `origin_prefix` prepended to the origin."""
        paths = [self.paths[index] for index in indices]
        targets = None if self.targets is None else self.targets[indices]
        return ImageFiles(origin_prefix + self.origin, paths, targets)

    def __add__(self, other: "ImageFiles") -> "ImageFiles":
        targets = None
        if self.targets is not None and other.targets is not None:
            targets = np.concatenate([self.targets, other.targets])
        return ImageFiles(f"{self.origin} and {other.origin}", [*self.paths, *other.paths], targets)

    def shuffle_files(self) -> "ImageFiles":
        """Return the files in a random order that is the same in every run."""
        return self.select_subset(np.random.default_rng(0).permutation(len(self.paths)))

    def split_stratified(
        self, step: int, origin_prefixes: tuple[str, str]
    ) -> tuple["ImageFiles", "ImageFiles"]:
        """Return a seeded sample of one in `step` images of each class, and the other images."""
        order = np.random.default_rng(0).permutation(len(self.paths))
        if self.targets is not None and self.targets.dtype != object:
            order = order[np.argsort(self.targets[order], kind="stable")]
        is_sampled = np.arange(len(order)) % step == 0
        return (
            self.select_subset(order[is_sampled], origin_prefixes[0]),
            self.select_subset(order[~is_sampled], origin_prefixes[1]),
        )


def list_class_images(directory: Path, skipped: SkippedPaths) -> ClassImages:
    """Return the images of each class directory in `directory`, or {} if it has none."""
    entries = scan_directory(directory, skipped)
    require_link_targets(entries.dangling_links)
    classes = {}
    for path, contents in list_images(entries.directories, skipped).items():
        if _is_training_output(contents):
            skipped.add_paths(SkipReason.RUN_DIRECTORY, path)
        else:
            classes[path.name] = contents.images
    if classes:
        skipped.add_paths(SkipReason.NO_CLASS, *entries.images)
    return classes


def _is_training_output(contents: DirectoryEntries) -> bool:
    runs = contents.run_directories
    images = contents.images
    if not runs or len(images) > _MAX_RUN_IMAGES * len(runs):
        return False
    return all(any(map(image.is_relative_to, runs)) for image in images)


def require_class_images(directory: Path, classes: ClassImages, skipped: SkippedPaths) -> None:
    """Raise InputError if `classes` is empty or has a class with no images."""
    if not classes:
        raise InputError(
            f"{directory} has no class directories. Put images in {directory / '<class>'}."
        )
    if empty_classes := [name for name, paths in classes.items() if not paths]:
        message = f"{directory} has no images in: {format_truncated_list(empty_classes)}."
        raise InputError(" ".join([message, *skipped.format_notes()]))


def assign_targets(directory: Path, classes: ClassImages, labels: Sequence[str]) -> ImageFiles:
    """Return the images of `classes`, each with the index of its class in `labels`."""
    indices = map_class_indices(list(classes), labels)
    targets = np.repeat(indices, [len(paths) for paths in classes.values()])
    return ImageFiles(
        str(directory), [path for paths in classes.values() for path in paths], targets
    )


def list_split(
    directory: Path,
    labels: Sequence[str],
    skipped: SkippedPaths,
    explicit_labels: bool = False,
    allow_unlabeled: bool = False,
) -> ImageFiles:
    """List the images of the split in `directory`, with their indices in `labels`.

    With `allow_unlabeled`, the split needs no class directories. With `explicit_labels`, the order
    of `labels` is not checked for ambiguity, even if they are only indices.
    """
    classes = list_class_images(directory, skipped)
    if allow_unlabeled and not classes:
        paths = scan_directory(directory).images
        if not paths:
            raise InputError(" ".join([f"{directory} has no images.", *skipped.format_notes()]))
        return ImageFiles(str(directory), paths, None)
    require_class_images(directory, classes, skipped)
    if not explicit_labels:
        require_unambiguous_order(list(classes), labels, directory)
    return assign_targets(directory, classes, labels)
