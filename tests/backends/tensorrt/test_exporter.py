import json
import shutil
from dataclasses import replace

import onnx
import pytest

import repmaf
from repmaf.backends.runtimes import explain_unavailability
from repmaf.backends.sidecar import read_manifest
from repmaf.backends.tensorrt import exporter
from repmaf.backends.tensorrt.library import find_library
from support import OTHER_MODELS, WITHOUT_TORCH, require_format, run_python


@pytest.fixture(autouse=True)
def _require_no_gpu():
    require_format("tensorrt")
    if not explain_unavailability("trt"):
        pytest.skip("with a GPU, the contract suite runs the engines")


def test_export_without_gpu_reports_built_not_run(cli, plain_onnx, tmp_path):
    engine = tmp_path / "model.engine"
    result = cli(
        "export", "tensorrt", plain_onnx, "-o", engine, "--batch", "8", "--max-batch", "16"
    )
    manifest = json.loads((tmp_path / "model.engine.json").read_text())
    assert (result.code, "built, not run" in result.out) == (0, True)
    assert (manifest["evidence"], manifest["engine"]["library"]) == (
        "built, not run",
        "tensorrt_rtx",
    )
    assert "1 to 16, fastest at 8" in cli("inspect", engine).out
    assert repmaf.verify(tmp_path / "model.engine.onnx").passed
    for command in ("verify", "bench"):
        result = cli(command, engine)
        assert (result.code, result.out, "NVIDIA GPU" in result.err) == (3, "", True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_builder_receives_profile_and_cache_with_tf32_disabled(plain_onnx, tmp_path, monkeypatch):
    # RTX has TensorRT's cache calls too, so it can substitute for it.
    library = replace(find_library(), name="tensorrt")
    monkeypatch.setattr(exporter, "find_library", lambda: library)
    monkeypatch.setattr(exporter, "_describe_target", lambda library: "a GPU")
    trt, calls = library.trt, []
    build, create = trt.Builder.build_serialized_network, trt.IBuilderConfig.create_timing_cache
    add = trt.IBuilderConfig.add_optimization_profile

    def make_spy(original, read):
        return lambda *arguments: (calls.append(read(*arguments)), original(*arguments))[1]

    def read_flags(builder, network, config):
        typed = network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        return typed, config.get_flag(trt.BuilderFlag.TF32), network.get_input(0).shape[0]

    def read_batch_sizes(config, profile):
        return [shape[0] for shape in profile.get_shape("input")]

    engine = repmaf.export(plain_onnx, tmp_path / "model.engine", format="tensorrt").path
    cache = (tmp_path / "model.engine.timing").read_bytes()
    monkeypatch.setattr(trt.Builder, "build_serialized_network", make_spy(build, read_flags))
    monkeypatch.setattr(
        trt.IBuilderConfig, "add_optimization_profile", make_spy(add, read_batch_sizes)
    )
    monkeypatch.setattr(
        trt.IBuilderConfig, "create_timing_cache", make_spy(create, lambda _, content: content)
    )
    repmaf.export(plain_onnx, engine, format="tensorrt", batch=4)
    assert calls == [[1, 4, 64], cache, (True, False, -1)]


def test_rebuild_from_onnx_sidecar_needs_no_torch(plain_onnx, tmp_path):
    repmaf.export(
        plain_onnx, tmp_path / "built" / "model.engine", format="tensorrt", precision="fp16"
    )
    source = shutil.copy(tmp_path / "built" / "model.engine.onnx", tmp_path)
    before = (tmp_path / "model.engine.onnx").stat()
    process = run_python("-c", WITHOUT_TORCH, "export", "tensorrt", source)
    assert (process.returncode, process.stderr) == (0, "")
    assert read_manifest(tmp_path / "model.engine").precision == "fp16"
    assert (tmp_path / "model.engine.onnx").stat().st_mtime_ns == before.st_mtime_ns


def test_export_never_overwrites_its_onnx_source(cli, plain_onnx, tmp_path):
    source = shutil.copy(plain_onnx, tmp_path / "model.engine.onnx")
    result = cli("export", "tensorrt", source, "--precision", "fp16")
    assert (result.code, "is an input" in result.err) == (2, True)
    assert onnx.load(source) == onnx.load(plain_onnx)


def test_inspect_rejects_engine_without_manifest(cli, tmp_path):
    (tmp_path / "model.engine").write_bytes(b"engine")
    assert (
        "model.engine.json, in the same directory" in cli("inspect", tmp_path / "model.engine").err
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--batch", "1,8"], "one --batch"),
        (["--batch", "8", "--max-batch", "4"], "exceeds --max-batch"),
        (["--lowering", "winograd4"], "for ONNX"),
        (["--json", "model.engine.json"], "its manifest"),
    ],
)
def test_export_rejects_unsupported_options(cli, plain_onnx, options, message):
    result = cli("export", "tensorrt", plain_onnx, *options)
    assert (result.code, message in result.err) == (2, True)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_block_types_build(name, export_tiny_model, tmp_path):
    require_format("tensorrt")
    report = repmaf.export(export_tiny_model(name)[1], tmp_path / "model.engine", format="tensorrt")
    assert report.parity.passed
    assert report.path.stat().st_size > 10_000
