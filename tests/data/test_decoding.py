"""Transparency, 16-bit values, corrupt metadata and very large images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import repmaf
from repmaf.data.decoding import open_image
from repmaf.data.images import load_images
from repmaf.data.preprocessing import Preprocessing

FOREGROUND_MASK = np.eye(8, dtype=bool)
BLACK_ON_WHITE = np.repeat(np.where(FOREGROUND_MASK, 0, 255)[..., None], 3, axis=2)
NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def write_16_bit_png(path, values, color_key=None):
    """Pillow can't write 16-bit color. `values` is [height, width, channels]."""
    height, width, channel_count = values.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 16, color_type)]
    if color_key is not None:
        chunks.append(b"tRNS" + struct.pack(">H", color_key) * channel_count)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize(
    ("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.tif", "RGBA"), ("a.webp", "RGBA")]
)
def test_alpha_is_composited_on_white(tmp_path, name, mode):
    image = Image.new(mode, (8, 8))
    image.putalpha(Image.fromarray(np.where(FOREGROUND_MASK, 255, 55).astype(np.uint8)))
    image.save(tmp_path / name, lossless=True)
    np.testing.assert_array_equal(open_image(tmp_path / name), BLACK_ON_WHITE.clip(max=200))


@pytest.mark.parametrize(
    ("name", "mode", "transparency"),
    [
        ("a.png", "P", 1),
        ("a.png", "P", b"\xff\0\x80"),
        ("a.gif", "P", 1),
        ("a.png", "L", 1),
        ("a.png", "RGB", (1, 1, 1)),
    ],
)
def test_color_key_is_composited_on_white(tmp_path, name, mode, transparency):
    Image.fromarray((~FOREGROUND_MASK).astype(np.uint8)).convert(mode).save(
        tmp_path / name, transparency=transparency
    )
    np.testing.assert_array_equal(open_image(tmp_path / name), BLACK_ON_WHITE)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_16_bit_transparency_is_composited_on_white(tmp_path, channel_count):
    values = np.repeat(np.where(FOREGROUND_MASK, 0, 300)[..., None], channel_count, axis=2)
    has_alpha = channel_count in (2, 4)
    if has_alpha:
        values[..., -1] = FOREGROUND_MASK * 65535
    path = write_16_bit_png(tmp_path / "a.png", values, None if has_alpha else 300)
    np.testing.assert_array_equal(open_image(path), BLACK_ON_WHITE)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("peak", [255, 4095])
def test_16_bit_png_with_8_bit_value_range_is_rejected(tmp_path, channel_count, peak):
    values = np.repeat(FOREGROUND_MASK[..., None] * peak, channel_count, axis=2)
    with pytest.raises(repmaf.InputError, match=r"scan\.png: its 16-bit values .* blank"):
        open_image(write_16_bit_png(tmp_path / "scan.png", values))


@pytest.mark.parametrize("name", ["scan.tif", "scan.pgm"])
@pytest.mark.parametrize("offset", [0, 30_000])
def test_narrow_range_in_16_bit_gray_is_rejected(tmp_path, name, offset):
    Image.fromarray((FOREGROUND_MASK * 200 + offset).astype(np.uint16)).save(tmp_path / name)
    with pytest.raises(repmaf.InputError, match=f"from {offset:,} to {offset + 200:,}"):
        open_image(tmp_path / name)


def test_full_range_16_bit_color_is_scaled(tmp_path):
    path = write_16_bit_png(tmp_path / "a.png", NOISE.astype(np.uint16) * 257)
    np.testing.assert_array_equal(open_image(path), NOISE)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_matches_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(NOISE).save(path := tmp_path / f"a{suffix}", exif=exif)
    with path.open("rb") as file:
        np.testing.assert_array_equal(open_image(path), ImageOps.exif_transpose(Image.open(file)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_corrupt_exif_is_ignored(tmp_path, suffix):
    orientation = struct.pack("<HHIH2x", 274, 3, 1, 6)
    text_for_rational = struct.pack("<HHI4s", 283, 2, 4, b"300\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_for_rational + bytes(4)
    path = tmp_path / f"a{suffix}"
    Image.fromarray(NOISE).save(path, exif=exif)
    assert open_image(path).size == (16, 24)
    for index in range(6, len(exif)):
        Image.fromarray(NOISE).save(path, exif=exif[:index] + b"\x07" + exif[index + 1 :])
        assert sorted(open_image(path).size) == [16, 24]


def test_jpegs_are_decoded_at_half_size_only_above_pixel_threshold(tmp_path, monkeypatch):
    for name in ("a.jpg", "a.png"):
        Image.fromarray(NOISE).save(tmp_path / name)
    assert open_image(tmp_path / "a.jpg").size == (24, 16)
    monkeypatch.setattr("repmaf.data.decoding.MAX_FULL_SIZE_JPEG_PIXELS", 100)
    assert open_image(tmp_path / "a.jpg").size == (12, 8)
    assert open_image(tmp_path / "a.png").size == (24, 16)


@pytest.mark.parametrize("method", ["PIL.ImageFile.ImageFile.load", "PIL.Image.Image.resize"])
def test_memory_error_reports_the_image(tmp_path, monkeypatch, method):
    def raise_memory_error(*arguments):
        raise MemoryError

    Image.fromarray(NOISE).save(tmp_path / "a.png")
    monkeypatch.setattr(method, raise_memory_error)
    with pytest.raises(repmaf.InputError, match=r"Not enough memory to .*a\.png"):
        load_images([tmp_path / "a.png"], Preprocessing(size=(8, 8)))
