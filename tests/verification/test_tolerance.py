import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.registry import BACKENDS
from repmaf.graph.fp16_simulation import simulate_fp16
from repmaf.graph.serialization import serialize_model
from repmaf.verification.parity import ParityReference
from support import build_reference, generate_noise, mark_slow_cases, require_format


class Cancellation(nn.Module):
    """A model that adds and subtracts `offset`, so its rounding error is proportional to that."""

    def __init__(self, offset):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 4, 3)
        self.offset = offset

    def forward(self, x):
        return (self.conv(x) + self.offset).relu() - self.offset


class ChannelNorm(nn.Module):
    """A normalization whose squares overflow FP16 for inputs from 0 to 255."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 3)
        self.conv.weight.data *= 5

    def forward(self, x):
        y = self.conv(x)
        return y / (y * y).mean(1, keepdim=True).sqrt()


def test_tolerance_has_floor():
    _, expected = build_reference(nn.ReLU(), torch.randn(1, 3, 8, 8))
    assert expected.get_tolerance("fp32").value == 1e-5


def test_tolerance_grows_with_rounding_error_up_to_cap():
    tolerances = [
        build_reference(Cancellation(offset), torch.randn(1, 3, 8, 8))[1]
        .get_tolerance("fp32")
        .value
        for offset in (0, 100, 1e6)
    ]
    assert 1e-5 <= tolerances[0] < 2e-5 < tolerances[1] < tolerances[2] == 5e-3


def test_export_accepts_model_with_large_rounding_error(tmp_path):
    parity = repmaf.export(Cancellation(1000), tmp_path / "a.onnx", input_size=(8, 8)).parity
    assert 1e-5 < parity.error < parity.tolerance


@pytest.mark.parametrize("format", mark_slow_cases(["onnx", "ncnn", "litert"], "ncnn"))
def test_export_accepts_global_pool_of_large_constant_feature_map(tmp_path, format):
    require_format(format)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data *= 0.02
    path = tmp_path / f"model{BACKENDS[format].suffixes[0]}"
    parity = repmaf.export(model, path, format=format, input_size=(640, 640)).parity
    assert parity.error < parity.tolerance


def test_tolerance_option_is_stored_and_printed(cli, plain_onnx, tmp_path):
    path = tmp_path / "a.onnx"
    assert cli("export", "onnx", plain_onnx, "-o", path, "--tolerance", 1e-12).code == 1
    assert cli("export", "onnx", plain_onnx, "-o", path, "--tolerance", 0.003).code == 0
    assert read_manifest(path).tolerance == 0.003
    for options in ([], ["--checkpoint", plain_onnx.with_suffix(".pth")]):
        assert "0.003 (set by --tolerance at export)" in cli("verify", path, *options).out
    assert "own rounding error" in cli("verify", plain_onnx).out
    result = cli("verify", path, "--tolerance", 1e-12, "--json", "-")
    assert (result.code, json.loads(result.out)["parity"]["tolerance"]) == (1, 1e-12)


def test_converted_artifact_does_not_inherit_tolerance(plain_onnx, tmp_path):
    source = repmaf.export(plain_onnx, tmp_path / "source.onnx", tolerance=0.5).path
    assert repmaf.export(source, precision="fp16").parity.tolerance < 0.02


@pytest.mark.parametrize("value", [0, -1, 1, "nan"])
@pytest.mark.parametrize("command", [("export", "onnx"), ("verify",)])
def test_commands_reject_invalid_tolerance(cli, plain_onnx, command, value):
    result = cli(*command, plain_onnx, "--tolerance", value)
    assert (result.code, "--tolerance is a relative error" in result.err) == (2, True)


def test_fp16_simulation_matches_onnx_reference_evaluator(build_artifact):
    model = onnx.load(build_artifact("onnx", "fp16"))
    inputs = {"input": generate_noise(4, 3, 24, 20)}
    expected = ReferenceEvaluator(model).run(None, inputs)[0]
    with OrtSession(serialize_model(simulate_fp16(ir.from_proto(model))), 1) as session:
        np.testing.assert_allclose(session.run(inputs)["logits"], expected, rtol=2e-3)


def test_fp16_export_keeps_overflowing_layers_in_fp32_or_fails(tmp_path, monkeypatch):
    example = 255 * torch.rand(1, 3, 8, 8)
    source = repmaf.export(ChannelNorm(), tmp_path / "a.onnx", example=example).path
    assert repmaf.export(source, precision="fp16").kept_fp32
    monkeypatch.setattr("repmaf.optimization.fp16.MAX_FP16_MAGNITUDE", np.inf)
    with pytest.raises(repmaf.ParityError, match=r"in FP16 arithmetic.*--precision fp32"):
        repmaf.export(source, precision="fp16")


def test_fp16_tolerance_is_wider_on_hardware_with_fp16_arithmetic(plain_onnx, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    expected = ParityReference.from_manifest(read_manifest(plain_onnx))
    on_cpu, on_gpu = (expected.get_tolerance("fp16", x).value for x in ("CPU", "NVIDIA H100"))
    assert on_cpu < 2e-2 <= on_gpu
