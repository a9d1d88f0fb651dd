import json

import pytest

from support import NO_FOOTPRINT

OPTIONS = ("--batch", "1", "--threads", "1")


@pytest.fixture
def set_timings(monkeypatch):
    """A function that sets the seconds per round of each successive timing. The last repeats."""

    def patch_clock(*timings, stock_seconds=1.0):
        queue = list(timings)

        def simulate_timing(calls, seconds, progress):
            durations = queue.pop(0) if len(queue) > 1 else queue[0]
            return {
                call: [
                    [stock_seconds if call.candidate.name.startswith("stock") else duration]
                    for duration in durations
                ]
                for call in calls
            }

        monkeypatch.setattr("repmaf.benchmarking.runner.time_interleaved", simulate_timing)

    monkeypatch.setattr("repmaf.benchmarking.runner.measure_footprint", lambda _: NO_FOOTPRINT)
    return patch_clock


def make_constant_timings(seconds):
    return [seconds * factor for factor in (0.99, 1.01) * 5]


@pytest.fixture
def baseline(cli, set_timings, plain_onnx, tmp_path):
    set_timings(make_constant_timings(1))
    cli("bench", plain_onnx, *OPTIONS, "--json", path := tmp_path / "baseline.json")
    return path


@pytest.mark.parametrize(
    ("timings", "options", "exit_code"),
    [
        ([make_constant_timings(0.5)], [], 0),
        ([make_constant_timings(1.08)], [], 0),
        ([make_constant_timings(1.08)], ["--max-slowdown", "2"], 1),
        ([make_constant_timings(1.3)], [], 1),
        ([[0.5, 3.4] * 3], [], 0),  # As slow on average, but within the confidence interval.
        (
            [make_constant_timings(1.3), make_constant_timings(1)],
            [],
            0,
        ),  # The slowdown does not repeat.
    ],
)
def test_baseline_fails_only_on_repeated_significant_slowdown(
    cli, set_timings, plain_onnx, baseline, timings, options, exit_code
):
    set_timings(*timings)
    result = cli("bench", plain_onnx, *OPTIONS, "--baseline", baseline, *options)
    assert (result.code, "SLOWER" in result.out) == (exit_code, exit_code == 1)


def test_baseline_with_compare_uses_speedup_over_stock(
    cli, set_timings, plain_onnx, checkpoint, tmp_path
):
    command = "bench", plain_onnx, *OPTIONS, "--compare", "--checkpoint", checkpoint
    set_timings(make_constant_timings(0.5))
    cli(*command, "--json", path := tmp_path / "baseline.json")
    set_timings(make_constant_timings(1.5), stock_seconds=3)
    assert cli(*command, "--baseline", path).code == 0
    set_timings(make_constant_timings(0.5), stock_seconds=0.5)
    assert "2.00 to 1.00 times stock" in cli(*command, "--baseline", path).err


def test_baseline_rejects_incomparable_run(cli, plain_onnx, baseline):
    def capture_error(*options):
        result = cli("bench", plain_onnx, "--baseline", baseline, *OPTIONS, *options)
        assert result.code == 2
        return result.err

    assert "ran with --threads 1" in capture_error("--threads", "2")
    assert "no batch size 3" in capture_error("--batch", "3")
    assert "another runtime" in capture_error("--runtime", "openvino")
    assert "is an input" in capture_error("--json", baseline)
    fields = json.loads(baseline.read_text())
    original_machine = dict(fields["machine"])
    fields["machine"]["cpu"] = "Another"
    baseline.write_text(json.dumps(fields), encoding="utf-16")  # The encoding of PowerShell's `>`.
    assert "from another CPU" in capture_error()
    fields["input"]["preprocessing"]["size"] = [32, 32]
    fields["machine"] = original_machine
    baseline.write_text(json.dumps(fields))
    assert "has input size 32x32, but this model has 24x20" in capture_error()
    baseline.write_text("{}")
    assert "Invalid benchmark report" in capture_error()
