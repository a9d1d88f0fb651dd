"""The table of layers, with the expected result in each format. docs/layers.md is built from it.

Each layer takes a feature map of shape [batch, 8, 12, 18].
"""

import warnings

import torch
from backends.layer_models import Lambda
from backends.layer_models import LayerCase as Case
from torch import nn
from torch.nn import functional as fn
from torch.nn.utils import parametrizations
from torchvision import ops

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND

ALL_EXCEPT_ONNX = tuple(name for name in BACKENDS if name != GRAPH_BACKEND.name)


def to_sequence(x):
    return x[:, :, :2].flatten(2)  # [batch, 8, 36]


def to_volume(x):
    return x.unflatten(1, (2, 4))  # [batch, 2, 4, 12, 18]


def to_tokens(x):
    return x[:, :, :3, :4].flatten(2).transpose(1, 2)  # [batch, 12, 8]


def to_heads(x):
    return to_tokens(x).unflatten(2, (2, 4)).transpose(1, 2) / 2  # [batch, 2, 12, 4]


def crop_to_odd_size(x):
    return x[:, :, :11, :15]


def chain(function, layer):
    return nn.Sequential(Lambda(function), layer)


def resize(**options):
    return Lambda(lambda x: fn.interpolate(crop_to_odd_size(x), **options))


def sample_grid(**options):
    def warp(x, conv):
        return fn.grid_sample(x, 1.2 * conv(x).tanh().permute(0, 2, 3, 1), **options)

    grid_conv = nn.Conv2d(8, 2, 3, 2)
    grid_conv.weight.data /= 4
    return Lambda(warp, grid_conv)


def pool_and_unpool(x):
    return fn.max_unpool2d(*fn.max_pool2d(x[:, :2, :4, :4], 2, return_indices=True), 2)


def shuffle_channels(x):
    batch, _, height, width = x.shape
    return x.view(batch, 4, 2, height, width).transpose(1, 2).reshape(batch, 8, height, width)


def mix_windows(x, linear):
    windows = x.permute(0, 2, 3, 1).reshape(-1, 4, 3, 3, 6, 8).transpose(2, 3).reshape(-1, 18, 8)
    windows = linear(windows).softmax(1)
    return windows.reshape(-1, 4, 3, 3, 6, 8).transpose(2, 3).reshape(-1, 12, 18, 8)


def normalize_channels(x):
    centered = x - x.mean(1, keepdim=True)
    return centered * torch.rsqrt(centered.square().mean(1, keepdim=True) + 1e-2)


def normalize_global_response(x):
    norms = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
    return x * norms / (norms.mean(1, keepdim=True) + 1e-6)


def attend_with_mask(x):
    heads = to_heads(x)
    mask = torch.ones(12, 12, dtype=torch.bool).triu(1)
    return (heads @ heads.mT).masked_fill(mask, -torch.inf).softmax(-1) @ heads


def decode_anchors(x):
    cells = x.view(-1, 2, 4, 12, 18).permute(0, 1, 3, 4, 2).sigmoid()
    cells[..., 0:2] = 8 * cells[..., 0:2] - 2
    cells[..., 3] = cells[..., 3] ** 2
    return cells.reshape(-1, 432, 4)


def decode_distribution(x):
    distances = x.flatten(2).unflatten(1, (2, 4)).softmax(2)
    return (distances * torch.arange(4.0).view(4, 1)).sum(2)


def add_coordinates(x):
    rows, columns = torch.meshgrid(torch.arange(12.0), torch.arange(18.0), indexing="ij")
    return torch.cat([x, torch.stack([rows, columns]).expand(x.shape[0], -1, -1, -1)], 1)


def gather_top_cells(x):
    cells = x.flatten(2)
    indices = cells[:, :1].topk(6, 2).indices
    return cells.gather(2, indices.expand(-1, 8, -1))


def apply_legacy_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


