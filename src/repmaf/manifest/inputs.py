"""A model's inputs, and the generation of batches for them."""

import math
from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat, model_validator
from typing_extensions import Self

from repmaf.data.preprocessing import Pixels, Preprocessing, Side
from repmaf.manifest.probes import (
    NATURAL_PROBES,
    NOISE_PROBES,
    PHOTO_STD,
    PROBE_COUNT,
    ProbeSet,
    generate_images,
    generate_tensors,
    scale_to_bounds,
)
from repmaf.manifest.tensors import (
    INPUT_NAME,
    Tensors,
    TensorSpec,
    concatenate_batches,
    select_samples,
)
from repmaf.types import MAX_SIZES, InputKind, Size
from repmaf.utils.records import Record

MAX_INPUT_VALUES = 2**25  # The limit for one sample.


class DynamicSize(Record):
    """The input sizes of --dynamic-size, which `BackendSpec.size_policy` interprets."""

    # Those at which parity is checked, in addition to the default size.
    sizes: Annotated[tuple[tuple[Side, Side], ...], Field(min_length=1, max_length=MAX_SIZES)]
    multiple: Annotated[int, Field(ge=1)] = 1  # Of the height and the width.


class InputSpec(Record):
    """The inputs of a model: one RGB image, or the listed tensors."""

    kind: InputKind
    preprocessing: Preprocessing
    tensors: tuple[TensorSpec, ...] = ()  # Empty for a model that takes one RGB image.
    # The value range of an example RGB tensor. Probes use it if the normalization is unknown.
    image_bounds: tuple[FiniteFloat, FiniteFloat] | None = None
    dynamic_size: DynamicSize | None = None  # Of every input that is a feature map.

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.value_count > MAX_INPUT_VALUES:
            raise ValueError(
                f"one sample's inputs have {self.value_count:,} values, and the limit is "
                f"{MAX_INPUT_VALUES:,}"
            )
        return self

    @property
    def value_count(self) -> int:
        """The number of input values in one sample."""
        shapes = [tensor.shape for tensor in self.tensors] or [(3, *self.preprocessing.size)]
        return sum(map(math.prod, shapes))

    @property
    def names(self) -> list[str]:
        """The input names, in the model's order."""
        return [tensor.name for tensor in self.tensors] or [INPUT_NAME]

    @property
    def size(self) -> Size:
        """The default height and width: of the image, or else of the first feature map."""
        sizes = ((x.shape[1], x.shape[2]) for x in self.tensors if len(x.shape) == 3)
        return next(sizes, self.preprocessing.size)

    @property
    def sizes(self) -> tuple[Size, ...]:
        """The default size, followed by those of `dynamic_size`."""
        return (self.size, *(self.dynamic_size.sizes if self.dynamic_size else ()))

    def list_sample_shapes(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Return each input's default sample shape, and its dynamic height and width axes.

        The axes count the batch axis, and are empty if the size is fixed.
        """
        is_image = self.kind == "image" and not self.tensors
        image_shape = (*self.size, 3) if is_image else (3, *self.size)
        axes = ((1, 2) if is_image else (2, 3)) if self.dynamic_size else ()
        if not self.tensors:
            return [(image_shape, axes)]
        return [(x.shape, axes if x.shape[1:] == self.size else ()) for x in self.tensors]

    def replace_size(self, size: Size) -> Self:
        """Return the fixed-size spec in which each input of the default size has `size`."""
        tensors = [
            x.copy_with(shape=(x.shape[0], *size)) if x.shape[1:] == self.size else x
            for x in self.tensors
        ]
        preprocessing = self.preprocessing.copy_with(size=size)
        return self.copy_with(preprocessing=preprocessing, tensors=tensors, dynamic_size=None)

    def prepare_inputs(self, pixels: Pixels) -> Tensors:
        """Return the session inputs for uint8 NHWC `pixels`."""
        return {
            INPUT_NAME: pixels
            if self.kind == "image"
            else self.preprocessing.normalize_pixels(pixels)
        }

    def generate_probes(self, probe_set: ProbeSet = NATURAL_PROBES) -> Tensors:
        """Return the batch of `PROBE_COUNT` synthetic inputs that `probe_set` describes."""
        if self.tensors:
            return generate_tensors(probe_set, self.tensors)
        size, mean, std = self.preprocessing.size, self.preprocessing.mean, self.preprocessing.std
        # A mean of 0, or a std of 1/2, 1 or 1/255, only sets a range and is not a statistic.
        if mean is None or std is None or not all(mean):
            return self._prepare_synthetic_inputs(generate_images(probe_set, size))
        red, green, blue = (x if 0.005 < x < PHOTO_STD else PHOTO_STD for x in std)
        return self.prepare_inputs(generate_images(probe_set, size, mean, (red, green, blue)))

    def generate_extreme_inputs(self) -> Tensors:
        """Return the probes, and inputs that cause large activations: noise, black and white."""
        if self.tensors:
            return concatenate_batches([self.generate_probes(), self.generate_probes(NOISE_PROBES)])
        noise = generate_images(NOISE_PROBES, self.preprocessing.size)
        black = np.zeros_like(noise[:1])
        pixels = np.concatenate([noise, noise // 128 * 255, black, black + 255])
        return concatenate_batches([self.generate_probes(), self._prepare_synthetic_inputs(pixels)])

    def build_example_inputs(self, batch_size: int) -> Tensors:
        """Return the probes, repeated or truncated to `batch_size` samples."""
        return select_samples(self.generate_probes(), np.arange(batch_size) % PROBE_COUNT)

    def to_tensor_input(self) -> Self:
        """Return the spec of the same model with a normalized tensor as its input."""
        return self.copy_with(kind="tensor")

    def _prepare_synthetic_inputs(self, pixels: Pixels) -> Tensors:
        """Return the inputs for synthetic `pixels`, even if the normalization is unknown."""
        if self.preprocessing.mean is not None:
            return self.prepare_inputs(pixels)
        if self.image_bounds:
            planes = scale_to_bounds(pixels.transpose(0, 3, 1, 2), self.image_bounds)
            return {INPUT_NAME: np.ascontiguousarray(planes, np.float32)}
        # Probes need only a plausible range. This normalization is never applied to real images.
        preprocessing = self.preprocessing.copy_with(mean=(0.5,) * 3, std=(0.25,) * 3)
        return self.copy_with(preprocessing=preprocessing).prepare_inputs(pixels)
