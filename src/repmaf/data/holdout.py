"""A per-class held-out set that later commands can recover from one integer per class.

Each image's rank is a hash of its bytes, and the images with the lowest ranks in each class are
held out. The set is therefore stable when images are renamed, moved or added, and identical files
are never in both the training set and the held-out set.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from repmaf.data.directories import ImageFiles
from repmaf.errors import InputError
from repmaf.progress import SILENT, Progress
from repmaf.utils.files import translate_os_errors

HeldOutLimits = tuple[int, ...]  # For each class, the highest rank that is held out, or -1.
Int64Array = NDArray[np.int64]

_HASH_SALT = b"repmaf"
_TARGET_HELD_OUT_COUNT = 2500
_MIN_HELD_OUT_FRACTION = 0.02
_MAX_HELD_OUT_FRACTION = 0.1


def compute_rank(content: bytes) -> int:
    """Return a 48-bit hash of `content`, which a JSON number represents exactly."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=6, salt=_HASH_SALT).digest(), "big")


def compute_ranks(paths: Sequence[Path], progress: Progress = SILENT) -> Int64Array:
    """Return the rank of each file in `paths`."""
    ranks = np.empty(len(paths), np.int64)
    for index, path in enumerate(paths):
        progress.update("Listing images", index / len(paths))
        with translate_os_errors("read", path):
            ranks[index] = compute_rank(path.read_bytes())
    return ranks


def choose_held_out(ranks: Int64Array, targets: Int64Array) -> HeldOutLimits:
    """Return the highest held-out rank of each class, or -1 if it has one distinct image."""
    fraction = _TARGET_HELD_OUT_COUNT / len(ranks)
    fraction = min(max(fraction, _MIN_HELD_OUT_FRACTION), _MAX_HELD_OUT_FRACTION)
    ranks_by_class = np.split(ranks[np.argsort(targets)], np.cumsum(np.bincount(targets))[:-1])
    limits = tuple(_choose_rank_limit(class_ranks, fraction) for class_ranks in ranks_by_class)
    if max(limits) < 0:
        raise InputError("Each class has one image, so none can be held out. Add more images.")
    return limits


def _choose_rank_limit(class_ranks: Int64Array, fraction: float) -> int:
    unique_ranks = np.unique(class_ranks)
    if len(unique_ranks) <= 1:
        return -1
    held_out_count = max(1, round(len(unique_ranks) * fraction))
    return int(unique_ranks[held_out_count - 1])


def compute_held_out_mask(
    ranks: Int64Array, targets: Int64Array, held_out: HeldOutLimits
) -> NDArray[np.bool_]:
    """Return whether each of `ranks` is at most the `held_out` limit of its class."""
    return ranks <= np.array(held_out)[targets]


def split_held_out(
    files: ImageFiles, held_out: HeldOutLimits
) -> tuple[ImageFiles, ImageFiles] | None:
    """Return the held-out and training subsets of `files`.

    Return None if `files` is unlabeled, or if `held_out` is empty or is from another dataset.
    """
    if not held_out or files.targets is None:
        return None
    ranks = compute_ranks(files.paths)
    # Each limit is the rank of an image in the dataset that it was computed from.
    if not np.isin(held_out, ranks).any():
        return None
    is_held_out = compute_held_out_mask(ranks, files.targets, held_out)
    return (
        files.select_subset(np.flatnonzero(is_held_out), "the part that training held out of "),
        files.select_subset(np.flatnonzero(~is_held_out), "the rest of "),
    )
