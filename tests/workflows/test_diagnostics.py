import repmaf


def test_doctor_reports_conflicting_onnx_runtime_builds(cli, tmp_path, monkeypatch):
    assert repmaf.doctor().problems == ()
    distribution = tmp_path / "onnxruntime_gpu-1.0.dist-info"
    distribution.mkdir()
    (distribution / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "onnxruntime and onnxruntime-gpu are installed together" in cli("doctor").out
