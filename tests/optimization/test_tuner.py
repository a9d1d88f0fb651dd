"""The tuner on candidates that are not ONNX models. Each is the latency that it reports."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from repmaf.backends.session import SessionOptions
from repmaf.manifest.inputs import InputSpec
from repmaf.optimization.tuner import Tuner, TuningTarget
from support import PREPROCESSING


@pytest.fixture
def build_tuner(monkeypatch):
    def time_interleaved(calls, seconds):
        return {key: [[call()]] * 5 for key, call in calls.items()}

    def open_session(latency):
        return nullcontext(SimpleNamespace(run=lambda inputs: latency))

    monkeypatch.setattr("repmaf.optimization.tuner.time_interleaved", time_interleaved)
    target = TuningTarget("custom", 2, SessionOptions(threads=1))
    spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING)
    return lambda **options: Tuner(target, spec, open_session, **options)


def test_select_fastest_checks_parity_in_order_of_speed(build_tuner):
    checked = []

    def passes_parity(latency):
        checked.append(latency)
        return latency != 1

    tuner = build_tuner(passes_parity=passes_parity)
    selected, speedup = tuner.select_fastest(8, [4, 1, 16, 2], batch_size=2)
    assert selected == 2
    assert speedup.value == pytest.approx(4)
    assert checked == [1, 2]
    assert tuner.build_report(speedup).candidates == 4


@pytest.mark.parametrize("candidates", [[], [8, 16]])
def test_select_fastest_returns_baseline_without_faster_candidate(build_tuner, candidates):
    assert build_tuner().select_fastest(8, candidates, batch_size=2) == (8, None)
