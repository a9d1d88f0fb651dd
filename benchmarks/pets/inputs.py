"""The two models' preprocessing, written without repmaf so that it can cross-check repmaf's."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

SIDE = 128
FILL = 114
SEGMENTER_NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DETECTOR_NORMALIZATION = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)


def load_stretched_image(path: Path) -> Tensor:
    """Return the image at `path` as uint8 [3, SIDE, SIDE]."""
    with Image.open(path) as image:
        return _convert_to_tensor(_resize_image(image, (SIDE, SIDE)))


def load_letterboxed_image(path: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Return uint8 [3, SIDE, SIDE], and the scale and offset that map source corners to it."""
    with Image.open(path) as image:
        source_size = np.array(image.size)
        size = np.rint(source_size * SIDE / source_size.max()).astype(int)
        offset = np.rint((SIDE - size) / 2).astype(int)
        canvas = Image.new("RGB", (SIDE, SIDE), (FILL,) * 3)
        canvas.paste(_resize_image(image, tuple(size.tolist())), tuple(offset.tolist()))
    scale = torch.tensor(size / source_size, dtype=torch.float32)
    return _convert_to_tensor(canvas), scale.repeat(2), torch.tensor(offset).repeat(2)


def normalize_images(pixels: Tensor, normalization: tuple[tuple, tuple]) -> Tensor:
    """Return `pixels` [batch, 3, H, W], from 0 to 255, as the input of a model."""
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in normalization)
    return ((pixels / 255 - mean) / std).contiguous(memory_format=torch.channels_last)


def _resize_image(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.convert("RGB").resize(size, Image.Resampling.BILINEAR)


def _convert_to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
