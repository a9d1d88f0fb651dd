import numpy as np
import pytest

from repmaf.evaluation.metrics import TOP1


@pytest.mark.parametrize(
    ("count", "loss_rate", "gain_rate"), [(2000, 0.03, 0.02), (200, 0.01, 0.002)]
)
def test_top1_drop_interval_covers_true_drop(count, loss_rate, gain_rate):
    rng = np.random.default_rng(0)
    targets = np.zeros(count, int)
    covered_count = 0
    for _ in range(500):
        outcomes = rng.choice(3, count, p=[loss_rate, gain_rate, 1 - loss_rate - gain_rate])
        drop = TOP1.estimate_drop((outcomes == 1).astype(int), (outcomes == 0).astype(int), targets)
        covered_count += drop.low <= 100 * (loss_rate - gain_rate) <= drop.high
    assert covered_count / 500 > 0.93


def test_top1_predicts_no_class_for_non_finite_logits():
    logits = np.array([[np.nan, 0], [np.inf, 0], [0, 1]])
    assert TOP1.predict_classes(logits).tolist() == [-1, -1, 1]
