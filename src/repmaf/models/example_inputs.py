"""Input specifications inferred from a user's example batch."""

import math
from dataclasses import dataclass

from torch import Tensor

from repmaf.errors import InputError
from repmaf.fusion.fusing import to_input_tuple
from repmaf.manifest.tensors import INPUT_NAME, TensorSpec
from repmaf.types import Size

Bounds = tuple[float, float]


@dataclass(frozen=True)
class InputSignature:
    """The inputs of a model. The default is one RGB image of unknown size and value range."""

    tensors: tuple[TensorSpec, ...] = ()  # Empty if the input is one RGB image.
    image_size: Size | None = None
    image_bounds: Bounds | None = None


def infer_input_signature(example: object) -> InputSignature:
    """Return the signature of `example`, which is a tensor, a tuple of tensors, or None."""
    if example is None:
        return InputSignature()
    inputs = to_input_tuple(example)
    match [(*x.shape[1:], x.is_floating_point()) for x in inputs]:
        case [(3, height, width, True)]:
            (images,) = inputs
            # A constant example, such as zeros, specifies only a shape.
            bounds = None if images.min() == images.max() else _compute_bounds(images)
            return InputSignature(image_size=(height, width), image_bounds=bounds)
    names = [INPUT_NAME]
    if len(inputs) > 1:
        names = [f"{INPUT_NAME}{index}" for index in range(len(inputs))]
    specs = (
        build_tensor_spec(name, values, _compute_bounds(values))
        for name, values in zip(names, inputs, strict=True)
    )
    return InputSignature(tensors=tuple(specs))


def build_tensor_spec(name: str, values: Tensor, bounds: Bounds | None = None) -> TensorSpec:
    """Return the spec of one sample of the batch `values`. Every float type becomes float32."""
    dtype = "float32" if values.is_floating_point() else str(values.dtype).removeprefix("torch.")
    fields = {"name": name, "shape": values.shape[1:], "dtype": dtype, "bounds": bounds}
    return TensorSpec.parse(fields, f"tensor {name}")


def _compute_bounds(example: Tensor) -> Bounds:
    """Round the value range of `example` outward, so that a manifest reveals no user data."""
    if not example.isfinite().all():
        raise InputError("`example` contains NaN or infinity. Pass an input with finite values.")
    minimum, maximum = example.min().item(), example.max().item()
    # The bounds are integers or, for magnitudes under 1/2, multiples of a power of two.
    _, exponent = math.frexp(max(abs(minimum), abs(maximum)) or 1)
    step = min(1.0, 2.0**exponent)
    low, high = math.floor(minimum / step), math.ceil(maximum / step)
    if low == high and example.is_floating_point():
        high += 1
    return low * step, high * step
