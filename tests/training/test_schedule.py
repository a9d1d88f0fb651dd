from types import SimpleNamespace

import torch

from repmaf.training.recipe import Recipe
from repmaf.training.schedule import DurationEstimator, Schedule


def create_schedule(progressive_resizing, **recipe_fields):
    data_loader = SimpleNamespace(recipe=Recipe(**recipe_fields), steps_per_epoch=100)
    return Schedule(data_loader, progressive_resizing)


def test_progressive_resizing_ends_at_full_size():
    schedule = create_schedule(True)
    inputs = torch.zeros(1, 3, 32, 64)
    sizes = [schedule.resize_inputs(inputs, fraction).shape[2:] for fraction in (0, 0.3, 0.999)]
    assert sizes == [(16, 32), (24, 48), (32, 64)]


def test_estimator_reports_once_and_ignores_warm_up():
    schedule = create_schedule(False, epochs=36)
    estimator = DurationEstimator(schedule)
    # 3,600 steps of 2 seconds, after 500 seconds of compilation.
    messages = [estimator.record_step(step / 3600, 500 + 2 * step) for step in range(1, 100)]
    (message,) = filter(None, messages)
    assert "remaining: 2.0 h" in message


def test_estimate_accounts_for_faster_low_resolution_steps():
    full_size, progressive = (
        create_schedule(progressive_resizing).estimate_remaining_seconds(0, 0.01, 10)
        for progressive_resizing in (False, True)
    )
    assert progressive > 2 * full_size
