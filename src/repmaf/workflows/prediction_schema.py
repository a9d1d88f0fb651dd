"""The schema of the report of `repmaf predict`."""

from pathlib import Path

from repmaf.types import Evidence
from repmaf.utils.records import Record


class ClassScore(Record):
    """A label and its softmax probability."""

    label: str
    probability: float


class Prediction(Record):
    """The most probable classes of one image."""

    image: Path
    top: tuple[ClassScore, ...]  # In order of decreasing probability.


class Detection(Record):
    """One object in an image."""

    label: str
    class_index: int
    score: float
    box: tuple[float, float, float, float]  # Left, top, right and bottom, in the image's pixels.


class DetectionPrediction(Record):
    """The objects in one image."""

    image: Path
    detections: tuple[Detection, ...]  # In order of decreasing score.
    drawing: Path | None = None  # The file of --draw.


class ClassFraction(Record):
    """A class, and the fraction of an image's pixels that have it."""

    label: str
    class_index: int
    fraction: float


class MaskPrediction(Record):
    """The classes in the mask of one image."""

    image: Path
    classes: tuple[ClassFraction, ...]  # In order of decreasing fraction.
    drawing: Path | None = None  # The file of --draw.
    file: Path | None = None  # The file of --save.


class EmbeddingPrediction(Record):
    """The embedding of one image."""

    image: Path
    embedding: tuple[float, ...]
    file: Path | None = None  # The file of --save.


class OutputSummary(Record):
    """One output of a generic model, for one image."""

    name: str
    shape: tuple[int, ...]  # Without the batch axis.
    dtype: str
    minimum: float
    maximum: float
    mean: float
    values: tuple[int | float, ...] | None  # In row-major order. None for a large output.


class OutputPrediction(Record):
    """The outputs of a generic model for one image."""

    image: Path
    outputs: tuple[OutputSummary, ...]
    file: Path | None = None  # The file of --save.


AnyPrediction = (
    Prediction | DetectionPrediction | MaskPrediction | EmbeddingPrediction | OutputPrediction
)


class PredictionFailure(Record):
    """An input path that could not be read."""

    path: Path
    error: str


class PredictReport(Record):
    """The result of `repmaf.predict`."""

    runtime: str
    evidence: Evidence
    predictions: tuple[AnyPrediction, ...]  # Of the type for the artifact's task.
    failures: tuple[PredictionFailure, ...] = ()
    notes: tuple[str, ...] = ()  # Counts of the files that were skipped.
