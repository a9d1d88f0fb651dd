"""Accuracy recovery on RepVGG weights with injected outliers, which preserve the float outputs."""

import json

import pytest
import torch

import repmaf
from repmaf.backends.onnx import stock_quantizers
from repmaf.backends.onnx.session import OrtSession
from repmaf.data.splits import Splits
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import TOP1
from repmaf.manifest.inputs import InputSpec
from repmaf.quantization import center_splitting
from repmaf.quantization.calibration import load_calibration_set


def inject_low_variance_channels(network):
    """Scale 16 channels down by 300, and their weights in the next block up by 300."""
    for first, second in zip(network.stage2[:-1], network.stage2[1:], strict=True):
        for norm in (first.unit.dense.bn, first.unit.point.bn, first.unit.identity):
            norm.weight[:16] /= 300
            norm.bias[:16] /= 300
        for branch in (second.unit.dense, second.unit.point):
            branch.conv.weight[:, :16] *= 300
        second.unit.identity.weight[:16] *= 300
        second.unit.identity.running_mean[:16] /= 300


def inject_canceling_center_taps(network):
    """Make two channels equal, and give them large opposite weights in the next 1x1 branch."""
    for first, second in zip(network.stage2[:-1], network.stage2[1:], strict=True):
        for name, values in first.unit.state_dict().items():
            if name.startswith("identity") and name.endswith(("weight", "bias")):
                values[:2] = 0
            elif values.ndim:
                values[1] = values[0]
        second.unit.point.conv.weight[:, 0] += 100
        second.unit.point.conv.weight[:, 1] -= 100


def export_with_outliers(trained, inject_outliers, directory):
    checkpoint = repmaf.load_checkpoint(trained)
    with torch.no_grad():
        inject_outliers(checkpoint.model)
    return repmaf.export(checkpoint, directory / "outliers.onnx").path, checkpoint


@pytest.mark.parametrize(
    ("inject_outliers", "transformation"),
    [(inject_low_variance_channels, "equalised"), (inject_canceling_center_taps, "centre split")],
)
def test_accuracy_recovery_passes_gate_where_stock_quantizer_fails(
    trained_checkpoint, digit_dataset, tmp_path, inject_outliers, transformation
):
    plain, checkpoint = export_with_outliers(trained_checkpoint, inject_outliers, tmp_path)
    report = repmaf.export(plain, precision="int8", data=digit_dataset, max_drop=1).int8
    assert report.gate.drop.value < 1
    assert transformation in report.layers["stage2.2.unit"]
    assert ("kept in float",) not in report.layers.values()

    spec = InputSpec(kind="tensor", preprocessing=checkpoint.preprocessing)
    splits = Splits(digit_dataset, checkpoint.labels, spec.preprocessing)
    (stock_path,) = stock_quantizers.quantize_with_ort(plain, load_calibration_set(splits, spec))
    with OrtSession(stock_path, 1) as session:
        predictions = Evaluator(splits.test, spec, TOP1).compute_predictions(session)
    assert TOP1.compute_score(predictions, splits.test.targets) < report.gate.before - 5


def test_search_falls_back_to_float_for_unrecoverable_layers(
    trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(center_splitting, "find_center_outlier_layers", lambda graph: [])
    plain, _ = export_with_outliers(trained_checkpoint, inject_canceling_center_taps, tmp_path)
    report = repmaf.export(plain, precision="int8", data=digit_dataset, max_drop=1).int8
    fallback_layers = [
        layer
        for layer, transformations in report.layers.items()
        if transformations == ("kept in float",)
    ]
    assert fallback_layers
    assert set(fallback_layers) <= {"stage2.1.unit", "stage2.2.unit"}


def test_failed_gate_reports_sensitive_layers_and_keeps_existing_output(
    cli, trained_checkpoint, digit_dataset, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "repmaf.quantization.search._MAX_DIVERGENCE_RATIO", 0
    )  # Rejects every step.
    plain, _ = export_with_outliers(trained_checkpoint, inject_canceling_center_taps, tmp_path)
    output = tmp_path / "earlier.onnx"
    report = tmp_path / "report.json"
    output.write_bytes(b"earlier")
    options = "--precision", "int8", "--data", digit_dataset, "-o", output, "--json", report
    result = cli("export", "onnx", plain, *options)
    assert (result.code, output.read_bytes()) == (1, b"earlier")
    assert "most sensitive layers are stage2." in result.err
    assert "FAILED" in result.out
    gate = json.loads(report.read_text())["gate"]
    assert (gate["passed"], len(gate["recalls"])) == (False, 10)
    assert gate["drop"]["low"] > 0.5
