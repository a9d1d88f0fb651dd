"""The size, resize mode and normalization of a network's image input."""

import math
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field, model_validator
from typing_extensions import Self

from repmaf.errors import InputError
from repmaf.types import MAX_SIDE, MIN_SIDE, RGB, Resize, Size
from repmaf.utils.records import Record, drop_none
from repmaf.utils.resources import get_available_memory

Pixels = NDArray[np.uint8]  # RGB, [..., height, width, 3]
Pair = NDArray[np.int64]  # A width and a height, or an x and a y.
Side = Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]

_MAX_ASPECT_RATIO = 64  # Scaling the shorter side of a narrower image could exhaust the memory.

_RESIZE_DESCRIPTIONS: dict[Resize, str] = {
    "stretch": "the whole image stretched to fit",
    "pad": "the whole image scaled to fit and centered on {background}",
    "crop": "the image scaled to fill and center-cropped",
}


class Preprocessing(Record):
    """The conversion of a decoded image to a network's input. `size` is (height, width)."""

    size: tuple[Side, Side]
    mean: RGB | None = None
    std: RGB | None = None
    channel_order: Literal["RGB"] = "RGB"
    resize: Resize = "stretch"
    interpolation: Literal["pillow-bilinear", "pillow-bicubic"] = "pillow-bilinear"
    # timm's `crop_pct`: the image is resized to `size / crop_share`, and then center-cropped.
    crop_share: Annotated[float, Field(ge=0.25, le=2)] | None = None
    fill: Annotated[int, Field(ge=0, le=255)] | None = None  # The padding's gray level. Default: 0.

    @model_validator(mode="after")
    def _validate_normalization(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("--mean and --std must be passed together")
        if not all(0 <= value <= 1 for value in (*(self.mean or ()), *(self.std or ()))):
            raise ValueError("mean and std are on a scale of 0 to 1, so divide them by 255")
        if 0 in (self.std or ()):
            raise ValueError("std can't be 0")
        if self.fill is not None and self.resize != "pad":
            raise ValueError(f"--fill requires --resize pad, not {self.resize}")
        return self

    @property
    def interpolation_method(self) -> str:
        """The name of the interpolation filter: bilinear or bicubic."""
        return self.interpolation.removeprefix("pillow-")

    @property
    def scaled_size(self) -> Size:
        """The size that an image is resized to before the center crop of `crop_share`."""
        height, width = (math.floor(side / (self.crop_share or 1)) for side in self.size)
        return height, width

    @property
    def resize_description(self) -> str:
        """A phrase that describes the resizing, for reports."""
        if not self.crop_share:
            background = f"gray level {self.fill}" if self.fill else "black"
            return _RESIZE_DESCRIPTIONS[self.resize].format(background=background)
        verbs = {"stretch": "stretched to", "pad": "scaled to fit", "crop": "scaled to fill"}
        size = "x".join(map(str, self.scaled_size))
        return f"the image {verbs[self.resize]} {size} and center-cropped"

    def apply_options(
        self,
        size: Size | None,
        mean: RGB | None,
        std: RGB | None,
        resize: Resize | None,
        fill: int | None = None,
    ) -> Self:
        """Return a copy with the non-None arguments applied. `resize` also clears `crop_share`."""
        if (mean is None) != (std is None):
            raise InputError("--mean and --std must be passed together.")
        changes = drop_none(
            {"size": size, "mean": mean, "std": std, "resize": resize, "fill": fill}
        )
        if resize:
            changes["crop_share"] = None
        if resize not in (None, "pad"):
            changes["fill"] = fill
        return self.parse({**dict(self), **changes}, "preprocessing")

    def require_normalization(self) -> tuple[RGB, RGB]:
        """Return `mean` and `std`, or raise InputError if they are unknown."""
        if self.mean is None or self.std is None:
            raise InputError(
                "The checkpoint doesn't record the normalization of its images. "
                "Export it with --mean R,G,B and --std R,G,B."
            )
        return self.mean, self.std

    def resize_image(self, image: Image.Image) -> Pixels:
        """Return `image` resized to `size`, as a uint8 HWC array."""
        size = self.size[::-1]
        method = Image.Resampling[self.interpolation_method.upper()]
        if self.crop_share:
            return np.asarray(self._resize_and_crop_image(image, method))
        if self.resize == "stretch":
            return np.asarray(image.resize(size, method))
        if self.resize == "crop":
            return np.asarray(ImageOps.fit(image, size, method))
        try:
            return np.asarray(ImageOps.pad(image, size, method, (self.fill or 0,) * 3))
        except ValueError:  # The shorter side is under one pixel after scaling.
            return np.full((*self.size, 3), self.fill or 0, np.uint8)

    def locate_image(self, image_size: Size) -> tuple[float, float, float, float]:
        """Return where `resize_image` puts an image whose (height, width) is `image_size`.

        The result is the left, top, width and height of the whole image, in input pixels. It
        extends past the input where the image is cropped.
        """
        source_size = np.array(image_size[::-1])
        output_size = np.array(self.size[::-1])
        if self.crop_share:
            limited_size = self._limit_aspect_ratio(source_size)
            resized_size = self._compute_resized_size(limited_size)
            crop_offset, paste_offset = self._compute_crop_offsets(resized_size)
            size = resized_size * source_size / limited_size
            offset = paste_offset - crop_offset - (size - resized_size) / 2
        elif self.resize == "crop":
            size = source_size * (output_size / source_size).max()
            offset = (output_size - size) / 2
        elif self.resize == "pad":  # Rounded as in `ImageOps.pad`.
            size = np.rint(source_size / source_size[::-1] * output_size[::-1]).clip(1, output_size)
            offset = np.rint((output_size - size) / 2)
        else:
            size, offset = output_size, np.zeros(2)
        return float(offset[0]), float(offset[1]), float(size[0]), float(size[1])

    def _resize_and_crop_image(self, image: Image.Image, method: Image.Resampling) -> Image.Image:
        """Resize `image` to `scaled_size`, and center-crop or pad it to `size`.

        Sizes and offsets are rounded as in timm, which pads with black except in its border mode.
        """
        limited_size = self._limit_aspect_ratio(np.array(image.size))
        if tuple(limited_size) != image.size:
            image = ImageOps.fit(image, limited_size.tolist())
        resized_size = self._compute_resized_size(limited_size)
        crop_size = np.minimum(resized_size, self.size[::-1])
        offset, paste_offset = self._compute_crop_offsets(resized_size)
        box = np.concatenate([offset, offset + crop_size]).tolist()
        crop = image.resize(resized_size.tolist(), method).crop(box)
        fill = self.mean if self.mean and self.resize == "pad" else (0, 0, 0)
        if self.fill is not None:
            fill = (self.fill / 255,) * 3
        red, green, blue = (round(255 * value) for value in fill)
        canvas = Image.new("RGB", self.size[::-1], (red, green, blue))
        canvas.paste(crop, tuple(paste_offset.tolist()))
        return canvas

    def _limit_aspect_ratio(self, image_size: Pair) -> Pair:
        """Return the (width, height) of the central part of an image that is resized."""
        if self.resize != "crop":
            return image_size
        return np.asarray(np.minimum(image_size, _MAX_ASPECT_RATIO * image_size.min()), np.int64)

    def _compute_crop_offsets(self, resized_size: Pair) -> tuple[Pair, Pair]:
        """Return the (left, top) of the center crop in the resized image, and in the input."""
        excess = resized_size - self.size[::-1]
        return np.rint(excess.clip(min=0) / 2).astype(np.int64), (-excess).clip(min=0) // 2

    def _compute_resized_size(self, image_size: Pair) -> Pair:
        """Return the (width, height) that an image of `image_size` has before the center crop."""
        height, width = self.scaled_size
        if self.resize == "stretch":
            return np.array([width, height])
        if self.resize == "crop" and width == height:
            return np.asarray(image_size * width // image_size.min(), np.int64)
        ratios = image_size / (width, height)
        ratio = ratios.min() if self.resize == "crop" else ratios.max()
        return np.asarray(np.rint(image_size / ratio).clip(min=1), np.int64)

    def normalize_pixels(self, pixels: Pixels) -> NDArray[np.float32]:
        """Return the uint8 NHWC `pixels` as normalized float32 NCHW values."""
        mean, std = (
            np.array(values, np.float32).reshape(3, 1, 1) for values in self.require_normalization()
        )
        planes = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), dtype=np.float32)
        return np.asarray((planes / 255 - mean) / std, np.float32)


def get_max_images_in_memory(size: Size) -> int:
    """Return the number of images of `size` that fit in a third of the available memory."""
    return get_available_memory() // 3 // (3 * size[0] * size[1])


def require_memory(image_count: int, size: Size) -> None:
    """Raise InputError if `image_count` images of `size` exceed the memory limit."""
    if image_count > get_max_images_in_memory(size):
        raise InputError(
            f"{image_count:,} images at {size[0]}x{size[1]} need over a third of the available "
            "memory. Use fewer images or a smaller --input-size."
        )


def choose_batch_size(size: Size) -> int:
    """Return a batch size from 1 to 32, which decreases with `size` to limit the memory use."""
    return max(1, min(32, 2**16 // (size[0] * size[1])))
