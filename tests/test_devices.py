"""Deployment tests: the device install, Arm64, and the runtime examples."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions
from repmaf.data.images import load_images
from repmaf.evaluation.metrics import get_logits
from support import ROOT, get_environment_path, run_python

MAX_INSTALL_BYTES = 250e6
WITHOUT_MODULES = """
import sys
for name in sys.argv.pop(1).split():
    sys.modules[name] = None
from repmaf.cli.app import main
main(sys.argv[1:])
"""


def run_process(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_device_install_runs_standalone_onnx_file(lowered_onnx, image_directory, tmp_path):
    device = get_environment_path("device")
    shutil.copy(lowered_onnx, tmp_path / "model.onnx")

    def get_report(*arguments):
        return json.loads(
            run_process(device / "bin/repmaf", *arguments, "--json", "-", cwd=tmp_path)
        )

    versions = get_report("doctor")["machine"]["versions"]
    assert (versions["python"][:5], "torch" in versions) == ("3.10.", False)
    assert get_report("tune", "model.onnx", "-o", "here.onnx")["tuning"]["candidates"] > 0
    assert get_report("verify", "here.onnx", "--data", image_directory)["passed"]
    assert get_report("bench", "here.onnx", "--batch", "1", "--seconds", "0.01")["measurements"]
    assert len(get_report("predict", "model.onnx", image_directory)["predictions"]) == 15
    assert sum(path.lstat().st_size for path in device.rglob("*")) < MAX_INSTALL_BYTES
    result = subprocess.run([device / "bin/repmaf", "bench"], capture_output=True, text=True)
    assert (result.returncode, "pip install" in result.stderr) == (3, True)


def test_device_install_verifies_on_held_out_images(color_dataset, tmp_path):
    training = repmaf.train(color_dataset / "train", tmp_path, widths=(8,), depths=(1,), epochs=1)
    arguments = (
        "verify",
        repmaf.export(training.best).path,
        "--data",
        color_dataset / "train",
        "--json",
        "-",
    )
    report = json.loads(run_process(get_environment_path("device") / "bin/repmaf", *arguments))
    assert report["accuracy"]["images"] == training.val_images == 12


@pytest.mark.parametrize(
    ("format", "other_runtime"), [("litert", "ncnn"), ("ncnn", "ai_edge_litert")]
)
def test_artifact_commands_require_only_own_runtime(
    format, other_runtime, build_artifact, image_directory
):
    missing_modules = f"torch onnx onnx_ir onnxruntime scipy matplotlib filelock {other_runtime}"
    path = build_artifact(format)
    for arguments in (
        ["verify", path],
        ["predict", path, image_directory],
        ["bench", path, "--seconds=.01"],
    ):
        result = run_python("-c", WITHOUT_MODULES, missing_modules, *arguments)
        assert (result.returncode, result.stderr) == (0, "")
    result = run_python("-c", WITHOUT_MODULES, "ncnn ai_edge_litert", "verify", path)
    assert (result.returncode, "pip install" in result.stderr) == (3, True)


def test_onnx_files_verify_on_arm64(plain_onnx, lowered_onnx, int8_onnx, build_artifact):
    root = get_environment_path("arm64")
    program = (
        "import platform, sys, repmaf; print(platform.machine());"
        "[print(repmaf.verify(path, threads=1).parity.precision) for path in sys.argv[1:]]"
    )
    emulator = "qemu-aarch64", "-cpu", "cortex-a76", "-L", root, root / "usr/bin/python3"
    variables = {
        "PYTHONPATH": f"{ROOT / 'src'}:{root / 'packages'}",
        "PYTHONHOME": str(root / "usr"),
    }
    output = run_process(
        *emulator,
        "-c",
        program,
        plain_onnx,
        lowered_onnx,
        int8_onnx,
        build_artifact("onnx", "fp16"),
        env=os.environ | variables,
    )
    assert output.split() == ["aarch64", "fp32", "fp32", "int8", "fp16"]


def classify_with_repmaf(path, image):
    manifest = read_manifest(path)
    pixels = load_images([image], manifest.input.preprocessing)
    with open_session(
        get_default_runtime(manifest.format), path, SessionOptions(threads=1)
    ) as session:
        outputs = session.run(manifest.input.prepare_inputs(pixels))
    logits = get_logits(outputs)[0]
    return manifest.labels[logits.argmax()], logits


@pytest.mark.parametrize("runtime", ["ort", "openvino", "litert", "ncnn"])
def test_python_example_matches_repmaf(runtime, plain_onnx, build_artifact, image_directory):
    path = build_artifact(runtime) if runtime in ("litert", "ncnn") else plain_onnx
    image = image_directory / "green" / "1.png"
    example = ROOT / "runtimes" / f"{runtime}_example.py"
    assert "import repmaf" not in example.read_text()
    label, score = run_python(example, path, image).stdout.split()
    expected_label, logits = classify_with_repmaf(path, image)
    assert (label, float(score)) == (expected_label, pytest.approx(logits.max(), rel=1e-4))


def test_cpp_example_matches_repmaf(checkpoint, tmp_path):
    prefix = get_environment_path("conda")
    headers = next(prefix.rglob("onnxruntime_cxx_api.h")).parent
    library = prefix / "lib"
    flags = f"-I{headers}", f"-L{library}", f"-Wl,-rpath,{library}", "-lonnxruntime"
    run_process(
        "c++", "-std=c++17", ROOT / "runtimes/ort_example.cpp", *flags, "-o", tmp_path / "classify"
    )
    path = repmaf.export(checkpoint, tmp_path / "image.onnx", input="image").path
    pixels = np.random.default_rng(0).integers(0, 256, (24, 20, 3), np.uint8)
    image = tmp_path / "image.ppm"
    Image.fromarray(pixels).save(image)
    index, score = run_process(tmp_path / "classify", path, image).split()
    logits = classify_with_repmaf(path, image)[1]
    assert (int(index), float(score)) == (logits.argmax(), pytest.approx(logits.max(), rel=1e-4))
