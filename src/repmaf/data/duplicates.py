"""Detection of evaluation images that are duplicates of training images.

A copy has the same decoded pixels, or is a JPEG re-encoding. For the latter, the training image
with the nearest thumbnail is encoded with the JPEG's own quantization tables, which must reproduce
the JPEG. Images that are only similar, such as a fixed camera's frames, are not duplicates.
"""

import hashlib
import io
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageStat, JpegImagePlugin

from repmaf.data.decoding import get_exif_transpose, open_image
from repmaf.data.directories import ImageFiles
from repmaf.data.images import map_files
from repmaf.errors import InputError
from repmaf.progress import Progress
from repmaf.utils.files import translate_os_errors
from repmaf.utils.text import format_count, format_truncated_list

_MAX_DECODED_SOURCES = 10_000
_HEAD_BYTES = 2048
_THUMBNAIL_SIDE = 8
_MAX_THUMBNAIL_ERROR = 8  # Root mean square, in gray levels.
_MAX_BRIGHTNESS_ERROR = 4
_MAX_RESIDUAL_FRACTION = 0.5  # Not 0, since encoders round differently.
_QUERY_BATCH_SIZE = 128
_INVERSE_ROTATIONS = {
    Image.Transpose.ROTATE_90: Image.Transpose.ROTATE_270,
    Image.Transpose.ROTATE_270: Image.Transpose.ROTATE_90,
}


class Signature(NamedTuple):
    """The fingerprint of a decoded image, for exact and nearest-neighbor matching."""

    size: tuple[int, int]
    checksum: int
    thumbnail: bytes


def compute_signature(image: Image.Image) -> Signature:
    """Return the size, CRC-32 checksum and grayscale thumbnail of `image`."""
    thumbnail = image.convert("L").resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BOX)
    return Signature(image.size, zlib.crc32(image.tobytes()), thumbnail.tobytes())


def read_signatures(paths: Sequence[Path], progress: Progress) -> dict[Path, Signature]:
    """Return the signature of each readable file in `paths`. `load_images` reports the others."""
    signatures = map_files(_read_signature, paths, progress, "Looking for duplicates")
    return {path: value for path, value in zip(paths, signatures, strict=True) if value}


def select_candidate_sources(training_paths: Sequence[Path], paths: Sequence[Path]) -> list[Path]:
    """Return the subset of `training_paths` to compare `paths` with.

    A small set is returned in full. From a large set, only the files that share their first bytes
    or a unique stem with one of `paths` are returned.
    """
    if len(training_paths) <= _MAX_DECODED_SOURCES:
        return list(training_paths)
    stem_counts = Counter(path.stem for path in training_paths)
    stems = {path.stem for path in paths if stem_counts[path.stem] == 1}
    head_hashes = set(map(hash_file_head, paths))
    return [x for x in training_paths if x.stem in stems or hash_file_head(x) in head_hashes]


def hash_file_head(path: Path) -> tuple[int, bytes]:
    """Return the size of the file at `path`, and a hash of its first `_HEAD_BYTES` bytes."""
    with translate_os_errors("read", path), path.open("rb") as file:
        return path.stat().st_size, hashlib.sha256(file.read(_HEAD_BYTES)).digest()


def remove_duplicates(
    files: ImageFiles, training_paths: Sequence[Path], signatures: Mapping[Path, Signature]
) -> ImageFiles:
    """Return `files` without the duplicates of `training_paths`, with a note that counts them."""
    is_duplicate = _find_duplicates(files.paths, training_paths, signatures)
    duplicates = files.select_subset(np.flatnonzero(is_duplicate)).paths
    if not duplicates:
        return files
    count = format_count(len(duplicates), "copy of a training image", "copies of training images")
    return replace(
        files.select_subset(np.flatnonzero(~is_duplicate)),
        origin=f"{files.origin} (excluding {count})",
        notes=(f"Excluded {count} from {files.origin}: {format_truncated_list(duplicates)}.",),
    )


