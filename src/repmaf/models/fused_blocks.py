"""The deploy form of the RepMAF block. Its gates depend on the input, so they can't be fused."""

import torch
from torch import Tensor, nn

from repmaf.fusion.algebra import Kernel
from repmaf.fusion.layers import (
    compute_channel_means,
    crop_to_match_size,
    max_pool_2x2,
    upsample_2x,
)
from repmaf.fusion.module_pass import extract_kernel
from repmaf.models.blocks import RepMAFBlock


class FusedRepMAFBlock(nn.Module):
    """A RepMAF block with one squeeze layer and one select layer.

    The coarse feature map is pooled and gated before it is upsampled, which is exact and cheaper.
    """

    def __init__(self, block: RepMAFBlock) -> None:
        super().__init__()
        self.first = block.first
        self.second = block.second
        self.pools_separately = block.pools_separately
        self.coarse = block.coarse
        self.squeeze = _build_stacked_linear(extract_kernel(block.squeeze))
        self.select = _build_stacked_linear(
            extract_kernel(block.select_first), extract_kernel(block.select_second)
        )

    def forward(self, features: Tensor) -> Tensor:
        x = self.first(features)
        y = self.second(max_pool_2x2(features) if self.coarse else features)
        gates = self._compute_gates(
            self._combine_means(compute_channel_means(x), compute_channel_means(y))
        )
        s1, s2 = gates.reshape(-1, self.select.out_features, 1, 1).chunk(2, dim=1)
        y = crop_to_match_size(upsample_2x(y * s2), x) if self.coarse else y * s2
        return torch.relu(x * s1 + y)

    def _combine_means(self, x_means: Tensor, y_means: Tensor) -> Tensor:
        return torch.cat([x_means, y_means], dim=1) if self.pools_separately else x_means + y_means

    def _compute_gates(self, pooled: Tensor) -> Tensor:
        """Return s1 and s2, concatenated to the shape [N, 2C]."""
        squeezed = torch.relu(self.squeeze(pooled.reshape(-1, self.squeeze.in_features)))
        return torch.sigmoid(self.select(squeezed.reshape(-1, self.select.in_features)))


def _build_stacked_linear(*kernels: Kernel) -> nn.Linear:
    """Build one linear layer that applies each of the 1x1 `kernels` to a pooled vector."""
    weight = torch.cat([kernel.weight.flatten(1) for kernel in kernels])
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight = nn.Parameter(weight)
    linear.bias = nn.Parameter(torch.cat([kernel.bias for kernel in kernels]))
    return linear
