import re

import numpy as np
import pytest

from repmaf.evaluation.gate import evaluate_accuracy_gate
from repmaf.evaluation.metrics import TOP1


def evaluate_gate(reference, candidate, targets, max_drop=0.5):
    return evaluate_accuracy_gate(TOP1, reference, candidate, targets, ("a", "b", "c"), max_drop)


def test_gate_reports_paired_drop_and_per_class_recall():
    targets = np.tile([0] * 6 + [1] * 4, 10)
    reference, candidate = np.tile([[0, 0, 0, 0, 0, 2, 1, 1, 1, 1], [0] * 6 + [1, 2, 2, 2]], 10)
    report = evaluate_gate(reference, candidate, targets, max_drop=20)
    assert (report.before, report.after, report.agreement) == (90, 70, 60)
    assert (report.drop.value, report.passed) == (20, True)
    assert [(x.label, x.images, round(x.before), x.after) for x in report.recalls] == [
        ("a", 60, 83, 100),
        ("b", 40, 100, 25),
    ]
    assert not evaluate_gate(reference, candidate, targets, max_drop=19.9).passed


def test_gate_without_labels_counts_changed_predictions_as_errors():
    reference, candidate = np.tile([[0, 1, 2, 2], [0, 1, 2, 0]], 20)
    report = evaluate_gate(reference, candidate, None, max_drop=1)
    assert (report.labelled, report.drop.value, report.passed) == (False, 25, False)
    assert "With no labels" in report.format_failure("The model")


@pytest.mark.parametrize(("count", "expected"), [(1, False), (59, False), (60, True), (300, True)])
def test_gate_requires_minimum_sample_size(count, expected):
    targets = np.arange(count) % 3
    report = evaluate_gate(targets, targets, targets)
    assert report.passed == expected
    assert ("needs at least 60 test images" in report.format_failure("The model")) != expected


def test_gate_reports_sample_size_that_resolves_wide_interval():
    def evaluate_sample(count):
        targets = np.arange(count) % 3
        phases = np.arange(count) % 10
        reference, candidate = (
            np.where(phases == error_phase, (targets + 1) % 3, targets) for error_phase in (0, 1)
        )
        return evaluate_gate(reference, candidate, targets)

    report = evaluate_sample(100)
    assert (report.drop.value, report.passed) == (0, False)
    required_count = int(re.search(r"at least (\d+)", report.format_failure("The model"))[1])
    assert evaluate_sample(required_count + 10 - required_count % 10).passed
    assert not evaluate_sample(required_count // 10 * 9 // 10 * 10).passed


@pytest.mark.parametrize("kind", ["random", "constant", "one class", "unlabeled"])
def test_gate_rejects_reference_near_chance(kind):
    rng = np.random.default_rng(0)
    zeros = np.zeros(5000, int)
    predictions, targets = {
        "random": rng.integers(3, size=(2, 5000)),
        "constant": (zeros, (rng.random(5000) < 0.05).astype(int)),
        "one class": (zeros, zeros),
        "unlabeled": (zeros, None),
    }[kind]
    report = evaluate_gate(predictions, predictions, targets)
    assert not report.passed
    assert "no accuracy to lose" in report.format_failure("The model")


def test_gate_rarely_passes_large_drop_at_minimum_sample_size():
    rng = np.random.default_rng(0)
    targets = np.arange(60) % 3
    candidates = (np.where(rng.random(60) < 0.055, (targets + 1) % 3, targets) for _ in range(1000))
    assert sum(evaluate_gate(targets, x, targets).passed for x in candidates) < 50


def test_gate_reports_image_count_that_narrows_interval_to_limit():
    def evaluate_sample(count):
        phases = np.arange(count) % 100
        reference, candidate = ((phases == error_phase).astype(int) for error_phase in (0, 1))
        return evaluate_gate(reference, candidate, np.zeros(count, int))

    required_count = evaluate_sample(1000).images_to_settle
    assert evaluate_sample(required_count).images_to_settle is None
    assert evaluate_sample(int(required_count * 0.9)).images_to_settle
