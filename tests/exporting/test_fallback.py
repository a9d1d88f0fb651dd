"""Exports in which a format's converter rejects the ONNX graph."""

import inspect

import pytest
import torch
from torch import nn

import repmaf
from repmaf.errors import UnsupportedOperatorError
from support import require_format

EXAMPLE = torch.zeros(1, 3, 8, 8)


class Tail(nn.Module):
    def forward(self, x):
        return torch.tanh(x)


@pytest.fixture
def model_with_rejected_tanh(monkeypatch):
    require_format("ncnn")

    def reject_tanh(graph, *arguments):
        (node,) = (node for node in graph.graph.node if node.op_type == "Tanh")
        raise UnsupportedOperatorError("Tanh is unsupported", node.output[0])

    monkeypatch.setattr("repmaf.backends.ncnn.exporter.export_graph", reject_tanh)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.ReLU(), Tail()))


def test_export_falls_back_to_fused_module(model_with_rejected_tanh, tmp_path):
    path = tmp_path / "a.param"
    report = repmaf.export(model_with_rejected_tanh, path, example=EXAMPLE, format="ncnn")
    assert "Converted from the PyTorch module" in report.notes[-1]
    assert repmaf.verify(path).passed


def test_rejection_reports_module_file_line_and_remedy(
    model_with_rejected_tanh, monkeypatch, tmp_path
):
    monkeypatch.delattr("repmaf.backends.ncnn.exporter.export_module")
    with pytest.raises(repmaf.InputError) as error:
        repmaf.export(
            model_with_rejected_tanh, tmp_path / "a.param", example=EXAMPLE, format="ncnn"
        )
    line = inspect.getsourcelines(Tail.forward)[1] + 1
    expected = (
        f"Can't export the module 2.1 ({__file__}, line {line}) to ncnn: Tanh is unsupported."
    )
    assert str(error.value).startswith(f"{expected} Replace it")
    assert not list(tmp_path.iterdir())
