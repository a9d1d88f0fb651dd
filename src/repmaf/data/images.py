"""Loading of image files into pixel arrays, shared by every command."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repmaf.data.decoding import get_full_size, open_image
from repmaf.data.geometry import SourceImage
from repmaf.data.preprocessing import Pixels, Preprocessing
from repmaf.errors import InputError
from repmaf.progress import SILENT, Progress
from repmaf.types import Size
from repmaf.utils.resources import count_available_cores, get_available_memory
from repmaf.utils.text import format_truncated_list

T = TypeVar("T")

_FILES_PER_CHUNK = 64
_SMALL_FILE_BYTES = 8192  # For smaller files, threads only contend for the interpreter lock.
_MAX_THREADS = 8
_MEMORY_PER_THREAD = 2**30  # A large photograph and its converted copies.


@dataclass(frozen=True)
class ImageArray:
    """Decoded images with their targets, as in `ImageFiles`."""

    pixels: Pixels
    targets: NDArray[Any] | None  # None for unlabeled images.
    sources: NDArray[np.object_] | None = None  # A `SourceImage` for each, if they are from files.

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, indices: slice | list[int]) -> "ImageArray":
        targets, sources = (None if x is None else x[indices] for x in (self.targets, self.sources))
        return ImageArray(self.pixels[indices], targets, sources)


def load_image_array(
    paths: Sequence[Path],
    targets: NDArray[Any] | None,
    preprocessing: Preprocessing,
    progress: Progress = SILENT,
) -> ImageArray:
    """Return the images at `paths`, resized by `preprocessing`, with `targets` and sources."""
    pixels = allocate_pixels(len(paths), preprocessing)
    sources = np.empty(len(paths), np.object_)
    results = transform_images(partial(resize_with_sizes, preprocessing), paths, progress)
    for index, (image, size, decoded_size) in enumerate(results):
        pixels[index] = image
        sources[index] = SourceImage(paths[index], size, decoded_size, preprocessing)
    return ImageArray(pixels, targets, sources)


def resize_with_sizes(
    preprocessing: Preprocessing, image: Image.Image
) -> tuple[Pixels, Size, Size]:
    """Return the resized `image`, and the `size` and `decoded_size` of its `SourceImage`."""
    return preprocessing.resize_image(image), get_full_size(image), (image.height, image.width)


def load_images(
    paths: Sequence[Path], preprocessing: Preprocessing, progress: Progress = SILENT
) -> Pixels:
    """Return the images at `paths`, resized by `preprocessing`, as a uint8 NHWC array."""
    return load_image_array(paths, None, preprocessing, progress).pixels


def allocate_pixels(image_count: int, preprocessing: Preprocessing) -> Pixels:
    """Return an uninitialized array for `image_count` images, or raise InputError."""
    height, width = preprocessing.size
    try:
        return np.empty((image_count, height, width, 3), np.uint8)
    except MemoryError:
        raise InputError(
            f"Not enough memory for {image_count:,} images at {height}x{width}. "
            "Use fewer images or a smaller --input-size."
        ) from None


def transform_images(
    transform: Callable[[Image.Image], T], paths: Sequence[Path], progress: Progress = SILENT
) -> Iterator[T]:
    """Yield the result of `transform` for each readable image in `paths`.

    After the last result, raise one InputError that lists the unreadable files, if there are any.
    """
    errors: dict[Path, InputError] = {}
    results = map_files(partial(try_transform_image, transform), paths, progress, "Reading images")
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, InputError):
            errors[path] = result
        else:
            yield result
    if errors:
        first_path, *other_paths = errors
        message = str(errors[first_path])
        if other_paths:
            message += f" Other unreadable files: {format_truncated_list(other_paths, 20)}."
        raise InputError(message)


def try_transform_image(transform: Callable[[Image.Image], T], path: Path) -> T | InputError:
    """Return the result of `transform` for the image at `path`, or an InputError if that fails."""
    try:
        return transform(open_image(path))
    except InputError as error:
        return InputError(*error.args)  # Without its traceback, which references the image.
    except MemoryError:
        return InputError(f"Not enough memory to resize {path}. Downscale it.")


def map_files(
    function: Callable[[Path], T], paths: Sequence[Path], progress: Progress, description: str
) -> Iterator[T]:
    """Yield the result of `function` for each of `paths` in order. Large files use threads."""
    with ThreadPoolExecutor(_count_decoding_threads()) as pool:
        for start in range(0, len(paths), _FILES_PER_CHUNK):
            progress.update(description, start / len(paths))
            chunk = paths[start : start + _FILES_PER_CHUNK]
            results: Iterator[T] = map(function, chunk)
            # A missing file is reported by `function`. A memory limit may prevent new threads.
            with suppress(OSError, RuntimeError):
                if len(chunk) > 1 and chunk[0].stat().st_size > _SMALL_FILE_BYTES:
                    results = pool.map(function, chunk)
            yield from results


@cache
def _count_decoding_threads() -> int:
    max_count_for_memory = max(1, get_available_memory() // _MEMORY_PER_THREAD)
    return min(_MAX_THREADS, count_available_cores(logical=True), max_count_for_memory)
