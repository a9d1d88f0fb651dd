"""Decoding of an image file to upright 8-bit RGB."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from repmaf.errors import InputError
from repmaf.types import Size

MAX_PIXELS = 178_000_000  # Just under Pillow's own limit.
MAX_FULL_SIZE_JPEG_PIXELS = 2**26  # Above the output of a 64-megapixel camera.
_FULL_SIZE_KEY = "repmaf.full_size"
_MIN_16_BIT_PEAK = 16  # After conversion to 8 bits. 12-bit values stay below it.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_TRANSPOSES = [_TRANSPOSE_BY_ORIENTATION[orientation] for orientation in range(5, 9)]


def open_image(path: Path) -> Image.Image:
    """Decode the file at `path` to 8-bit RGB, in its EXIF orientation and composited on white."""
    with open_image_file(path) as file:
        return _decode_image(file)


def get_full_size(image: Image.Image) -> Size:
    """Return the (height, width) of a result of `open_image`, before any reduced decoding."""
    size: Size = image.info[_FULL_SIZE_KEY]
    return size


@contextmanager
def open_image_file(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Yield the undecoded image at `path`, and convert any error in the block to InputError."""
    _ignore_pillow_warnings()
    try:
        with path.open("rb") as file:
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not an image in a format that Pillow reads. Convert it to JPEG or PNG."
        ) from None
    except Image.DecompressionBombError:
        raise InputError(f"{path} has over {MAX_PIXELS:,} pixels. Downscale it.") from None
    except MemoryError:
        raise InputError(f"Not enough memory to decode {path}. Downscale it.") from None
    except Exception as error:  # Pillow's decoders raise many types for a corrupt file.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Can't read {path}: {cause}.") from None


def get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose for the EXIF orientation of `image`, or None if none applies.

    Metadata that can't be parsed is ignored. `ImageOps.exif_transpose` is not used, because it
    also rewrites the metadata, which fails if any tag has the wrong type.
    """
    with suppress(Exception):
        return _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


@cache
def _ignore_pillow_warnings() -> None:
    """Install the warning filters once, since `warnings.catch_warnings` is not thread-safe."""
    # Pillow warns at half of its pixel limit, which a phone's 108-megapixel photograph exceeds.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    # The warnings about corrupt EXIF data don't name the file.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.TiffImagePlugin")


def _decode_image(source: ImageFile.ImageFile) -> Image.Image:
    width, height = source.size
    if width * height > MAX_FULL_SIZE_JPEG_PIXELS:
        source.draft(None, (width // 2, height // 2))  # Other formats ignore this.
    bit_depth = _get_bit_depth(source)
    source.load()
    transpose = get_exif_transpose(source)
    if source.mode.startswith("I;16") or (source.mode, source.format) == ("I", "PPM"):
        image = _convert_high_depth_gray(source, 12 if bit_depth == 12 else 16)
    elif source.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range. Save it with 8 or 16 bits")
    elif bit_depth == 16:
        image = _convert_16_bit_color(source)
    else:
        image = _composite_on_white(source)
    upright = image if transpose is None else image.transpose(transpose)
    swaps_axes = transpose in _AXIS_SWAPPING_TRANSPOSES
    upright.info[_FULL_SIZE_KEY] = (width, height) if swaps_axes else (height, width)
    return upright


def _get_bit_depth(source: ImageFile.ImageFile) -> int:
    """Return the bit depth of `source`: 8, 12 or 16.

    It is read from the decoder's arguments, since `mode` doesn't specify it for color images.
    """
    arguments = str(source.tile[0][3]) if source.tile else ""
    if re.search(r";16[BLN]|, 65535\)", arguments):  # The number is a PPM file's maximum.
        return 16
    return 12 if "I;12" in arguments else 8


def _convert_high_depth_gray(source: Image.Image, bit_depth: int) -> Image.Image:
    """Convert the 12-bit or 16-bit grayscale `source` to 8-bit RGB.

    Raise ValueError if the result would be blank.
    """
    values = np.asarray(source)
    shift = bit_depth - 8
    opaque = values != source.info.get("transparency", -1)
    low, high = int(values.min()), int(values.max(initial=0, where=opaque))
    is_black = 0 < high < _MIN_16_BIT_PEAK << shift
    if is_black or (0 < high - low < 1 << shift and opaque.all()):
        raise ValueError(_describe_blank_image(f"from {low:,} to {high:,}", bit_depth))
    # Pillow's own conversion would clip at 255.
    return Image.fromarray(np.where(opaque, values >> shift, 255).astype(np.uint8)).convert("RGB")


def _convert_16_bit_color(source: Image.Image) -> Image.Image:
    """Convert the 16-bit color `source` to 8-bit RGB. Raise ValueError if the result is blank."""
    # Pillow keeps the high byte of each sample, but doesn't scale the color key.
    if color_key := source.info.get("transparency"):
        source.info["transparency"] = tuple(value >> 8 for value in color_key)
    image = _composite_on_white(source)
    peak = np.asarray(image).max()
    if source.mode == "RGBA":  # Alpha values in the 8-bit range make every pixel transparent.
        peak = min(peak, np.asarray(source.getchannel("A")).max())
    if peak < _MIN_16_BIT_PEAK:
        raise ValueError(_describe_blank_image(f"below {_MIN_16_BIT_PEAK << 8:,}", 16))
    return image


def _describe_blank_image(value_range: str, bit_depth: int) -> str:
    return (
        f"its {bit_depth}-bit values are all {value_range}, so it would be blank in 8 bits. "
        f"Scale the values to 0-{2**bit_depth - 1:,}, or save it with 8 bits"
    )


def _composite_on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    foreground = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(foreground, mask=foreground)
    return background
