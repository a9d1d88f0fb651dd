"""Reading of label files, and matching of labels to class directory names."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from repmaf.errors import InputError
from repmaf.utils.files import read_text
from repmaf.utils.text import format_truncated_list

MAX_LABELS_BYTES = 64 * 2**20


def make_index_labels(class_count: int) -> tuple[str, ...]:
    """Return the labels "0", "1", ... for a model with `class_count` unnamed classes."""
    return tuple(map(str, range(class_count)))


def read_labels(path: Path, class_count: int | None) -> tuple[str, ...]:
    """Return the labels in `path`, one per non-blank line. A `class_count` of None allows any."""
    text = read_text(path, MAX_LABELS_BYTES, "a list of labels")
    labels = tuple(_normalize_spaces(line).strip() for line in text.split("\n") if line.strip())
    if class_count not in (None, len(labels)):
        raise InputError(
            f"{path} has {len(labels)} labels but the model has {class_count} classes. "
            "Write one label per line, in UTF-8, with no header."
        )
    return labels


def require_same_order(labels: Sequence[str], checkpoint_labels: Sequence[str], path: Path) -> None:
    """Raise InputError if `labels`, read from `path`, reorders any of `checkpoint_labels`.

    Labels are compared at increasing levels of normalization. A label that matches none
    is a rename, which is allowed.
    """
    indices: dict[tuple[int, str], set[int]] = {}
    for index, label in enumerate(checkpoint_labels):
        for spelling in _list_spellings(label):
            indices.setdefault(spelling, set()).add(index)
    for index, label in enumerate(labels):
        expected = next((indices[x] for x in _list_spellings(label) if x in indices), {index})
        if index not in expected:
            raise InputError(
                f"{path} has the checkpoint's labels in another order, which would mislabel its "
                f"outputs: {label!r} is label {index + 1} there, but {min(expected) + 1} in the "
                f"checkpoint, whose order is: {format_truncated_list(checkpoint_labels)}."
            )


def require_unambiguous_order(names: Sequence[str], labels: Sequence[str], directory: Path) -> None:
    """Raise InputError if `labels` are indices whose text and numeric orders differ in `names`."""
    if tuple(labels) != make_index_labels(len(labels)):
        return
    reordered_labels = {
        text for text, number in zip(sorted(labels), labels, strict=True) if text != number
    }
    if reordered_labels.intersection(names):
        raise InputError(
            f"The model has no class names, so the directories in {directory} have two possible "
            "orders: 0, 1, 10, ... as torchvision's ImageFolder sorts them, or 0, 1, 2, ... "
            "Pass or export with --labels FILE, which lists them in the order of the outputs."
        )


def map_class_indices(
    directory_names: Sequence[str],
    labels: Sequence[str],
    remedy: str = "Rename them, or export with --labels FILE.",
) -> list[int]:
    """Return the index in `labels` of each of `directory_names`, or raise InputError."""
    matches = find_matching_labels(directory_names, labels)
    unmatched = [
        name for name, indices in zip(directory_names, matches, strict=True) if len(indices) != 1
    ]
    if unmatched:
        raise InputError(
            f"The directories {format_truncated_list(unmatched)} don't each match one of the "
            f"model's labels ({format_truncated_list(labels)}). {remedy}"
        )
    return [indices[0] for indices in matches]


def find_matching_labels(directory_names: Sequence[str], labels: Sequence[str]) -> list[list[int]]:
    """Return, for each of `directory_names`, the indices of the matching `labels`.

    A case-insensitive match is used only if there is no exact match.
    """
    exact_indices = _group_indices_by_name(labels)
    caseless_indices = _group_indices_by_name([fold_case(label) for label in labels])
    for index, label in enumerate(labels):
        # An ImageNet directory is named by either the WordNet ID or the class name.
        if imagenet_match := re.fullmatch(r"(n\d{8}) (.+)", label):
            for part in imagenet_match.groups():
                caseless_indices.setdefault(fold_case(part), []).append(index)
    return [
        exact_indices.get(name) or caseless_indices.get(fold_case(name), [])
        for name in directory_names
    ]


def _list_spellings(label: str) -> list[tuple[int, str]]:
    """Return (level, text) pairs of `label`, with more normalization at each higher level.

    Level 3 also removes a leading index or WordNet ID, and a plural suffix.
    """
    folded = unicodedata.normalize("NFKD", label).casefold()
    prefix_match = re.fullmatch(r"(n\d{8}|\d+)[\W_]+([^\W\d_].*)", folded)
    name = prefix_match[2] if prefix_match else folded
    spellings = [label, fold_case(label), _strip_separators(folded)]
    pairs = [*enumerate(spellings), (3, _strip_separators(name).removesuffix("s"))]
    if prefix_match and prefix_match[1].startswith("n"):
        pairs.append((3, prefix_match[1]))
    return [(level, text) for level, text in pairs if text]


def _strip_separators(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _group_indices_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        indices.setdefault(name, []).append(index)
    return indices


def _normalize_spaces(text: str) -> str:
    return text.replace("\N{NO-BREAK SPACE}", " ")  # Text from a web page may contain it.


def fold_case(name: str) -> str:
    """Return the form of `name` in which file names and labels are compared."""
    # macOS stores accents in file names as separate characters.
    return unicodedata.normalize("NFC", _normalize_spaces(name)).casefold()
