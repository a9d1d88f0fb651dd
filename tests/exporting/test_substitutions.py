"""Operators that `torch.onnx` lacks or approximates."""

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d

import repmaf
from repmaf.backends.onnx.session import OrtSession

EXAMPLE = torch.randn(2, 4, 11, 14, generator=torch.Generator().manual_seed(0))


class SubstitutedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        geometry = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
        self.offsets = nn.Conv2d(4, 36, **geometry)
        self.deformable = DeformConv2d(4, 6, groups=2, **geometry)
        self.pool = nn.AdaptiveMaxPool2d((5, 4))

    def forward(self, x):
        offsets, mask = self.offsets(x).split([24, 12], 1)
        return (
            self.deformable(x, 3 * offsets, mask.sigmoid()),
            self.deformable(x, offsets),
            self.pool(x),
            nn.functional.logsigmoid(8 * x),
        )


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.special.i0(x)


def test_substituted_operators_match_pytorch(tmp_path):
    model = SubstitutedLayers()
    path = repmaf.export(model, tmp_path / "a.onnx", example=EXAMPLE).path
    with OrtSession(path, 1) as session, torch.no_grad():
        outputs = session.run({"input": EXAMPLE.numpy()}).values()
        for actual, expected in zip(outputs, model(EXAMPLE), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_operator_without_onnx_form_reports_module_and_line(tmp_path):
    with pytest.raises(
        repmaf.InputError, match=r"the module 1 \(.*test_substitutions.py, line \d+"
    ):
        repmaf.export(nn.Sequential(nn.ReLU(), Spectrum()), tmp_path / "a.onnx", example=EXAMPLE)


def test_operator_without_fp16_form_stays_in_fp32(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.CELU())
    assert repmaf.export(
        model, tmp_path / "a.onnx", example=EXAMPLE, precision="fp16"
    ).parity.passed
