"""Pairing of images with their ground truth, by relative path or else by file stem."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from repmaf.data.labels import fold_case
from repmaf.data.layout import get_split_name
from repmaf.errors import InputError

# A dataset's images and ground truth are in parallel trees that differ in these names.
_TREE_NAMES = frozenset({"images", "labels", "masks", "annotations"})

_Key = tuple[str, ...]  # The stem, and then the directory names from the innermost outward.


@dataclass(frozen=True)
class GroundTruthEntry:
    """The name under which one image's ground truth is stored.

    Attributes:
        root: The directory to which `name` is relative.
        name: The path of a mask or a label file, or the image path that a COCO file states.
    """

    root: Path
    name: PurePath


def pair_images(images: Sequence[Path], entries: Sequence[GroundTruthEntry]) -> dict[Path, int]:
    """Return the index in `entries` for each of `images` that has ground truth.

    An entry matches the image whose path ends in its relative path. Only if no entry does is the
    stem sufficient. In both cases, the longest common run of directory names takes precedence.

    Raises:
        InputError: If an image matches several entries equally well, or the reverse.
    """
    indices_by_prefix: dict[_Key, list[int]] = defaultdict(list)
    for index, entry in enumerate(entries):
        key = _build_key(_make_absolute(entry.root / entry.name))
        for length in range(1, len(key) + 1):
            indices_by_prefix[key[:length]].append(index)

    path_matches: list[tuple[int, Path, int]] = []
    stem_matches: list[tuple[int, Path, int]] = []
    for image in images:
        key = _build_key(_make_absolute(image))
        length = next((x for x in range(len(key), 0, -1) if key[:x] in indices_by_prefix), 0)
        indices = indices_by_prefix[key[:length]] if length else []
        same_suffix = [x for x in indices if entries[x].name.suffix == image.suffix]
        for index in same_suffix or indices:
            entry_key = _build_key(entries[index].name)
            if len(entry_key) <= length:
                path_matches.append((length, image, index))
            elif _find_split(entry_key) in (None, _find_split(key)) or not _find_split(key):
                stem_matches.append((length, image, index))
    return _select_best_matches(path_matches or stem_matches, entries)


def iterate_files(directory: Path, suffixes: Collection[str], flag: str) -> Iterator[Path]:
    """Yield the visible files under `directory` that have one of `suffixes`, in sorted order.

    Raises:
        InputError: If `directory`, the value of `flag`, is not a directory.
    """
    if not directory.is_dir():
        raise InputError(f"{flag} {directory} is not a directory.")
    visited = set()
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        if (target := Path(parent).resolve()) in visited:
            directory_names.clear()
            continue
        visited.add(target)
        directory_names[:] = sorted(x for x in directory_names if not x.startswith((".", "@")))
        for name in sorted(file_names):
            if not name.startswith(".") and PurePath(name).suffix.lower() in suffixes:
                yield Path(parent, name)


def _select_best_matches(
    matches: Sequence[tuple[int, Path, int]], entries: Sequence[GroundTruthEntry]
) -> dict[Path, int]:
    """Pair each entry with its best image, from (common length, image, entry index) `matches`."""
    best_matches: dict[int, tuple[int, Path]] = {}
    pairs: dict[Path, int] = {}
    for length, image, index in sorted(matches, key=lambda match: -match[0]):
        best_length, best_image = best_matches.setdefault(index, (length, image))
        if length < best_length:
            continue
        name = entries[index].name
        if best_image != image:
            raise InputError(
                f"The ground truth for {name} matches both {best_image} and {image}. Give it the "
                "same directories as the images, or pass one directory of images as --data."
            )
        if pairs.setdefault(image, index) != index:
            raise InputError(
                f"{image} matches the ground truth for both {entries[pairs[image]].name} and "
                f"{name}. Keep one, or give them the same directories as the images."
            )
    return pairs


def _make_absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 - must not follow links


def _build_key(path: PurePath) -> _Key:
    directory_names = (fold_case(name) for name in reversed(path.parts[:-1]))
    return (fold_case(path.stem), *(x for x in directory_names if x not in _TREE_NAMES))


def _find_split(key: _Key) -> str | None:
    """Return the split that one of the two innermost directories of `key` is named after."""
    return next(filter(None, map(get_split_name, key[1:3])), None)
