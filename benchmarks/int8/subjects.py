"""The models of the INT8 comparison, with their images and their stock FP32 files."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from repmaf.backends.artifacts import read_manifest
from repmaf.benchmarking.candidates import CandidateBuilder
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.data.splits import Splits
from repmaf.evaluation.gate import PREFERRED_GATE_IMAGES
from repmaf.evaluation.setup import EvaluationSetup, ModelDescription
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.evaluation import EvaluationOptions
from repmaf.progress import SILENT

_PETS_DIRECTORY = Path(__file__).parents[1] / "pets"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@dataclass(frozen=True)
class Subject:
    """A checkpoint and its data, with the formats and the options of repmaf's exports."""

    checkpoint: Path
    data: Path
    work_directory: Path
    formats: tuple[str, ...]
    export_options: dict[str, Any]
    model_options: dict[str, Any] = field(default_factory=dict)
    ground_truth: dict[str, Path] = field(default_factory=dict)

    @cached_property
    def builder(self) -> CandidateBuilder:
        """The builder of the FP32 files, which it keeps in `work_directory`."""
        checkpoint = resolve_checkpoint(self.checkpoint, CheckpointOptions(**self.model_options))
        spec = checkpoint.model.get_input_spec(checkpoint.preprocessing)
        self.work_directory.mkdir(parents=True, exist_ok=True)
        return CandidateBuilder(self.work_directory, checkpoint, spec, 1, SILENT)

    @cached_property
    def setup(self) -> EvaluationSetup:
        """The task's metric."""
        model = ModelDescription.from_manifest(read_manifest(self.builder.build_plain_onnx()))
        return EvaluationSetup(model, EvaluationOptions(**self.ground_truth))

    @cached_property
    def splits(self) -> Splits:
        """The sets that `repmaf export` uses."""
        return self.setup.load_splits(self.data, SILENT, PREFERRED_GATE_IMAGES)


def list_subjects(root: Path) -> dict[str, Subject]:
    """Return the subjects whose inputs are under `root`, by name. See run.py for the layout."""
    classifiers = {
        "MobileNetV2": ("mobilenetv2-pets.pth", "pets", 1.5),
        "MobileNetV3-Small": ("mobilenetv3-small-pets.pth", "pets", 1.5),
        "EfficientNet-B0": ("efficientnet/best.pth", "pets", 1.5),
        "MobileOne-S0": ("mobileone/best.pth", "cifar10", 1),
    }
    subjects = {
        name: Subject(
            root / checkpoint,
            root / data,
            root / "results" / name,
            ("litert",),
            {"full_integer": True, "minutes": 15, "max_drop": max_drop},
        )
        for name, (checkpoint, data, max_drop) in classifiers.items()
    }
    for name, task, directory, flag, truth, normalization in (
        ("segmenter", "segment", "segmentation", "masks", "masks", _IMAGENET),
        (
            "detector",
            "detect",
            "detection",
            "annotations",
            "labels",
            {"mean": (0, 0, 0), "std": (1, 1, 1)},
        ),
    ):
        data = root / "pets-models" / directory
        model = f"{_PETS_DIRECTORY / name}.py:{name.title()}"
        subjects[name] = Subject(
            data.parent / f"{name}.pth",
            data / "images",
            root / "results" / name,
            ("onnx", "litert", "ncnn"),
            {"max_drop": 1},
            {"model": model, "task": task, "input_size": (128, 128), "labels": data / "labels.txt"}
            | normalization,
            {flag: data / truth},
        )
    return subjects
