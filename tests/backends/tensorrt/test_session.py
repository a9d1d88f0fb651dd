"""The TensorRT session's buffers and synchronization, on a fake GPU."""

import numpy as np
import pytest

import repmaf
from fake_gpu import install_fake_session
from repmaf.backends.runtimes import open_session
from repmaf.backends.session import SessionOptions
from repmaf.backends.sidecar import read_manifest
from repmaf.backends.tensorrt.library import find_library
from repmaf.benchmarking import runner
from support import NO_FOOTPRINT, generate_noise, require_format, run_artifact


@pytest.fixture(scope="module")
def engine(plain_onnx, tmp_path_factory):
    require_format("tensorrt")
    path = tmp_path_factory.mktemp("trt") / "model.engine"
    return repmaf.export(plain_onnx, path, format="tensorrt", max_batch=4).path


@pytest.fixture
def gpu(engine, plain_onnx, monkeypatch):
    return install_fake_session(monkeypatch, plain_onnx)


def test_outputs_are_independent_and_session_frees_all_handles(gpu, engine, plain_onnx):
    batches = [
        generate_noise(size, 3, 24, 20, seed=seed) for seed, size in enumerate((2, 2, 1, 9, 2))
    ]
    with open_session("trt", engine, SessionOptions(threads=1)) as session:
        results = [session.run({"input": batch})["logits"] for batch in batches]
    assert gpu.live == {}
    for batch, logits in zip(batches, results, strict=True):
        np.testing.assert_allclose(logits, run_artifact(plain_onnx, batch), atol=1e-6)


def test_repeated_run_is_one_synchronized_graph_launch(gpu, engine):
    batch, launch, wait = generate_noise(3, 3, 24, 20), "cudaGraphLaunch", "cudaStreamSynchronize"
    with open_session("trt", engine, SessionOptions(threads=1)) as session:
        run_on_device = session.bind_on_device({"input": batch})
        gpu.log.clear()
        session.run({"input": batch})
        run_on_device()
        assert gpu.log == ["cudaMemcpyAsync", launch, "cudaMemcpyAsync", wait, launch, wait]


def test_missing_synchronization_fails_parity(gpu, engine, monkeypatch):
    assert repmaf.verify(engine).passed
    monkeypatch.setattr(
        gpu.cudart, "cudaStreamSynchronize", lambda stream: (gpu.queue.clear() or 0,)
    )
    with pytest.raises(repmaf.ParityError):
        repmaf.verify(engine)


def test_export_with_gpu_verifies_on_it(gpu, plain_onnx, tmp_path):
    report = repmaf.export(plain_onnx, tmp_path / "model.engine", format="tensorrt")
    assert (report.parity.device, repmaf.inspect(report.path).evidence) == ("Fake (SM 86)", "run")


def test_bench_times_with_and_without_host_copies(cli, gpu, engine, monkeypatch):
    monkeypatch.setattr(runner, "measure_footprint", lambda job: NO_FOOTPRINT)
    rows = repmaf.bench(engine, seconds=0.01).measurements
    assert [(row.batch, row.host_copies) for row in rows] == [
        (1, True),
        (1, False),
        (4, True),
        (4, False),
    ]
    assert "without" in cli("bench", engine, "--batch", "2", "--seconds", "0.01").out
    assert "can't run batch size 5" in cli("bench", engine, "--batch", "5").err


def test_incompatible_engine_error_reports_both_versions(cli, gpu, engine):
    gpu.loads = False
    result = cli("verify", engine)
    assert (result.code, gpu.live) == (3, {})
    for part in (
        "built by tensorrt",
        "tensorrt 10.3.0 on Fake (SM 86)",
        "tensorrt model.engine.onnx",
    ):
        assert part in result.err


def test_export_writes_nothing_if_engine_fails_on_gpu(cli, gpu, plain_onnx, tmp_path):
    gpu.execute_async_v3 = lambda stream: False
    assert cli("export", "tensorrt", plain_onnx, "-o", tmp_path / "model.engine").code == 3
    assert (list(tmp_path.iterdir()), gpu.live) == ([], {})


@pytest.mark.parametrize(
    ("capability", "expected_targets"),
    [((8, 6), []), ((12, 0), []), ((9, 0), ["CURRENT"]), ((7, 5), ["CURRENT"])],
)
def test_rtx_targets_current_gpu_outside_default_capabilities(
    gpu, plain_onnx, tmp_path, monkeypatch, capability, expected_targets
):
    gpu.properties.major, gpu.properties.minor = capability
    trt, targets = find_library("tensorrt_rtx").trt, []

    def record_targets(builder, network, config):
        indices = range(config.num_compute_capabilities)
        targets.extend(config.get_compute_capability(index).name for index in indices)
        return b"engine"

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_targets)
    engine = repmaf.export(plain_onnx, tmp_path / "model.engine", format="tensorrt").path
    assert targets == expected_targets
    assert read_manifest(engine).engine.gpu.startswith("Fake" if targets else "RTX GPUs")


def test_rtx_build_failure_on_unlisted_gpu_exits_3(cli, gpu, plain_onnx, tmp_path, monkeypatch):
    gpu.properties.major, gpu.properties.minor = 9, 0
    builder = find_library("tensorrt_rtx").trt.Builder
    monkeypatch.setattr(builder, "build_serialized_network", lambda *arguments: None)
    result = cli("export", "tensorrt", plain_onnx, "-o", tmp_path / "model.engine")
    assert (result.code, list(tmp_path.iterdir())) == (3, [])
    message = " ".join(result.err.split())
    assert "Fake (SM 90)" in message
    assert "`pip install tensorrt`" in message
