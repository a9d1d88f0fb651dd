"""The selection of the evaluation images, and their pairing with ground truth."""

import pytest
from PIL import Image

from repmaf import InputError
from repmaf.data.ground_truth import (
    find_annotated_images,
    find_masked_images,
    find_unlabeled_images,
)
from repmaf.progress import SILENT


def write_files(root, names):
    for name in names.split():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".txt":
            path.write_text("0 0.5 0.5 0.5 0.5")
        else:
            Image.new("L", (4, 4), 1).save(path)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a.jpg cats/b.jpg bullet_train/c.jpg", "a.jpg bullet_train/c.jpg cats/b.jpg"),
        ("train/a.jpg val/b.jpg test/x/c.jpg", "test/x/c.jpg"),
        ("images/train2017/a.jpg images/val2017/b.jpg masks/test/c.png", "images/val2017/b.jpg"),
        ("train/images/a.jpg valid/images/b.jpg valid/masks/b.png", "valid/images/b.jpg"),
    ],
)
def test_find_unlabeled_images_prefers_unseen_split(names, expected, tmp_path):
    write_files(tmp_path, names)
    assert find_unlabeled_images(tmp_path).paths == [tmp_path / x for x in expected.split()]


@pytest.mark.parametrize(
    ("data", "masks", "pairs", "others"),
    [
        ("i", "m", {"i/a/1.jpg": "m/a/1.png", "i/b/1.jpg": "m/b/1.png"}, ""),
        ("i", "m", {"i/a/1.jpg": "m/1.png", "i/b/2.JPG": "m/2.PNG"}, "m/._1.png"),
        ("i", "m", {"i/1.jpg": "m/x/1.png", "i/a.b.jpg": "m/y/A.b.png"}, ""),
        ("i/test", "m", {"i/test/a/1.jpg": "m/test/a/1.png"}, "m/train/a/1.png"),
        ("i", "m", {"i/val/1.jpg": "m/val/1.png"}, "i/test/1.jpg"),
        ("i", "m/val", {"i/val/1.jpg": "m/val/1.png"}, "i/test/1.jpg"),
        (".", "gt", {"1.png": "gt/1.png"}, ""),
        (".", ".", {"1.png": "1_mask.png", "2.jpg": "2_mask.png"}, ""),
    ],
)
def test_find_masked_images_pairs_by_path_or_stem(data, masks, pairs, others, tmp_path):
    write_files(tmp_path, " ".join([*pairs, *pairs.values(), others]))
    files = find_masked_images(tmp_path / data, tmp_path / masks, (), SILENT)
    actual = dict(zip(files.paths, (x.path for x in files.targets), strict=True))
    assert actual == {tmp_path / image: tmp_path / mask for image, mask in pairs.items()}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("i/a/1.jpg i/b/1.jpg m/1.png", "matches both"),
        ("i/1.jpg m/a/1.png m/b/1.png", "ground truth for both"),
        ("i/test/1.jpg m/train/1.png", "no mask for"),
        ("i/a/1.jpg i/a/2.jpg m/a/1.png m/b/2.png", r"no mask for .*2\.jpg"),
        ("i/1.jpg", "is not a directory"),
    ],
)
def test_find_masked_images_rejects_ambiguous_or_missing_mask(names, message, tmp_path):
    write_files(tmp_path, names)
    with pytest.raises(InputError, match=message):
        find_masked_images(tmp_path / "i", tmp_path / "m", (), SILENT)


@pytest.mark.parametrize(
    ("layout", "annotations"),
    [("{kind}/{split}", "labels"), ("{kind}/{split}", "labels/val"), ("{split}/{kind}", ".")],
)
def test_image_without_label_file_does_not_take_that_of_other_split(layout, annotations, tmp_path):
    for split, stems in {"train": "12", "val": "1"}.items():
        images, labels = (layout.format(kind=x, split=split) for x in ("images", "labels"))
        write_files(tmp_path, f"{images}/1.jpg {images}/2.jpg")
        write_files(tmp_path, " ".join(f"{labels}/{stem}.txt" for stem in stems))
    files = find_annotated_images(tmp_path, tmp_path / annotations, ("a",))
    assert (files.origin.endswith("val"), [len(x.rows) for x in files.targets]) == (True, [1, 0])
    (note,) = files.notes
    assert "1 image with no label file" in note
