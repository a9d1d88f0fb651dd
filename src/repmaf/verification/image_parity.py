"""The parity check on real images: an artifact's outputs against those of the float model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from repmaf.data.preprocessing import Pixels
from repmaf.manifest.postprocessing import BOX_SIZE, CANDIDATES_NAME, DETECTIONS_NAME
from repmaf.manifest.reference import Floats, compute_sketch
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.verification.parity import compute_relative_error

_MAX_MISMATCHES = 4  # Finding an image's near-ties takes up to nine runs of the float model.

# For samples, output specs and periods: `Reference.margins`, and whether integers are magnitudes.
MarginFunction = Callable[
    [Sequence[Tensors], Sequence[TensorSpec], Sequence[int]], tuple[Floats | None, bool]
]


class _Mismatch(NamedTuple):
    """An image whose discrete outputs differ. Each array is a batch of one."""

    value_count: int
    pixels: Pixels
    actual: list[NDArray[Any]]
    expected: list[NDArray[Any]]


class ImageParityCheck:
    """The largest relative error of an artifact's outputs over the batches of a dataset.

    A near-tie in argmax or top-k can change a discrete output by any amount, so `check_near_ties`
    checks those separately. The result of NMS isn't compared, since its candidates are.

    Args:
        manifest: The artifact's manifest.
        tolerance: The relative error above which a value of a discrete output counts as changed.

    Attributes:
        error: The largest error so far. It is infinite if an output is missing or not finite.
    """

    def __init__(self, manifest: Manifest, tolerance: float) -> None:
        self.error = 0.0
        self._manifest = manifest
        self._tolerance = tolerance
        self._discrete_names = _list_discrete_outputs(manifest)
        self._skipped_names = {DETECTIONS_NAME} if manifest.postprocessing.nms else set()
        self._mismatches: list[_Mismatch] = []

    def check_outputs(self, pixels: Pixels, actual: Tensors, expected: Tensors | None) -> None:
        """Update `error` for a batch. Without `expected`, only non-finite values are an error."""
        for name, values in (expected or actual).items():
            self.error = max(self.error, self._compute_error(name, actual.get(name), values))
        if expected and self._discrete_names and np.isfinite(self.error):
            self._record_mismatches(pixels, actual, expected)

    def check_near_ties(self, compute_margins: MarginFunction) -> None:
        """Update `error` for the images whose discrete outputs differ most.

        As on the probes, a value that a near-tie can change has the error of its margin.
        """
        reference = self._manifest.reference
        specs, periods = reference.outputs, reference.periods or [1] * len(reference.outputs)
        for mismatch in self._mismatches:
            sample = self._manifest.input.to_tensor_input().prepare_inputs(mismatch.pixels)
            margins, is_numeric = compute_margins([sample], specs, periods)
            actual, expected = (
                compute_sketch(outputs, specs, periods, samples_integers=True)
                for outputs in (mismatch.actual, mismatch.expected)
            )
            margins = np.ones_like(expected) if margins is None else margins
            parts = map(reference.split_by_output, (np.abs(actual - expected), expected, margins))
            for spec, differences, values, limits in zip(specs, *parts, strict=True):
                if spec.name in self._discrete_names:
                    is_index = spec.dtype != "float32" and not is_numeric
                    scale = 1 if is_index else np.abs(values).max() or 1
                    self.error = max(
                        self.error, float(np.minimum(differences / scale, limits).max())
                    )

    def _compute_error(
        self, name: str, actual: NDArray[Any] | None, expected: NDArray[Any]
    ) -> float:
        if actual is None or actual.shape != expected.shape or not np.isfinite(actual).all():
            return np.inf
        if name in self._discrete_names | self._skipped_names:
            return 0.0
        postprocessing = self._manifest.postprocessing
        boxes_name = CANDIDATES_NAME if postprocessing.nms else self._manifest.outputs[0].name
        if name != boxes_name or postprocessing.box_layout is None:
            return _compute_sample_error(actual, expected)
        if postprocessing.output_box_layout == "yolov8":
            actual, expected = actual.swapaxes(1, 2), expected.swapaxes(1, 2)
        return _compute_detector_error(actual, expected)

    def _record_mismatches(self, pixels: Pixels, actual: Tensors, expected: Tensors) -> None:
        """Keep the images that have the most changed values in their discrete outputs."""
        counts = np.zeros(len(pixels), np.int64)
        for name in self._discrete_names:
            rows, expected_rows = (x[name].reshape(len(pixels), -1) for x in (actual, expected))
            if rows.dtype.kind == "f":
                limits = self._tolerance * np.abs(expected_rows).max(axis=1, keepdims=True)
                counts += (np.abs(rows - expected_rows) > limits).sum(axis=1)
            else:
                counts += (rows != expected_rows).sum(axis=1)
        names = [output.name for output in self._manifest.outputs]
        for index in np.flatnonzero(counts).tolist():
            outputs = ([x[name][[index]] for name in names] for x in (actual, expected))
            self._mismatches.append(_Mismatch(int(counts[index]), pixels[[index]], *outputs))
        self._mismatches.sort(key=lambda mismatch: -mismatch.value_count)
        del self._mismatches[_MAX_MISMATCHES:]


def _compute_sample_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return compute_relative_error(*(x.reshape(len(x), -1) for x in (actual, expected)))


def _compute_detector_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the error of [batch, boxes, fields] outputs, whose coordinates exceed their scores."""
    box_error = _compute_sample_error(actual[..., :BOX_SIZE], expected[..., :BOX_SIZE])
    scores, expected_scores = actual[..., BOX_SIZE:], expected[..., BOX_SIZE:]
    score_error = np.abs(scores - expected_scores).max() / np.abs(expected_scores).max(initial=1)
    return max(box_error, float(score_error)) if np.isfinite(score_error) else np.inf


def _list_discrete_outputs(manifest: Manifest) -> set[str]:
    """Return the names of the outputs that are integers, or that a near-tie can reorder."""
    if manifest.postprocessing.nms:
        return set()
    outputs, reference = manifest.outputs, manifest.reference
    names = {output.name for output in outputs if output.dtype != "float32"}
    if reference.margins is not None:
        parts = zip(outputs, reference.split_by_output(reference.margins), strict=True)
        names.update(output.name for output, margins in parts if (margins < 1).any())
    return names
