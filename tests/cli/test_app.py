import os

import pytest

from support import ROOT, WITHOUT_TORCH, run_python

SCRIPTS = {
    "train/run.py": "repmaf train",
    "train/table.py": "repmaf table",
    "export/to_onnx.py": "repmaf export onnx",
    "export/to_coreml.py": "repmaf export coreml",
    "export/to_tensorrt.py": "repmaf export tensorrt",
    "export/to_litert.py": "repmaf export litert",
    "export/to_ncnn.py": "repmaf export ncnn",
    "benchmarks/run.py": "repmaf bench",
    "runtimes/predict.py": "repmaf predict",
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_runs_matching_command(script, tmp_path):
    assert f"Usage: {SCRIPTS[script]}" in run_python(ROOT / script, "--help", cwd=tmp_path).stdout


def test_script_without_install_prints_instructions():
    result = run_python("-S", ROOT / "export/to_onnx.py", "model.pth")
    assert (result.returncode, "not installed" in result.stderr) == (2, True)
    assert "activate" in result.stderr


def test_script_on_unsupported_python_reports_required_version():
    program = "import sys; sys.version_info = (3, 9, 0); import launch; launch.launch_command()"
    result = run_python("-c", program, cwd=ROOT)
    assert (result.returncode, "3.14, but this is 3.9" in result.stderr) == (2, True)


@pytest.mark.slow
def test_artifact_commands_run_without_torch(plain_onnx, checkpoint, image_directory, tmp_path):
    for arguments in (
        ["export", "onnx", plain_onnx, "-o", tmp_path / "out.onnx", "--lowering", "winograd2"],
        ["verify", tmp_path / "out.onnx", "--data", image_directory],
        ["bench", plain_onnx, "--batch", "1", "--seconds", "0.01"],
        ["predict", plain_onnx, image_directory],
        ["inspect", plain_onnx],
    ):
        result = run_python("-c", WITHOUT_TORCH, *arguments)
        assert result.returncode == 0, result.stderr
    assert "torch runtime is unavailable" in run_python("-c", WITHOUT_TORCH, "doctor").stdout
    assert (
        run_python("-c", WITHOUT_TORCH, "bench", checkpoint, "--runtime", "torch").returncode == 3
    )


def test_import_disables_onnx_runtime_telemetry():
    variables = os.environ.copy()
    variables.pop("ORT_DISABLE_TELEMETRY", None)
    program = "import os, repmaf; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert run_python("-c", program, env=variables).stdout == "1\n"


@pytest.mark.parametrize(
    "name", ["a.pth", "a.onnx", "a.tflite", "a.bin", "a.param.json", "a.plan.json", "a.mlpackage/a"]
)
def test_json_option_rejects_model_paths(cli, tmp_path, name):
    (tmp_path / "a.mlpackage").mkdir()
    result = cli("doctor", "--json", tmp_path / name)
    assert (result.code, "must not be a model" in result.err) == (2, True)
