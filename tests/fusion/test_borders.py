"""Fusion of branches whose borders are filled by slice assignment."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import repmaf
from support import randomize_batch_norms

CHANNELS = 4


def fill_with_slices(y, fill, width):
    for border in (slice(0, width), slice(-width, None)):
        y[:, :, border, :] = fill
        y[:, :, :, border] = fill


def fill_with_indices(y, fill, width):
    for index in range(-width, width):
        y[:, :, index] = fill[0, :, 0]
        y[..., index] = fill[0, :, 0]


class FilledBorder(nn.Module):
    """Pads the output of `layer` with its response to zero."""

    def __init__(self, layer, width=1, assign_border=fill_with_slices):
        super().__init__()
        self.layer, self.width, self.assign_border = layer, width, assign_border

    def forward(self, x):
        fill = self.layer.bias
        if isinstance(norm := self.layer, nn.BatchNorm2d):
            fill = fill - norm.running_mean * norm.weight / (norm.running_var + norm.eps).sqrt()
        y = functional.pad(self.layer(x), [self.width] * 4)
        self.assign_border(y, fill.detach().view(1, -1, 1, 1), self.width)
        return y


class NearIdentityConv(nn.Conv2d):
    """A 1x1 convolution whose kernel is its weight plus a constant attribute."""

    def __init__(self, groups):
        super().__init__(CHANNELS, CHANNELS, 1, groups=groups, bias=False)
        self.identity = nn.init.dirac_(torch.empty_like(self.weight), groups)

    def forward(self, x):
        return functional.conv2d(x, self.weight + self.identity, groups=self.groups)


class InPlaceSum(nn.ModuleList):
    def forward(self, x):
        total = self[0](x)
        for index in range(1, len(self)):
            total += self[index](x)
        return total


def build_diverse_block(size, stride, groups, assign_border):
    def build_conv(size, stride=1, padding=0, bias=False):
        return nn.Conv2d(CHANNELS, CHANNELS, size, stride, padding, groups=groups, bias=bias)

    def build_padded_norm():
        return FilledBorder(nn.BatchNorm2d(CHANNELS), size // 2, assign_border)

    branches = [
        [build_conv(size, stride, size // 2)],
        [build_conv(1, stride)],
        [build_conv(1), build_padded_norm(), nn.AvgPool2d(size, stride)],
        [NearIdentityConv(groups), build_padded_norm(), build_conv(size, stride)],
        [
            FilledBorder(build_conv(1, bias=True), size // 2, assign_border),
            build_conv(size, stride),
        ],
    ]
    return InPlaceSum(nn.Sequential(*layers, nn.BatchNorm2d(CHANNELS)) for layers in branches)


def fuse_and_compare_outputs(model, dtype, height=7, width=6):
    model = randomize_batch_norms(model).to(dtype)
    x = torch.randn(5, CHANNELS, height, width, dtype=dtype)
    fused, report = repmaf.fuse(model, x[:1])
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    torch.testing.assert_close(fused(x), model(x), rtol=tolerance, atol=tolerance)
    return report


@settings(max_examples=3)
@given(
    geometry=st.tuples(
        st.sampled_from([3, 5]), st.sampled_from([1, 2]), st.sampled_from([1, 2, 4])
    ),
    assign_border=st.sampled_from([fill_with_slices, fill_with_indices]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    size=st.tuples(st.integers(2, 9), st.integers(2, 9)),
    seed=st.integers(0, 2**16),
)
def test_fuse_merges_diverse_block_into_one_conv(geometry, assign_border, dtype, size, seed):
    torch.manual_seed(seed)
    report = fuse_and_compare_outputs(build_diverse_block(*geometry, assign_border), dtype, *size)
    assert (report.convolutions_before, report.convolutions_after, report.unfused) == (7, 1, {})


def build_fill_with_override(index, get_value):
    def assign_border(y, fill, width):
        fill_with_slices(y, fill, width)
        y[index] = get_value(y, fill)

    return assign_border


ALL = slice(None)
NEAR_MISSES = {
    "wrong value": lambda y, fill, width: fill_with_slices(y, fill * 1.0001, width),
    "too wide": lambda y, fill, width: fill_with_slices(y, fill, width + 1),
    "one corner differs": build_fill_with_override((ALL, ALL, -1, -1), lambda y, fill: 0.0),
    "one sample differs": build_fill_with_override((1, ALL, 0), lambda y, fill: 0.0),
    "first sample differs": build_fill_with_override((slice(0, 1), ALL, 0), lambda y, fill: 0.0),
    "border from interior": build_fill_with_override((ALL, ALL, 0), lambda y, fill: y[:, :, 1]),
    "interior row moved": build_fill_with_override((ALL, ALL, 2), lambda y, fill: y[:, :, 3]),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_fuse_reports_other_slice_assignment_as_unfused(name):
    torch.manual_seed(0)
    border = FilledBorder(nn.BatchNorm2d(CHANNELS), assign_border=NEAR_MISSES[name])
    dense, inner = (nn.Conv2d(CHANNELS, CHANNELS, 3, padding=padding) for padding in (1, 0))
    report = fuse_and_compare_outputs(
        InPlaceSum([dense, nn.Sequential(border, inner)]), torch.float64
    )
    assert not {"0", "1.1"} & {name for names in report.fused.values() for name in names}
    assert "is not a convolution" in " ".join(report.unfused.values())