def build_convolution_cases():
    def apply_shared_conv(x, conv, norm):
        return norm(conv(x)), conv(fn.avg_pool2d(x, 3))

    def add_branches(x, wide, point, norm):
        return wide(x) + point(x) + norm(x)

    branches = nn.Conv2d(8, 8, 5, 1, 2), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
    return [
        Case("`Conv1d`", chain(to_sequence, nn.Conv1d(8, 6, 5, 2, 2, groups=2))),
        Case("`Conv2d`, strided, dilated and grouped", nn.Conv2d(8, 4, (3, 2), (2, 1), 2, 2, 2)),
        Case("`Conv2d`, depthwise with a multiplier", nn.Conv2d(8, 16, 3, groups=8)),
        Case('`Conv2d`, `padding="same"` with an even kernel', nn.Conv2d(8, 4, 2, padding="same")),
        Case("`Conv2d`, reflect padding", nn.Conv2d(8, 4, 5, 1, 2, padding_mode="reflect")),
        Case("`Conv2d`, parallel branches", Lambda(add_branches, *branches)),
        Case("`Conv2d`, shared", Lambda(apply_shared_conv, nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4))),
        Case("`Conv3d`", chain(to_volume, nn.Conv3d(2, 3, 3, (1, 2, 2), 1))),
        Case("`ConvTranspose1d`", chain(to_sequence, nn.ConvTranspose1d(8, 3, 4, 2, 1))),
        Case("`ConvTranspose2d`", nn.ConvTranspose2d(8, 3, 4, 2, 1)),
        Case("`ConvTranspose2d`, `output_padding`", nn.ConvTranspose2d(8, 2, 5, 3, (2, 0), (1, 2))),
        Case("`ConvTranspose2d`, grouped", nn.ConvTranspose2d(8, 8, 2, 2, groups=4)),
        Case("`ConvTranspose2d`, dilated", nn.ConvTranspose2d(8, 2, 3, 2, 1, dilation=2)),
        Case("`ConvTranspose3d`", chain(to_volume, nn.ConvTranspose3d(2, 1, 2, 2))),
        Case(
            "`DeformConv2d`", Lambda(lambda x, conv: conv(x, x[:, :2]), ops.DeformConv2d(8, 2, 1))
        ),
        Case("`Linear`", nn.Linear(18, 5)),
        Case("`weight_norm`, as a hook", apply_legacy_weight_norm(nn.Conv2d(8, 4, 1))),
        Case("`weight_norm`, parametrized", parametrizations.weight_norm(nn.Conv2d(8, 4, 2))),
        Case("`spectral_norm`", parametrizations.spectral_norm(nn.Linear(18, 4))),
    ]


def build_activation_cases():
    layers = (
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1), nn.PReLU(8), nn.ELU(0.7), nn.CELU(1.5)),
        *(nn.SELU(), nn.GELU(), nn.SiLU(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-2, 1)),
        *(nn.Sigmoid(), nn.LogSigmoid(), nn.Tanh(), nn.Softplus(2), nn.Softsign()),
        *(nn.Softshrink(), nn.GLU(1), nn.Softmax(1), nn.LogSoftmax(2)),
    )
    return [
        *(Case(f"`{type(layer).__name__}`", layer) for layer in layers),
        Case('`GELU`, `approximate="tanh"`', nn.GELU("tanh")),
        Case("`Mish`, with inputs beyond 100", chain(lambda x: 30 * x, nn.Mish())),
    ]


def build_normalization_cases():
    return [
        Case("`BatchNorm1d`", chain(to_sequence, nn.BatchNorm1d(8))),
        Case("`BatchNorm2d`", nn.BatchNorm2d(8, 1e-2)),
        Case("`BatchNorm3d`", chain(to_volume, nn.BatchNorm3d(2))),
        Case("`FrozenBatchNorm2d`", ops.FrozenBatchNorm2d(8)),
        Case("`GroupNorm`", nn.GroupNorm(4, 8)),
        Case("`InstanceNorm2d`", nn.InstanceNorm2d(8, affine=True)),
        Case("`LayerNorm`, channels last", chain(lambda x: x.permute(0, 2, 3, 1), nn.LayerNorm(8))),
        Case("`LayerNorm`, over three axes", nn.LayerNorm((8, 12, 18))),
        Case("`RMSNorm`", nn.RMSNorm(18, 1e-6)),
        Case("`LocalResponseNorm`", nn.LocalResponseNorm(3, 0.1)),
        Case("`normalize`", Lambda(fn.normalize)),
        Case("a channel norm from `mean` and `rsqrt`", Lambda(normalize_channels)),
        Case("global response normalization", Lambda(normalize_global_response)),
    ]


