"""Winograd F(4x4, 3x3) convolution and its gradients for CPUs, with 4x fewer multiplications.

Feature maps have the layout [height, width, batch x channels], so that each transform is one matrix
product. Tiles are processed one row at a time, to stay in the cache. The backward pass applies the
transposes of the same transforms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from repmaf.optimization.transforms import compute_transforms

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_MIN_CHANNELS = 32


def is_faster_than_direct(x: Tensor, weight: Tensor) -> bool:
    """Return whether `weight` has enough channels to amortize the transforms of `x`."""
    # The transform along a row is dense, so its cost grows with the feature map's width.
    return min(weight.shape[:2]) >= max(_MIN_CHANNELS, x.shape[3])


def convolve_3x3(x: Tensor, weight: Tensor) -> Tensor:
    """Convolve `x` with `weight`, with stride 1 and padding 1, into a pixel-major tensor."""
    y: Tensor = _WinogradConvolution.apply(x, weight)
    return y


@dataclass(frozen=True)
class _TileTransform:
    """A linear map between a feature map and the 36 Winograd coefficients of each of its tiles."""

    # For each row of tiles: the rows of pixels that it covers, and its matrix.
    height_matrices: tuple[tuple[slice, Tensor], ...]
    width_matrix: Tensor  # [6, 6 x tiles, width]

    def iterate_tile_rows(self, feature_map: Tensor) -> Iterator[Tensor]:
        """Yield [36, tiles x N, C] coefficients for each tile row of an [H, W, N, C] tensor."""
        _, width, _, channel_count = feature_map.shape
        for rows, matrix in self.height_matrices:
            partial = (matrix @ feature_map[rows].flatten(1)).view(_INPUT_TILE_SIZE, width, -1)
            yield torch.bmm(self.width_matrix, partial).view(_INPUT_TILE_SIZE**2, -1, channel_count)

    def write_tile_row(self, tiles: Tensor, row: int, feature_map: Tensor, beta: int) -> None:
        """Write the transposed transform of `tiles` to `feature_map`, or add it if `beta` is 1."""
        rows, matrix = self.height_matrices[row]
        tiles = tiles.view(_INPUT_TILE_SIZE, self.width_matrix.shape[1], -1)
        partial = torch.bmm(self.width_matrix.mT, tiles)
        feature_map[rows].flatten(1).addmm_(matrix.T, partial.flatten(1), beta=beta)


def _crop_matrix_per_tile(matrix: Tensor, size: int, padding: int) -> list[tuple[slice, Tensor]]:
    """Return each tile's pixel range along an axis of `size`, and `matrix` cropped to it."""
    tiles = []
    for offset in range(-padding, size - padding, _OUTPUT_TILE_SIZE):
        start, end = max(0, offset), min(size, offset + matrix.shape[1])
        tiles.append((slice(start, end), matrix[:, start - offset : end - offset].contiguous()))
    return tiles


def _build_tile_transform(matrix: Tensor, height: int, width: int, padding: int) -> _TileTransform:
    tile_matrices = [
        functional.pad(cropped, (columns.start, width - columns.stop))
        for columns, cropped in _crop_matrix_per_tile(matrix, width, padding)
    ]
    width_matrix = torch.stack(tile_matrices, dim=1).flatten(0, 1).expand(_INPUT_TILE_SIZE, -1, -1)
    return _TileTransform(tuple(_crop_matrix_per_tile(matrix, height, padding)), width_matrix)


@cache
def _get_tile_transforms(
    height: int, width: int, dtype: torch.dtype
) -> tuple[_TileTransform, _TileTransform]:
    """Return the input and output tile transforms. Input tiles overlap and are padded."""
    matrices = compute_transforms(_OUTPUT_TILE_SIZE)
    return (
        _build_tile_transform(torch.tensor(matrices.input, dtype=dtype), height, width, 1),
        _build_tile_transform(torch.tensor(matrices.output.T, dtype=dtype), height, width, 0),
    )


@cache
def _get_kernel_transform(dtype: torch.dtype) -> Tensor:
    matrix = torch.tensor(compute_transforms(_OUTPUT_TILE_SIZE).kernel, dtype=dtype)
    return torch.kron(matrix, matrix)


def _to_pixel_major(x: Tensor) -> Tensor:
    return x.permute(2, 3, 0, 1).contiguous()


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        batch_size, _, height, width = x.shape
        input_transform, output_transform = _get_tile_transforms(height, width, x.dtype)
        taps = _to_pixel_major(weight).view(9, -1)
        kernels = (_get_kernel_transform(x.dtype) @ taps).view(-1, *weight.shape[:2])
        y = x.new_empty(height, width, batch_size, len(weight))
        input_tiles = []
        for row, tiles in enumerate(input_transform.iterate_tile_rows(_to_pixel_major(x))):
            output_transform.write_tile_row(torch.bmm(tiles, kernels.mT), row, y, beta=0)
            input_tiles.append(tiles)
        ctx.save_for_backward(kernels, *input_tiles)
        ctx.is_channels_last = x.is_contiguous(memory_format=torch.channels_last)
        return y.permute(2, 3, 0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        kernels, *input_tiles = ctx.saved_tensors
        batch_size, _, height, width = gradient.shape
        input_transform, output_transform = _get_tile_transforms(height, width, gradient.dtype)
        input_gradient = gradient.new_zeros(height, width, batch_size, kernels.shape[2])
        kernel_gradient = torch.empty_like(kernels)
        for row, tiles in enumerate(output_transform.iterate_tile_rows(_to_pixel_major(gradient))):
            kernel_gradient.baddbmm_(tiles.mT, input_tiles[row], beta=min(row, 1))
            input_transform.write_tile_row(torch.bmm(tiles, kernels), row, input_gradient, beta=1)
        tap_gradient = _get_kernel_transform(gradient.dtype).T @ kernel_gradient.flatten(1)
        weight_gradient = tap_gradient.view(3, 3, *kernels.shape[1:]).permute(2, 3, 0, 1)
        input_gradient = input_gradient.permute(2, 3, 0, 1)
        if ctx.is_channels_last:
            # With any other layout, a preceding max-pool's backward pass transposes to NCHW.
            input_gradient = input_gradient.contiguous(memory_format=torch.channels_last)
        return input_gradient, weight_gradient
