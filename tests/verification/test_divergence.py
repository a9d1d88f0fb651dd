"""A parity failure names the first module that diverges, in a user-defined model."""

import copy

import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.backends.registry import BACKENDS
from repmaf.models.external import ExternalModel
from support import mark_slow_cases, randomize_batch_norms, require_format


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stages = nn.Sequential(
            *(
                nn.Sequential(nn.Conv2d(width, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
                for width in (3, 8, 8)
            )
        )
        self.boxes = nn.Conv2d(8, 4, 1)
        self.scores = nn.Conv2d(8, 2, 1)
        randomize_batch_norms(self)

    def forward(self, x):
        features = self.stages(x)
        return self.boxes(features), self.scores(features).sigmoid()


@pytest.fixture(scope="module")
def correct_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("divergence") / "model.onnx"
    return repmaf.export(TwoHeads(), path, input_size=(12, 12)).path


@pytest.fixture(scope="module")
def faulty_path(correct_path):
    model = TwoHeads()
    model.stages[1][0].weight.data[2] *= 1.5
    return repmaf.export(model, correct_path.with_name("faulty.onnx"), input_size=(12, 12)).path


@pytest.mark.parametrize("name", ["stages.0.0", "stages.2.0", "boxes"])
def test_export_reports_module_with_fusion_fault(name, tmp_path, monkeypatch):
    fuse_model = ExternalModel.fuse

    def fuse_with_fault(model, *arguments, **options):
        model = copy.deepcopy(model)
        model.get_root_module().get_submodule(name).bias.data[1] += 0.01
        return fuse_model(model, *arguments, **options)

    monkeypatch.setattr(ExternalModel, "fuse", fuse_with_fault)
    with pytest.raises(repmaf.ParityError, match=rf"module that diverges is {name}\. \w+"):
        repmaf.export(TwoHeads(), tmp_path / "a.onnx", input_size=(12, 12))


@pytest.mark.parametrize("format", ["onnx", "ncnn", "coreml", "litert"])
@pytest.mark.parametrize("precision", mark_slow_cases(["fp32", "fp16"], "fp16"))
def test_verify_reports_module_in_each_format(
    correct_path, faulty_path, tmp_path, format, precision
):
    require_format(format)
    path = tmp_path / f"model{BACKENDS[format].suffixes[0]}"
    repmaf.export(faulty_path, path, format=format, precision=precision)
    reference = read_manifest(correct_path).reference
    store_manifest(path, read_manifest(path).copy_with(reference=reference))
    with pytest.raises(repmaf.ParityError, match=r"diverges is stages\.1\.0\. If it passes"):
        repmaf.verify(path)
