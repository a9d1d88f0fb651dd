"""Batched access to images, whether they are in memory or in files."""

from collections.abc import Iterator

from repmaf.data.directories import ImageFiles
from repmaf.data.images import ImageArray, load_image_array
from repmaf.data.preprocessing import Preprocessing, choose_batch_size
from repmaf.progress import SILENT, Progress

Dataset = ImageArray | ImageFiles  # Each has `targets`, which is None if it is unlabeled.

_MAX_IN_MEMORY_BATCH_SIZE = 16


def count_images(dataset: Dataset) -> int:
    """Return the number of images in `dataset`."""
    return len(dataset.paths) if isinstance(dataset, ImageFiles) else len(dataset)


def slice_dataset(dataset: Dataset, start: int, stop: int | None) -> Dataset:
    """Return the images of `dataset` from index `start` to `stop`, without decoding any."""
    if isinstance(dataset, ImageArray):
        return dataset[start:stop]
    targets = None if dataset.targets is None else dataset.targets[start:stop]
    return ImageFiles(dataset.origin, dataset.paths[start:stop], targets)


def iterate_batches(
    dataset: Dataset,
    preprocessing: Preprocessing,
    progress: Progress = SILENT,
    description: str = "",
) -> Iterator[ImageArray]:
    """Yield the images of `dataset` in order, decoding files one batch at a time."""
    image_count = count_images(dataset)
    batch_size = choose_batch_size(preprocessing.size)
    if isinstance(dataset, ImageArray):
        batch_size = min(batch_size, _MAX_IN_MEMORY_BATCH_SIZE)
    for start in range(0, image_count, batch_size):
        progress.update(description, start / image_count)
        batch = slice_dataset(dataset, start, start + batch_size)
        if isinstance(batch, ImageFiles):
            batch = load_image_array(batch.paths, batch.targets, preprocessing)
        yield batch
