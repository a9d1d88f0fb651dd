"""Readers of the splits of an image directory and of torchvision's CIFAR."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image

from repmaf.data import cifar
from repmaf.data.decoding import open_image
from repmaf.data.directories import (
    ClassImages,
    assign_targets,
    list_class_images,
    require_class_images,
)
from repmaf.data.duplicates import Signature, compute_signature
from repmaf.data.holdout import Int64Array, compute_rank, compute_ranks
from repmaf.data.images import allocate_pixels, transform_images
from repmaf.data.labels import map_class_indices
from repmaf.data.layout import describe_ambiguous_class_names, find_splits
from repmaf.data.preprocessing import (
    Pixels,
    Preprocessing,
    get_max_images_in_memory,
    require_memory,
)
from repmaf.data.scanning import SkippedPaths
from repmaf.errors import InputError
from repmaf.progress import Progress
from repmaf.training.distributed import DistributedContext
from repmaf.training.examples import Examples, ImageStore
from repmaf.training.recipe import Recipe
from repmaf.types import MIN_SIDE, Size
from repmaf.utils.files import translate_os_errors
from repmaf.utils.text import format_truncated_list

_MAX_DEFAULT_SIDE = 224


@dataclass(frozen=True)
class DatasetSource:
    """A dataset's splits, before duplicates are removed and validation images are held out."""

    splits: dict[str, Examples]
    ranks: dict[str, Int64Array]  # For every split except the test split.
    labels: tuple[str, ...]
    paths: Sequence[Path] = ()  # One for each row of the store. CIFAR has none.
    signatures: Mapping[Path, Signature] = field(default_factory=dict)
    origins: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def read_image_directory(
    root: Path,
    recipe: Recipe,
    stream: bool | None,
    context: DistributedContext,
    progress: Progress,
    known_labels: Sequence[str],
) -> DatasetSource:
    """Read the splits under `root`.

    If `stream` is None, the images are streamed only if they don't fit in memory.
    """
    skipped = SkippedPaths()
    directories = find_splits(root, labels=known_labels, skipped=skipped)
    if "train" not in directories:
        raise InputError(f"{root} has {' and '.join(directories)} images but no train directory.")
    classes = {name: list_class_images(path, skipped) for name, path in directories.items()}
    for name, directory in directories.items():
        require_class_images(directory, classes[name], skipped)
    labels = _resolve_labels(directories, classes)
    files = {
        name: assign_targets(directories[name], classes[name], labels) for name in sorted(classes)
    }
    size = recipe.input_size or _compute_default_size(files["train"].paths)
    preprocessing = Preprocessing(size=size, resize=recipe.resize)
    paths = [path for split in files.values() for path in split.paths]
    resident_count = len(paths) * context.local_world_size  # Each process has its own copy.
    if stream is None:
        stream = resident_count > get_max_images_in_memory(size)
    pixels = None
    if not stream:
        require_memory(resident_count, size)
        pixels = allocate_pixels(len(paths), preprocessing)
    signatures = _decode_images(paths, preprocessing, pixels, progress)
    store = paths if pixels is None else context.cache_on_device(torch.from_numpy(pixels))
    targets = {name: split.targets for name, split in files.items()}
    return DatasetSource(
        splits=_split_image_store(store, preprocessing, targets),
        ranks={
            name: compute_ranks(split.paths, progress)
            for name, split in files.items()
            if name != "test"
        },
        labels=labels,
        paths=paths,
        signatures=signatures,
        origins={name: split.origin for name, split in files.items()},
        notes=(*skipped.format_notes(), *describe_ambiguous_class_names(root, directories, labels)),
    )


def read_cifar(
    data: Path, class_count: int, recipe: Recipe, context: DistributedContext, progress: Progress
) -> DatasetSource:
    """Read CIFAR from `data`, or download it to PyTorch's cache if `data` does not exist."""
    if data.exists():
        return _load_torchvision_cifar(data, class_count, recipe, context, download=False)
    cache = Path(torch.hub.get_dir()) / "datasets"
    progress.log(f"Using torchvision's CIFAR-{class_count}, downloaded once into {cache}.")
    with translate_os_errors("write", cache), FileLock(cache / ".repmaf.lock"):
        return _load_torchvision_cifar(cache, class_count, recipe, context, download=True)


