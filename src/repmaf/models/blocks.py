"""The blocks of the RepMAF paper, with the paper's order of operations."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from repmaf.fusion.layers import (
    ConvNorm,
    FeatureMaps,
    compute_channel_means,
    crop_to_match_size,
    max_pool_2x2,
    upsample_2x,
)
from repmaf.models.spec import ModelSpec, PrunedBlock
from repmaf.models.units import build_unit

# Activations are modules, so that pruning can hook their inputs.
Activation = Callable[[Tensor], Tensor]


def get_squeeze_width(width: int) -> int:
    """Return the hidden width of the attention module of a block with `width` channels."""
    return max(1, width // 16)


class SqueezeExcite(nn.Module):
    """Channel attention, with a gate of one or two 1x1 convolutions."""

    def __init__(self, width: int, hidden_width: int, two_layers: bool) -> None:
        super().__init__()
        self.gate = (
            nn.Sequential(
                nn.Conv2d(width, hidden_width, 1), nn.ReLU(), nn.Conv2d(hidden_width, width, 1)
            )
            if two_layers
            else nn.Sequential(nn.Conv2d(width, width, 1))
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.gate(compute_channel_means(x)))


class AttentionPath(nn.Module):
    """A unit followed by its attention module, without an activation."""

    def __init__(self, unit: nn.Module, attention: nn.Module) -> None:
        super().__init__()
        self.unit = unit
        self.attention = attention

    def forward(self, x: Tensor) -> Tensor:
        attended: Tensor = self.attention(self.unit(x))
        return attended


class VGGBlock(AttentionPath):
    """A VGG or RepVGG block, depending on `unit`."""

    def __init__(self, unit: nn.Module, attention: nn.Module) -> None:
        super().__init__(unit, attention)
        self.relu: Activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.relu(super().forward(x))


class DownsamplingBlock(VGGBlock):
    """A block that was pruned to its coarse branch. It halves the resolution."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(max_pool_2x2(x))


class BiRepVGGBlock(nn.Module):
    """The sum of two paths. If `second` is None, both paths share the weights of `first`."""

    def __init__(self, first: AttentionPath, second: AttentionPath | None, coarse: bool) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.coarse = coarse
        self.relu: Activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        second = self.second or self.first
        y = (
            crop_to_match_size(upsample_2x(second(max_pool_2x2(x))), x)
            if self.coarse
            else second(x)
        )
        return self.relu(self.first(x) + y)


class RepMAFBlock(nn.Module):
    """Two units whose outputs X and Y are merged by multi-scale attention: ReLU(s1 X + s2 Y)."""

    def __init__(
        self,
        first: nn.Module,
        second: nn.Module,
        squeeze: nn.Conv2d,
        pools_separately: bool,
        coarse: bool,
        has_batch_norm: bool,
    ) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.pools_separately = pools_separately  # True in V2. V1 squeezes the pooled sum X + Y.
        self.coarse = coarse
        self.relu: Activation = nn.ReLU()
        width, hidden_width = squeeze.in_channels, squeeze.out_channels
        squeezed_width = 2 * hidden_width if pools_separately else hidden_width
        self.squeeze: nn.Module = ConvNorm(squeeze) if has_batch_norm else squeeze
        self.select_first = nn.Conv2d(squeezed_width, width, 1)
        self.select_second = nn.Conv2d(squeezed_width, width, 1)

    def forward(self, features: Tensor) -> Tensor:
        x = self.first(features)
        y = (
            upsample_2x(self.second(max_pool_2x2(features)))
            if self.coarse
            else self.second(features)
        )
        # Y is pooled before it is cropped to an odd size, so all coarse pixels have equal weight.
        means = compute_channel_means(x), compute_channel_means(y)
        if not self.pools_separately:
            squeezed = self.squeeze(means[0] + means[1])
        elif self.training:
            # One batch of 2N, so that BN learns one set of statistics for both.
            squeezed = torch.cat(self.squeeze(torch.cat(means)).chunk(2), dim=1)
        else:
            squeezed = torch.cat([self.squeeze(mean) for mean in means], dim=1)
        squeezed = torch.relu(squeezed)
        s1 = torch.sigmoid(self.select_first(squeezed))
        s2 = torch.sigmoid(self.select_second(squeezed))
        return self.relu(s1 * x + s2 * crop_to_match_size(y, x))


class RepMSSBlock(nn.Module):
    """A block with a unit for each of two scales. Each scale's output is added to the other's."""

    def __init__(self, first: nn.Module, second: nn.Module, is_last: bool) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.is_last = is_last  # The head reads only the fine map, which includes the coarse one.

    def forward(self, maps: FeatureMaps) -> FeatureMaps:
        fine, coarse = maps if isinstance(maps, tuple) else (maps, max_pool_2x2(maps))
        x, y = self.first(fine), self.second(coarse)
        fine = torch.relu(x + crop_to_match_size(upsample_2x(y), x))
        return fine if self.is_last else (fine, torch.relu(y + max_pool_2x2(x)))


def build_block(
    spec: ModelSpec, in_channels: int, out_channels: int, pruned: PrunedBlock | None, is_last: bool
) -> nn.Module:
    """Build one block of `spec`. `is_last` is set for the block that precedes the head."""
    architecture = spec.architecture
    hidden_width = pruned.hidden if pruned else get_squeeze_width(out_channels)

    def build_convolution() -> nn.Module:
        if pruned or (spec.fused and architecture.block != "vgg"):
            return nn.Conv2d(in_channels, out_channels, 3, padding=1)
        return build_unit(architecture, in_channels, out_channels)

    def build_attention() -> nn.Module:
        if architecture.attention == "none":
            return nn.Identity()
        return SqueezeExcite(out_channels, hidden_width, two_layers=architecture.attention == "se")

    if pruned and pruned.branches != "all":
        block_class = VGGBlock if pruned.branches == "fine" else DownsamplingBlock
        return block_class(build_convolution(), nn.Identity())
    if architecture.block == "repmaf":
        return RepMAFBlock(
            build_convolution(),
            build_convolution(),
            nn.Conv2d(out_channels, hidden_width, 1),
            pools_separately=architecture.attention == "maf-v2",
            coarse=architecture.coarse,
            has_batch_norm=not pruned,
        )
    if architecture.block == "repmss":
        return RepMSSBlock(build_convolution(), build_convolution(), is_last)
    if architecture.block == "birepvgg":
        first = AttentionPath(build_convolution(), build_attention())
        second = (
            None
            if architecture.shared_unit
            else AttentionPath(build_convolution(), build_attention())
        )
        return BiRepVGGBlock(first, second, architecture.coarse)
    return VGGBlock(build_convolution(), build_attention())
