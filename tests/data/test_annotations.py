import copy
import json

import numpy as np
import pytest
from PIL import Image

from repmaf import InputError
from repmaf.data.annotations import boxes
from repmaf.data.ground_truth import find_annotated_images
from task_support import build_source

LABELS = ("cat", "dog")
INDEX_LABELS = ("0", "1")
EXPECTED = [[[10, 5, 30, 15, 0, 1], [0, 0, 20, 10, 0, 0]], []]
YOLO_TEXT = "1 0.5 0.5 0.5 0.5\n0 0.25 0.25 0.5 0.5\n"
COCO = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "width": 40, "height": 20},
        {"id": 2, "file_name": "b.jpg", "width": 40, "height": 20},
    ],
    "annotations": [
        {"image_id": 1, "category_id": 10, "bbox": [10, 5, 20, 10], "area": 200, "iscrowd": 0},
        {"image_id": 1, "category_id": 9, "bbox": [0, 0, 20, 10]},
    ],
    "categories": [
        {"id": 10, "name": "dog", "supercategory": "pets"},
        {"id": 9, "name": "cat", "supercategory": "pets"},
    ],
}


@pytest.fixture
def root(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    for name in ("a", "b"):
        Image.new("RGB", (40, 20)).save(tmp_path / f"images/{name}.jpg")
    return tmp_path


def read_boxes(path, labels):
    files = find_annotated_images(path.parent / "images", path, labels)
    return [np.round(x.load_target(build_source((20, 40))), 6).tolist() for x in files.targets]


def read_yolo(root, text, labels=LABELS, encoding="utf-8"):
    (root / "labels/a.txt").write_bytes(text.encode(encoding))
    return read_boxes(root / "labels", labels)


def read_coco(root, changes=(), labels=LABELS, encoding="utf-8"):
    """Read `COCO` with `changes`, which map a path such as "images.0.id" to its value."""
    fields = copy.deepcopy(COCO)
    for key, value in dict(changes).items():
        section, index, field = key.split(".")
        fields[section] += [{} for _ in range(int(index) + 1 - len(fields[section]))]
        fields[section][int(index)][field] = value
    (root / "coco.json").write_text(json.dumps(fields), encoding)
    return read_boxes(root / "coco.json", labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_encodings_give_same_boxes(encoding, root):
    assert read_yolo(root, YOLO_TEXT, encoding=encoding) == EXPECTED
    assert read_coco(root, encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        YOLO_TEXT.replace("\n", " \r\n\r\n"),
        YOLO_TEXT.replace("\n", "\r"),
        YOLO_TEXT.replace(" ", "\t").strip(),
        YOLO_TEXT.replace(".", ","),
        "# class x y w h\n1.0 5e-1 .5 0.5 0.5\n0.000000e+00 0.25 0.25 0.5 0.5",
        "1 0.25 0.25 0.75 0.3 0.5 0.75\n0 0 0 0.5 0 0.5 0.5 0 0.5",
    ],
)
def test_yolo_variants_give_same_boxes(text, root):
    assert read_yolo(root, text) == EXPECTED


@pytest.mark.parametrize("name", ["labels/classes.txt", "classes.txt"])
def test_yolo_class_list_maps_ids_by_name(name, root):
    (root / name).write_text("bird\r\nDog \r\ncat\r\n", "utf-8-sig")
    assert read_yolo(root, YOLO_TEXT.replace("\n0 ", "\n2 ")) == EXPECTED
    assert read_yolo(root, YOLO_TEXT, INDEX_LABELS) == EXPECTED
    with pytest.raises(InputError, match=r"line 2: the class 0 is 'bird' in classes\.txt"):
        read_yolo(root, YOLO_TEXT)
    (root / name).write_text("")
    with pytest.raises(InputError, match=r"classes\.txt is empty"):
        read_yolo(root, YOLO_TEXT)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.5 0.5", "the class is 2, but the model has classes 0 to 1"),
        ("-1 0.5 0.5 0.5 0.5", "the class -1 is not an index"),
        ("0.5 0.5 0.5 0.5 1", "the class 0.5 is not an index"),
        ("cat 0.5 0.5 0.5 0.5", "'cat' is not a number"),
        ("0,0.5,0.5,0.5,0.5", "'0,0.5,0.5,0.5,0.5' is not a number"),
        ("0 0.5 0.5 0.5 nan", "'nan' is not a number"),
        ("0 0.5 0.5 0.5", "there are 3 values"),
        ("0 0.5 0.5 0.5 0.5 0.9", "there are 5 values"),
        ("0 20 10 5 5", "the coordinate 20 is outside 0 to 1"),
        ("0 0.5 0.5 -0.05 0.5", "the box has a negative size"),
    ],
)
def test_malformed_yolo_line_is_named(line, message, root):
    with pytest.raises(InputError, match=rf"a\.txt, line 3: {message}"):
        read_yolo(root, YOLO_TEXT + line)


