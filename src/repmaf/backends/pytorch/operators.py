"""`torch.ops.repmaf`: Triton kernels on CUDA, with PyTorch implementations as the fallback."""

import importlib.util

import torch
from torch import Tensor
from torch.nn import functional

from repmaf.fusion.layers import crop_to_match_size, max_pool_2x2, upsample_2x

HAS_TRITON = importlib.util.find_spec("triton") is not None


def _compute_maf_select(
    fine: Tensor,
    coarse: Tensor,
    biases: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    select: Tensor,
    select_bias: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return ReLU(s1 * (fine + b1) + s2 * upsample(coarse + b2)) and its 2x2 max-pool.

    `squeeze` and `select` are [G, 2C]. The first C columns are for `fine`.
    """
    means = torch.cat([x.mean((2, 3)) for x in (fine, coarse)], dim=1)
    squeezed = functional.linear(means, squeeze, squeeze_bias).relu_()
    s1, s2 = torch.addmm(select_bias, squeezed, select).sigmoid_()[:, :, None, None].chunk(2, dim=1)
    b1, b2 = biases[:, None, None].chunk(2)
    shared = crop_to_match_size(upsample_2x(s1 * b1 + s2 * (coarse + b2)), fine)
    merged = _to_channels_last(torch.addcmul(shared, s1, fine).relu_())
    return merged, _to_channels_last(max_pool_2x2(merged))


def _compute_stem(images: Tensor, weight: Tensor, bias: Tensor, stride: int, pool: int) -> Tensor:
    """Apply a 5x5 convolution, ReLU and max-pool in the dtype of `weight`, which is [C, 75]."""
    x = _to_channels_last(images.to(weight.dtype))
    x = functional.conv2d(x, weight.view(-1, 3, 5, 5), bias, stride, 2)
    return _to_channels_last(functional.max_pool2d(x, pool).relu_())


def _to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


maf_select = torch.library.custom_op("repmaf::maf_select", _compute_maf_select, mutates_args=())
stem = torch.library.custom_op("repmaf::stem", _compute_stem, mutates_args=())
maf_select.register_fake(_compute_maf_select)
stem.register_fake(_compute_stem)

if HAS_TRITON:
    from repmaf.backends.pytorch import maf_kernels, stem_kernel

    maf_select.register_kernel("cuda", maf_kernels.launch_kernels)
    stem.register_kernel("cuda", stem_kernel.launch_kernel)
