import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import batched_nms, box_convert, box_iou

from repmaf.evaluation.box_decoding import BoxDecoder
from repmaf.evaluation.coco_evaluation import CocoEvaluation
from repmaf.evaluation.detection import MatchedBoxes, MeanAveragePrecision
from repmaf.utils.numerics import build_object_array
from task_support import build_source

SEEDS = st.integers(0, 10**6)


@settings(max_examples=15)
@given(seed=SEEDS)
def test_decode_boxes_matches_torchvision_in_each_layout(seed):
    generator = np.random.default_rng(seed)
    centers, sizes = generator.uniform(40, 60, (80, 2)), generator.uniform(10, 40, (80, 2))
    objectness, class_scores = generator.random((80, 1)), generator.random((80, 3))
    corners = box_convert(torch.tensor(np.hstack([centers, sizes])), "cxcywh", "xyxy")
    scores, classes = torch.tensor(objectness * class_scores).max(1)
    kept = batched_nms(corners, scores, classes, 0.5)
    expected = torch.column_stack([corners, scores, classes])[kept[scores[kept] >= 0.2]].numpy()
    outputs = {
        "yolov5": np.hstack([centers, sizes, objectness, class_scores]),
        "yolov8": np.hstack([centers, sizes, objectness * class_scores]).T,
        "yolov10": np.vstack([np.zeros((2, 6)), expected[::-1]]),
    }
    for layout, output in outputs.items():
        actual = BoxDecoder(layout, 0.2, 0.5, 20).decode_boxes(output, build_source((100, 100)))
        np.testing.assert_allclose(actual, expected[:20])


def test_decode_boxes_clips_to_image_and_drops_box_in_padding():
    output = np.array([[-4, 2, 4, 8, 0.9, 0], [0, 0, 8, 3, 0.8, 1]])
    source = build_source((80, 160), (16, 16), resize="pad")
    actual = BoxDecoder("yolov10", 0, 0.7, 9).decode_boxes(output, source)
    assert actual.tolist() == [[0, 0, 40, 40, 0.9, 0]]


def generate_samples(seed, count=12, crowd_rate=0.0):
    """Return detections near the targets, with duplicates and errors. Some images are empty."""
    generator = np.random.default_rng(seed)
    samples = []
    for index in range(count):
        box_count = (index + 1) % 4
        corners = generator.uniform(0, 60, (box_count, 2))
        corners = np.hstack([corners, corners + generator.uniform(20, 40, (box_count, 2))])
        is_crowd = generator.random(box_count) < crowd_rate
        targets = np.column_stack([corners, is_crowd, generator.integers(3, size=box_count)])
        boxes = np.vstack(
            [targets.repeat(generator.integers(3, size=box_count), 0), [0, 0, 30, 30, 0, index % 4]]
        )
        boxes[:, :4] += generator.uniform(-4, 4, (len(boxes), 4))
        boxes[:, 4] = generator.random(len(boxes))
        samples.append((boxes[: len(boxes) * (index % 5 > 0)], targets))
    return samples


def compute_average_precision(samples, class_index, threshold):
    """COCO's definition, with no crowds, in plain Python."""
    results, target_count = [], 0
    for boxes, targets in samples:
        remaining = [x[:4] for x in targets.tolist() if x[5] == class_index]
        target_count += len(remaining)
        for box in sorted((x for x in boxes.tolist() if x[5] == class_index), key=lambda x: -x[4]):
            ious = box_iou(torch.tensor([box[:4]]), torch.tensor(remaining).reshape(-1, 4))[0]
            is_correct = bool(remaining) and bool(ious.max() >= threshold)
            if is_correct:
                remaining.pop(ious.argmax())
            results.append((-box[4], is_correct))
    correct_counts = np.cumsum([is_correct for _, is_correct in sorted(results)])
    points = [(x / target_count, x / (rank + 1)) for rank, x in enumerate(correct_counts)]
    levels = np.linspace(0, 1, 101)
    return np.mean([max((p for recall, p in points if recall >= x), default=0) for x in levels])


def test_map_matches_independent_computation():
    samples = generate_samples(0, count=24)
    thresholds = np.linspace(0.5, 0.95, 10)
    expected = [[compute_average_precision(samples, x, y) for x in range(3)] for y in thresholds]
    scores = MeanAveragePrecision("yolov8").estimate_scores(build_object_array(samples))
    assert [x.value for x in scores] == pytest.approx(
        [100 * np.mean(expected), 100 * np.mean(expected[0])]
    )
    assert all(0 < x.low < x.value < x.high < 100 for x in scores)


def test_map_interval_surrounds_score_with_few_boxes_per_class():
    samples = generate_samples(1, count=200)
    for index, (boxes, targets) in enumerate(samples):
        boxes[:, 5] = targets[:, 5] = index % 23
    score = MeanAveragePrecision("yolov8").estimate_scores(build_object_array(samples))[0]
    assert score.value - score.low == pytest.approx(score.high - score.value, rel=0.3)


@settings(max_examples=15)
@given(seed=SEEDS)
def test_weighted_precision_equals_pycocotools_on_repeated_images(seed):
    samples = generate_samples(seed, crowd_rate=0.2)
    indices = np.sort(np.random.default_rng(seed).integers(12, size=12))
    expected = CocoEvaluation([samples[x] for x in indices], 100).compute_average_precisions(None)
    weights = np.bincount(indices, minlength=12)
    actual = CocoEvaluation(samples, 100).compute_average_precisions(weights)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize(("is_crowd", "expected"), [(1, 100), (0, 50 * 51 / 101)])
def test_detection_inside_crowd_is_ignored(is_crowd, expected):
    targets = np.array([[0, 0, 10, 10, 0, 0], [20, 20, 90, 90, is_crowd, 0]], float)
    boxes = np.array([[30, 30, 40, 40, 0.9, 0], [0, 0, 10, 10, 0.5, 0]])
    assert MeanAveragePrecision("yolov8").compute_score([boxes], [targets]) == pytest.approx(
        expected
    )


def test_map_is_zero_without_detections_and_undefined_with_only_crowds():
    metric = MeanAveragePrecision("yolov8")
    boxes, targets = np.empty((0, 6)), np.array([[0, 0, 10, 10, 0, 0.0]])
    assert metric.compute_score([boxes], [targets]) == 0
    targets[0, 4] = 1
    assert metric.estimate_scores(metric.compute_statistics([boxes], [targets])) == ()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([[0, 0, 10, 11, 0.24, 0]], 100),
        ([[0, 0, 10, 10, 0.26, 0], [50, 50, 60, 60, 0.2, 0]], 100),
        ([[0, 0, 10, 10, 0.26, 0]] * 2, 200 / 3),
        ([[0, 0, 10, 10, 0.26, 1]], 0),
        ([[0, 0, 10, 10, 0.5, 0]], 0),
        ([[5, 0, 15, 10, 0.26, 0]], 0),
        ([], 0),
    ],
)
def test_matched_boxes_allow_only_small_changes(rows, expected):
    reference = np.array([[0, 0, 10, 10, 0.26, 0]])
    actual = MatchedBoxes("yolov8").compute_score([np.reshape(rows, (-1, 6))], [reference])
    assert actual == pytest.approx(expected)