@pytest.mark.parametrize("labels", [LABELS, INDEX_LABELS, ()])
@pytest.mark.parametrize(
    "changes",
    [
        {"images.0.file_name": r"C:\Users\me\a.jpg", "images.1.file_name": r"C:\Users\me\b.jpg"},
        {"images.0.file_name": r"images\a.jpg", "images.1.file_name": "../images/b.jpg"},
        {"images.0.file_name": "/data/upload/A.JPG", "images.1.file_name": "/data/upload/b.png"},
        {"images.0.id": "1", "annotations.0.category_id": "10", "categories.1.id": "9"},
        {"images.1.id": "b-uuid", "annotations.0.image_id": 1.0, "annotations.1.iscrowd": None},
        {"images.0.width": "40", "images.1.width": 0, "annotations.0.bbox": ["10", 5, 20.0, 10]},
        {"categories.2.id": 0, "categories.2.name": "pets", "categories.2.supercategory": "none"},
    ],
)
def test_coco_variants_give_same_boxes(changes, labels, root):
    assert read_coco(root, changes, labels) == EXPECTED


def test_coco_categories_map_by_name_and_keep_crowd_flag(root):
    first, _ = read_coco(root, {"annotations.0.iscrowd": 1}, ("bird", "DOG", "fish", "cat"))
    assert [row[4:] for row in first] == [[1, 1], [0, 3]]


def test_image_that_coco_does_not_list_is_skipped(root):
    assert read_coco(root, {"images.1.file_name": "other.jpg"}) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"annotations.1.bbox": []}, "annotations.1.bbox: a box must be the four numbers"),
        ({"annotations.1.bbox": [1, 1, -2, 2]}, "annotations.1.bbox.2: .* greater than or equal"),
        ({"annotations.1.image_id": 7}, "annotations.1.image_id is 7"),
        ({"annotations.1.category_id": 7}, "annotations.1.category_id is 7"),
        ({"images.1.id": 1}, "two images have the id 1"),
        ({"images.0.width": 80}, "a.jpg is 80 wide and 20 high"),
        ({"images.0.width": 20, "images.0.height": 40}, "EXIF orientation"),
        ({"categories.0.name": "wolf"}, "'wolf' in .* don't each match"),
        ({"images.0.file_name": "x.jpg", "images.1.file_name": ""}, "has no file_name for any"),
        ({"images.0.file_name": "x.jpg"}, "has no boxes for the images"),
        ({f"annotations.{x}.bbox": [0, 0, 0.5, 1] for x in (0, 1)}, "COCO boxes are in pixels"),
    ],
)
def test_malformed_coco_file_is_named(changes, message, root):
    with pytest.raises(InputError, match=message) as raised:
        read_coco(root, changes)
    assert "coco.json" in str(raised.value)


def test_coco_rejects_other_category_count_without_class_names(root):
    with pytest.raises(InputError, match="2 categories, but the model has 3 unnamed classes"):
        read_coco(root, labels=("0", "1", "2"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"images": [}', "line 2, column 12: invalid JSON"),
        (b"[]", "is not a COCO file"),
        (b'{"images": []}', "annotations: Field required"),
        (b'{"caf\xe9": 1}', "is not UTF-8 or UTF-16"),
        (b" " * 100, "the limit for annotations"),
    ],
)
def test_unreadable_coco_file_is_named(content, message, root, monkeypatch):
    monkeypatch.setattr(boxes, "MAX_ANNOTATION_BYTES", 99)
    (root / "coco.json").write_bytes(content)
    with pytest.raises(InputError, match=f"coco.json.*{message}"):
        read_boxes(root / "coco.json", LABELS)
