"""The mapping between the inputs of a source ONNX file and those of its exports."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.backends.onnx.source_file import SourceFile
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.graph.interface import find_pixel_values
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import MAX_VALUES
from repmaf.manifest.tensors import INPUT_NAME, OUTPUT_NAME, Tensors, TensorSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import Size

# A manifest always has a preprocessing, even if the model takes no image.
_PLACEHOLDER_SIZE = (32, 32)
# The tensor form of an 8-bit image is its pixel values, since the model normalizes them itself.
_PIXEL_MEAN, _PIXEL_STD = (0.0,) * 3, (1 / 255,) * 3
# Without --mean and --std, probes have this range, which every usual normalization includes.
_PROBE_BOUNDS = (0, 1)
_IMAGE_CHANNEL_COUNTS = (1, 3, 4)

SampleShape = tuple[int | None, ...]  # None is a symbolic dimension.


@dataclass(frozen=True)
class SourceInputs:
    """The inputs of a source ONNX file.

    Attributes:
        spec: The inputs of an export, with the kind "tensor".
        names: The file's name of each input.
        batch_size: The fixed batch size, or None if the batch axis is symbolic.
        is_nhwc: Whether the file takes one RGB image with its channels last.
        is_uint8: Whether the file takes one 8-bit RGB image.
        has_symbolic_size: Whether the file declares a symbolic height and width.
    """

    spec: InputSpec
    names: tuple[str, ...]
    batch_size: int | None
    is_nhwc: bool = False
    is_uint8: bool = False
    has_symbolic_size: bool = False

    def convert_inputs(self, inputs: Mapping[str, NDArray[Any]]) -> Tensors:
        """Return `inputs`, which match `spec`, with the file's names, layout and type."""
        arrays = [inputs[name] for name in self.spec.names]
        if self.is_uint8:
            mean, std = np.reshape(self.spec.preprocessing.require_normalization(), (2, 3, 1, 1))
            arrays = [np.rint(255 * (arrays[0] * std + mean)).astype(np.uint8)]
        if self.is_nhwc:
            arrays = [arrays[0].transpose(0, 2, 3, 1)]
        return dict(zip(self.names, map(np.ascontiguousarray, arrays), strict=True))


def resolve_source_inputs(file: SourceFile, options: CheckpointOptions) -> SourceInputs:
    """Return the inputs of `file`, with the size and the preprocessing of `options`.

    Raises:
        InputError: If an input has no batch axis, an unknown size or an unsupported type, or if
            `options` contradict the file.
    """
    values = list(file.model.graph.inputs)
    if not values:
        raise InputError(f"{file.path} has no input.")
    shapes = [_get_declared_shape(value, file.path) for value in values]
    batch_sizes = {shape[0] for shape in shapes}
    if len(batch_sizes) > 1:
        raise InputError(
            f"Each input of {file.path} must have the batch first, but they are "
            f"{'; '.join(f'{x.name}: {x.shape}' for x in values)}."
        )
    has_symbolic_size = any(None in shape[1:] for shape in shapes)
    sample_shapes = [
        _resolve_sample_shape(value, shape[1:], options.input_size, file.path)
        for value, shape in zip(values, shapes, strict=True)
    ]
    first, shape = values[0], sample_shapes[0]
    is_uint8 = first.dtype == ir.DataType.UINT8 and bool(find_pixel_values(first))
    is_image = len(values) == 1 and len(shape) == 3 and 3 in (shape[0], shape[2])
    is_image &= is_uint8 or first.dtype == ir.DataType.FLOAT
    is_nhwc = is_image and shape[0] != 3
    if is_image:
        size = (shape[0], shape[1]) if is_nhwc else (shape[1], shape[2])
        spec = _build_image_spec(size, is_uint8, options, file.path)
    else:
        spec = _build_tensors_spec(values, sample_shapes, options, file.path)
    if not has_symbolic_size and options.input_size not in (None, spec.size):
        raise InputError(
            f"{file.path} has the fixed input shape {first.shape}, which --input-size can't "
            "change. Remove it, or export the file with a symbolic height and width."
        )
    batch_size = batch_sizes.pop()
    if (batch_size or 1) * spec.value_count > MAX_VALUES:
        raise InputError(
            f"{file.path} has a fixed batch size of {batch_size}, which exceeds the limit of "
            f"{MAX_VALUES:,} input values. Export it with a batch size of 1, or a dynamic one."
        )
    names = tuple(str(value.name) for value in values)
    return SourceInputs(spec, names, batch_size, is_nhwc, is_image and is_uint8, has_symbolic_size)


