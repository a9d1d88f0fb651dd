"""The probes: synthetic inputs that every machine generates bit for bit from a `ProbeSet`.

Stored artifacts depend on these exact values, so a change needs a new `ProbeSet.kind`. Only
correctly rounded arithmetic is used: no matrix product, and no transcendental function.
"""

import hashlib
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from repmaf.data.preprocessing import Pixels
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.types import RGB, Size
from repmaf.utils.records import Record

PROBE_COUNT = 7
CONTRASTS = (1.0, 0.5, 0.25)  # The candidates, in order of preference.
# The typical pixel statistics of photographs, on a scale of 0 to 1.
PHOTO_MEAN, PHOTO_STD = 0.45, 0.25

_PATCHES_PER_AXIS = (2, 4, 8, 16, 3, 6, 32)
_NOISE_WEIGHTS = (1, 1, 2, 1, 4, 0, 6)  # In eighths.
# For each natural probe: the ellipse count, and the standard deviation of its pixel noise.
_ELLIPSE_COUNTS = (12, 24, 48, 96, 160, 240, 400)
_NOISE_LEVELS = (0.1, 0.03, 0.15, 0.05, 0.2, 0.03, 0.1)
_CHROMA = 0.35  # Relative to the luminance.


class ProbeSet(Record):
    """The parameters of an artifact's probes. Manifest format 1 has the kind `noise`."""

    kind: Literal["noise", "natural"] = "natural"
    contrasts: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1)], ...],
        Field(min_length=PROBE_COUNT, max_length=PROBE_COUNT),
    ] = (1.0,) * PROBE_COUNT


NATURAL_PROBES, NOISE_PROBES = ProbeSet(), ProbeSet(kind="noise")


def generate_bytes(seed: str, *shape: int) -> NDArray[np.uint8]:
    """Return pseudorandom bytes of `shape` by hashing `seed`. NumPy's streams vary by version."""
    stream = hashlib.shake_128(seed.encode()).digest(math.prod(shape))
    return np.frombuffer(stream, np.uint8).reshape(shape)


def generate_images(
    probe_set: ProbeSet, size: Size, mean: RGB | float = PHOTO_MEAN, std: RGB | float = PHOTO_STD
) -> Pixels:
    """Return the images of `probe_set` at `size`.

    At contrast 1, natural probes have approximately the given `mean` and `std`.
    """
    if probe_set.kind == "noise":
        return _generate_noise_images(size)
    images = np.empty((PROBE_COUNT, *size, 3), np.uint8)
    for index, (scene, contrast) in enumerate(
        zip(_generate_dead_leaves_images(size), probe_set.contrasts, strict=True)
    ):
        levels = scene * (255 * contrast * np.array(std)) + 255 * np.array(mean)
        images[index] = np.rint(levels).clip(0, 255)
    return images


def generate_tensors(probe_set: ProbeSet, inputs: Sequence[TensorSpec]) -> Tensors:
    """Return probes within the bounds of each of `inputs`. Feature maps use the probe images."""
    probes = {}
    for input_index, spec in enumerate(inputs):
        is_float = spec.dtype == "float32"
        match spec.shape:
            case (channels, height, width):
                # Only noise covers the whole range of a mask or an index map.
                images = generate_images(probe_set if is_float else NOISE_PROBES, (height, width))
                planes = images.transpose(0, 3, 1, 2).reshape(-1, height, width)
                first_planes = 3 * (np.arange(PROBE_COUNT) + input_index)
                levels = planes[np.add.outer(first_planes, np.arange(channels)) % len(planes)]
            case _:
                levels = generate_bytes(f"input {input_index}", PROBE_COUNT, *spec.shape)
        values = scale_to_bounds(levels, spec.bounds or (0, 1))
        probes[spec.name] = (values if is_float else values.round()).astype(spec.dtype)
    return probes


def scale_to_bounds(levels: NDArray[np.uint8], bounds: tuple[float, float]) -> NDArray[np.float64]:
    """Map the 8-bit `levels` linearly to the interior of `bounds`."""
    low, high = bounds
    return low + (high - low) * (levels.astype(np.float64) + 0.5) / 256


def _generate_noise_images(size: Size) -> Pixels:
    """Return saturated patches under white noise, which lie outside most training sets."""
    images = np.empty((PROBE_COUNT, *size, 3), np.uint8)
    for index, (patch_count, weight) in enumerate(
        zip(_PATCHES_PER_AXIS, _NOISE_WEIGHTS, strict=True)
    ):
        rows, columns = (np.arange(side) * patch_count // side for side in size)
        patches = generate_bytes(f"patches {index}", patch_count, patch_count, 3).astype(np.int64)
        noise = generate_bytes(f"grain {index}", *size, 3).astype(np.int64)
        images[index] = (patches[rows][:, columns] * (8 - weight) + noise * weight) // 8
    return images


@lru_cache(maxsize=2)
def _generate_dead_leaves_images(size: Size) -> NDArray[np.float32]:
    return np.stack([_generate_dead_leaves_image(index, size) for index in range(PROBE_COUNT)])


def _generate_dead_leaves_image(index: int, size: Size) -> NDArray[np.float32]:
    """Return a dead-leaves image with about unit variance.

    Overlapping ellipses whose areas follow a power law have the edges and the spectrum of a
    photograph.
    """
    scene = np.zeros((3, *size), np.float32)
    rows, columns = ((np.arange(side) + 0.5) / side * 2 - 1 for side in size)
    parameters = _generate_uniform_values(f"ellipses {index}", _ELLIPSE_COUNTS[index], 10)
    for rank, (y, x, aspect, shear, luminance, slope_u, slope_v, *chroma) in enumerate(parameters):
        radius = 0.8 / math.sqrt(rank) if rank else 8  # The first one is the background.
        dy, dx = (rows - y) / radius * (1 + aspect / 2), (columns - x) / radius * (1 - aspect / 2)
        window = slice(*np.searchsorted(dy, [-1, 1])), slice(*np.searchsorted(dx, [-1.5, 1.5]))
        v = dy[window[0], None]
        u = dx[window[1]] + shear / 2 * v
        mask, shading = u * u + v * v < 1, (slope_u * u + slope_v * v) / 2
        for plane, tint in zip(scene, chroma, strict=True):
            np.copyto(plane[window], shading + 1.5 * (luminance + _CHROMA * tint), where=mask)
    blurred = _blur_rows(_blur_rows(scene.T).swapaxes(0, 1))
    noise = _generate_uniform_values(f"noise {index}", *size, 1) * (
        math.sqrt(3) * _NOISE_LEVELS[index]
    )
    return (blurred + noise).astype(np.float32)


def _generate_uniform_values(seed: str, *shape: int) -> NDArray[np.float64]:
    return scale_to_bounds(generate_bytes(seed, *shape), (-1, 1))


def _blur_rows(image: NDArray[np.float32]) -> NDArray[np.float32]:
    padded = np.concatenate([image[:1], image, image[-1:]])
    return np.asarray((padded[:-2] + padded[2:] + 4 * image) / 6, np.float32)
