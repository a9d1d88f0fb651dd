"""Reading of ground-truth segmentation masks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from repmaf.data.decoding import get_exif_transpose, open_image_file
from repmaf.data.geometry import SourceImage
from repmaf.data.images import map_files
from repmaf.data.pairing import GroundTruthEntry, iterate_files, pair_images
from repmaf.errors import InputError
from repmaf.progress import Progress

Mask = NDArray[np.int32]  # [height, width], of class indices and NO_CLASS.

NO_CLASS = -1  # A pixel that the ground truth ignores, or for which there is no prediction.
MAX_CLASSES = 65535

_SUFFIXES = frozenset({".png", ".bmp", ".gif", ".pgm", ".tif", ".tiff"})  # Lossless formats.
_STEM_SUFFIX = re.compile(r"(?<=.)[_.-](mask|seg|segmentation|label|gt)$", re.IGNORECASE)
_WHITE = 255


@dataclass(frozen=True)
class MaskFile:
    """A mask that is decoded only while its image is scored."""

    path: Path
    class_count: int | None  # None if the model returns class indices and has no labels.
    is_binary: bool  # Whether 255 is class 1, rather than an ignored pixel.

    def load_target(self, source: SourceImage) -> Mask:
        """Return the mask, or raise InputError if its size is not that of `source`."""
        values = _read_values(self.path, self.class_count)
        source.require_size((values.shape[0], values.shape[1]), f"The mask {self.path}")
        if self.is_binary:
            return values // _WHITE
        return np.where(values == get_ignore_value(self.class_count), NO_CLASS, values)


def get_ignore_value(class_count: int | None) -> int:
    """Return the value that marks a pixel with no class in a mask file for `class_count`."""
    return _WHITE if (class_count or 0) <= _WHITE else MAX_CLASSES


def pair_masks(
    directory: Path, root: Path, images: Sequence[Path]
) -> tuple[list[Path], dict[Path, Path]]:
    """Return those of `images` under `root` that aren't masks, and their masks in `directory`.

    Raises:
        InputError: If `directory` is not a directory, or the pairing is ambiguous.
    """
    paths = list(iterate_files(directory, _SUFFIXES, "--masks"))
    real_root, real_directory = root.resolve(), directory.resolve()
    if real_root.is_relative_to(real_directory):
        paths = [path for path in paths if _STEM_SUFFIX.search(path.stem)]
        if not paths:
            raise InputError(
                f"--masks {directory} contains the images of --data. Pass a directory of only "
                "masks, or name each mask STEM_mask.png."
            )
    names = [path.relative_to(directory) for path in paths]
    real_paths = {real_directory / name for name in names}
    images = [x for x in images if real_root / x.relative_to(root) not in real_paths]
    stems = {image.stem for image in images}
    names = [x if x.stem in stems else x.with_stem(_STEM_SUFFIX.sub("", x.stem)) for x in names]
    pairs = pair_images(images, [GroundTruthEntry(directory, name) for name in names])
    return images, {image: paths[index] for image, index in pairs.items()}


def validate_masks(
    paths: Sequence[Path], class_count: int | None, progress: Progress
) -> tuple[list[MaskFile], tuple[str, ...]]:
    """Read each mask once, to check its values and to decide what 255 means.

    Returns:
        The masks, and a note if 255 is read as class 1.

    Raises:
        InputError: If a mask is unreadable or has a value that is not a class.
    """

    def has_only_black_and_white(path: Path) -> bool:
        values = _read_values(path, class_count)
        is_valid = (values >= 0) & (values < (class_count or MAX_CLASSES))
        is_valid |= values == get_ignore_value(class_count)
        if not is_valid.all():
            raise InputError(
                f"The mask {path} has the value {values[~is_valid][0]}, but the model's classes "
                f"are 0 to {(class_count or MAX_CLASSES) - 1}, and {get_ignore_value(class_count)} "
                "is ignored. Save class indices, with no antialiasing or lossy compression."
            )
        return bool(((values == 0) | (values == _WHITE)).all())

    is_binary = all(list(map_files(has_only_black_and_white, paths, progress, "Reading masks")))
    if is_binary and (class_count or 0) > 2:
        raise InputError(
            f"The masks, such as {paths[0]}, have no values other than 0 and 255, but the model "
            f"has {class_count} classes. Save each pixel's class index, with 255 to ignore it."
        )
    note = "The masks have no values other than 0 and 255, so 255 is class 1."
    return [MaskFile(path, class_count, is_binary) for path in paths], (note,) if is_binary else ()


def _read_values(path: Path, class_count: int | None) -> Mask:
    """Return the stored value of each pixel of the mask at `path`, in its EXIF orientation."""
    with open_image_file(path) as file:
        file.load()
        transpose = get_exif_transpose(file)
        image = file if transpose is None else file.transpose(transpose)
        if image.mode == "P":
            return _resolve_palette(image, class_count)
        values = np.asarray(image.getchannel(0) if image.mode == "LA" else image)
        if values.ndim == 3:
            if (values[..., :3] != values[..., :1]).any():
                raise ValueError(
                    "a mask must be grayscale or have a palette, but it has RGB colors"
                )
            values = values[..., 0]
        if values.dtype.kind == "f" and (values != np.floor(values)).any():
            raise ValueError("a mask must have class indices, but it has fractional values")
        return (values != 0 if image.mode == "1" else values).astype(np.int32)


def _resolve_palette(image: Image.Image, class_count: int | None) -> Mask:
    """Return the palette indices of `image`, or its gray levels if those are the classes.

    A PNG optimizer converts a grayscale mask to a palette of grays, in any order.
    """
    indices = np.asarray(image).astype(np.int32)
    palette = np.array(image.getpalette() or (), np.int32).reshape(-1, 3)
    used = np.flatnonzero(np.bincount(indices.ravel()))
    if used[-1] >= len(palette) or (palette != palette[:, :1]).any():
        return indices
    levels = palette[used, 0]
    are_classes = ((levels < (class_count or 64)) | (levels == _WHITE)).all()
    return palette[indices, 0] if are_classes and len(set(levels)) == len(used) else indices
