import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from repmaf import InputError
from repmaf.data.ground_truth import find_masked_images
from repmaf.data.labels import make_index_labels
from repmaf.progress import SILENT
from task_support import build_source

VALUES = np.array([[0, 1, 2, 255, 0]] * 4, np.uint8)


def build_palette_image(values, colors):
    image = Image.fromarray(np.asarray(values, np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def read_masks(root, masks, class_count=3, **save_options):
    for name in ("images", "masks"):
        (root / name).mkdir(exist_ok=True)
    for index, mask in enumerate(masks):
        Image.new("RGB", (5, 4)).save(root / f"images/{index}.jpg")
        mask.save(root / f"masks/{index}.png", **save_options)
    files = find_masked_images(root, root / "masks", make_index_labels(class_count), SILENT)
    return [target.load_target(build_source((4, 5)))[0].tolist() for target in files.targets]


@pytest.mark.parametrize(
    "mask",
    [
        *(Image.fromarray(VALUES).convert(mode) for mode in ("L", "LA", "RGB", "RGBA", "P")),
        Image.fromarray(VALUES.astype(np.uint16)),
        build_palette_image(VALUES, np.random.default_rng(0).integers(256, size=(256, 3))),
        build_palette_image(VALUES, [[(x * 100) % 256] * 3 for x in range(256)]),
        # As a PNG optimizer saves a grayscale mask.
        build_palette_image([[1, 3, 2, 0, 1]] * 4, [[x] * 3 for x in (255, 0, 2, 1)]),
    ],
)
def test_mask_encodings_give_same_classes(mask, tmp_path):
    assert read_masks(tmp_path, [mask]) == [[0, 1, 2, -1, 0]]


def test_mask_is_read_in_its_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    stored = Image.fromarray(VALUES).transpose(Image.Transpose.ROTATE_90)
    assert read_masks(tmp_path, [stored], exif=exif) == [[0, 1, 2, -1, 0]]


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
def test_255_is_foreground_only_if_every_mask_is_black_and_white(mode, tmp_path):
    binary = Image.fromarray(VALUES // 255 * 255).convert(mode)
    assert read_masks(tmp_path, [binary], 2) == [[0, 0, 0, 1, 0]]
    if mode != "1":
        assert read_masks(tmp_path, [binary, Image.new("L", (5, 4), 1)], 2)[0] == [0, 0, 0, -1, 0]


def test_one_bit_mask_has_classes_0_and_1(tmp_path):
    assert read_masks(tmp_path, [Image.fromarray(VALUES == 1)]) == [[0, 1, 0, 0, 0]]


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (Image.new("L", (5, 4), 3), r"0\.png has the value 3, but the model's classes are 0 to 2"),
        (Image.new("L", (5, 4), 255), "no values other than 0 and 255, but the model has 3"),
        (Image.new("RGB", (5, 4), "red"), r"0\.png: .* it has RGB colors"),
        (Image.new("L", (6, 4), 1), r"0\.png is 6 wide and 4 high, but .* is 5 wide"),
        (Image.new("L", (4, 5), 1), "EXIF orientation"),
    ],
)
def test_invalid_mask_is_rejected_with_cause(mask, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_masks(tmp_path, [mask])


def test_missing_or_corrupt_mask_is_named(tmp_path):
    read_masks(tmp_path, [Image.fromarray(VALUES)])
    shutil.copy(tmp_path / "images/0.jpg", tmp_path / "images/other.jpg")
    with pytest.raises(InputError, match=r"no mask for .*other\.jpg"):
        read_masks(tmp_path, [])
    (tmp_path / "masks/other.png").write_text("<html>")
    with pytest.raises(InputError, match=r"other\.png is not an image"):
        read_masks(tmp_path, [])