def sanitize_output_names(names: Mapping[str, str]) -> dict[str, str]:
    """Return `names`, with each value reduced to a unique name that every format accepts."""
    sanitized: dict[str, str] = {}
    for index, (source_name, name) in enumerate(names.items()):
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name):
            name = "_".join(re.findall("[A-Za-z0-9]+", name))
            name = name if name[:1].isalpha() else f"output{name}"
        while name in sanitized.values() or name.startswith(INPUT_NAME) or name == OUTPUT_NAME:
            name = f"output{index}_{name}"
        sanitized[source_name] = name
    return sanitized


def _get_declared_shape(value: ir.Value, path: Path) -> SampleShape:
    if not isinstance(value.type, ir.TensorType) or not value.shape:
        raise InputError(
            f"The input {value.name} of {path} must be a tensor with the batch first, but it has "
            f"the type {value.type} and the shape {value.shape}."
        )
    # Some exporters write a symbolic dimension as -1 or 0.
    return tuple(size if isinstance(size, int) and size > 0 else None for size in value.shape)


def _resolve_sample_shape(
    value: ir.Value, shape: SampleShape, size: Size | None, path: Path
) -> tuple[int, ...]:
    """Return `shape`, with `size` as its symbolic height and width."""
    symbolic_axes = {axis for axis, length in enumerate(shape) if length is None}
    sizes: dict[int, int] = {}
    if symbolic_axes:
        is_nhwc = shape[0] is None and shape[-1] in _IMAGE_CHANNEL_COUNTS
        axes = (0, 1) if is_nhwc else (1, 2)
        if len(shape) != 3 or not symbolic_axes.issubset(axes):
            raise InputError(
                f"The input {value.name} of {path} has the shape {value.shape}, but only its "
                "batch size, height and width may be symbolic. Export it with the others fixed."
            )
        if size is None:
            raise InputError(
                f"The input {value.name} of {path} has the symbolic shape {value.shape}. Set its "
                "height and width with --input-size HxW, in `repmaf export` or `repmaf bench`."
            )
        sizes = dict(zip(axes, size, strict=True))
        if any(shape[axis] not in (None, length) for axis, length in sizes.items()):
            raise InputError(
                f"--input-size {size[0]}x{size[1]} doesn't match the shape {value.shape} of the "
                f"input {value.name} of {path}."
            )
    return tuple(length or sizes[axis] for axis, length in enumerate(shape))


def _build_image_spec(
    size: Size, is_uint8: bool, options: CheckpointOptions, path: Path
) -> InputSpec:
    _, mean, std, resize, fill = options.preprocessing_overrides
    if is_uint8:
        if (mean, std) not in ((None, None), (_PIXEL_MEAN, _PIXEL_STD)):
            raise InputError(
                f"{path} takes 8-bit pixels and normalizes them itself. Remove --mean and --std."
            )
        mean, std = _PIXEL_MEAN, _PIXEL_STD
    preprocessing = Preprocessing.parse({"size": size}, f"input of {path}")
    preprocessing = preprocessing.apply_options(None, mean, std, resize, fill)
    bounds = _PROBE_BOUNDS if mean is None else None
    fields = {"kind": "tensor", "preprocessing": preprocessing, "image_bounds": bounds}
    return InputSpec.parse(fields, f"input of {path}")


def _build_tensors_spec(
    values: list[ir.Value], shapes: list[tuple[int, ...]], options: CheckpointOptions, path: Path
) -> InputSpec:
    tensors = []
    for index, (value, shape) in enumerate(zip(values, shapes, strict=True)):
        assert value.dtype is not None
        fields = {
            "name": f"{INPUT_NAME}{index}" if len(values) > 1 else INPUT_NAME,
            "shape": shape,
            "dtype": "float32" if value.dtype == ir.DataType.FLOAT else value.dtype.name.lower(),
            "bounds": (0, 255) if value.dtype == ir.DataType.UINT8 else _PROBE_BOUNDS,
        }
        tensors.append(TensorSpec.parse(fields, f"input {value.name} of {path}"))
    if options.mean or options.std or options.resize or options.fill is not None:
        raise InputError(
            f"--mean, --std, --resize and --fill are for one RGB image, but {path} takes "
            f"{'; '.join(map(str, tensors))}."
        )
    preprocessing = Preprocessing(size=_PLACEHOLDER_SIZE)
    spec_fields = {"kind": "tensor", "preprocessing": preprocessing, "tensors": tensors}
    return InputSpec.parse(spec_fields, f"input of {path}")
