import json

import onnx
import pytest

import repmaf
from repmaf.exporting.from_checkpoint import write_stock_onnx
from repmaf.graph.protos import count_operators
from repmaf.manifest.inputs import InputSpec
from support import PREPROCESSING, build_tiny_checkpoint, build_tiny_network

FAST_OPTIONS = ("--seconds", "0.05", "--threads", "1")


def test_bench_compare_reports_speedups_size_and_footprint(cli, lowered_onnx, checkpoint, tmp_path):
    result = cli(
        *(
            "bench",
            lowered_onnx,
            "--compare",
            "--checkpoint",
            checkpoint,
            "--batch",
            "1,5",
            *FAST_OPTIONS,
        ),
        *("--json", tmp_path / "report.json"),
    )
    report = json.loads((tmp_path / "report.json").read_text())
    rows = report["measurements"]
    assert [(row["name"], row["batch"]) for row in rows] == [
        (name, batch) for batch in (1, 5) for name in ("tuned", "stock", "stock OpenVINO")
    ]
    for tuned, stock, _ in (rows[:3], rows[3:]):
        assert list(tuned["peer_speedups"]) == ["stock OpenVINO"]
        throughputs = [row["timing"]["images_per_second"]["value"] for row in (tuned, stock)]
        assert tuned["speedup"]["value"] == pytest.approx(throughputs[0] / throughputs[1])
        assert f"{tuned['speedup']['value']:.3f}x" in result.out
        assert tuned["file_bytes"] == lowered_onnx.stat().st_size
        # This process has imported torch, so a much larger value would be its own peak.
        assert 20e6 < tuned["footprint"]["peak_memory_bytes"] < 300e6
        assert tuned["batch"] in map(int, tuned["parity"]["batch_errors"])
    assert "onnxruntime" in report["machine"]["versions"]


def test_bench_without_model_reports_seeded_model_and_runtime(cli, monkeypatch):
    monkeypatch.setattr("repmaf.checkpoints.resolution.build_model", build_tiny_network)
    result = cli("bench", "--runtime", "torch", "--batch", "2", *FAST_OPTIONS)
    assert result.code == 0
    assert "repmaf-v2 with seeded, untrained weights" in result.out
    assert "fused: PyTorch" in result.out


def test_bench_tunes_checkpoint_for_each_batch_size(checkpoint, monkeypatch):
    batch_sizes = []

    def record_batch_size(model, manifest, target, progress):
        batch_sizes.append(target.batch_size)
        return manifest.lowering, None

    monkeypatch.setattr("repmaf.optimization.lowering_search.tune_lowering", record_batch_size)
    report = repmaf.bench(checkpoint, batch=(1, 3), tune=True, seconds=0.01)
    assert batch_sizes == [1, 3]
    assert [row.name for row in report.measurements] == ["tuned", "plain"] * 2


def test_bench_skips_timing_after_parity_failure(cli, plain_onnx, tmp_path):
    build_tiny_checkpoint(seed=1).save(tmp_path / "other.pth")
    result = cli("bench", plain_onnx, "--checkpoint", tmp_path / "other.pth", *FAST_OPTIONS)
    assert (result.code, "images/s" in result.out) == (1, False)


def test_stock_onnx_fuses_batch_norm_and_branches(tmp_path):
    input_spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING)
    write_stock_onnx(build_tiny_checkpoint(), input_spec, 1, tmp_path / "stock.onnx")
    counts = count_operators(onnx.load(tmp_path / "stock.onnx"))
    assert (counts["BatchNormalization"], counts["Constant"]) == (0, 0)
    # The stem, and in each of three blocks two units, two squeezes and two selects.
    assert counts["Conv"] == 1 + 3 * 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--compare"], "Add --checkpoint"),
        (["--runtime", "torch"], "Use --runtime ort"),
        (["--precision", "fp16"], "runs in fp32"),
        (["--compute-units", "cpu"], "requires the coreml runtime"),
        (["--batch", "0"], "from 1 to 4096"),
        (["--batch", "many"], "takes integers"),
        (["--seconds", "nan"], "--seconds must be"),
    ],
)
def test_bench_rejects_invalid_options(cli, plain_onnx, options, message):
    result = cli("bench", plain_onnx, *options)
    assert (result.code, message in result.err) == (2, True)
