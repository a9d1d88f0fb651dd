"""Detection of whether a data directory contains splits or classes."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from repmaf.data import cifar
from repmaf.data.labels import find_matching_labels
from repmaf.data.scanning import SkippedPaths, SkipReason, list_images, scan_directory
from repmaf.errors import InputError
from repmaf.utils.text import format_truncated_list

_CANONICAL_NAMES = ("train", "val", "valid", "validation", "test")
_SPLIT_WORDS = {
    "train": "training|train|trn",
    "val": "validation|validating|validate|valid|val|development|dev",
    "eval": "evaluation|eval",  # The test split if a validation split also exists.
    "test": "testing|test|holdout",
}
_GENERIC_WORD = r"(?:data|set|images?|imgs?|photos?|files|split|seg|dir|folder)"
_GENERIC_AFFIX = re.compile(rf"(?:{_GENERIC_WORD}|[\W\d_])*")
_AUXILIARY_NAME = re.compile(
    r"(?<![a-z])(un(labell?ed|sorted|sup)|pred(ict(ion)?)?|infer(ence)?|annotation|label|mask|meta"
    r"|sample|example|extra|raw|doc|log|output|result|plot|run|model|checkpoint)s?(?![a-z])",
    re.IGNORECASE,
)
_MIN_OTHER_CLASSES = 3  # With this many unrelated sibling directories, `train` is a class.


def find_splits(
    root: Path,
    allow_unlabeled: bool = False,
    labels: Sequence[str] = (),
    skipped: SkippedPaths | None = None,
) -> dict[str, Path]:
    """Return the `train`, `val` and `test` directories that exist, or `root` as `train`.

    With `allow_unlabeled`, a split may contain its images directly. The model's `labels` determine
    whether a directory such as `train` is a split or a class.
    """
    if cifar.detect_class_count(root):
        raise InputError(
            f"Only train and table read torchvision's CIFAR ({root}). Pass a directory of images."
        )
    skipped = skipped or SkippedPaths()
    entries = scan_directory(root, skipped)
    split_names = _match_split_names([*entries.directories, *entries.dangling_links])
    require_link_targets([link for link in entries.dangling_links if link in split_names])
    runs = [path for path in split_names if _has_only_run_directories(path)]
    split_names = {path: name for path, name in split_names.items() if path not in runs}
    other_directories = [path for path in entries.directories if path not in split_names]
    labeled_splits = [path for path in split_names if _list_class_directories(path)]

    if not labeled_splits:
        if not split_names or any(map(_has_images, other_directories)):
            return {"train": root}  # "train" may be the name of a class.
        if not allow_unlabeled:
            if len(split_names) == 1 or _are_class_names(list(split_names), labels):
                return {"train": root}
            raise InputError(
                f"{root} has splits with no class directories: "
                f"{format_truncated_list(split_names)}. "
                f"Put the images in {next(iter(split_names)) / '<class>'}."
            )
    elif len(labeled_splits) == 1 and _is_class_directory(
        labeled_splits[0], other_directories, labels
    ):
        return {"train": root}

    if not allow_unlabeled:
        skipped.add_paths(
            SkipReason.UNLABELED_SPLIT, *(x for x in split_names if x not in labeled_splits)
        )
        split_names = {path: split_names[path] for path in labeled_splits}
    splits = _choose_splits(split_names)
    skipped.add_paths(SkipReason.NO_CLASS, *entries.images)
    skipped.add_paths(SkipReason.NOT_SPLIT, *other_directories)
    skipped.add_paths(SkipReason.NOT_SPLIT, *(x for x in split_names if x not in splits.values()))
    return {name: _unwrap_nested_split(path, skipped) for name, path in splits.items()}


def has_class_directories(root: Path, labels: Sequence[str]) -> bool:
    """Return whether `root`, or a split in it, has a directory that may be a class of `labels`."""
    directories = _list_class_directories(root)
    split_names = _match_split_names(directories)
    return any(
        path not in split_names or _list_class_directories(path) or _are_class_names([path], labels)
        for path in directories
    )


@lru_cache(maxsize=1024)
def get_split_name(directory_name: str) -> str | None:
    """Return "train", "val", "eval" or "test" for a name such as `val2017`, or else None."""
    # The second directory prevents a name such as `bullet_train` from matching as the only one.
    return _match_split_names([Path(directory_name), Path("_")]).get(Path(directory_name))


def describe_ambiguous_class_names(
    root: Path, splits: dict[str, Path], class_names: Sequence[str]
) -> tuple[str, ...]:
    """Return a note if the classes of `root` may be splits whose names are not recognized."""
    if splits != {"train": root} or len(class_names) > len(_SPLIT_WORDS):
        return ()
    first_listing, *other_listings = (
        [path.name for path in scan_directory(root / name).directories] for name in class_names
    )
    if len(first_listing) < 2 or any(listing != first_listing for listing in other_listings):
        return ()
    return (
        f"Reading {format_truncated_list(class_names)} as classes, although each has the "
        f"subdirectories {format_truncated_list(first_listing)}. For splits, use "
        f"{root / 'train' / '<class>'}, with val and test.",
    )


def require_link_targets(dangling_links: Sequence[Path]) -> None:
    """Raise InputError if one of `dangling_links` has no file extension.

    Such a link may be a class directory or a split directory.
    """
    for link in dangling_links:
        if not re.fullmatch(r"\.[a-z][a-z0-9]{0,4}", link.suffix):
            raise InputError(
                f"{link} links to {link.readlink()}, which is missing. Repair or remove the link."
            )


def _match_split_names(directories: Sequence[Path]) -> dict[Path, str]:
    """Map each of `directories` that is named like a split to the name of that split.

    A name with a non-generic affix, such as `x_train`, matches only if another split has the same
    affix or it is the only data directory, since `bullet_train` may be a class.
    """
    matches: dict[Path, tuple[str, str]] = {}
    for directory in directories:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", directory.name).lower()
        for name, pattern in _SPLIT_WORDS.items():
            bounded = rf"(?<![a-z]){_GENERIC_WORD}*(?:{pattern}){_GENERIC_WORD}*(?![a-z])"
            affix, match_count = re.subn(bounded, "", words, count=1)
            if match_count:
                matches.setdefault(directory, (name, re.sub(r"[\W\d_]", "", affix)))
    data_directories = [path for path in directories if not _AUXILIARY_NAME.search(path.name)]
    return {
        directory: name
        for directory, (name, affix) in matches.items()
        if _GENERIC_AFFIX.fullmatch(affix)
        or data_directories == [directory]
        or any(other != name and other_affix == affix for other, other_affix in matches.values())
    }


def _is_class_directory(
    directory: Path, other_directories: Sequence[Path], labels: Sequence[str]
) -> bool:
    """Return whether `directory`, the only one with a split's name and layout, is a class."""
    children = _list_class_directories(directory)
    if _are_class_names(children, labels):
        return False
    other_directories = [path for path in other_directories if _has_images(path)]
    if other_directories and _are_class_names([directory, *other_directories], labels):
        return True
    other_directories = [
        path for path in other_directories if not _AUXILIARY_NAME.search(path.name)
    ]
    if not other_directories:
        return False
    has_shared_child = any(
        (other / child.name).is_dir() for other in other_directories for child in children
    )
    if len(other_directories) >= _MIN_OTHER_CLASSES and not has_shared_child:
        return True
    other_names = format_truncated_list(path.name for path in other_directories)
    raise InputError(
        f"{directory} may be a split, or a class like {other_names}. If it is a split, pass it "
        "as --data, or name the other directories train, val or test. If it is a class, move all "
        f"the classes into a new {directory.parent / 'training'}."
    )


