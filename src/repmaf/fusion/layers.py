"""The linear containers that the module pass fuses, and 2x downsampling and upsampling."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import SymInt, Tensor, nn
from torch.nn import functional

from repmaf.types import Size

FeatureMaps = Tensor | tuple[Tensor, Tensor]  # RepMSS has a fine and a coarse feature map.


class LinearChain(nn.Sequential):
    """A sequence of linear layers."""


class ConvNorm(LinearChain):
    """A convolution followed by batch normalization."""

    conv: nn.Conv2d
    bn: nn.BatchNorm2d

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__(OrderedDict(conv=conv, bn=nn.BatchNorm2d(conv.out_channels)))


class BranchSum(nn.ModuleDict):
    """The sum of several branches over one input."""

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.values())
        total: Tensor = sum(others, first)
        return total


class MultiHeadUnit(nn.Module):
    """Parallel units, summed, or concatenated and merged by a 1x1 convolution."""

    def __init__(self, units: Sequence[nn.Module], merge: nn.Conv2d | None) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)
        self.merge = merge
        self.scales: Tensor | None = None  # Each unit's branch dropout scale in this step.

    def forward(self, x: Tensor) -> Tensor:
        outputs = [unit(x) for unit in self.units]
        if self.training and self.scales is not None:
            outputs = [output * scale for output, scale in zip(outputs, self.scales, strict=True)]
        merged: Tensor = (
            self.merge(torch.cat(outputs, dim=1)) if self.merge else sum(outputs[1:], outputs[0])
        )
        return merged


def build_conv_norm(
    in_channels: int, out_channels: int, size: int | Size, stride: int = 1
) -> ConvNorm:
    """Return a bias-free convolution with a padding of `size // 2`, and its normalization."""
    size = (size, size) if isinstance(size, int) else size
    padding = size[0] // 2, size[1] // 2
    return ConvNorm(nn.Conv2d(in_channels, out_channels, size, stride, padding, bias=False))


def max_pool_2x2(x: Tensor) -> Tensor:
    """Apply 2x2 max pooling to `x`. The last row or column of an odd size is pooled alone."""
    may_be_odd = _has_dynamic_size(x) or bool(x.shape[2] % 2 or x.shape[3] % 2)
    return functional.max_pool2d(x, 2, 2, ceil_mode=may_be_odd)


def _has_dynamic_size(x: Tensor) -> bool:
    return isinstance(x.shape[2], SymInt)


class MaxPool2x2(nn.Module):
    """2x2 max pooling of one feature map, or of each of a pair."""

    def forward(self, x: FeatureMaps) -> FeatureMaps:
        return (max_pool_2x2(x[0]), max_pool_2x2(x[1])) if isinstance(x, tuple) else max_pool_2x2(x)


def upsample_2x(x: Tensor) -> Tensor:
    """Upsample `x` by a factor of 2 with nearest-neighbor interpolation."""
    upsampled: Tensor = functional.interpolate(x, scale_factor=2.0, mode="nearest")
    return upsampled


def crop_to_match_size(x: Tensor, reference: Tensor) -> Tensor:
    """Crop `x` to the height and width of `reference`.

    Pooling and then upsampling a feature map of an odd size adds one row or column.
    """
    if not _has_dynamic_size(x) and x.shape[2:] == reference.shape[2:]:
        return x
    return x[:, :, : reference.shape[2], : reference.shape[3]]


def compute_channel_means(x: Tensor) -> Tensor:
    """Return the global average pooling of `x`, with the shape [N, C, 1, 1]."""
    return functional.adaptive_avg_pool2d(x, 1)
