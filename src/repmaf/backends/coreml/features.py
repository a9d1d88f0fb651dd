"""What a package declares: its inputs, the types of its outputs, and its deployment target."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from repmaf.backends.coreml.artifact import import_coremltools, to_mil_name
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import INPUT_NAME, TensorSpec


@dataclass(frozen=True)
class InputFeature:
    """One input of a package."""

    name: str
    is_image: bool
    dtype: str  # The model's own type.
    shapes: list[tuple[int, ...]]  # The enumerated shapes, with the default first. Images are NCHW.

    @property
    def dynamic_axes(self) -> list[int]:
        """The axes whose size differs between the shapes."""
        return np.flatnonzero(np.ptp(self.shapes, axis=0)).tolist()

    def build_type(self) -> Any:
        """Return the input as coremltools' `convert` takes it."""
        ct = import_coremltools()
        shape = ct.EnumeratedShapes(self.shapes) if len(self.shapes) > 1 else self.shapes[0]
        if self.is_image:
            # ImageType's scale is one number for all channels, so the graph normalizes instead.
            return ct.ImageType(self.name, shape, color_layout=ct.colorlayout.RGB)
        return ct.TensorType(self.name, shape, get_feature_dtype(self.dtype))


def list_input_features(manifest: Manifest) -> list[InputFeature]:
    """Return each input of `manifest`, at every combination of its batch sizes and sizes."""
    spec = manifest.input
    variants = [_list_input_tensors(spec.replace_size(size)) for size in spec.sizes]
    features = []
    for tensors in zip(*variants, strict=True):
        shapes = [(batch, *x.shape) for x in tensors for batch in manifest.batches.listed]
        name = to_mil_name(tensors[0].name)
        is_image = spec.kind == "image"
        features.append(InputFeature(name, is_image, tensors[0].dtype, list(dict.fromkeys(shapes))))
    return features


def get_feature_dtype(dtype: str) -> type:
    """Return the type of the package's input or output for a tensor of `dtype`."""
    return np.float32 if dtype == "float32" else np.int32


def get_minimum_target(manifest: Manifest) -> Any:
    """Return the minimum deployment target for `manifest`. Integer activations require iOS 17."""
    targets = import_coremltools().target
    return targets.iOS17 if manifest.quantization else targets.iOS16


def _list_input_tensors(spec: InputSpec) -> tuple[TensorSpec, ...]:
    return spec.tensors or (TensorSpec(name=INPUT_NAME, shape=(3, *spec.size)),)
