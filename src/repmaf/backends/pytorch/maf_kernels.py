"""Two Triton kernels for a MAF block's post-convolution steps and the next block's max-pool.

A cell is one coarse pixel and the 2x2 fine pixels under it. Feature maps are channels-last.
Each program takes one image, one block of channels, and every `splits`-th block of cells.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_CELLS, BLOCK_CHANNELS, WARPS = 64, 32, 4
# Cells are split until there are about this many programs. Each split adds a partial sum.
PROGRAMS, MAX_SPLITS = 512, 16


@triton.jit  # type: ignore[untyped-decorator]
def _locate_fine_pixel(
    cell: tl.tensor, tap: tl.constexpr, height: tl.constexpr, width: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the index of fine pixel `tap` of `cell`, and whether it is in bounds."""
    columns: tl.constexpr = (width + 1) // 2
    y, x = cell // columns * 2 + tap // 2, cell % columns * 2 + tap % 2
    return y * width + x, (y < height) & (x < width)


@triton.jit  # type: ignore[untyped-decorator]
def squeeze_kernel(
    fine: tl.tensor,
    coarse: tl.tensor,
    squeeze: tl.tensor,
    partials: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    squeeze_width: tl.constexpr,
    splits: tl.constexpr,
    block_cells: tl.constexpr,
    block_channels: tl.constexpr,
    block_squeeze: tl.constexpr,
) -> None:
    """Store each program's partial sum of the squeeze layer's product with the channel means."""
    cells: tl.constexpr = ((height + 1) // 2) * ((width + 1) // 2)
    image = tl.program_id(0).to(tl.int64)  # A batch may have over 2**31 elements.
    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    fine += image * (height * width * channels) + channel
    coarse += image * (cells * channels) + channel
    index = tl.arange(0, block_squeeze)[:, None]
    weights, squeeze_mask = (
        squeeze + index * 2 * channels + channel,
        (index < squeeze_width) & (channel < channels),
    )
    fine_weights, coarse_weights = (
        tl.load(weights, squeeze_mask, 0.0),
        tl.load(weights + channels, squeeze_mask, 0.0),
    )

    fine_sum = tl.zeros((block_cells, block_channels), tl.float32)
    coarse_sum = tl.zeros((block_cells, block_channels), tl.float32)
    for start in range(0, cells, splits * block_cells):
        cell = start + tl.program_id(2) * block_cells + tl.arange(0, block_cells)[:, None]
        cell_mask = (cell < cells) & (channel < channels)
        coarse_sum += tl.load(coarse + cell * channels, cell_mask, 0.0).to(tl.float32)
        for tap in tl.static_range(4):
            pixel, pixel_mask = _locate_fine_pixel(cell, tap, height, width)
            fine_sum += tl.load(fine + pixel * channels, cell_mask & pixel_mask, 0.0).to(tl.float32)

    products = fine_weights * (tl.sum(fine_sum, 0, keep_dims=True) / (height * width))
    products += coarse_weights * (tl.sum(coarse_sum, 0, keep_dims=True) / cells)
    partial_index = (image * tl.num_programs(1) + tl.program_id(1)) * splits + tl.program_id(2)
    tl.store(partials + partial_index * block_squeeze + index, tl.sum(products, 1, keep_dims=True))


@triton.jit  # type: ignore[untyped-decorator]
def _compute_gate(
    squeezed: tl.tensor,
    select: tl.tensor,
    bias: tl.tensor,
    squeeze_mask: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    product = tl.sum(tl.load(select, squeeze_mask & mask, 0.0) * squeezed, 0, keep_dims=True)
    return tl.sigmoid(product + tl.load(bias, mask))


@triton.jit  # type: ignore[untyped-decorator]
def select_kernel(
    fine: tl.tensor,
    coarse: tl.tensor,
    partials: tl.tensor,
    biases: tl.tensor,
    squeeze_bias: tl.tensor,
    select: tl.tensor,
    select_bias: tl.tensor,
    merged: tl.tensor,
    pooled: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    channels: tl.constexpr,
    squeeze_width: tl.constexpr,
    splits: tl.constexpr,
    block_cells: tl.constexpr,
    block_channels: tl.constexpr,
    block_squeeze: tl.constexpr,
    block_partials: tl.constexpr,
) -> None:
    """Compute the gates, and apply the select, upsample, ReLU and max-pool."""
    cells: tl.constexpr = ((height + 1) // 2) * ((width + 1) // 2)
    image = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * block_channels + tl.arange(0, block_channels)[None, :]
    fine_offset = image * (height * width * channels) + channel
    coarse_offset = image * (cells * channels) + channel
    index, partial_index = (
        tl.arange(0, block_squeeze)[:, None],
        tl.arange(0, block_partials)[None, :],
    )
    squeeze_mask, mask, count = (
        index < squeeze_width,
        channel < channels,
        tl.num_programs(1) * splits,
    )

    parts = tl.load(
        partials + (image * count + partial_index) * block_squeeze + index,
        partial_index < count,
        0.0,
    )
    squeezed = _apply_relu(
        tl.sum(parts, 1, keep_dims=True) + tl.load(squeeze_bias + index, squeeze_mask, 0.0)
    )
    select += index * 2 * channels + channel
    s1 = _compute_gate(squeezed, select, select_bias + channel, squeeze_mask, mask)
    s2 = _compute_gate(
        squeezed, select + channels, select_bias + channels + channel, squeeze_mask, mask
    )
    bias = s1 * tl.load(biases + channel, mask) + s2 * tl.load(biases + channels + channel, mask)

    for start in range(0, cells, splits * block_cells):
        cell = start + tl.program_id(2) * block_cells + tl.arange(0, block_cells)[:, None]
        cell_mask = (cell < cells) & mask
        shared = s2 * tl.load(coarse + coarse_offset + cell * channels, cell_mask) + bias
        maximum = tl.zeros((block_cells, block_channels), tl.float32)
        for tap in tl.static_range(4):
            pixel, pixel_mask = _locate_fine_pixel(cell, tap, height, width)
            pixel_offset, pixel_mask = fine_offset + pixel * channels, cell_mask & pixel_mask
            value = _apply_relu(s1 * tl.load(fine + pixel_offset, pixel_mask) + shared)
            tl.store(merged + pixel_offset, value, pixel_mask)
            maximum = tl.maximum(maximum, tl.where(pixel_mask, value, 0.0), tl.PropagateNan.ALL)
        tl.store(pooled + coarse_offset + cell * channels, maximum, cell_mask)


@triton.jit  # type: ignore[untyped-decorator]
def _apply_relu(x: tl.tensor) -> tl.tensor:
    # By default a maximum drops NaN, which would hide an overflow.
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


def launch_kernels(
    fine: Tensor,
    coarse: Tensor,
    biases: Tensor,
    squeeze: Tensor,
    squeeze_bias: Tensor,
    select: Tensor,
    select_bias: Tensor,
) -> tuple[Tensor, Tensor]:
    feature_maps = [x.contiguous(memory_format=torch.channels_last) for x in (fine, coarse)]
    merged, pooled = (torch.empty_like(x, memory_format=torch.channels_last) for x in feature_maps)
    batch, channels, height, width = fine.shape
    blocks = triton.cdiv(channels, BLOCK_CHANNELS)
    cell_blocks = triton.cdiv(coarse.shape[2] * coarse.shape[3], BLOCK_CELLS)
    splits = min(cell_blocks, MAX_SPLITS, triton.cdiv(PROGRAMS, batch * blocks))
    grid, block_squeeze = (batch, blocks, splits), triton.next_power_of_2(len(squeeze))
    sizes = (
        height,
        width,
        channels,
        len(squeeze),
        splits,
        BLOCK_CELLS,
        BLOCK_CHANNELS,
        block_squeeze,
    )
    partials = fine.new_empty((*grid, block_squeeze), dtype=torch.float32)
    squeeze_kernel[grid](*feature_maps, squeeze.contiguous(), partials, *sizes, num_warps=WARPS)
    weights = (x.contiguous() for x in (biases, squeeze_bias, select, select_bias))
    block_partials = triton.next_power_of_2(blocks * splits)
    select_kernel[grid](
        *feature_maps, partials, *weights, merged, pooled, *sizes, block_partials, num_warps=WARPS
    )
    return merged, pooled
