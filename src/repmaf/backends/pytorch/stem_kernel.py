"""The stem's 5x5 convolution, bias, ReLU and max-pool, as one Triton kernel.

cuDNN is slow on three channels, and would write the network's largest feature map only to pool it.
"""

import triton
import triton.language as tl
from torch import Tensor

BLOCK_PIXELS, BLOCK_CHANNELS, WARPS = 64, 64, 4


@triton.jit  # type: ignore[untyped-decorator]
def stem_kernel(
    images: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    pooled: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    channels: tl.constexpr,
    stride: tl.constexpr,
    pool: tl.constexpr,
    block_pixels: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    pixel = tl.program_id(1) * block_pixels + tl.arange(0, block_pixels)[:, None]
    channel = tl.program_id(2) * block_channels + tl.arange(0, block_channels)[None, :]
    pixel_mask, mask = pixel < rows * columns, channel < channels
    tap = tl.arange(0, 32)  # One input channel's 25 taps, padded for the tensor cores.
    images += image * (3 * height * width)
    weight += channel * 75 + tap[:, None]

    maximum = tl.full((block_pixels, block_channels), float("-inf"), tl.float32)
    for window_index in range(pool * pool):
        y = (pixel // columns * pool + window_index // pool) * stride + tap[None, :] // 5 - 2
        x = (pixel % columns * pool + window_index % pool) * stride + tap[None, :] % 5 - 2
        tap_mask = (
            pixel_mask & (tap[None, :] < 25) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
        )
        total = tl.zeros((block_pixels, block_channels), tl.float32)
        for input_channel in tl.static_range(3):
            taps = tl.load(weight + input_channel * 25, mask & (tap[:, None] < 25), 0.0)
            patches = tl.load(images + (input_channel * height + y) * width + x, tap_mask, 0.0)
            total = tl.dot(patches.to(taps.dtype), taps, total, input_precision="ieee")
        maximum = tl.maximum(maximum, total, tl.PropagateNan.ALL)
    value = tl.maximum(maximum + tl.load(bias + channel, mask), 0.0, tl.PropagateNan.ALL)
    tl.store(
        pooled + (image * (rows * columns) + pixel) * channels + channel, value, pixel_mask & mask
    )


def launch_kernel(images: Tensor, weight: Tensor, bias: Tensor, stride: int, pool: int) -> Tensor:
    batch, channels = len(images), len(weight)
    rows, columns = (((side - 1) // stride + 1) // pool for side in images.shape[2:])
    pooled = weight.new_empty(batch, rows, columns, channels).permute(0, 3, 1, 2)
    grid = batch, triton.cdiv(rows * columns, BLOCK_PIXELS), triton.cdiv(channels, BLOCK_CHANNELS)
    operands = (x.contiguous() for x in (images, weight, bias))
    sizes = *images.shape[2:], rows, columns, channels, stride, pool, BLOCK_PIXELS, BLOCK_CHANNELS
    stem_kernel[grid](*operands, pooled, *sizes, num_warps=WARPS)
    return pooled
