"""INT8 export, end to end."""

import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import repmaf
from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.backends.onnx import stock_quantizers
from repmaf.backends.onnx.session import OrtSession
from repmaf.data.holdout import choose_held_out, compute_ranks
from repmaf.graph import matching
from repmaf.quantization.config import QuantizationConfig
from support import (
    WITHOUT_TORCH,
    build_tiny_checkpoint,
    generate_noise,
    require_format,
    run_peer_python,
    run_python,
    skip_test_unless_ci,
    write_color_dataset,
)


def test_int8_export_prints_splits_treatments_and_gate(cli, plain_onnx, split_dataset, tmp_path):
    output = tmp_path / "model.onnx"
    options = "--precision", "int8", "--data", split_dataset, "--max-drop", 5, "-o", output
    result = cli("export", "onnx", plain_onnx, *options)
    for expected in (
        f"Calibration   60 images from {split_dataset / 'train'}",
        f"60 images from {split_dataset / 'val'}",
        f"Test          60 images from {split_dataset / 'test'}",
        "bias correction: stem.unit, stage1.0.first",
        "A conclusive result needs about",
        "INT8 recall",
    ):
        assert expected in result.out
    assert str(split_dataset).encode() not in output.read_bytes()
    assert "bias correction" in cli("inspect", output).out


def test_int8_export_runs_without_torch(plain_onnx, split_dataset, tmp_path):
    options = "--precision", "int8", "--data", split_dataset, "-o", tmp_path / "a.onnx"
    process = run_python("-c", WITHOUT_TORCH, "export", "onnx", plain_onnx, *options)
    assert (process.returncode, process.stderr) == (0, "")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--precision", "int8"], "Add --data DIR"),
        (["--precision", "int8", "--data", "EMPTY"], "has no images"),
        (["--precision", "int8", "--data", "DIGITS"], "don't each match"),
        (["--precision", "int8", "--data", "SPLITS", "--max-drop", "nan"], "max_drop"),
        (["--data", "SPLITS"], "only when a float model is quantized to INT8"),
        (["--form", "plain"], "--form is for ONNX in INT8"),
        (["--runtime", "openvino"], "--runtime requires --tune"),
    ],
)
def test_int8_export_rejects_invalid_options(
    cli, checkpoint, split_dataset, digit_dataset, tmp_path, options, message
):
    directories = {"EMPTY": tmp_path, "DIGITS": digit_dataset, "SPLITS": split_dataset}
    options = [directories.get(option, option) for option in options]
    result = cli("export", "onnx", checkpoint, "-o", tmp_path / "model.onnx", *options)
    assert (result.code, list(tmp_path.iterdir())) == (2, [])
    assert message in result.err


def test_gate_uses_agreement_for_unlabeled_images(trained_checkpoint, digit_dataset, tmp_path):
    for image in digit_dataset.glob("*/*/*.png"):
        shutil.copy(image, tmp_path)
    report = repmaf.export(
        trained_checkpoint, tmp_path / "a.onnx", precision="int8", data=tmp_path, max_drop=2
    )
    gate = report.int8.gate
    assert not gate.labelled
    assert gate.drop.value == pytest.approx(100 - gate.agreement)


def test_verify_locates_block_with_modified_scale(int8_onnx, tmp_path):
    model = onnx.load(int8_onnx)
    block = next(node for node in model.graph.node if node.output == ["stage2.0"])
    scale = next(x for x in model.graph.initializer if x.name == block.input[1])
    modified_scale = onnx.numpy_helper.to_array(scale) * np.float32(1.2)
    model.graph.initializer.append(onnx.numpy_helper.from_array(modified_scale, "modified"))
    block.input[1] = "modified"
    onnx.save(model, tmp_path / "modified.onnx")
    with pytest.raises(repmaf.ParityError, match=r"stored outputs.*diverges is stage2\.0"):
        repmaf.verify(tmp_path / "modified.onnx")


def test_tensorrt_export_accepts_only_symmetric_int8_source(
    plain_onnx, int8_onnx, split_dataset, tmp_path
):
    require_format("tensorrt")
    options = {"format": "tensorrt", "precision": "int8", "data": split_dataset}
    engine = repmaf.export(plain_onnx, tmp_path / "model.engine", **options).path
    engine.unlink()
    assert repmaf.export(tmp_path / "model.engine.onnx", format="tensorrt").precision == "int8"
    assert read_manifest(engine).quantization.symmetric
    with pytest.raises(repmaf.InputError, match="INT8 already"):
        repmaf.export(int8_onnx, engine, format="tensorrt")


@pytest.mark.slow
def test_int8_tuning_compares_forms(plain_onnx, split_dataset, tmp_path):
    options = {"precision": "int8", "data": split_dataset, "tune": True}
    report = repmaf.export(plain_onnx, tmp_path / "a.onnx", runtime="openvino", **options)
    assert (report.tuning.runtime, report.tuning.candidates) == ("openvino", 1)
    assert (report.int8.form == "plain") == (report.tuning.speedup is None)


def test_int8_file_loads_in_onnx_runtime_1_17(int8_onnx):
    script = "import sys, onnxruntime as o; o.InferenceSession(sys.argv[1]); print(o.__version__)"
    process = run_peer_python("onnxruntime-1.17", "-c", script, int8_onnx)
    assert process.stdout.startswith("1.17"), process.stderr