def _decode_images(
    paths: Sequence[Path], preprocessing: Preprocessing, pixels: Pixels | None, progress: Progress
) -> dict[Path, Signature]:
    """Decode `paths` into `pixels`, unless it is None, and return each image's signature.

    Raise InputError if a file is unreadable.
    """
    results = transform_images(
        lambda image: (preprocessing.resize_image(image), compute_signature(image)), paths, progress
    )
    signatures = {}
    for index, (resized, signature) in enumerate(results):
        signatures[paths[index]] = signature
        if pixels is not None:
            pixels[index] = resized
    return signatures


def _resolve_labels(
    directories: dict[str, Path], classes: dict[str, ClassImages]
) -> tuple[str, ...]:
    """Return the class names of the train split. Raise InputError if another split's differ."""
    labels = tuple(classes["train"])
    train_directory = directories["train"]
    if len(labels) < 2:
        raise InputError(
            f"{train_directory} has one class directory, but training requires two or more."
        )
    if invalid := [name for name in labels if name.encode(errors="ignore").decode() != name]:
        raise InputError(
            f"These directory names are not UTF-8: {format_truncated_list(invalid)}. Rename them."
        )
    for split, directory in directories.items():
        requirement = f"{directory} and {train_directory} must have the same classes."
        present = set(map_class_indices(list(classes[split]), labels, requirement))
        if missing := [name for index, name in enumerate(labels) if index not in present]:
            raise InputError(f"{requirement} {directory} lacks: {format_truncated_list(missing)}.")
    return labels


def _load_torchvision_cifar(
    root: Path, class_count: int, recipe: Recipe, context: DistributedContext, download: bool
) -> DatasetSource:
    from torchvision import datasets  # Slow to import, and image directories don't need it.

    dataset_class = datasets.CIFAR10 if class_count == 10 else datasets.CIFAR100
    try:
        with translate_os_errors(f"get CIFAR-{class_count} into", root):
            train = dataset_class(root, train=True, download=download)
            test = dataset_class(root, train=False, download=download)
    except RuntimeError:
        raise InputError(
            f"{root / cifar.DIRECTORY_NAMES[class_count]} is incomplete or corrupt. "
            "Download it again."
        ) from None
    preprocessing = cifar.PREPROCESSING[class_count]
    preprocessing = preprocessing.copy_with(
        size=recipe.input_size or preprocessing.size, resize=recipe.resize
    )
    require_memory(len(train) + len(test), preprocessing.size)
    pixels = np.stack(
        [preprocessing.resize_image(Image.fromarray(image)) for image in (*train.data, *test.data)]
    )
    store = context.cache_on_device(torch.from_numpy(pixels))
    splits = _split_image_store(
        store, preprocessing, {"train": train.targets, "test": test.targets}
    )
    ranks = np.array([compute_rank(image.tobytes()) for image in train.data], np.int64)
    return DatasetSource(splits, {"train": ranks}, cifar.LABELS[class_count])


def _split_image_store(
    store: ImageStore, preprocessing: Preprocessing, targets: dict[str, Any]
) -> dict[str, Examples]:
    """Divide `store` into consecutive splits, with the names and lengths of `targets`."""
    boundaries = np.cumsum([len(split_targets) for split_targets in targets.values()])
    return {
        name: Examples(store, preprocessing, rows, np.array(targets[name], np.int64))
        for name, rows in zip(targets, np.split(np.arange(len(store)), boundaries), strict=False)
    }


def _compute_default_size(paths: Sequence[Path]) -> Size:
    """Return the median size of a sample of `paths`, scaled down to at most 224 pixels a side."""
    sizes = []
    for path in paths[:: max(1, len(paths) // 16)]:
        with suppress(InputError):  # Decoding reports all unreadable files together.
            sizes.append(open_image(path).size[::-1])
    median_size = np.median(sizes or [cifar.SIZE], axis=0)
    height, width = median_size * min(1, _MAX_DEFAULT_SIDE / median_size.max())
    return max(MIN_SIDE, round(height)), max(MIN_SIDE, round(width))
