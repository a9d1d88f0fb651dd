"""The mapping from a network's input back to the pixels of the source image."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.types import Size


@dataclass(frozen=True)
class SourceImage:
    """An image file, and how it was resized. Sizes are (height, width) in the EXIF orientation.

    Attributes:
        path: The file.
        size: The size of the file's image, in which boxes and masks are expressed.
        decoded_size: The size that was resized, which is half of `size` for a very large JPEG.
        preprocessing: The resizing that produced the network's input.
    """

    path: Path
    size: Size
    decoded_size: Size
    preprocessing: Preprocessing

    def map_boxes(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """Convert [N, 4] corners from input pixels to source pixels, clipped to the image."""
        left, top, width, height = self.preprocessing.locate_image(self.decoded_size)
        limits = np.tile(self.size[::-1], 2)
        fractions = (boxes.astype(np.float64) - (left, top) * 2) / ((width, height) * 2)
        return np.asarray(fractions.clip(0, 1) * limits, np.float64)

    def map_plane(self, plane: NDArray[Any], fill: float) -> NDArray[Any]:
        """Sample a 2-D `plane` that spans the network's input at each source pixel.

        A float32 plane is interpolated bilinearly, and an int32 plane takes the nearest value.
        Pixels that the resizing cropped are set to `fill`.
        """
        left, top, width, height = self.preprocessing.locate_image(self.decoded_size)
        y_scale, x_scale = np.divide(plane.shape, self.preprocessing.size)
        x_row = x_scale * width / self.size[1], 0, x_scale * left
        y_row = 0, y_scale * height / self.size[0], y_scale * top
        method = Image.Resampling.BILINEAR if plane.dtype.kind == "f" else Image.Resampling.NEAREST
        image = Image.fromarray(plane).transform(
            self.size[::-1], Image.Transform.AFFINE, (*x_row, *y_row), method, fillcolor=fill
        )
        return np.asarray(image)

    def require_size(self, size: Size, subject: str) -> None:
        """Raise InputError, starting with `subject`, unless the ground truth's `size` matches."""
        if size == self.size:
            return
        remedy = "Use the images that were annotated, or resize the ground truth with them."
        if size[::-1] == self.size:
            remedy = (
                "Ground truth must be in the image's EXIF orientation, as a viewer shows it. "
                "Rotate it, or remove the orientation tag from the image."
            )
        raise InputError(
            f"{subject} is {size[1]} wide and {size[0]} high, but {self.path} is "
            f"{self.size[1]} wide and {self.size[0]} high. {remedy}"
        )
