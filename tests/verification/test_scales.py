"""A fault in small scores must be detected when large box coordinates share their output."""

import pytest
import torch
from torch import nn

from repmaf.backends.pytorch.session import TorchSession
from repmaf.verification.parity import check_parity
from support import build_reference

LAYOUTS = {
    "channels first": lambda x: x.flatten(2),
    "channels last": lambda x: x.flatten(2).mT,
    "feature map": lambda x: x,
    "anchors": lambda x: x.unflatten(2, (2, -1)).permute(0, 2, 3, 4, 1),
    "flat": lambda x: x.flatten(1),
    "flat and interleaved": lambda x: x.flatten(2).mT.flatten(1),
    "one box": lambda x: x.mean((2, 3)),
}


class Detector(nn.Module):
    def __init__(self, layout, class_count, score_bias):
        super().__init__()
        torch.manual_seed(0)
        self.layout = layout
        self.score_gain = 1
        self.head = nn.Conv2d(3, 4 + class_count, 2, 2)
        self.head.bias.data[4:] = score_bias

    def forward(self, x):
        y = self.head(x).sigmoid()
        return LAYOUTS[self.layout](torch.cat([640 * y[:, :4], self.score_gain * y[:, 4:]], 1))


def check_with_fp16_outputs(checkpoint, expected):
    with TorchSession(checkpoint.model, 1) as session:
        run_in_fp32 = session.run
        session.run = lambda inputs: {
            name: values.astype("float16") for name, values in run_in_fp32(inputs).items()
        }
        return check_parity(session, expected, "fp16", batches=[1])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("class_count", "side"), [(1, 8), (3, 64), (80, 24)])
@pytest.mark.parametrize(("score_bias", "score_gain"), [(0, 0.9), (-8, -1)])
def test_parity_detects_wrong_scores_among_large_boxes(
    layout, class_count, side, score_bias, score_gain
):
    model = Detector(layout, class_count, score_bias)
    checkpoint, expected = build_reference(model, torch.randn(1, 3, side, side))
    assert check_with_fp16_outputs(checkpoint, expected).passed
    checkpoint.model.get_root_module().score_gain = score_gain
    assert not check_with_fp16_outputs(checkpoint, expected).passed


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("has_pooling", [False, True])
def test_parity_accepts_sparse_features_in_fp16(seed, has_pooling):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 24, 1), nn.ReLU())
    model[2].bias.data -= 0.5
    if has_pooling:
        model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    checkpoint, expected = build_reference(model, torch.randn(1, 3, 24, 24))
    with TorchSession(checkpoint.model, 1, torch.float16) as session:
        report = check_parity(session, expected, "fp16", batches=[1])
    assert report.passed
    assert report.tolerance < 0.05
