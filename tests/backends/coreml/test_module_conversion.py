"""coremltools' own conversion of a module, checked by the interpreter."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.coreml import exporter
from repmaf.exporting.tracing import StockConversionWrapper
from support import ROOT, build_tiny_checkpoint, mark_slow_cases, require_format

CASES = [
    {"task": "classify"},
    {"task": "classify", "input": "tensor", "precision": "fp32"},
    {"task": "embed", "input": "tensor", "precision": "fp32", "batch": (3,)},
    {"task": "embed", "sizes": [(9, 13)]},
]


@pytest.mark.parametrize("options", mark_slow_cases(CASES, CASES[0]), ids=str)
def test_export_converts_module_if_graph_fails(tmp_path, monkeypatch, options):
    require_format("coreml")
    monkeypatch.setattr(exporter, "export_graph", Mock(side_effect=repmaf.InputError("planted")))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Mish(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    preprocessing = {"input_size": (8, 8), "mean": (0.5,) * 3, "std": (0.25,) * 3}
    path = tmp_path / "model.mlpackage"
    repmaf.export(model, path, format="coreml", **preprocessing, **options)
    assert repmaf.verify(path, runtime="mil").parity.passed
    assert read_manifest(path).batches.listed == (1, *options.get("batch", ()))
    assert not any(str(ROOT).encode() in x.read_bytes() for x in path.rglob("*") if x.is_file())


@pytest.mark.slow
def test_module_package_verifies_without_block_names(plain_onnx, tmp_path):
    require_format("coreml")
    batches = exporter.resolve_batch_sizes("tensor", (), None, 1)
    manifest = read_manifest(plain_onnx).copy_with(format="coreml", batches=batches)
    module = StockConversionWrapper(build_tiny_checkpoint().model, manifest.input, 1)
    exporter.export_module(module, manifest, path := tmp_path / "model.mlpackage")
    assert manifest.reference.blocks
    assert repmaf.verify(path, runtime="mil").parity.passed


def test_export_module_raises_input_error_for_unsupported_operator(plain_onnx, tmp_path):
    class Digamma(nn.Module):
        def forward(self, x):
            return (torch.digamma(x),)

    require_format("coreml")
    batches = exporter.resolve_batch_sizes("tensor", (), None, 1)
    manifest = read_manifest(plain_onnx).copy_with(batches=batches)
    with pytest.raises(repmaf.InputError, match="digamma"):
        exporter.export_module(Digamma(), manifest, tmp_path / "model.mlpackage")
