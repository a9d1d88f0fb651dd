from unittest.mock import Mock

import numpy as np
import pytest

from repmaf.data.directories import ImageFiles
from repmaf.data.images import ImageArray, load_image_array, load_images
from repmaf.evaluation import datasets
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import TOP1
from repmaf.manifest.inputs import InputSpec
from support import PREPROCESSING

INPUT_SPEC = InputSpec(kind="image", preprocessing=PREPROCESSING)


class ColorClassifier:
    """A fake session that predicts the brightest channel, and counts its input images."""

    def __init__(self):
        self.image_count = 0

    def run(self, inputs):
        pixels = inputs["input"]
        self.image_count += len(pixels)
        return {"logits": pixels.mean((1, 2))[:, ::-1]}


@pytest.fixture
def files(image_directory):
    return ImageFiles("images", sorted(image_directory.glob("*/*.png")), np.repeat([0, 1, 2], 5))


@pytest.fixture(params=["files", "array"])
def dataset(request, files):
    if request.param == "files":
        return files
    return ImageArray(load_images(files.paths, PREPROCESSING), files.targets)


def test_evaluator_scores_session_against_targets(dataset):
    evaluator = Evaluator(dataset, INPUT_SPEC, TOP1)
    predictions = evaluator.compute_predictions(ColorClassifier(), start=3, stop=12)
    assert predictions.tolist() == dataset.targets[3:12].tolist()
    assert evaluator.estimate_score(np.zeros(10, int)).value == 50


def test_evaluator_runs_reference_once_per_image(dataset):
    reference = ColorClassifier()
    evaluator = Evaluator(dataset, INPUT_SPEC, TOP1, reference)
    for count, drop, total_count in [(10, 50, 10), (5, 0, 10), (15, 200 / 3, 15)]:
        assert evaluator.estimate_drop(np.zeros(count, int)).value == pytest.approx(drop)
        assert reference.image_count == total_count


def test_evaluator_uses_precomputed_reference_as_targets_without_labels(files):
    unlabeled = ImageFiles(files.origin, files.paths, None)
    outputs = {"logits": np.eye(3)[[2, 2, 2, 1]]}
    evaluator = Evaluator(unlabeled, INPUT_SPEC, TOP1, reference_outputs=outputs)
    assert evaluator.estimate_score(np.full(4, 2)).value == 75
    gate = evaluator.evaluate_accuracy_gate(np.full(4, 2), ("a", "b", "c"), max_drop=1)
    assert (gate.labelled, gate.drop.value, gate.passed) == (False, 25, False)


def test_evaluate_session_decodes_each_image_once(files, monkeypatch):
    loader = Mock(wraps=load_image_array)
    monkeypatch.setattr(datasets, "load_image_array", loader)
    session, reference = ColorClassifier(), ColorClassifier()
    Evaluator(files, INPUT_SPEC, TOP1, reference).evaluate_session(session)
    decoded_count = sum(len(call.args[0]) for call in loader.call_args_list)
    assert (decoded_count, session.image_count, reference.image_count) == (15, 15, 15)
