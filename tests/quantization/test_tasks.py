"""INT8 for each task, gated by its metric."""

import pytest

import repmaf
from repmaf.quantization import calibration
from support import mark_slow_cases
from task_support import INPUT_OPTIONS, export_task_model, get_factory, write_scenes

CASES = {
    "mIoU": ("segment", {"masks": "masks"}),
    "mask agreement": ("segment", {}),
    "mAP50-95": ("detect", {"annotations": "labels"}),
    "cosine similarity": ("embed", {}),
    "signal energy": ("generic", {}),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    for split, count, first_index in (("train", 30, 0), ("val", 30, 100), ("test", 105, 200)):
        write_scenes(root, count, first_index, split)
    return root


@pytest.mark.parametrize("metric", mark_slow_cases(CASES, "mAP50-95"))
def test_gate_uses_task_metric_and_detects_injected_fault(
    metric, cli, scenes, tmp_path_factory, tmp_path, monkeypatch
):
    task, ground_truth = CASES[metric]
    source = export_task_model(tmp_path_factory.getbasetemp(), task)
    options = {name: scenes / directory for name, directory in ground_truth.items()}
    options |= {
        "precision": "int8",
        "data": scenes / "images",
        "max_drop": 30 if task == "generic" else 10,
    }
    report = repmaf.export(source, tmp_path / "a.onnx", **options)
    gate = report.int8.gate
    assert (gate.metric, gate.labelled, gate.passed) == (metric, bool(ground_truth), True)
    assert gate.drop.low <= gate.drop.value <= gate.drop.high
    assert report.int8.splits.report.startswith(str(scenes / "images/test"))
    assert report.int8.splits.choice.startswith(str(scenes / "images/val"))
    assert repmaf.verify(report.path).passed

    monkeypatch.setattr("repmaf.quantization.search._MAX_DIVERGENCE_RATIO", 0)
    for name in calibration.CALIBRATORS:
        monkeypatch.setitem(calibration.CALIBRATORS, name, lambda statistics: (0, 1e4))
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    result = cli("export", "onnx", source, "-o", tmp_path / "b.onnx", *arguments)
    assert (result.code, f"of {metric} on" in result.err) == (1, True), result.err
    assert not (tmp_path / "b.onnx").exists()


@pytest.mark.slow
def test_bench_scores_int8_segmenter_on_test_set(scenes):
    options = {"batch": 1, "seconds": 0.01, "precision": "int8", "masks": scenes / "masks"}
    report = repmaf.bench(
        factory=get_factory("segment"),
        task="segment",
        data=scenes / "images",
        compare=True,
        **options,
        **INPUT_OPTIONS,
    )
    assert report.data.startswith(str(scenes / "images/test"))
    assert {(x.parity.precision, x.scores[0].name) for x in report.measurements} == {
        ("int8", "mIoU")
    }
