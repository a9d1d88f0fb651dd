"""Image loading and the resize modes."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

import repmaf
from repmaf.data.images import load_images
from repmaf.data.preprocessing import Preprocessing

GRAY = np.random.default_rng(0).integers(0, 256, (6, 9), np.uint8)
RGB = np.stack([GRAY] * 3, axis=-1)
PREPROCESSING = Preprocessing(size=(6, 9))


@pytest.mark.parametrize(
    "image",
    [
        *(Image.fromarray(GRAY).convert(mode) for mode in ("L", "LA", "P", "RGBA")),
        Image.fromarray(GRAY.astype(np.uint16) * 257),
    ],
)
def test_load_images_converts_png_modes_to_rgb(tmp_path, image):
    image.save(tmp_path / "image.png")
    assert np.array_equal(load_images([tmp_path / "image.png"], PREPROCESSING)[0], RGB)


def test_load_images_applies_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "image.png", exif=exif)
    assert np.array_equal(load_images([tmp_path / "image.png"], PREPROCESSING)[0], RGB)


def test_load_images_reports_truncated_file(tmp_path):
    path = tmp_path / "truncated.png"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(repmaf.InputError, match=r"truncated\.png"):
        load_images([path], PREPROCESSING)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK")),
        ("deep.pgm", Image.fromarray(GRAY.astype(np.uint16) * 257)),
    ],
)
def test_load_images_converts_cmyk_tiff_and_16_bit_pgm(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(load_images([tmp_path / name], PREPROCESSING)[0], RGB)


@pytest.mark.filterwarnings("ignore:Image size")
def test_load_images_rejects_header_over_pixel_limit(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "oversized.png")
    content = path.read_bytes()
    for side in (13_350, 100_000):
        header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
        path.write_bytes(
            content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
        )
        with pytest.raises(repmaf.InputError, match=r"oversized\.png has over 178,000,000 pixels"):
            load_images([path], PREPROCESSING)


@pytest.mark.parametrize(
    ("resize", "middle_row", "middle_column"),
    [
        ("stretch", [50, 200, 50], [200, 200, 200]),
        ("pad", [50, 200, 50], [0, 200, 0]),
        ("crop", [200, 200, 200], [200, 200, 200]),
    ],
)
def test_resize_image_applies_resize_mode_to_wide_image(resize, middle_row, middle_column):
    wide = np.full((20, 80, 3), 50, np.uint8)
    wide[:, 20:60] = 200
    resized = Preprocessing(size=(16, 16), resize=resize).resize_image(Image.fromarray(wide))[
        ..., 0
    ]
    assert (resized[8, [0, 8, 15]].tolist(), resized[[0, 8, 15], 8].tolist()) == (
        middle_row,
        middle_column,
    )


@pytest.mark.parametrize("size", [(24, 24), (24, 32)])
@pytest.mark.parametrize(
    ("crop_mode", "resize"), [("center", "crop"), ("squash", "stretch"), ("border", "pad")]
)
def test_padding_matches_timm_when_crop_pct_is_over_1(size, crop_mode, resize):
    import timm.data

    statistics = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    preprocessing = Preprocessing(size=size, resize=resize, crop_share=1.15, **statistics)
    transform = timm.data.create_transform(
        (3, *size), crop_pct=1.15, crop_mode=crop_mode, normalize=False, **statistics
    )
    for shape in [(50, 50), (41, 70), (70, 41)]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        expected = transform(image).permute(1, 2, 0)
        np.testing.assert_array_equal(preprocessing.resize_image(image), expected)