def _choose_splits(split_names: dict[Path, str]) -> dict[str, Path]:
    """Return one directory for each split, preferring `test` to `test_2`."""
    names = set(split_names.values())
    eval_name = "test" if "val" in names else "val"
    candidates: dict[str, list[Path]] = {}
    for path, name in split_names.items():
        candidates.setdefault(eval_name if name == "eval" else name, []).append(path)
    splits = {}
    for name, paths in candidates.items():
        first, *rest = [path for path in paths if path.name.lower() in _CANONICAL_NAMES] or paths
        if rest:
            raise InputError(
                f"{first.parent} has both {first.name} and {rest[0].name} for its {name} split. "
                "Keep one."
            )
        splits[name] = first
    return splits


def _unwrap_nested_split(directory: Path, skipped: SkippedPaths) -> Path:
    """Return `directory`, or its only subdirectory if that has the same name.

    Extracting an archive may produce such nesting, as in `seg_train/seg_train`.
    """
    entries = scan_directory(directory, skipped)
    nested_directory = directory / directory.name
    if entries.directories == [nested_directory] and not entries.images:
        return nested_directory
    return directory


def _are_class_names(directories: Sequence[Path], labels: Sequence[str]) -> bool:
    return all(find_matching_labels([directory.name for directory in directories], labels))


def _list_class_directories(directory: Path) -> list[Path]:
    return [
        path
        for path in scan_directory(directory).directories
        if not _has_only_run_directories(path)
    ]


def _has_only_run_directories(directory: Path) -> bool:
    entries = scan_directory(directory)
    if entries.images:
        return False
    if entries.run_directories:
        return not _has_images(directory)
    if not entries.directories or any(path.is_symlink() for path in entries.directories):
        return False
    return all(map(_has_only_run_directories, entries.directories))


def _has_images(directory: Path) -> bool:
    if not os.access(directory, os.R_OK | os.X_OK):
        return False
    return bool(list_images([directory], SkippedPaths())[directory].images)
