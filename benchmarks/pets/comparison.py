"""Exports each model to every format in FP32, and scores the artifacts beside PyTorch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from cross_check import score_detector, score_segmenter
from detector import Detector
from inputs import DETECTOR_NORMALIZATION, SEGMENTER_NORMALIZATION, SIDE
from segmenter import Segmenter
from torch import nn

import repmaf
from repmaf.backends.registry import BACKENDS
from repmaf.backends.spec import BackendSpec
from repmaf.exporting.schema import ExportReport
from repmaf.verification.accuracy import AccuracyReport

MAX_DIFFERENCE = 0.1  # In points of each metric.
NMS_BOX_COUNT = 10


@dataclass(frozen=True)
class PetsModel:
    """A model, its dataset, and the options of its export and of `verify`."""

    name: str
    factory: Callable[[], nn.Module]
    task: str
    normalization: tuple[tuple, tuple]
    dataset_name: str
    ground_truth_option: str
    ground_truth_path: str
    score_module: Callable[[nn.Module, Path, Path], dict[str, float]]

    @property
    def model_option(self) -> str:
        return f"{Path(__file__).with_name(self.name)}.py:{self.factory.__name__}"


MODELS = (
    PetsModel(
        name="detector",
        factory=Detector,
        task="detect",
        normalization=DETECTOR_NORMALIZATION,
        dataset_name="detection",
        ground_truth_option="annotations",
        ground_truth_path="annotations/test.json",
        score_module=score_detector,
    ),
    PetsModel(
        name="segmenter",
        factory=Segmenter,
        task="segment",
        normalization=SEGMENTER_NORMALIZATION,
        dataset_name="segmentation",
        ground_truth_option="masks",
        ground_truth_path="masks/test",
        score_module=score_segmenter,
    ),
)


@dataclass(frozen=True)
class Result:
    """The scores of one artifact and of PyTorch, which are empty if the artifact can't run."""

    title: str
    evidence: str
    actual: dict[str, float]
    expected: dict[str, float]

    @property
    def difference(self) -> float:
        return max((abs(x - self.expected[name]) for name, x in self.actual.items()), default=0)


def compare_artifacts(model: PetsModel, directory: Path, formats: list[str]) -> Iterator[Result]:
    """Yield a result for each artifact, and then the cross-check of repmaf's PyTorch scores."""
    dataset = directory / model.dataset_name
    module = model.factory().eval()
    module.load_state_dict(torch.load(directory / f"{model.name}.pth"))
    images = dataset / "images/test"
    independent_scores = model.score_module(module, images, dataset / model.ground_truth_path)

    reference = None
    for backend in map(BACKENDS.get, formats):
        has_nms_variant = model.task == "detect" and backend.supports_nms
        for nms in (None, NMS_BOX_COUNT) if has_nms_variant else (None,):
            export = _export_model(model, directory, backend, nms)
            title = f"`{backend.name} --nms {nms}`" if nms else f"`{backend.name}`"
            if export.evidence == "built, not run":
                yield Result(title, export.evidence, {}, {})
                break  # An export with NMS could not be scored either.
            accuracy = _verify_artifact(model, directory, export.path)
            scores = [score for score in accuracy.scores if score.name in independent_scores]
            expected = {score.name: score.reference.value for score in scores}
            yield Result(title, export.evidence, {x.name: x.value for x in scores}, expected)
            reference = reference or expected
    if reference:
        yield Result("PyTorch, without repmaf", "run", independent_scores, reference)


def _export_model(
    model: PetsModel, directory: Path, backend: BackendSpec, nms: int | None
) -> ExportReport:
    mean, std = model.normalization
    stem = f"{model.name}-nms" if nms else model.name
    return repmaf.export(
        directory / f"{model.name}.pth",
        directory / "artifacts" / f"{stem}{backend.suffixes[0]}",
        format=backend.name,
        precision="fp32",
        model=model.model_option,
        task=model.task,
        labels=directory / model.dataset_name / "labels.txt",
        input_size=(SIDE, SIDE),
        mean=mean,
        std=std,
        nms=nms,
        threads=1,
    )


def _verify_artifact(model: PetsModel, directory: Path, artifact: Path) -> AccuracyReport:
    dataset = directory / model.dataset_name
    return repmaf.verify(
        artifact,
        checkpoint=directory / f"{model.name}.pth",
        model=model.model_option,
        data=dataset / "images/test",
        threads=1,
        **{model.ground_truth_option: dataset / model.ground_truth_path},
    ).accuracy


def build_table_rows(results: list[Result]) -> list[list[str]]:
    """Return the headings, a row for PyTorch as repmaf scores it, and one for each result."""
    reference = results[-1].expected
    rows = [["FP32", "status", *reference, "largest difference"]]
    rows.append(["PyTorch", "run", *(f"{x:.2f}" for x in reference.values()), ""])
    for result in results:
        cells = [f"{result.actual[name]:.2f}" if result.actual else "" for name in reference]
        difference = f"{result.difference:.4f}" if result.actual else ""
        rows.append([result.title, result.evidence, *cells, difference])
    return rows
