import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.metrics import jaccard_score

from repmaf.data.images import ImageArray
from repmaf.evaluation.evaluation import Evaluation
from repmaf.evaluation.segmentation import MaskAgreement, MeanIoU, decode_mask
from repmaf.utils.numerics import build_object_array
from support import generate_noise
from task_support import build_source


@pytest.mark.parametrize("size", [(37, 53), (7, 9)])
def test_decode_mask_matches_torch_interpolation(size):
    logits = generate_noise(5, 12, 16)
    resized = torch.nn.functional.interpolate(torch.tensor(logits)[None], size, mode="bilinear")
    assert (decode_mask(logits, build_source(size, (48, 64))) == resized[0].argmax(0).numpy()).all()


def test_decode_mask_accepts_one_channel_and_integer_outputs():
    logits = generate_noise(1, 8, 8)
    expected = logits[0] > 0
    for output in (logits, 1 / (1 + np.exp(-logits)), expected, expected[None].astype(np.uint8)):
        assert (decode_mask(output, build_source((8, 8))) == expected).all()


def test_decode_mask_predicts_no_class_for_cropped_or_non_finite_pixels():
    logits = np.ones((2, 4, 4), np.float32)
    source = build_source((4, 6), (4, 4), resize="crop")
    assert decode_mask(logits, source)[0].tolist() == [-1, 0, 0, 0, 0, -1]
    logits[0, 0, 0] = np.nan
    assert (decode_mask(logits, source) == -1).all()


def generate_masks(count, error_rate, seed):
    """Return predictions and targets of 4 classes. The error rate varies between the images."""
    generator = np.random.default_rng(seed)
    targets = generator.integers(-1, 4, (count, 6, 5))
    is_wrong = generator.random(targets.shape) < 2 * error_rate * generator.random((count, 1, 1))
    return np.where(is_wrong, generator.integers(-1, 5, targets.shape), targets), targets


def test_miou_matches_scikit_learn():
    predictions, targets = generate_masks(20, 0.3, seed=0)
    miou, accuracy = MeanIoU().estimate_scores(MeanIoU().compute_statistics(predictions, targets))
    actual, expected = predictions[targets >= 0], targets[targets >= 0]
    reference = jaccard_score(expected, actual, labels=range(5), average="macro")
    assert miou.value == pytest.approx(100 * reference)
    assert accuracy.value == pytest.approx(100 * (actual == expected).mean())
    assert MaskAgreement().compute_score(predictions, targets) == pytest.approx(accuracy.value)


def test_miou_intervals_cover_population_score_and_drop():
    metric = MeanIoU()
    metric.resample_count = 100
    candidate, reference = (
        metric.compute_statistics(*generate_masks(2000, rate, seed=0)) for rate in (0.3, 0.27)
    )
    population = metric.estimate_scores(candidate, reference)[0]
    samples = np.arange(2000).reshape(40, -1)
    scores = [metric.estimate_scores(candidate[x], reference[x])[0] for x in samples]
    assert np.mean([x.low <= population.value <= x.high for x in scores]) > 0.8
    assert np.mean([x.drop.low <= population.drop.value <= x.drop.high for x in scores]) > 0.8
    assert population.drop.low > 0
    assert all(x.drop.high - x.drop.low < (x.high - x.low) / 2 for x in scores)


def test_evaluation_memory_does_not_grow_with_mask_pixels():
    source = build_source((300, 300), (8, 8))
    images = ImageArray(np.zeros((20, 8, 8, 3), np.uint8), None, build_object_array([source] * 20))
    outputs = {"output": generate_noise(20, 2, 8, 8)}
    evaluation = Evaluation(MeanIoU())
    tracemalloc.start()
    evaluation.add_batch(images, outputs, {"output": -outputs["output"]})
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    mask_bytes = 4 * 300 * 300
    assert (retained_bytes < mask_bytes, peak_bytes < 10 * mask_bytes) == (True, True)
    gate = evaluation.evaluate_accuracy_gate((), max_drop=1)
    assert (gate.passed, gate.drop.value) == (False, pytest.approx(100, abs=0.01))
