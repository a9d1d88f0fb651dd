"""The conversion of one image's outputs to its prediction and its files, for each task."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from repmaf.data.geometry import SourceImage
from repmaf.data.masks import NO_CLASS
from repmaf.evaluation.box_decoding import BoxDecoder
from repmaf.evaluation.metrics import Outputs, get_logits
from repmaf.evaluation.segmentation import decode_mask
from repmaf.manifest.schema import Manifest
from repmaf.options.predict import DEFAULT_MIN_SCORE, PredictOptions
from repmaf.types import DEFAULT_IOU_THRESHOLD, MAX_BOXES, Task
from repmaf.utils.files import write_atomically
from repmaf.utils.numerics import softmax
from repmaf.workflows.prediction_schema import (
    AnyPrediction,
    ClassFraction,
    ClassScore,
    Detection,
    DetectionPrediction,
    EmbeddingPrediction,
    MaskPrediction,
    OutputPrediction,
    OutputSummary,
    Prediction,
)

_MAX_REPORTED_VALUES = 1024


@dataclass(frozen=True)
class PredictionContext:
    """The artifact's manifest, the options, and each image's paths for --draw and --save."""

    manifest: Manifest
    options: PredictOptions
    drawing_paths: Mapping[Path, Path] = field(default_factory=dict)
    saved_paths: Mapping[Path, Path] = field(default_factory=dict)

    def get_label(self, class_index: int) -> str:
        """Return the label of `class_index`, or the index itself if it has none."""
        labels = self.manifest.labels
        return labels[class_index] if 0 <= class_index < len(labels) else str(class_index)


def _classify_image(
    context: PredictionContext, source: SourceImage, outputs: Outputs
) -> Prediction:
    probabilities = softmax(get_logits(outputs).astype(np.float64), axis=0)
    indices = np.argsort(-probabilities, kind="stable")[: context.options.top]
    top = (ClassScore(label=context.get_label(x), probability=probabilities[x]) for x in indices)
    return Prediction(image=source.path, top=tuple(top))


def _detect_objects(
    context: PredictionContext, source: SourceImage, outputs: Outputs
) -> DetectionPrediction:
    options = context.options
    layout = context.manifest.postprocessing.output_box_layout
    assert layout is not None
    min_score = DEFAULT_MIN_SCORE if options.score is None else options.score
    iou_threshold = DEFAULT_IOU_THRESHOLD if options.iou is None else options.iou
    decoder = BoxDecoder(layout, min_score, iou_threshold, MAX_BOXES)
    detections = tuple(
        Detection(label=context.get_label(int(index)), class_index=index, score=score, box=box)
        for *box, score, index in decoder.decode_boxes(get_logits(outputs), source).tolist()
    )
    if drawing_path := context.drawing_paths.get(source.path):
        from repmaf.workflows.drawing import draw_boxes  # Loading the font library takes time.

        write_atomically(drawing_path, draw_boxes(source, detections))
    return DetectionPrediction(image=source.path, detections=detections, drawing=drawing_path)


def _segment_image(
    context: PredictionContext, source: SourceImage, outputs: Outputs
) -> MaskPrediction:
    from repmaf.workflows.drawing import draw_mask, encode_mask

    mask = decode_mask(get_logits(outputs), source)
    fractions = np.bincount(mask[mask != NO_CLASS]) / mask.size
    classes = tuple(
        ClassFraction(label=context.get_label(index), class_index=index, fraction=fractions[index])
        for index in np.argsort(-fractions, kind="stable")[: np.count_nonzero(fractions)].tolist()
    )
    if drawing_path := context.drawing_paths.get(source.path):
        write_atomically(drawing_path, draw_mask(source, mask))
    if saved_path := context.saved_paths.get(source.path):
        write_atomically(saved_path, encode_mask(mask, len(context.manifest.labels)))
    return MaskPrediction(image=source.path, classes=classes, drawing=drawing_path, file=saved_path)


def _embed_image(
    context: PredictionContext, source: SourceImage, outputs: Outputs
) -> EmbeddingPrediction:
    embedding = get_logits(outputs).ravel()
    if saved_path := context.saved_paths.get(source.path):
        buffer = io.BytesIO()
        np.save(buffer, embedding)
        write_atomically(saved_path, buffer.getbuffer())
    return EmbeddingPrediction(image=source.path, embedding=embedding.tolist(), file=saved_path)


def _summarize_outputs(
    context: PredictionContext, source: SourceImage, outputs: Outputs
) -> OutputPrediction:
    if saved_path := context.saved_paths.get(source.path):
        write_atomically(saved_path, _encode_arrays(outputs))
    summaries = tuple(_summarize_output(name, np.asarray(x)) for name, x in outputs.items())
    return OutputPrediction(image=source.path, outputs=summaries, file=saved_path)


def _encode_arrays(arrays: Outputs) -> bytes:
    """Return an .npz file of `arrays`. `np.savez` can't store an output that is named `file`."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, values)
    return buffer.getvalue()


def _summarize_output(name: str, values: NDArray[Any]) -> OutputSummary:
    return OutputSummary(
        name=name,
        shape=values.shape,
        dtype=str(values.dtype),
        minimum=float(values.min()),
        maximum=float(values.max()),
        mean=float(values.mean(dtype=np.float64)),
        values=values.ravel().tolist() if values.size <= _MAX_REPORTED_VALUES else None,
    )


class TaskPredictor(NamedTuple):
    """How `predict` handles a task.

    Attributes:
        predict_image: Returns the prediction for one sample's outputs, and writes its files.
        option_names: The task-specific fields of `PredictOptions` that apply.
        saved_suffix: The suffix of the files of --save.
    """

    predict_image: Callable[[PredictionContext, SourceImage, Outputs], AnyPrediction]
    option_names: tuple[str, ...] = ()
    saved_suffix: str = ""


PREDICTORS: dict[Task, TaskPredictor] = {
    "classify": TaskPredictor(_classify_image),
    "segment": TaskPredictor(_segment_image, ("draw", "save"), ".png"),
    "detect": TaskPredictor(_detect_objects, ("draw", "score", "iou")),
    "embed": TaskPredictor(_embed_image, ("save",), ".npy"),
    "generic": TaskPredictor(_summarize_outputs, ("save",), ".npz"),
}
