"""Reading of YOLO label files: one text file for each image, with one object on each line."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from repmaf.data.annotations.boxes import (
    BoxAnnotation,
    has_class_names,
    match_class_names,
    read_annotation_text,
)
from repmaf.data.pairing import GroundTruthEntry, iterate_files, pair_images
from repmaf.errors import InputError
from repmaf.utils.text import format_truncated_list

_CLASS_LIST_NAME = "classes.txt"
_MAX_OVERHANG = 0.1  # Labeling tools let a box extend slightly past the image.
_MIN_POLYGON_VALUES = 6

_ClassList = Sequence[tuple[str, int | None]]  # For each class ID, its name and the model's index.


def read_yolo(
    directory: Path, images: Sequence[Path], labels: Sequence[str]
) -> dict[Path, BoxAnnotation]:
    """Return the boxes of each of `images` that has a label file under `directory`.

    A class ID is an index into `labels`, unless a `classes.txt` names the IDs.

    Raises:
        InputError: If a line is malformed, or its class is not one of `labels`.
    """

    @cache
    def find_class_list(parent: Path) -> _ClassList | None:
        for candidate in (parent, directory, directory.absolute().parent):
            if has_class_names(labels) and (path := candidate / _CLASS_LIST_NAME).is_file():
                names = [x for x in map(str.strip, read_annotation_text(path).splitlines()) if x]
                if not names:
                    raise InputError(f"{path} is empty. List one class on each line, or remove it.")
                return list(zip(names, match_class_names(names, labels), strict=True))
        return None

    paths = iterate_files(directory, {".txt"}, "--annotations")
    names = [x.relative_to(directory) for x in paths if x.name.lower() != _CLASS_LIST_NAME]
    entries = [GroundTruthEntry(directory, name) for name in names]
    annotations = {}
    for image, index in pair_images(images, entries).items():
        path = directory / names[index]
        rows = _read_rows(path, labels, find_class_list(path.parent))
        annotations[image] = BoxAnnotation(str(path), rows, is_normalized=True)
    return annotations


def _read_rows(
    path: Path, labels: Sequence[str], class_list: _ClassList | None
) -> list[list[float]]:
    rows = []
    for line_number, line in enumerate(read_annotation_text(path).splitlines(), 1):
        if fields := line.partition("#")[0].split():
            try:
                class_id, *values = map(_parse_number, fields)
                rows.append([*_parse_box(values), 0, _map_class(class_id, labels, class_list)])
            except ValueError as error:
                raise InputError(f"{path}, line {line_number}: {error}.") from None
    return rows


def _parse_number(field: str) -> float:
    try:
        value = float(field.replace(",", "."))  # Some Windows tools write a decimal comma.
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or field.endswith(","):
        raise ValueError(
            f"{field[:40]!r} is not a number. A line is `class x_center y_center width height`, "
            "separated by spaces"
        )
    return value


def _parse_box(values: Sequence[float]) -> list[float]:
    """Return the normalized corners of a center and a size, or the bounds of a polygon."""
    if len(values) != 4 and (len(values) < _MIN_POLYGON_VALUES or len(values) % 2):
        raise ValueError(
            f"there are {len(values)} values after the class, but a box has 4 (x_center y_center "
            "width height, with no confidence) and a polygon has an x and a y for 3 or more points"
        )
    for value in values:
        if not -_MAX_OVERHANG <= value <= 1 + _MAX_OVERHANG:
            raise ValueError(
                f"the coordinate {value:g} is outside 0 to 1. Divide x and y by the image's size"
            )
    if len(values) > 4:
        return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    x, y, width, height = values
    if width < 0 or height < 0:
        raise ValueError(f"the box has a negative size ({width:g} by {height:g})")
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _map_class(class_id: float, labels: Sequence[str], class_list: _ClassList | None) -> int:
    if class_id < 0 or not class_id.is_integer():
        raise ValueError(f"the class {class_id:g} is not an index from 0")
    class_count = len(class_list or labels)
    if class_count and class_id >= class_count:
        owner = _CLASS_LIST_NAME if class_list else "the model"
        raise ValueError(
            f"the class is {class_id:g}, but {owner} has classes 0 to {class_count - 1}"
        )
    if not class_list:
        return int(class_id)
    name, index = class_list[int(class_id)]
    if index is None:
        raise ValueError(
            f"the class {class_id:g} is {name!r} in {_CLASS_LIST_NAME}, which doesn't match one of "
            f"the model's labels ({format_truncated_list(labels)}). Rename it there"
        )
    return index
