"""Drawing of masks and boxes into images, and the encoding of mask files."""

import colorsys
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from repmaf.data.decoding import open_image
from repmaf.data.geometry import SourceImage
from repmaf.data.masks import NO_CLASS, Mask, get_ignore_value
from repmaf.workflows.prediction_schema import Detection

_HUE_STEP = 0.618034  # The golden ratio keeps the hues of nearby classes far apart.
_MASK_OPACITY = 128
_PALETTE_SIZE = 256


def get_drawing_suffix(image: Path) -> str:
    """Return the suffix of the drawn copy of `image`. Only a JPEG is compressed lossily."""
    return ".jpg" if image.suffix.lower() in (".jpg", ".jpeg") else ".png"


def draw_boxes(source: SourceImage, detections: Sequence[Detection]) -> bytes:
    """Return the encoded copy of `source` with each of `detections` outlined and labeled."""
    image = _open_full_size(source)
    draw = ImageDraw.Draw(image)
    line_width = max(1, round(max(image.size) / 320))
    font = ImageFont.load_default(max(9, 6 * line_width))
    for detection in reversed(detections):  # The best is drawn last, on top.
        left, top, right, bottom = map(round, detection.box)
        corners = left, top, max(left, right - 1), max(top, bottom - 1)
        draw.rectangle(corners, outline=_get_class_color(detection.class_index), width=line_width)
    for detection in reversed(detections):  # No outline crosses a label.
        left, top = map(round, detection.box[:2])
        text = f"{' '.join(detection.label.split())} {detection.score:.2f}"
        *_, text_width, text_height = draw.textbbox((0, 0), text, font)
        x, y = max(0, min(left, image.width - text_width)), max(0, top - text_height - 1)
        draw.rectangle(
            (x, y, x + text_width, y + text_height), _get_class_color(detection.class_index)
        )
        draw.text((x, y), text, "black", font)
    return _encode_image(image, get_drawing_suffix(source.path))


def draw_mask(source: SourceImage, mask: Mask) -> bytes:
    """Return the encoded copy of `source`, with each class of `mask` except 0 tinted."""
    image = _open_full_size(source)
    colors = np.array(
        [_get_class_color(index) for index in range(int(mask.max(initial=0)) + 1)], np.uint8
    )
    opacity = np.where(mask > 0, np.uint8(_MASK_OPACITY), np.uint8(0))
    image.paste(Image.fromarray(colors[mask.clip(min=0)]), mask=Image.fromarray(opacity))
    return _encode_image(image, get_drawing_suffix(source.path))


def encode_mask(mask: Mask, class_count: int) -> bytes:
    """Return `mask` as a PNG that --masks reads: with a palette, or 16-bit for over 255 classes."""
    ignore_value = get_ignore_value(max(class_count, int(mask.max()) + 1))
    values = np.where(mask == NO_CLASS, ignore_value, mask)
    if ignore_value >= _PALETTE_SIZE:
        return _encode_image(Image.fromarray(values.astype(np.uint16)), ".png")
    image = Image.fromarray(values.astype(np.uint8))
    colors = [(0, 0, 0), *map(_get_class_color, range(1, ignore_value)), (255, 255, 255)]
    image.putpalette([value for color in colors for value in color])
    return _encode_image(image, ".png")


def _open_full_size(source: SourceImage) -> Image.Image:
    image = open_image(source.path).resize(source.size[::-1], Image.Resampling.BILINEAR)
    image.info.clear()  # The source's metadata, such as a color key, doesn't apply to the copy.
    return image


def _get_class_color(class_index: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb(class_index * _HUE_STEP % 1, 0.75, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def _encode_image(image: Image.Image, suffix: str) -> bytes:
    buffer = io.BytesIO()
    if suffix == ".jpg":
        image.save(buffer, "JPEG", quality=92)
    else:
        image.save(buffer, "PNG")
    return buffer.getvalue()
