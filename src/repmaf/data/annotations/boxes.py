"""The ground-truth boxes of one image, and the parts that their readers share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from repmaf.data.geometry import SourceImage
from repmaf.data.labels import find_matching_labels, make_index_labels
from repmaf.errors import InputError
from repmaf.types import Size
from repmaf.utils.files import translate_os_errors

# [N, 6]: left, top, right and bottom in source pixels, then a score or crowd flag, and the class.
Boxes = NDArray[np.float64]
SCORE_COLUMN = CROWD_COLUMN = 4
CLASS_COLUMN = 5

MAX_ANNOTATION_BYTES = 2**30


@dataclass(frozen=True)
class BoxAnnotation:
    """The boxes of one image.

    Attributes:
        origin: The file, and the entry in it, for error messages.
        rows: The rows of `Boxes`.
        is_normalized: Whether the corners are fractions of the image's size.
        size: The image's height and width, if the file states them.
    """

    origin: str
    rows: Sequence[Sequence[float]]
    is_normalized: bool = False
    size: Size | None = None

    def load_target(self, source: SourceImage) -> Boxes:
        """Return the boxes in the pixels of `source`, or raise InputError if its size differs."""
        if self.size:
            source.require_size(self.size, self.origin)
        boxes = np.array(self.rows, np.float64).reshape(-1, CLASS_COLUMN + 1)
        if self.is_normalized:
            boxes[:, :4] *= np.tile(source.size[::-1], 2)
        return boxes


def read_annotation_text(path: Path) -> str:
    """Return the text of the UTF-8 or UTF-16 file at `path`, or raise InputError."""
    with translate_os_errors("read", path):
        if path.stat().st_size > MAX_ANNOTATION_BYTES:
            raise InputError(
                f"{path} is over {MAX_ANNOTATION_BYTES >> 20} MB, the limit for annotations."
            )
        content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def has_class_names(labels: Sequence[str]) -> bool:
    """Return whether `labels` are names, rather than absent or only indices."""
    return tuple(labels) != make_index_labels(len(labels))


def match_class_names(names: Sequence[str], labels: Sequence[str]) -> list[int | None]:
    """Return the index in `labels` of each of `names`, or None if there isn't exactly one."""
    matches = find_matching_labels([name.strip() for name in names], labels)
    return [indices[0] if len(indices) == 1 else None for indices in matches]
