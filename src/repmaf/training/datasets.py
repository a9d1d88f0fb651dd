"""The training, validation and test sets of a run, with their labels and normalization."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from repmaf.data import cifar
from repmaf.data.directories import ImageFiles
from repmaf.data.duplicates import remove_duplicates
from repmaf.data.holdout import HeldOutLimits, choose_held_out, compute_held_out_mask
from repmaf.data.layout import find_splits
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.progress import SILENT, Progress
from repmaf.training.dataset_sources import DatasetSource, read_cifar, read_image_directory
from repmaf.training.distributed import SINGLE_CPU_PROCESS, DistributedContext
from repmaf.training.examples import Examples
from repmaf.training.recipe import Recipe

_NORMALIZATION_SAMPLE_SIZE = 2048


@dataclass(frozen=True)
class Dataset:
    """The examples of each split, and the metadata that a checkpoint records about them."""

    train: Examples
    val: Examples | None  # Selects the best epoch.
    test: Examples | None  # Used only for reporting.
    labels: tuple[str, ...]
    preprocessing: Preprocessing
    held_out: HeldOutLimits
    fingerprint: str
    notes: tuple[str, ...] = ()  # Counts of the files that were skipped or excluded.


def load_dataset(
    data: Path,
    recipe: Recipe,
    known_preprocessing: Preprocessing | None = None,
    stream: bool | None = None,
    context: DistributedContext = SINGLE_CPU_PROCESS,
    progress: Progress = SILENT,
    known_labels: Sequence[str] = (),
) -> Dataset:
    """Load `data`: an image directory, a torchvision CIFAR root, `cifar10` or `cifar100`.

    The normalization is that of `known_preprocessing`, if it has one. `known_labels` are the labels
    of a resumed run, and distinguish split directories from class directories. The result's `notes`
    are also logged to `progress`.
    """
    cifar_class_count = cifar.detect_class_count(data)
    if cifar_class_count is None:
        source = read_image_directory(data, recipe, stream, context, progress, known_labels)
    elif stream:
        raise InputError("--stream requires an image directory. CIFAR is always kept in memory.")
    else:
        source = read_cifar(data, cifar_class_count, recipe, context, progress)
    train = source.splits["train"]
    held_out = HeldOutLimits()
    notes = list(source.notes)

    def exclude_training_duplicates(examples: Examples | None, origin: str) -> Examples | None:
        """Return the `examples` that don't duplicate an image in `train`, or None if all do."""
        if not (examples and source.paths):
            return examples
        files = ImageFiles(origin, [source.paths[row] for row in examples.rows], None)
        unseen = remove_duplicates(
            files, [source.paths[row] for row in train.rows], source.signatures
        )
        notes.extend(unseen.notes)
        unseen_paths = set(unseen.paths)
        mask = np.array([path in unseen_paths for path in files.paths])
        return examples.select_subset(mask) or None

    test = exclude_training_duplicates(source.splits.get("test"), source.origins.get("test", ""))
    val = None
    if recipe.validation:
        val = exclude_training_duplicates(source.splits.get("val"), source.origins.get("val", ""))
    fingerprinted_splits = set(source.ranks)
    if recipe.validation and not val:
        fingerprinted_splits.discard("val")
        held_out = choose_held_out(source.ranks["train"], train.targets)
        held_out_mask = compute_held_out_mask(source.ranks["train"], train.targets, held_out)
        train, val = train.select_subset(~held_out_mask), train.select_subset(held_out_mask)
        val = exclude_training_duplicates(val, "the held-out images")
        if not val:
            raise InputError(
                f"{data} has too few distinct images to hold out a validation set. {notes[-1]}"
            )
    for note in notes:
        progress.log(note)
    return Dataset(
        train=train,
        val=val,
        test=test,
        labels=source.labels,
        preprocessing=_resolve_normalization(train, known_preprocessing),
        held_out=held_out,
        fingerprint=_compute_fingerprint(source, fingerprinted_splits),
        notes=tuple(notes),
    )


def has_test_split(data: Path) -> bool:
    """Return whether `data` is CIFAR or has a test directory."""
    return cifar.detect_class_count(data) is not None or "test" in find_splits(data)


def _compute_fingerprint(source: DatasetSource, split_names: Collection[str]) -> str:
    """Hash the labels, and the images and targets of `split_names`. `last.pth` stores the hash."""
    digest = hashlib.sha256(repr(source.labels).encode())
    for name, ranks in source.ranks.items():
        if name in split_names:
            digest.update(np.concatenate([ranks, source.splits[name].targets]).data)
    return digest.hexdigest()


def _resolve_normalization(train: Examples, known: Preprocessing | None) -> Preprocessing:
    """Return the preprocessing of `train`, with the mean and std of `known` or of the dataset."""
    if known and known.mean:
        return train.preprocessing.copy_with(mean=known.mean, std=known.std)
    return train.preprocessing if train.preprocessing.mean else _measure_normalization(train)


def _measure_normalization(train: Examples) -> Preprocessing:
    """Compute each channel's mean and standard deviation from histograms of a sample of `train`."""
    stride = max(1, len(train) // _NORMALIZATION_SAMPLE_SIZE)
    batches = train.select_subset(slice(None, None, stride)).iterate_pixels(64)
    strips = (Image.fromarray(pixels.flatten(0, 1).cpu().numpy()) for pixels in batches)
    counts = sum((np.reshape(strip.histogram(), (3, 256)) for strip in strips), np.zeros(1))
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    intensities = np.arange(256) / 255
    mean = frequencies @ intensities
    # The lower bound prevents a division by zero for a constant channel.
    variance = np.maximum(frequencies @ intensities**2 - mean**2, 1e-4)
    std = np.sqrt(variance)
    return train.preprocessing.copy_with(mean=mean.round(4).tolist(), std=std.round(4).tolist())