def verify_on_haswell(path):
    """Return whether `repmaf verify` passes on an emulated CPU without VNNI."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        pytest.skip("an older CPU is emulated on x86-64 Linux")
    if not shutil.which("qemu-x86_64"):
        skip_test_unless_ci("install qemu-user, to emulate a CPU without VNNI")
    command = "qemu-x86_64", "-cpu", "Haswell", sys.executable, "-m", "repmaf", "verify", path
    process = subprocess.run([*command, "--json", "-"], capture_output=True, text=True)
    return json.loads(process.stdout)["passed"]


@pytest.mark.parametrize("full_range", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_verify_without_vnni_passes_unless_weights_use_full_range(
    split_dataset, tmp_path, monkeypatch, full_range
):
    if full_range:
        monkeypatch.setattr(QuantizationConfig, "has_reduced_weights", False)
        monkeypatch.setattr("repmaf.quantization.plan.FULL_RANGE_KEY", "unmarked")
    create_session = OrtSession._create_session

    def create_float_session(session, model, options):
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        return create_session(session, model, options)

    # The stored outputs must be those of a CPU that doesn't saturate, whatever this one does.
    monkeypatch.setattr(OrtSession, "_create_session", create_float_session)
    checkpoint = build_tiny_checkpoint()
    checkpoint.model.stem.unit.conv.weight.data.uniform_(0.04, 0.05)  # Every pair is large.
    # That stem can't separate the classes, so max_drop disables the gate. The patched session's
    # kernels differ from this CPU's, so its description must differ too.
    monkeypatch.setattr("repmaf.verification.artifacts.describe_cpu_kernels", lambda: "float")
    options = {"precision": "int8", "data": split_dataset, "max_drop": 100}
    path = repmaf.export(checkpoint, tmp_path / "a.onnx", **options).path
    assert verify_on_haswell(path) != full_range


def test_int8_bench_on_openvino_uses_plain_form(trained_checkpoint, digit_dataset):
    options = {"runtime": "openvino", "precision": "int8", "batch": 1, "seconds": 0.01}
    assert [
        x.name for x in repmaf.bench(trained_checkpoint, data=digit_dataset, **options).measurements
    ] == ["plain"]


def test_int8_bench_compares_with_both_stock_quantizers(checkpoint, int8_onnx, split_dataset):
    options = {"compare": True, "checkpoint": checkpoint, "batch": 2, "seconds": 0.01}
    with pytest.raises(repmaf.InputError, match="Add --data"):
        repmaf.bench(int8_onnx, **options)
    artifact, stock, nncf = repmaf.bench(int8_onnx, data=split_dataset, **options).measurements
    assert (stock.name, nncf.name) == ("stock", "stock NNCF")
    assert "OpenVINO" in nncf.parity.runtime
    assert artifact.speedup is not None
    assert list(artifact.peer_speedups) == ["stock NNCF"]
    assert all(entry.top1 is not None for entry in (artifact, stock, nncf))


def test_export_rejects_too_few_images_before_calibration(plain_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr("repmaf.quantization.quantize.Quantizer", None)
    data = write_color_dataset(tmp_path / "data", each=10)
    with pytest.raises(repmaf.ParityError, match="needs at least 60 test images"):
        repmaf.export(plain_onnx, tmp_path / "a.onnx", precision="int8", data=data)


@pytest.mark.parametrize("is_held_out", [False, True])
def test_gate_passes_on_small_test_set(plain_onnx, tmp_path, is_held_out):
    data = write_color_dataset(tmp_path / "data", each=70, size=(24, 20))
    source = shutil.copy(plain_onnx, tmp_path / "plain.onnx")
    manifest = read_manifest(source)
    if is_held_out:
        ranks = compute_ranks(sorted(data.glob("*/*")))
        held_out = choose_held_out(ranks, np.arange(210) // 70)
        store_manifest(source, manifest.copy_with(held_out=held_out))
    report = repmaf.export(source, precision="int8", data=data).int8
    assert report.passed
    assert report.gate.images > 100
    assert not report.splits.held_out
    assert report.calibration_images + report.splits.choice_images + report.gate.images == 210


def test_inexact_rewrite_stops_export(plain_onnx, split_dataset, tmp_path, monkeypatch):
    def replace_mean_with_max(model, config):
        for node in filter(matching.is_spatial_mean, model.graph):
            node.op_type = "ReduceMax"
        return model

    monkeypatch.setattr("repmaf.quantization.plan.canonicalize_model", replace_mean_with_max)
    with pytest.raises(repmaf.ParityError, match="rewrite for INT8 changed the float model"):
        repmaf.export(plain_onnx, tmp_path / "a.onnx", precision="int8", data=split_dataset)


@pytest.mark.parametrize("lacks_vnni", [False, True])
def test_stock_quantizer_reduces_range_without_vnni(plain_onnx, tmp_path, monkeypatch, lacks_vnni):
    monkeypatch.setattr(stock_quantizers, "is_x86_without_vnni", lambda: lacks_vnni)
    (path,) = stock_quantizers.quantize_with_ort(
        shutil.copy(plain_onnx, tmp_path / "a.onnx"), [{"input": generate_noise(2, 3, 24, 20)}]
    )
    tensors = (x for x in onnx.load(path).graph.initializer if len(x.dims) == 4)
    peak = max(np.abs(onnx.numpy_helper.to_array(x).astype(int)).max() for x in tensors)
    assert peak == (64 if lacks_vnni else 127)
