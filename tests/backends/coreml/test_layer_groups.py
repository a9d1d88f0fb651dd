"""PyTorch layers, traced and exported in groups. Each layer is one output of its group's model."""

from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from repmaf.backends.coreml.artifact import read_package
from support import mark_slow_cases, randomize_batch_norms, require_format

INPUT_SHAPE = (4, 8, 12)
CHANNEL_VALUES = torch.tensor([0.5, -1, 2, 3]).reshape(1, 4, 1, 1)


class Apply(nn.Module):
    """A function of the input and of `layers`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def wrap_1d(layer):
    return nn.Sequential(nn.Flatten(2), layer)


def wrap_3d(layer):
    return nn.Sequential(nn.Unflatten(3, (3, 4)), layer)


def assign_slices(x):
    x = x.clone()
    x[:, 1:3, ::2] = x[:, :2, ::2] * 2
    x[..., 0] = 1
    return x


def assign_to_masks(x):
    x = x.clone()
    x[x < 0] = 0.5
    x[x[..., 0] > 1] = -1
    return x


def attend_in_windows(x, attention):
    windows = x.roll((-2, -2), (2, 3)).reshape(-1, 4, 2, 4, 3, 4).permute(0, 2, 4, 3, 5, 1)
    tokens = windows.reshape(-1, 16, 4)
    windows = attention(tokens, tokens, tokens)[0].reshape(-1, 2, 3, 4, 4, 4)
    return windows.permute(0, 5, 1, 3, 2, 4).reshape(-1, *INPUT_SHAPE)


def sample_grid(x, **options):
    return functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), **options)


def build_activations():
    return [
        *(nn.CELU(0.5), nn.ELU(), nn.GELU(), nn.GELU("tanh"), nn.GLU(1), nn.Hardtanh()),
        *(nn.Hardsigmoid(), nn.LogSigmoid(), nn.LogSoftmax(1), nn.Mish(), nn.PReLU(4), nn.SELU()),
        *(nn.Softmin(2), nn.Softplus(2), nn.Softshrink(), nn.Softsign(), nn.Tanhshrink()),
        wrap_1d(nn.PReLU(4)),
        lambda x: x.clamp(min=x[:, :1]) + x.sin() * x.cos() + x.atan(),
        lambda x: (x.abs() + 1).rsqrt() + (x.abs() + 1).log() + 2**x,
    ]


def build_normalizations():
    return [
        *(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.LocalResponseNorm(3, 1.0)),
        *(nn.LayerNorm((8, 12)), nn.LayerNorm(12, 1e-12, False), nn.RMSNorm(12, 1e-3)),
        wrap_1d(nn.InstanceNorm1d(4)),
        wrap_3d(nn.InstanceNorm3d(4, affine=True)),
        wrap_3d(nn.BatchNorm3d(4)),
        nn.Sequential(nn.Flatten(), nn.BatchNorm1d(384)),
        functional.normalize,
        lambda x: x.relu() * CHANNEL_VALUES + CHANNEL_VALUES,
        lambda x: x.std((2, 3)) + x.logsumexp((2, 3)) + x.amin((2, 3)) + x.norm(1, (2, 3)),
    ]


def build_windows():
    return [
        wrap_1d(nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2)),
        wrap_1d(nn.ConvTranspose1d(4, 2, 3, 2, output_padding=1)),
        wrap_3d(nn.Conv3d(4, 2, (3, 2, 3), (2, 1, 1), 1)),
        wrap_3d(nn.ConvTranspose3d(4, 2, 2, 2)),
        nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2, dilation=(2, 1)),
        nn.Conv2d(4, 2, 3, padding=2, padding_mode="circular"),
        nn.MaxPool2d(3, 2, 1, dilation=2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        *(wrap_1d(nn.MaxPool1d(3, 2, ceil_mode=True)), wrap_1d(nn.AvgPool1d(3, 2, 1))),
        *(wrap_3d(nn.MaxPool3d(3, 2, ceil_mode=True)), wrap_3d(nn.AvgPool3d(2))),
        nn.AdaptiveAvgPool2d((3, 5)),
        nn.Unfold(3, padding=1, stride=2),
        nn.Sequential(nn.Flatten(2), nn.Fold((9, 13), 2)),
    ]


def build_resizes():
    return [
        *(nn.Upsample(scale_factor=1.3, mode=x) for x in ("nearest", "bilinear", "bicubic")),
        *(nn.Upsample((5, 7), mode=x) for x in ("nearest", "nearest-exact", "bilinear")),
        nn.Upsample((11, 5), mode="bicubic", align_corners=True),
        wrap_1d(nn.Upsample(scale_factor=2, mode="linear")),
        wrap_3d(nn.Upsample(scale_factor=2, mode="trilinear")),
        *(
            partial(sample_grid, padding_mode=mode, align_corners=aligned)
            for mode, aligned in (("border", False), ("reflection", False), ("reflection", True))
        ),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(4),
    ]


def build_layouts():
    return [
        *(nn.ReplicationPad2d((1, 2, 3, 0)), nn.ConstantPad2d((-1, 2, 1, -2), 0.5)),
        wrap_3d(nn.ReflectionPad3d(1)),
        assign_slices,
        lambda x: functional.pad(x, (0, 0, 0, 0, 1, 2)),
        lambda x: x.flip(1, 3)[:, :, 1::3, -5:].repeat(1, 2, 1, 3),
        lambda x: x.repeat_interleave(2, 2)[:, [3, 0, 3]].tril(1),
        lambda x: torch.stack(x.unbind(1), -1).cumsum(2),
        lambda x: x.unfold(3, 4, 2).mean(2),
        lambda x: x[:, :, :, None, :, None].expand(-1, -1, -1, 2, -1, 2).reshape(-1, 4, 16, 24),
        lambda x: x.reshape(-1, 2, 2, 2, 4, 12).softmax(3).sum(1),
    ]


def build_attention():
    return [
        Apply(attend_in_windows, nn.MultiheadAttention(4, 2, batch_first=True)),
        Apply(lambda x, lstm: lstm(x[:, 0])[0], nn.LSTM(12, 5, 1, True, True, bidirectional=True)),
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
        lambda x: torch.cat([torch.ones(1, 1, 8, 12).expand(x.shape[0], -1, -1, -1), x], 1),
    ]


def build_selections():
    return [
        lambda x: torch.where((x > 0) & ~(x[:, :1] >= 1), x, x * x),
        lambda x: x.masked_fill(x[:, :1] < 0, 0).maximum(-x),
        lambda x: x.sort(2).values + x.topk(1, 1, largest=False).values,
        lambda x: x.gather(3, x[:, :2, :3].argsort(3)),
        lambda x: x.scatter(1, x.argmin(1, keepdim=True), 3.0),
        lambda x: functional.one_hot(x.argmax(1), 4).float(),
        lambda x: (x.flatten(2).argmax(2) - 40) % 7 + (x.flatten(2).argmax(2) - 40) // 12,
        lambda x: (x > 0).any(1),
        assign_to_masks,
    ]


GROUPS = {
    "activations": build_activations,
    "attention": build_attention,
    "layouts": build_layouts,
    "normalizations": build_normalizations,
    "resizes": build_resizes,
    "selections": build_selections,
    "windows": build_windows,
}


def build_model(layers):
    modules = [layer if isinstance(layer, nn.Module) else Apply(layer) for layer in layers]
    model = Apply(lambda x, *layers: tuple(layer(x) for layer in layers), *modules)
    return randomize_batch_norms(model)


def build_example():
    return torch.linspace(-2, 2, 768).reshape(2, *INPUT_SHAPE)


@pytest.fixture(scope="module")
def trace_group(tmp_path_factory):
    require_format("coreml")

    @cache
    def export_onnx(group):
        torch.manual_seed(0)
        path = tmp_path_factory.mktemp(group) / "model.onnx"
        return repmaf.export(build_model(GROUPS[group]()), path, example=build_example()).path

    return export_onnx


@pytest.mark.parametrize("group", mark_slow_cases(GROUPS, "resizes"))
def test_layers_match_pytorch_in_fp32_at_each_batch_size(trace_group, group):
    report = repmaf.export(trace_group(group), format="coreml", precision="fp32", batch=(2,))
    assert report.parity.passed
    assert len(report.parity.output_errors) == len(GROUPS[group]())


@pytest.mark.slow
@pytest.mark.parametrize("group", sorted(GROUPS.keys() - {"selections"}))  # Its results jump.
def test_layers_match_pytorch_in_fp16(trace_group, group):
    assert repmaf.export(trace_group(group), format="coreml", batch=(1,)).parity.passed


@pytest.mark.slow
def test_common_layers_use_only_native_operators(tmp_path):
    require_format("coreml")
    layers = nn.PixelShuffle(2), nn.PixelUnshuffle(4), nn.Upsample(scale_factor=2, mode="bilinear")
    model = build_model([*layers, nn.InstanceNorm2d(4), nn.Upsample(scale_factor=3)])
    options = {"format": "coreml", "input": "tensor", "example": build_example()}
    path = repmaf.export(model, tmp_path / "model.mlpackage", **options).path
    function = read_package(path).spec.mlProgram.functions["main"]
    types = {op.type for op in function.block_specializations[function.opset].operations}
    assert types - {"cast", "const"} == {
        *("instance_norm", "pixel_shuffle", "pixel_unshuffle", "resize_bilinear"),
        "upsample_nearest_neighbor",
    }
