"""Kernel algebra, and the module pass that applies it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import repmaf
from repmaf.fusion.algebra import (
    Kernel,
    NotFusableError,
    add_kernels,
    compose_kernels,
    concatenate_kernels,
)
from repmaf.fusion.layers import BranchSum, ConvNorm, LinearChain
from support import randomize_batch_norms


def build_branch(size, eps=1e-5, **geometry):
    dilation = geometry.get("dilation", 1)
    geometry.setdefault("padding", tuple(dilation * (side // 2) for side in size))
    unit = ConvNorm(nn.Conv2d(4, 4, size, **geometry))
    unit.bn.eps = eps
    return unit


def fuse_and_compare_outputs(model, seed=0):
    model = randomize_batch_norms(model, seed).double()
    fused, report = repmaf.fuse(model)
    x = torch.randn(2, 4, 9, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    torch.testing.assert_close(fused(x), model(x), rtol=1e-11, atol=1e-11)
    return fused, report


@given(
    sizes=st.lists(st.tuples(*[st.sampled_from([1, 3, 5])] * 2), min_size=1, max_size=4),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    padding_mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    eps=st.sampled_from([1e-5, 1e-3, 0.1]),
    bias=st.booleans(),
    affine=st.booleans(),
    seed=st.integers(0, 999),
)
def test_fuse_merges_branches_with_equal_geometry(sizes, eps, affine, seed, **geometry):
    torch.manual_seed(seed)
    unit = BranchSum(
        {str(index): build_branch(size, eps, **geometry) for index, size in enumerate(sizes)}
    )
    if geometry["stride"] == 1:
        unit["identity"] = nn.BatchNorm2d(4, eps, affine=affine)
    fused, report = fuse_and_compare_outputs(unit, seed)
    assert type(fused) is nn.Conv2d
    assert report.unfused == {}


@pytest.mark.parametrize(
    ("branch", "reason"),
    [
        (build_branch((3, 3), padding_mode="reflect"), "differ in padding mode"),
        (build_branch((3, 3), padding="same"), "padding is 'same'"),
        (nn.BatchNorm2d(4, track_running_stats=False), "has no running statistics"),
        (LinearChain(build_branch((1, 1)), build_branch((3, 3))), "the border would differ"),
        (LinearChain(build_branch((1, 1)), nn.AvgPool2d(3, 1, 1)), "the border would differ"),
        (nn.AvgPool2d(3, 1, 1, count_include_pad=False), "different divisor at the border"),
        (nn.ReLU(), "ReLU is not a linear branch"),
    ],
)
def test_fuse_reports_reason_for_unfusable_branch(branch, reason):
    _, report = fuse_and_compare_outputs(
        nn.Sequential(BranchSum({"dense": build_branch((3, 3)), "other": branch}))
    )
    assert reason in report.unfused["0"]


@st.composite
def sample_kernel(draw, in_channels, out_channels):
    groups = draw(
        st.sampled_from([g for g in (1, 2, 3, 6) if in_channels % g == out_channels % g == 0])
    )
    size, stride, dilation = (draw(st.tuples(*[st.integers(1, n)] * 2)) for n in (3, 2, 2))
    pad_begin, pad_end = (draw(st.tuples(*[st.sampled_from([0, 0, 1, 2])] * 2)) for _ in range(2))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    weight = torch.randn(out_channels, in_channels // groups, *size, generator=generator).double()
    bias = torch.randn(out_channels, generator=generator).double() * draw(st.booleans())
    mode = draw(st.sampled_from(["zeros", "zeros", "reflect", "circular"]))
    return Kernel(weight, bias, stride, pad_begin, pad_end, dilation, groups, mode)


def apply_kernel(kernel, x):
    pads = kernel.pad_begin[1], kernel.pad_end[1], kernel.pad_begin[0], kernel.pad_end[0]
    x = functional.pad(x, pads, kernel.padding_mode.replace("zeros", "constant"))
    return functional.conv2d(
        x, kernel.weight, kernel.bias, kernel.stride, 0, kernel.dilation, kernel.groups
    )


INPUT = torch.randn(2, 6, 17, 16, generator=torch.Generator().manual_seed(0)).double()
CHANNEL_COUNTS = st.sampled_from([2, 6, 12])


@settings(max_examples=300)
@given(CHANNEL_COUNTS, CHANNEL_COUNTS, st.data())
def test_compose_kernels_is_exact_unless_border_differs(middle_channels, out_channels, data):
    first, second = (
        data.draw(sample_kernel(6, middle_channels)),
        data.draw(sample_kernel(middle_channels, out_channels)),
    )
    if data.draw(st.booleans()):
        second = replace(second, pad_begin=(0, 0), pad_end=(0, 0))
    elif data.draw(st.booleans()):
        first = replace(first, weight=first.weight[:, :, :1, :1], stride=(1, 1))
    try:
        composed = compose_kernels(first, second)
    except NotFusableError:
        assert second.is_padded
    else:
        torch.testing.assert_close(
            apply_kernel(composed, INPUT), apply_kernel(second, apply_kernel(first, INPUT))
        )


@settings(max_examples=200)
@given(CHANNEL_COUNTS, st.data())
def test_add_and_concatenate_kernels_are_exact(out_channels, data):
    first, *others = data.draw(st.lists(sample_kernel(6, out_channels), min_size=2, max_size=3))
    aligned_kernels = [first]
    for other in others:
        size_offsets = [
            kernel.pad_begin[axis]
            - kernel.get_tap_offsets(axis)[-1]
            + kernel.get_tap_offsets(axis)[0]
            for kernel in (first, other)
            for axis in (0, 1)
        ]
        pad_end = tuple(
            first.pad_end[axis] + size_offsets[axis] - size_offsets[2 + axis] for axis in (0, 1)
        )
        assume(min(pad_end) >= 0)
        aligned_kernels.append(
            replace(other, stride=first.stride, pad_end=pad_end, padding_mode=first.padding_mode)
        )
    results = [apply_kernel(kernel, INPUT) for kernel in aligned_kernels]
    torch.testing.assert_close(apply_kernel(add_kernels(aligned_kernels), INPUT), sum(results))
    torch.testing.assert_close(
        apply_kernel(concatenate_kernels(aligned_kernels), INPUT), torch.cat(results, 1)
    )


@given(
    size=st.sampled_from([1, 3, 5]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 2),
    kind=st.sampled_from(["1x1 first", "1x1 last", "average"]),
    seed=st.integers(0, 999),
)
def test_fuse_merges_chain_with_pointwise_conv(size, stride, dilation, padding, kind, seed):
    torch.manual_seed(seed)
    pointwise = build_branch((1, 1), padding=padding * (kind != "1x1 last"))
    geometry = {"stride": stride, "dilation": dilation if size < 5 else 1}
    chain = {
        "1x1 first": LinearChain(pointwise, build_branch((size, size), padding=0, **geometry)),
        "1x1 last": LinearChain(build_branch((size, size), padding=padding, **geometry), pointwise),
        "average": LinearChain(pointwise, nn.AvgPool2d(size, stride), nn.BatchNorm2d(4)),
    }[kind]
    assert type(fuse_and_compare_outputs(chain, seed)[0]) is nn.Conv2d
