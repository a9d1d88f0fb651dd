"""Reading of the boxes in a COCO JSON file."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, FiniteFloat

from repmaf.data.annotations.boxes import (
    BoxAnnotation,
    has_class_names,
    match_class_names,
    read_annotation_text,
)
from repmaf.data.pairing import GroundTruthEntry, pair_images
from repmaf.errors import InputError
from repmaf.utils.records import Record
from repmaf.utils.text import format_truncated_list


def _validate_box(value: Any) -> Any:
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError("a box must be the four numbers [left, top, width, height]")
    return value


_Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" and 7.0 are the ID 7.
_Extent = Annotated[FiniteFloat, Field(ge=0)]


class _CocoRecord(Record):
    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class _Image(_CocoRecord):
    id: _Id
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(_CocoRecord):
    image_id: _Id
    category_id: _Id
    bbox: Annotated[
        tuple[FiniteFloat, FiniteFloat, _Extent, _Extent], BeforeValidator(_validate_box)
    ]
    iscrowd: bool | None = None


class _Category(_CocoRecord):
    id: _Id
    name: str = ""
    supercategory: str | None = None


class _CocoFile(_CocoRecord):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_coco(
    path: Path, images: Sequence[Path], labels: Sequence[str]
) -> dict[Path, BoxAnnotation]:
    """Return the boxes of each of `images` that the COCO file at `path` lists.

    Categories map to `labels` by name or, if the model has no class names, by sorted ID.

    Raises:
        InputError: If the file is malformed, or its categories don't match `labels`.
    """
    contents = _parse_file(path)
    class_indices = _map_categories(path, contents, labels)
    rows: dict[int | str, list[list[float]]] = {image.id: [] for image in contents.images}
    for index, annotation in enumerate(contents.annotations):
        for field, known_ids in (("image_id", rows), ("category_id", class_indices)):
            if getattr(annotation, field) not in known_ids:
                raise InputError(
                    f"Invalid COCO file {path}: annotations.{index}.{field} is "
                    f"{getattr(annotation, field)!r}, which the file doesn't define."
                )
        left, top, width, height = annotation.bbox
        is_crowd = bool(annotation.iscrowd)
        class_index = class_indices[annotation.category_id]
        rows[annotation.image_id].append(
            [left, top, left + width, top + height, is_crowd, class_index]
        )
    if contents.annotations and max(max(x.bbox) for x in contents.annotations) <= 1:
        raise InputError(f"Every bbox in {path} is within 0 to 1, but COCO boxes are in pixels.")

    entries = [GroundTruthEntry(path.parent, _parse_name(x.file_name)) for x in contents.images]
    annotations = {}
    for image_path, index in pair_images(images, entries).items():
        image = contents.images[index]
        size = (image.height, image.width) if image.height and image.width else None
        origin = f"In {path}, {image.file_name}"
        annotations[image_path] = BoxAnnotation(origin, rows[image.id], size=size)
    return annotations


def _parse_file(path: Path) -> _CocoFile:
    try:
        fields = json.loads(read_annotation_text(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: invalid JSON ({error.msg}). "
            "--annotations takes a COCO JSON file, or a directory of YOLO text files."
        ) from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path} is invalid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise InputError(
            f"{path} is not a COCO file: an object with images, annotations and categories."
        )
    contents = _CocoFile.parse(fields, f"COCO file {path}")
    for name, records in (("images", contents.images), ("categories", contents.categories)):
        counts = Counter(record.id for record in records)
        if repeated := [record_id for record_id, count in counts.items() if count > 1]:
            raise InputError(f"Invalid COCO file {path}: two {name} have the id {repeated[0]!r}.")
    return contents


def _parse_name(file_name: str) -> PurePath:
    """Return `file_name`, with either kind of separator, as a relative path."""
    path = PureWindowsPath(file_name.strip())
    return PurePath(*(part for part in path.parts if part not in (path.anchor, "..")))


def _map_categories(path: Path, contents: _CocoFile, labels: Sequence[str]) -> dict[int | str, int]:
    """Return the class index of each category ID that annotations may use."""
    used_ids = {annotation.category_id for annotation in contents.annotations}
    categories = sorted(contents.categories, key=lambda x: (isinstance(x.id, str), x.id))
    if has_class_names(labels):
        categories = [category for category in categories if category.id in used_ids]
        indices = match_class_names([category.name for category in categories], labels)
        pairs = list(zip(categories, indices, strict=True))
        if unmatched := [category.name for category, index in pairs if index is None]:
            raise InputError(
                f"The categories {format_truncated_list(map(repr, unmatched))} in {path} don't "
                f"each match one of the model's labels ({format_truncated_list(labels)}). "
                "Rename them, or export with --labels FILE."
            )
        return {category.id: index for category, index in pairs if index is not None}

    if len(categories) != len(labels):
        # Roboflow adds an unused category, which is the supercategory of the others.
        parents = {category.supercategory for category in categories[1:]}
        if categories and categories[0].id not in used_ids and categories[0].name in parents:
            del categories[0]
    if labels and len(categories) != len(labels):
        raise InputError(
            f"{path} has {len(categories)} categories, but the model has {len(labels)} unnamed "
            "classes, so they can't be matched by sorted id. Export with --labels FILE to match "
            "them by name."
        )
    return {category.id: index for index, category in enumerate(categories)}
