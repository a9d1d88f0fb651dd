"""The Jetson workflow in the device install: Python 3.10, no torch, and cuda-bindings 12.

TensorRT and the GPU are fakes, so this checks repmaf's own steps and runs no engine.
"""

import json
import os
import shutil
import subprocess

import pytest
import tomllib
from packaging.requirements import Requirement

from support import ROOT, get_environment_path

FAKE_JETSON = """
import sys
from repmaf.cli.app import main
from fake_gpu import install_fake_jetson
install_fake_jetson()
main(sys.argv[1:])
"""


def run_on_device(*arguments, directory, has_cuda_bindings=True):
    paths = [ROOT / "src", ROOT / "tests"]
    if has_cuda_bindings:
        paths.append(get_environment_path("peers") / "cuda-bindings-12")
    return subprocess.run(
        [get_environment_path("device") / "bin/python", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
    )


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "fp16"])
def test_device_builds_and_opens_engine_from_onnx_file(
    plain_onnx, image_directory, tmp_path, precision
):
    shutil.copy(plain_onnx, tmp_path / "model.onnx")

    def get_report(*arguments):
        result = run_on_device("-c", FAKE_JETSON, *arguments, "--json", "-", directory=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    export = get_report("export", "tensorrt", "model.onnx", "--precision", precision)
    assert (export["evidence"], export["precision"]) == ("run", precision)
    manifest = json.loads((tmp_path / "model.engine.json").read_text())
    assert manifest["engine"] == {"library": "tensorrt", "version": "10.3.0", "gpu": "Fake (SM 87)"}
    assert get_report("verify", "model.engine")["passed"]
    assert len(get_report("predict", "model.engine", image_directory)["predictions"]) == 15


@pytest.mark.parametrize(
    ("arguments", "instruction"),
    [
        (["export", "tensorrt", "model.onnx"], "--system-site-packages"),
        (["bench", "--runtime", "trt"], "cuda-bindings<13"),
    ],
)
def test_missing_dependency_error_reports_jetson_install(
    plain_onnx, tmp_path, arguments, instruction
):
    shutil.copy(plain_onnx, tmp_path / "model.onnx")
    result = run_on_device("-m", "repmaf", *arguments, directory=tmp_path, has_cuda_bindings=False)
    assert result.returncode == 3
    assert instruction in result.stderr


def test_device_install_requires_same_pydantic_as_full_install():
    # Versions before 2.10 warn about each field whose name starts with `model_`.
    def read_specifier(path):
        dependencies = tomllib.loads(path.read_text())["project"]["dependencies"]
        requirements = map(Requirement, dependencies)
        return next(entry.specifier for entry in requirements if entry.name == "pydantic")

    specifier = read_specifier(ROOT / "device/pyproject.toml")
    assert specifier == read_specifier(ROOT / "pyproject.toml")
    assert "2.9.2" not in specifier
