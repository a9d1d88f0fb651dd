"""The base class of the Core ML session and the interpreter session."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from repmaf.backends.coreml import LABEL_NAME, PROBABILITIES_NAME
from repmaf.backends.coreml.artifact import Package, is_classifier
from repmaf.backends.session import Inputs, Session
from repmaf.errors import InputError, ParityError
from repmaf.manifest.tensors import OUTPUT_NAME, Tensors
from repmaf.utils.numerics import softmax

# The softmax is in FP32, so this covers only differences between devices.
_PROBABILITY_TOLERANCE = 1e-3


class PackageSession(Session):
    def __init__(self, package: Package) -> None:
        self.manifest = package.manifest
        self.batch_sizes = package.manifest.batches
        # Features are matched by index, since Core ML's names are restricted to identifiers.
        description = package.spec.description
        self._input_features = list(description.input)
        self._output_features = list(description.output)[-len(self.manifest.outputs) :]

    @abstractmethod
    def predict_outputs(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return all of the package's outputs for `inputs`, both by feature name."""

    def _run_batch(self, inputs: Inputs) -> Tensors:
        predictions = self.predict_outputs(self._prepare_features(inputs))
        outputs = {
            spec.name: np.array(predictions[feature.name], spec.dtype)
            for spec, feature in zip(self.manifest.outputs, self._output_features, strict=True)
        }
        if is_classifier(self.manifest) and np.isfinite(outputs[OUTPUT_NAME]).all():
            self._check_classifier_outputs(predictions, outputs[OUTPUT_NAME][0])
        return outputs

    def _prepare_features(self, inputs: Inputs) -> Tensors:
        """Return `inputs` with the package's names and types, or reject an unlisted shape."""
        features = {}
        for name, feature in zip(self.manifest.input.names, self._input_features, strict=True):
            values = inputs[name]
            shapes = [shape[1:] for shape in _list_feature_shapes(feature)]
            if values.shape[1:] not in shapes:
                raise InputError(
                    f"{name} has the sample shape {values.shape[1:]}, but the package accepts "
                    f"only {', '.join(map(str, dict.fromkeys(shapes)))}."
                )
            if self.manifest.input.kind == "tensor":
                dtype = np.float32 if values.dtype.kind == "f" else np.int32
                values = values.astype(dtype, copy=False)
            features[feature.name] = values
        return features

    def _check_classifier_outputs(
        self, predictions: Mapping[str, Any], logits: NDArray[Any]
    ) -> None:
        """Raise ParityError unless the label and probabilities in `predictions` match `logits`."""
        by_label = predictions[PROBABILITIES_NAME]
        probabilities = np.array([by_label.get(label, np.nan) for label in self.manifest.labels])
        is_close = np.abs(probabilities - softmax(logits, 0)).max() <= _PROBABILITY_TOLERANCE
        if not is_close or by_label.get(predictions[LABEL_NAME]) != probabilities.max():
            raise ParityError(
                f"The package's outputs {LABEL_NAME} and {PROBABILITIES_NAME} don't match the "
                "softmax of its logits."
            )


def _list_feature_shapes(feature: Any) -> list[tuple[int, ...]]:
    """Return the shapes that the input `feature` accepts. An image is NHWC."""
    if feature.type.HasField("imageType"):
        image = feature.type.imageType
        return [(1, size.height, size.width, 3) for size in image.enumeratedSizes.sizes or [image]]
    array = feature.type.multiArrayType
    return [tuple(entry.shape) for entry in array.enumeratedShapes.shapes or [array]]
