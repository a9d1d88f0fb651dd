"""A fused network with one kernel launch per stem or plain block, and four per two-scale block."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from repmaf.backends.pytorch.operators import maf_select, stem
from repmaf.fusion.layers import max_pool_2x2
from repmaf.manifest.tensors import OUTPUT_NAME
from repmaf.models.blocks import VGGBlock
from repmaf.models.fused_blocks import FusedRepMAFBlock
from repmaf.models.network import Network


class _TwoScaleBlock(nn.Module):
    def __init__(self, block: FusedRepMAFBlock) -> None:
        super().__init__()
        units = block.first, block.second
        self.fine, self.coarse = (unit.get_parameter("weight") for unit in units)
        # cuDNN adds a bias in a separate pass, so the select operator takes the biases instead.
        self.biases = nn.Buffer(torch.cat([unit.get_parameter("bias") for unit in units]))
        repeated_weights = [block.squeeze.weight] * 2
        block_diagonal = torch.block_diag(*repeated_weights)  # type: ignore[no-untyped-call]
        squeeze = block_diagonal if block.pools_separately else torch.cat(repeated_weights, dim=1)
        bias = block.squeeze.bias.repeat(2 if block.pools_separately else 1)
        self.squeeze = nn.Buffer(squeeze)
        self.squeeze_bias = nn.Buffer(torch.addmv(bias, squeeze, self.biases))
        self.select = nn.Buffer(block.select.weight.T.contiguous())
        self.select_bias = block.select.bias

    def forward(self, features: Tensor, pooled: Tensor | None) -> tuple[Tensor, Tensor]:
        # The branches run concurrently, since one alone rarely saturates a GPU.
        device_module = torch.get_device_module(features.device)
        main_stream = device_module.current_stream()
        side_stream = device_module.Stream()
        side_stream.wait_stream(main_stream)
        x = functional.conv2d(features, self.fine, padding=1)
        with device_module.stream(side_stream):
            y = functional.conv2d(
                max_pool_2x2(features) if pooled is None else pooled, self.coarse, padding=1
            )
        main_stream.wait_stream(side_stream)
        gate_parameters = self.squeeze, self.squeeze_bias, self.select, self.select_bias
        outputs: tuple[Tensor, Tensor] = maf_select(x, y, self.biases, *gate_parameters)
        return outputs


class _PlainBlock(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        if not x.is_cuda:
            return functional.relu(conv(x))
        conv_arguments = conv.stride, [1, 1], conv.dilation, conv.groups
        return torch.cudnn_convolution_relu(x, conv.weight, conv.bias, *conv_arguments)


def _replace_block(part: nn.Module) -> nn.Module:
    """Return the tuned form of `part`, or `part` itself if it has none."""
    if isinstance(part, FusedRepMAFBlock) and part.coarse:
        return _TwoScaleBlock(part)
    is_plain = type(part) is VGGBlock and isinstance(part.attention, nn.Identity)
    if is_plain and isinstance(part.unit, nn.Conv2d) and part.unit.padding == (1, 1):
        return _PlainBlock(part.unit)
    return part


class TunedNetwork(nn.Module):
    """A network with the custom operators. It computes in the dtype of its weights."""

    converts_inputs = True  # The stem kernel reads any float dtype and memory format.

    @torch.no_grad()
    def __init__(self, network: Network) -> None:
        super().__init__()
        fused = network.fuse()[0]
        self.weight = nn.Buffer(fused.get_parameter("stem.unit.weight").flatten(1))
        self.bias = fused.get_parameter("stem.unit.bias")
        self.stride = fused.spec.stem_stride
        self.pool = fused.spec.architecture.stem_pool
        self.parts = nn.ModuleList(
            _replace_block(fused.get_submodule(x)) for x in fused.part_names[1:]
        )

    def forward(self, images: Tensor) -> Tensor:
        x: Tensor = stem(images, self.weight, self.bias, self.stride, self.pool)
        pooled = None
        for part in self.parts:
            x, pooled = part(x, pooled) if isinstance(part, _TwoScaleBlock) else (part(x), None)
        return x

    def compute_outputs(self, images: Tensor) -> dict[str, Tensor]:
        return {OUTPUT_NAME: self(images)}
