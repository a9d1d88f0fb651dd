"""Engines with dynamic sizes, NMS and rewritten layers. The sessions run on a fake GPU."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import repmaf
from fake_gpu import install_fake_session
from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.sidecar import read_manifest
from repmaf.backends.tensorrt import exporter
from repmaf.backends.tensorrt.library import find_library
from repmaf.backends.tensorrt.rewrites import rewrite_unsupported_nodes
from repmaf.verification.parity import ParityReference, check_parity
from support import require_format

EXAMPLE = torch.zeros(1, 3, 16, 16)


@pytest.fixture(autouse=True)
def _require_tensorrt():
    require_format("tensorrt")


def export_engine(model, directory, **options):
    path = repmaf.export(
        model, directory / "a.engine", example=EXAMPLE, format="tensorrt", **options
    ).path
    return path, directory / "a.engine.onnx"


def test_dynamic_engine_with_dilated_transposed_convolution_matches_at_each_size(
    tmp_path, monkeypatch
):
    model = nn.ConvTranspose2d(3, 2, 3, 2, 1, output_padding=1, dilation=2)
    engine, source = export_engine(model, tmp_path, sizes=[(9, 30), (21, 12)], max_batch=4)
    expected_profile = [(1, 3, 9, 12), (1, 3, 16, 16), (4, 3, 21, 30)]
    assert exporter._list_profile_shapes(read_manifest(engine)) == [expected_profile]
    graph, manifest = read_onnx(source)
    with OrtSession(rewrite_unsupported_nodes(graph).SerializeToString(), 1) as session:
        assert check_parity(session, ParityReference.from_manifest(manifest), "fp32").passed
    install_fake_session(monkeypatch, source)
    assert list(repmaf.verify(engine).parity.size_errors) == ["9x30", "21x12"]


def test_rewritten_layers_build_and_match_checkpoint(tmp_path):
    class UnsupportedLayers(nn.Module):
        def forward(self, x):
            x = nn.functional.max_pool2d(x, 3, 1, 1, dilation=2)
            x = nn.functional.interpolate(x, (6, 9), mode="bilinear", antialias=True)
            return nn.functional.fold(nn.functional.unfold(x, 2), (6, 9), 2)

    graph, manifest = read_onnx(export_engine(UnsupportedLayers(), tmp_path)[1])
    with OrtSession(rewrite_unsupported_nodes(graph).SerializeToString(), 1) as session:
        assert check_parity(session, ParityReference.from_manifest(manifest), "fp32").passed


def test_nms_is_rejected_by_rtx_and_runs_without_cuda_graph(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 6, 2, 2), nn.Sigmoid(), nn.Flatten(2))
    source = repmaf.export(model, tmp_path / "a.onnx", example=EXAMPLE, task="detect", nms=5).path
    with pytest.raises(repmaf.InputError, match="TensorRT-RTX has no NMS layer"):
        repmaf.export(source, format="tensorrt")
    monkeypatch.setattr(exporter, "find_library", lambda: replace(find_library(), name="tensorrt"))
    monkeypatch.setattr(exporter, "_describe_target", lambda library: "a GPU")
    monkeypatch.setattr(exporter, "_build_engine", lambda *arguments: (b"engine", b""))
    engine = repmaf.export(source, format="tensorrt").path
    gpu = install_fake_session(monkeypatch, source)
    assert repmaf.verify(engine).passed
    assert "cudaStreamBeginCapture" not in gpu.log
