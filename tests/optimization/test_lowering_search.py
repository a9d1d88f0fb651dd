"""The lowering search, with a cost function instead of timings, which would be flaky."""

import onnx_ir as ir
import pytest

from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.session import SessionOptions
from repmaf.manifest.schema import Lowering
from repmaf.optimization import lowering, winograd
from repmaf.optimization.lowering_search import tune_lowering
from repmaf.optimization.pixel_major import apply_elementwise_op
from repmaf.optimization.tuner import Tuner, TuningTarget
from repmaf.progress import SILENT
from repmaf.timing.statistics import Estimate
from repmaf.utils.records import drop_none

STAGE_KEYS = ["32x12x10", "32x6x5", "8x12x10", "8x6x5"]
BATCH_SIZE = 64


@pytest.fixture
def tune_with_cost(plain_onnx, monkeypatch):
    """Return a function that tunes with `compute_cost(lowering, batch_size)` as the latency."""

    def run_search(compute_cost, margin=0.001):
        def measure_speedups(self, baseline, candidates, batch_size, seconds):
            baseline_cost = compute_cost(baseline, batch_size)
            speedups = [baseline_cost / compute_cost(x, batch_size) for x in candidates]
            return [Estimate(value=x, low=x - margin, high=x + margin) for x in speedups]

        monkeypatch.setattr(Tuner, "measure_speedups", measure_speedups)
        model, manifest = read_onnx(plain_onnx)
        target = TuningTarget("ort", BATCH_SIZE, SessionOptions(threads=1))
        return tune_lowering(ir.from_proto(model), manifest, target, SILENT)

    return run_search


def test_tune_lowering_selects_fastest_variant_per_stage(tune_with_cost):
    variants = ["winograd4", "winograd2-gather", "winograd4", None]
    expected = dict(zip(STAGE_KEYS, variants, strict=True))

    def compute_cost(candidate, batch_size):
        mismatches = sum(candidate.convolutions.get(key) != name for key, name in expected.items())
        return 1 + mismatches + (candidate.chunk != 32)

    actual, report = tune_with_cost(compute_cost)
    assert actual == Lowering(convolutions=drop_none(expected), chunk=32)
    assert report.speedup.value == 5


def test_tune_lowering_keeps_plain_model_if_speedup_is_insignificant(tune_with_cost):
    def compute_cost(candidate, batch_size):
        return 1 - 0.01 * len(candidate.convolutions)

    actual, report = tune_with_cost(compute_cost, margin=0.1)
    assert actual == Lowering()
    assert report.speedup is None


def test_tune_lowering_rejects_candidate_slower_at_target_batch_size(tune_with_cost):
    def compute_cost(candidate, batch_size):
        return 10 + len(candidate.convolutions) * (1 if batch_size == BATCH_SIZE else -1)

    actual, _ = tune_with_cost(compute_cost)
    assert actual == Lowering()


def test_tune_lowering_rejects_candidates_that_fail_parity(tune_with_cost, monkeypatch):
    def convolve_with_fault(builder, tensor, weight, bias, axes, uses_gather=False):
        if axes[0].tile_size != 2:
            tensor = apply_elementwise_op(builder, tensor, "Sigmoid")
        return winograd.convolve_2d(builder, tensor, weight, bias, axes, uses_gather)

    def compute_cost(candidate, batch_size):
        names = candidate.convolutions.values()
        return 30 - sum(winograd.LOWERINGS[name].tile_size for name in names)

    monkeypatch.setattr(lowering, "convolve_2d", convolve_with_fault)
    monkeypatch.setattr(lowering, "convolve_1d", convolve_with_fault)
    actual, _ = tune_with_cost(compute_cost)
    assert actual.convolutions == dict.fromkeys(STAGE_KEYS, "winograd2")


def test_tune_command_rejects_int8_file_and_checkpoint(cli, int8_onnx, checkpoint):
    for path, message in ((int8_onnx, "only FP32"), (checkpoint, "not an ONNX file")):
        result = cli("tune", path)
        assert result.code == 2
        assert message in result.err
