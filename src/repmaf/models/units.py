"""The multi-branch training forms of a 3x3 convolution. Each fuses into one convolution."""

import torch
from torch import nn

from repmaf.fusion.layers import BranchSum, ConvNorm, LinearChain, MultiHeadUnit, build_conv_norm
from repmaf.models.spec import Architecture

HEAD_COUNT = 3  # The parallel units of a RepTree block.


def build_unit(architecture: Architecture, in_channels: int, out_channels: int) -> nn.Module:
    """Build the unit that `architecture` trains instead of a 3x3 convolution."""
    if architecture.block == "vgg":
        return build_conv_norm(in_channels, out_channels, 3)
    build_head = _UNIT_BUILDERS[architecture.unit]
    if architecture.heads == "one":
        return build_head(in_channels, out_channels)
    merge = _build_mean_projection(out_channels) if architecture.heads == "projected" else None
    return MultiHeadUnit([build_head(in_channels, out_channels) for _ in range(HEAD_COUNT)], merge)


def _build_repvgg_unit(in_channels: int, out_channels: int) -> BranchSum:
    unit = BranchSum(
        {
            "dense": build_conv_norm(in_channels, out_channels, 3),
            "point": build_conv_norm(in_channels, out_channels, 1),
        }
    )
    if in_channels == out_channels:
        unit["identity"] = nn.BatchNorm2d(out_channels)
    return unit


def _build_qarepvgg_unit(in_channels: int, out_channels: int) -> LinearChain:
    """Build a QARepVGG unit, whose 1x1 and identity branches have no BN.

    Those BNs would cause outliers at the center of the fused kernel.
    """
    point = nn.Conv2d(in_channels, out_channels, 1, bias=False)
    branches = BranchSum({"dense": build_conv_norm(in_channels, out_channels, 3), "point": point})
    if in_channels == out_channels:
        branches["identity"] = nn.Identity()
    return LinearChain(branches, nn.BatchNorm2d(out_channels))


def _build_dbb_unit(in_channels: int, out_channels: int) -> BranchSum:
    def build_padded_pointwise(channels: int) -> ConvNorm:
        # Padding before the BN fills the border with the BN's bias, so that fusion is exact.
        return ConvNorm(nn.Conv2d(in_channels, channels, 1, padding=1, bias=False))

    unit = _build_repvgg_unit(in_channels, out_channels)
    unit["chain"] = LinearChain(
        build_padded_pointwise(in_channels),
        ConvNorm(nn.Conv2d(in_channels, out_channels, 3, bias=False)),
    )
    unit["pooled"] = LinearChain(
        build_padded_pointwise(out_channels), nn.AvgPool2d(3, 1), nn.BatchNorm2d(out_channels)
    )
    return unit


def _build_acnet_unit(in_channels: int, out_channels: int) -> BranchSum:
    sizes = {"dense": (3, 3), "column": (3, 1), "row": (1, 3)}
    return BranchSum(
        {name: build_conv_norm(in_channels, out_channels, size) for name, size in sizes.items()}
    )


def _build_mean_projection(channels: int) -> nn.Conv2d:
    """Build a 1x1 convolution that is initialized to average the concatenated heads."""
    projection = nn.Conv2d(HEAD_COUNT * channels, channels, 1, bias=False)
    weight = torch.eye(channels).repeat(1, HEAD_COUNT)[:, :, None, None] / HEAD_COUNT
    projection.weight = nn.Parameter(weight)
    return projection


_UNIT_BUILDERS = {
    "repvgg": _build_repvgg_unit,
    "qarepvgg": _build_qarepvgg_unit,
    "dbb": _build_dbb_unit,
    "acnet": _build_acnet_unit,
}