def build_pooling_cases():
    exclusive_pool = nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)
    return [
        Case("`MaxPool1d`", chain(to_sequence, nn.MaxPool1d(3, 2, 1))),
        Case("`MaxPool2d`", nn.MaxPool2d(5, 1, 2)),
        Case("`MaxPool2d`, `ceil_mode`", nn.MaxPool2d(3, (2, 4), ceil_mode=True)),
        Case(
            "`MaxPool2d`, padded `ceil_mode`",
            chain(crop_to_odd_size, nn.MaxPool2d(3, 3, 1, ceil_mode=True)),
        ),
        Case("`MaxPool2d`, dilated", nn.MaxPool2d(3, 1, dilation=2)),
        Case("`MaxPool3d`", chain(to_volume, nn.MaxPool3d(2))),
        Case("`AvgPool1d`", chain(to_sequence, nn.AvgPool1d(4, 2, 1))),
        Case("`AvgPool2d`", nn.AvgPool2d(3, 2, 1)),
        Case("`AvgPool2d`, padded `ceil_mode`", nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
        Case("`AvgPool2d`, `count_include_pad=False`", exclusive_pool),
        Case("`AvgPool3d`", chain(to_volume, nn.AvgPool3d((2, 3, 3)))),
        Case("`AdaptiveAvgPool2d`, global", nn.AdaptiveAvgPool2d(1)),
        Case("`AdaptiveAvgPool2d`, unequal windows", nn.AdaptiveAvgPool2d((5, 4))),
        Case("`AdaptiveMaxPool2d`, global", nn.AdaptiveMaxPool2d(1)),
        Case("`AdaptiveMaxPool2d`, unequal windows", nn.AdaptiveMaxPool2d((5, 4))),
        Case("`LPPool2d`", nn.LPPool2d(2, 3)),
        Case("`MaxUnpool2d`", Lambda(pool_and_unpool), ALL_EXCEPT_ONNX),
    ]


def build_resampling_cases():
    negative_infinity_pad = nn.ConstantPad2d((0, 1, 1, 2), -torch.inf)
    return [
        Case("nearest, integer scale", resize(scale_factor=(2, 3))),
        Case("nearest, to any size", resize(size=(16, 7))),
        Case("`nearest-exact`", resize(size=(16, 7), mode="nearest-exact")),
        Case("bilinear, integer scale", resize(scale_factor=2, mode="bilinear")),
        Case("bilinear, fractional scale", resize(scale_factor=(1.7, 0.6), mode="bilinear")),
        Case("bilinear, to any size", resize(size=(7, 22), mode="bilinear")),
        Case(
            "bilinear, `align_corners`", resize(size=(19, 8), mode="bilinear", align_corners=True)
        ),
        Case("bilinear, `antialias`", resize(size=(5, 6), mode="bilinear", antialias=True)),
        Case("bicubic", resize(size=(17, 20), mode="bicubic")),
        Case(
            "bicubic, `align_corners`", resize(scale_factor=3, mode="bicubic", align_corners=True)
        ),
        Case("linear, in 1D", chain(to_sequence, nn.Upsample(50, mode="linear"))),
        Case("trilinear", chain(to_volume, nn.Upsample((6, 8, 20), mode="trilinear"))),
        Case("`grid_sample`", sample_grid(align_corners=False)),
        Case(
            "`grid_sample`, border padding", sample_grid(padding_mode="border", align_corners=True)
        ),
        Case("`PixelShuffle`", nn.Sequential(nn.Conv2d(8, 18, 1), nn.PixelShuffle(3))),
        Case("`PixelUnshuffle`", nn.PixelUnshuffle(3)),
        Case("`ConstantPad2d`", nn.ConstantPad2d((1, 2, 0, 3), 0.5)),
        Case(
            "padding with `-inf` before a pool",
            nn.Sequential(negative_infinity_pad, nn.MaxPool2d(3, 2)),
        ),
        Case("padding of channels", Lambda(lambda x: fn.pad(x, (0, 0, 0, 0, 1, 3)))),
        Case("negative padding", nn.ZeroPad2d((-1, 2, 1, -3))),
        Case("`ReflectionPad2d`", nn.ReflectionPad2d((3, 1, 0, 2))),
        Case("`ReplicationPad2d`", nn.ReplicationPad2d((3, 1, 0, 2))),
        Case("`CircularPad2d`", nn.CircularPad2d((2, 1, 1, 2))),
    ]


def build_shape_cases():
    return [
        Case("`flatten`", nn.Flatten()),
        Case("`split` and `cat`", Lambda(lambda x: torch.cat(x.split([5, 1, 2], 1)[::-1], 1))),
        Case("`unbind` and `stack`", Lambda(lambda x: torch.stack(x[:, :3].unbind(1), -1))),
        Case("strided slices", Lambda(lambda x: x[:, 1:, ::2, 1::3])),
        Case("`flip`", Lambda(lambda x: x.flip(1, 3))),
        Case("`roll`", Lambda(lambda x: x.roll((-2, 3), (2, 3)))),
        Case("`repeat`", Lambda(lambda x: x.repeat(1, 2, 1, 2))),
        Case("`repeat_interleave`", Lambda(lambda x: x.repeat_interleave(2, 1))),
        Case("indexing with a list", Lambda(lambda x: x[:, [2, 1, 0, 7]])),
        Case("`Unfold`", nn.Unfold(3, padding=1, stride=2)),
        Case("`Fold`", chain(lambda x: x.flatten(2), nn.Fold((13, 19), 2))),
        Case("channel shuffle, in rank 5", Lambda(shuffle_channels)),
        Case("window partition, in rank 6", Lambda(mix_windows, nn.Linear(8, 8))),
        Case("an output of rank 5", Lambda(lambda x: to_volume(x).permute(0, 1, 3, 4, 2))),
        Case("nested outputs", Lambda(lambda x: {"z": x + 1, "a": (x + 2, [x + 3])})),
    ]


def build_arithmetic_cases():
    def attend(x):
        return fn.scaled_dot_product_attention(to_heads(x), to_heads(x.sin()), to_heads(-x))

    return [
        Case(
            "broadcast arithmetic", Lambda(lambda x: (1 - x[:, :1]) * x / (2 + x[:, :, :1].abs()))
        ),
        Case("`exp`, `log`, `sqrt` and `pow`", Lambda(lambda x: (x.exp() + 2).log().sqrt() ** 1.5)),
        Case(
            "`sin`, `cos`, `atan` and `erf`",
            Lambda(lambda x: x.sin() + x.cos() * x.atan() + x.erf()),
        ),
        Case(
            "`floor` and `round`", Lambda(lambda x: x[:, :, 0, :3].floor() + x[:, :, 1, :3].round())
        ),
        Case(
            "`maximum` and `minimum`", Lambda(lambda x: x.maximum(x[:, :1]).minimum(x[:, 1:2] + 1))
        ),
        Case("`where` and comparisons", Lambda(lambda x: torch.where((x > 0) & (x < 1), x * x, x))),
        Case("`sum` and `mean`", Lambda(lambda x: x.sum(1).mean(-1))),
        Case("`amax` and `min`", Lambda(lambda x: x.amax(2) - x.min(2).values)),
        Case("`var` and `std`", Lambda(lambda x: x.var((2, 3)) + x.std((2, 3), correction=0))),
        Case("`logsumexp`", Lambda(lambda x: x.logsumexp(1))),
        Case("`cumsum`", Lambda(lambda x: x.cumsum(3))),
        Case(
            "`fft.rfft2`", Lambda(lambda x: torch.fft.rfft2(x[:, :2, :8, :8]).real), ALL_EXCEPT_ONNX
        ),
        Case("`matmul`", Lambda(lambda x: x @ x.mT)),
        Case("`einsum`", Lambda(lambda x: torch.einsum("bchw,bdhw->bcd", x, x[:, :3]))),
        Case(
            "squeeze and excitation", ops.SqueezeExcitation(8, 4, scale_activation=nn.Hardsigmoid)
        ),
        Case("`scaled_dot_product_attention`", Lambda(attend)),
        Case("attention with `masked_fill`", Lambda(attend_with_mask)),
        Case(
            "`TransformerEncoderLayer`",
            chain(to_tokens, nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        ),
    ]


def build_head_cases():
    def join_boxes_and_scores(x):
        return torch.cat([320 * x[:, :4].sigmoid(), x[:, 4:].sigmoid()], 1).flatten(1)

    return [
        Case("slice assignment, in rank 5", Lambda(decode_anchors)),
        Case("distribution focal decoding", Lambda(decode_distribution)),
        Case("`meshgrid` and `expand`", Lambda(add_coordinates)),
        Case("boxes in pixels beside scores", Lambda(join_boxes_and_scores)),
        Case("`argmax`", Lambda(lambda x: x.argmax(1))),
        Case("`argmin`", Lambda(lambda x: x[:, :2].argmin(-1, keepdim=True))),
        Case("`topk`", Lambda(lambda x: tuple(x.mean(2).topk(3)))),
        Case("`gather` at the indices of `topk`", Lambda(gather_top_cells)),
        Case("`sort`", Lambda(lambda x: x[:, 0].sort(-1).values)),
    ]


def build_sections():
    """Return the cases by section title, with seeded parameters and statistics."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        sections = {
            "Convolutions and linear layers": build_convolution_cases(),
            "Activations": build_activation_cases(),
            "Normalization": build_normalization_cases(),
            "Pooling": build_pooling_cases(),
            "Resizing and padding": build_resampling_cases(),
            "Shapes and indexing": build_shape_cases(),
            "Arithmetic and attention": build_arithmetic_cases(),
            "Heads": build_head_cases(),
        }
        for case in (case for cases in sections.values() for case in cases):
            for values in (*case.layer.parameters(), *case.layer.buffers()):
                if values.is_floating_point() and values.min() == values.max():
                    values.uniform_(0.3, 1.5)
    return sections


SECTIONS = build_sections()
CASES = tuple(case for cases in SECTIONS.values() for case in cases)
