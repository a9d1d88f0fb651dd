import os

import pytest

import repmaf
from repmaf.backends.onnx.openvino_session import openvino
from repmaf.optimization import lowering_search, tuner
from support import run_python


def test_session_reports_fp32_precision(plain_onnx, lowered_onnx):
    for path in (plain_onnx, lowered_onnx):
        parity = repmaf.verify(path, runtime="openvino").parity
        assert (parity.device, parity.tolerance) == ("CPU, computing in FP32", 1e-5)


def test_bf16_runs_natively_or_is_rejected(plain_onnx):
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        parity = repmaf.verify(plain_onnx, runtime="openvino", precision="bf16").parity
        assert (parity.precision, parity.error > 1e-4) == ("bf16", True)
    else:
        with pytest.raises(repmaf.RuntimeUnavailableError, match="can't compute in BF16"):
            repmaf.verify(plain_onnx, runtime="openvino", precision="bf16")
    with pytest.raises(repmaf.InputError, match="bf16 requires the openvino runtime"):
        repmaf.verify(plain_onnx, precision="bf16")


def test_export_tunes_on_openvino(plain_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr(lowering_search, "SEARCH_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(tuner, "FINAL_SECONDS", 0.1)
    monkeypatch.setattr(tuner, "SECONDS_PER_CANDIDATE", 0.02)
    report = repmaf.export(plain_onnx, tmp_path / "a.onnx", tune=True, runtime="openvino")
    assert report.tuning.runtime == "openvino"
    assert report.parity.runtime.startswith("OpenVINO")


def test_telemetry_is_disabled(tmp_path):
    script = (
        "import repmaf.backends.onnx.openvino_session, nncf, openvino_telemetry as t;"
        "print(t.Telemetry().consent)"
    )
    # As on a user's machine: CI turns it off too.
    opt_out_variables = ("CI", "OPENVINO_TELEMETRY_OPTOUT")
    environment = {
        name: value for name, value in os.environ.items() if name not in opt_out_variables
    }
    process = run_python("-c", script, env=environment | {"HOME": str(tmp_path)})
    assert process.stdout.strip() == "False", process.stderr
    assert not (tmp_path / "intel").exists()