def _find_duplicates(
    paths: Sequence[Path], training_paths: Sequence[Path], signatures: Mapping[Path, Signature]
) -> NDArray[np.bool_]:
    sources = {signatures[path]: path for path in training_paths if path in signatures}
    queries = {signatures[path]: path for path in paths if path in signatures}
    duplicates = queries.keys() & sources.keys()
    source_groups = _group_by_size(list(sources))
    for size, group in _group_by_size([x for x in queries if x not in duplicates]).items():
        for query, source in _find_nearest_thumbnails(group, source_groups.get(size, [])):
            pair = queries[query], sources[source]
            if _is_reencoding(*pair) or _is_reencoding(*reversed(pair)):
                duplicates.add(query)
    return np.array([signatures.get(path) in duplicates for path in paths], np.bool_)


def _read_signature(path: Path) -> Signature | None:
    with suppress(InputError, OSError, MemoryError):
        status = path.stat()
        return _decode_signature(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    return None


@lru_cache(maxsize=2**17)  # `report` opens the same directory for each INT8 candidate.
def _decode_signature(path: Path, file_version: tuple[int, ...]) -> Signature:
    return compute_signature(open_image(path))


def _group_by_size(signatures: Sequence[Signature]) -> dict[tuple[int, int], list[Signature]]:
    """Group `signatures` by image size, and sort each group by brightness."""
    groups: dict[tuple[int, int], list[Signature]] = {}
    for signature in sorted(signatures, key=lambda signature: sum(signature.thumbnail)):
        groups.setdefault(signature.size, []).append(signature)
    return groups


def _find_nearest_thumbnails(
    queries: Sequence[Signature], sources: Sequence[Signature]
) -> Iterator[tuple[Signature, Signature]]:
    """Yield each query with its nearest source, if their RMS difference is within the limit.

    `queries` and `sources` must be sorted by brightness.
    """
    query_matrix, source_matrix = _stack_thumbnails(queries), _stack_thumbnails(sources)
    source_means = source_matrix.mean(axis=1)
    source_norms = np.square(source_matrix).sum(axis=1)
    for start in range(0, len(queries), _QUERY_BATCH_SIZE):
        batch = query_matrix[start : start + _QUERY_BATCH_SIZE]
        limits = batch[0].mean() - _MAX_BRIGHTNESS_ERROR, batch[-1].mean() + _MAX_BRIGHTNESS_ERROR
        low, high = np.searchsorted(source_means, limits)
        if low == high:
            continue
        # The squared distance minus the query's norm. The integers are exact in float32.
        distances = source_norms[low:high] - 2 * batch @ source_matrix[low:high].T
        nearest = low + distances.argmin(axis=1)
        errors = np.sqrt(np.square(batch - source_matrix[nearest]).mean(axis=1))
        for index in np.flatnonzero(errors <= _MAX_THUMBNAIL_ERROR).tolist():
            yield queries[start + index], sources[nearest[index]]


def _stack_thumbnails(signatures: Sequence[Signature]) -> NDArray[np.float32]:
    values = np.frombuffer(b"".join(signature.thumbnail for signature in signatures), np.uint8)
    return values.reshape(-1, _THUMBNAIL_SIDE**2).astype(np.float32)


def _is_reencoding(path: Path, source_path: Path) -> bool:
    """Return whether `path` is a JPEG file that was encoded from the pixels of `source_path`."""
    with Image.open(path) as image_file:
        if not isinstance(image_file, JpegImagePlugin.JpegImageFile):
            return False
        tables = image_file.quantization
        subsampling = JpegImagePlugin.get_sampling(image_file)
        transpose = get_exif_transpose(image_file)
    actual, source = open_image(path), open_image(source_path)
    if transpose is not None:  # JPEG's blocks follow the stored orientation.
        inverse = _INVERSE_ROTATIONS.get(transpose, transpose)
        actual, source = actual.transpose(inverse), source.transpose(inverse)
    buffer = io.BytesIO()
    try:
        source.save(buffer, "JPEG", qtables=tables, subsampling=subsampling)
    except (OSError, ValueError):  # Pillow decodes some tables that it can't encode with.
        return False
    residual = _measure_difference(Image.open(buffer), actual)
    return bool((residual <= _MAX_RESIDUAL_FRACTION * _measure_difference(source, actual)).all())


def _measure_difference(first: Image.Image, second: Image.Image) -> NDArray[np.float64]:
    """Return the RMS and peak differences between `first` and `second`.

    The peak difference detects a small local change.
    """
    statistics = ImageStat.Stat(ImageChops.difference(first, second))
    return np.array([max(statistics.rms), max(high for _, high in statistics.extrema)], np.float64)
