"""Splits Oxford-IIIT Pet, and writes its ground truth in the formats that `repmaf verify` reads.

segmentation/  labels.txt  images/SPLIT/NAME.jpg  masks/SPLIT/NAME.png
detection/     labels.txt  images/SPLIT/NAME.jpg  labels/SPLIT/NAME.txt  annotations/SPLIT.json
"""

import csv
import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from PIL import Image

MASK_LABELS = ("background", "pet")
HEAD_LABELS = ("cat", "dog")
IGNORE_INDEX = 255

# Image i of the sorted training images belongs to entry i % 20. Only training images have head
# boxes, so the detector's test set is a fifth of them.
_SEGMENTATION_SPLITS = ("val",) + ("train",) * 19
_DETECTION_SPLITS = ("val",) + ("test",) * 4 + ("train",) * 15


class HeadBox(NamedTuple):
    """A box in the pixels of its source image."""

    class_index: int
    left: float
    top: float
    width: float
    height: float


def write_segmentation_dataset(images: Path, masks: Path, output_directory: Path) -> None:
    """Copy `images` and `masks`, which both have the layout {train,test}/BREED/NAME."""
    _write_labels(output_directory, MASK_LABELS)
    for source_split, splits in (("train", _SEGMENTATION_SPLITS), ("test", ("test",))):
        for index, path in enumerate(sorted((images / source_split).glob("*/*.jpg"))):
            split = splits[index % len(splits)]
            _copy_file(path, output_directory / "images" / split)
            mask_path = masks / path.relative_to(images).with_suffix(".png")
            _copy_file(mask_path, output_directory / "masks" / split)


def write_detection_dataset(images: Path, heads: Path, output_directory: Path) -> None:
    """Copy the images that the CSV file `heads` lists, and write COCO JSON and YOLO text."""
    _write_labels(output_directory, HEAD_LABELS)
    boxes_by_split = defaultdict(dict)
    for index, (name, boxes) in enumerate(sorted(_read_head_boxes(heads).items())):
        boxes_by_split[_DETECTION_SPLITS[index % len(_DETECTION_SPLITS)]][images / name] = boxes
    for split, boxes_by_path in boxes_by_split.items():
        categories = [{"id": index + 1, "name": name} for index, name in enumerate(HEAD_LABELS)]
        coco = {"categories": categories, "images": [], "annotations": []}
        for path, boxes in boxes_by_path.items():
            _copy_file(path, output_directory / "images" / split)
            with Image.open(path) as image:
                size = image.size
            text = "".join(_format_yolo_line(box, *size) for box in boxes)
            _write_text(output_directory / "labels" / split / f"{path.stem}.txt", text)
            _add_coco_image(coco, path.name, size, boxes)
        _write_text(output_directory / "annotations" / f"{split}.json", json.dumps(coco))


def read_coco_boxes(path: Path) -> dict[str, list[HeadBox]]:
    """Return the boxes of each file name, from a file that `write_detection_dataset` wrote."""
    coco = json.loads(path.read_text(encoding="utf-8"))
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    boxes = defaultdict(list)
    for row in coco["annotations"]:
        boxes[names[row["image_id"]]].append(HeadBox(row["category_id"] - 1, *row["bbox"]))
    return boxes


def _read_head_boxes(path: Path) -> dict[str, list[HeadBox]]:
    boxes = defaultdict(list)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            left, top, right, bottom = (float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax"))
            class_index = HEAD_LABELS.index(row["label"])
            boxes[row["file"]].append(HeadBox(class_index, left, top, right - left, bottom - top))
    return boxes


def _format_yolo_line(box: HeadBox, image_width: int, image_height: int) -> str:
    x = (box.left + box.width / 2) / image_width
    y = (box.top + box.height / 2) / image_height
    width, height = box.width / image_width, box.height / image_height
    return f"{box.class_index} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"


def _add_coco_image(coco: dict, name: str, size: tuple[int, int], boxes: list[HeadBox]) -> None:
    image_id = len(coco["images"]) + 1
    coco["images"].append({"id": image_id, "file_name": name, "width": size[0], "height": size[1]})
    for box in boxes:
        annotation = {
            "id": len(coco["annotations"]) + 1,
            "image_id": image_id,
            "category_id": box.class_index + 1,
            "bbox": [round(value, 2) for value in box[1:]],
            "area": round(box.width * box.height, 2),
            "iscrowd": 0,
        }
        coco["annotations"].append(annotation)


def _write_labels(directory: Path, labels: tuple[str, ...]) -> None:
    _write_text(directory / "labels.txt", "".join(f"{label}\n" for label in labels))


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def _copy_file(path: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, directory / path.name)
