"""The task table. To add a task, write its `Metric` and add a row to `TASKS`."""

from collections.abc import Callable, Sequence

from repmaf.errors import InputError
from repmaf.evaluation.detection import MeanAveragePrecision
from repmaf.evaluation.metrics import TOP1, Metric
from repmaf.evaluation.segmentation import MeanIoU
from repmaf.evaluation.similarity import CosineSimilarity, OutputSimilarity
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.tensors import TensorSpec
from repmaf.types import Task

MetricFactory = Callable[[Sequence[TensorSpec], Postprocessing], Metric]


def _build_detection_metric(
    outputs: Sequence[TensorSpec], postprocessing: Postprocessing
) -> Metric:
    assert postprocessing.output_box_layout is not None
    return MeanAveragePrecision(postprocessing.output_box_layout)


# For each value of --task, a function from a model's outputs and postprocessing to its metric.
TASKS: dict[Task, MetricFactory] = {
    "classify": lambda outputs, postprocessing: TOP1,
    "segment": lambda outputs, postprocessing: MeanIoU(),
    "detect": _build_detection_metric,
    "embed": lambda outputs, postprocessing: CosineSimilarity(),
    "generic": lambda outputs, postprocessing: OutputSimilarity(outputs),
}


def require_image_input(input_spec: InputSpec, subject: str) -> None:
    """Raise InputError, starting with `subject`, unless image files can be converted to the input.

    That requires a model that takes one RGB image, with a known normalization.
    """
    if input_spec.tensors:
        inputs = "; ".join(map(str, input_spec.tensors))
        raise InputError(f"{subject} needs a model that takes one RGB image, not {inputs}.")
    input_spec.preprocessing.require_normalization()
