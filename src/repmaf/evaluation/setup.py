"""The metric and the images that --data, --masks, --annotations and --metric specify."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.data.directories import ImageFiles
from repmaf.data.ground_truth import (
    find_annotated_images,
    find_masked_images,
    find_unlabeled_images,
    list_unlabeled_splits,
)
from repmaf.data.holdout import HeldOutLimits
from repmaf.data.layout import has_class_directories
from repmaf.data.splits import Splits, find_evaluation_files
from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.evaluation.datasets import Dataset
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.tasks import TASKS, require_image_input
from repmaf.evaluation.user_metric import UserMetric
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import TensorSpec
from repmaf.options.evaluation import EvaluationOptions
from repmaf.progress import SILENT, Progress
from repmaf.types import Task

if TYPE_CHECKING:
    from repmaf.backends.session import Session
    from repmaf.checkpoints.format import Checkpoint

_GROUND_TRUTH_FLAGS = {"segment": "--masks", "detect": "--annotations"}
_CROP_NOTE = "The input is a center crop, so ground truth outside it counts as missed."


def describe_missing_comparison(task: str) -> str:
    """Return the note for a model of `task` that has neither ground truth nor a float model."""
    ground_truth = {**_GROUND_TRUTH_FLAGS, "classify": "class directories"}.get(task)
    alternative = f", or {ground_truth} for the ground truth" if ground_truth else ""
    return (
        "The outputs were not compared with anything. Add --checkpoint or --model for the float "
        f"model{alternative}."
    )


@dataclass(frozen=True)
class ModelDescription:
    """The properties of an artifact or a checkpoint that determine how it is evaluated."""

    task: Task
    input_spec: InputSpec
    outputs: tuple[TensorSpec, ...]
    postprocessing: Postprocessing
    labels: tuple[str, ...]
    held_out: HeldOutLimits
    explicit_labels: bool

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "ModelDescription":
        """Describe the artifact that has `manifest`."""
        return cls(
            task=manifest.task,
            input_spec=manifest.input,
            outputs=manifest.outputs,
            postprocessing=manifest.postprocessing,
            labels=manifest.labels,
            held_out=manifest.held_out,
            explicit_labels=manifest.explicit_labels,
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: "Checkpoint") -> "ModelDescription":
        """Describe `checkpoint`, with its task applied."""
        model = checkpoint.model
        return cls(
            task=model.task,
            input_spec=model.get_input_spec(checkpoint.preprocessing),
            outputs=model.get_output_specs(checkpoint.preprocessing),
            postprocessing=model.postprocessing,
            labels=checkpoint.labels,
            held_out=checkpoint.held_out,
            explicit_labels=checkpoint.explicit_labels,
        )


class EvaluationSetup:
    """The validated evaluation options of a command, for one model.

    Args:
        model: The model to evaluate.
        options: The values of --masks, --annotations and --metric.

    Raises:
        InputError: If the model can't take image files, or an option doesn't suit its task.
        RuntimeUnavailableError: If --annotations is set and pycocotools is not installed.
    """

    def __init__(self, model: ModelDescription, options: EvaluationOptions) -> None:
        require_image_input(model.input_spec, "--data")
        for task, flag in _GROUND_TRUTH_FLAGS.items():
            if getattr(options, flag.removeprefix("--")) is not None and model.task != task:
                raise InputError(
                    f"{flag} is for a model with --task {task}, but this model's task is "
                    f"{model.task}."
                )
        if options.annotations is not None and not find_spec("pycocotools"):
            raise RuntimeUnavailableError(
                "--annotations requires pycocotools, which is not installed. "
                "Run `pip install pycocotools`."
            )
        self.model = model
        self.metric = TASKS[model.task](model.outputs, model.postprocessing)
        self.user_metric = None if options.metric is None else UserMetric(options.metric)
        self._options = options

    def find_images(
        self, root: Path, progress: Progress, prefers_validation: bool = False
    ) -> ImageFiles:
        """Return the evaluation images under `root` with any ground truth, and log their notes.

        Raises:
            InputError: If there are no images, or the ground truth is incomplete or malformed.
        """
        model, options = self.model, self._options
        if model.task == "classify" and has_class_directories(root, model.labels):
            return find_evaluation_files(
                root, model.labels, model.held_out, progress, model.explicit_labels
            )
        if options.masks is not None:
            files = find_masked_images(
                root, Path(options.masks), model.labels, progress, prefers_validation
            )
        elif options.annotations is not None:
            files = find_annotated_images(
                root, Path(options.annotations), model.labels, prefers_validation
            )
        else:
            files = find_unlabeled_images(root)
        preprocessing = model.input_spec.preprocessing
        is_cropped = preprocessing.resize == "crop" or (preprocessing.crop_share or 1) < 1
        if is_cropped and files.targets is not None:
            files = replace(files, notes=(*files.notes, _CROP_NOTE))
        for note in files.notes:
            progress.log(note)
        return files

    def load_splits(self, root: Path, progress: Progress, min_test_count: int = 0) -> Splits:
        """Return disjoint calibration, validation and test sets of the images under `root`.

        With --masks or --annotations, only the splits that have ground truth are evaluated.

        Raises:
            InputError: If the images or their ground truth are invalid, or a set would be empty.
        """
        model, options = self.model, self._options
        preprocessing = model.input_spec.preprocessing
        if model.task == "classify":
            return Splits.for_model(root, model, preprocessing, progress, min_test_count)
        ground_truth = options.masks or options.annotations
        path = None if ground_truth is None else Path(ground_truth)
        splits = list_unlabeled_splits(root, path, has_masks=options.masks is not None)
        if path:
            test = self.find_images(root, progress)
            evaluation_sets = {"test": test}
            if {"val", "test"} <= splits.keys():
                validation = self.find_images(root, SILENT, prefers_validation=True)
                evaluation_sets |= {} if validation.paths == test.paths else {"val": validation}
            training = splits.get("train")
            if training and test.paths[0] in training.paths:
                splits = {"train": test}
            else:
                splits = ({"train": training} if training else {}) | evaluation_sets
        return Splits(root, (), preprocessing, (), progress, False, min_test_count, splits)

    def create_evaluator(self, dataset: Dataset, reference: "Session | None") -> Evaluator:
        """Return the evaluator of `dataset`. `reference` is the float model, with a tensor input.

        Raises:
            InputError: If the user's metric needs ground truth or a reference that is missing.
        """
        if self.user_metric:
            self.user_metric.require_arguments(dataset.targets is not None, reference is not None)
        input_spec = self.model.input_spec.to_tensor_input()
        return Evaluator(dataset, input_spec, self.metric, reference, user_metric=self.user_metric)
