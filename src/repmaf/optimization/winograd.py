"""A 3x3 convolution with stride 1, as Winograd's algorithm in standard operators.

With tiles of m x m outputs, a = m + 2, and T tiles in a feature map:

    [rows, N, C] -> input transform -> [a*a, T*N, C] x [a*a, C, K] -> output transform
                 -> [rows, N, K]

The matrix product needs a*a / (m*m) multiplications per pixel, where the convolution needs 9.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder, copy_type_and_shape
from repmaf.optimization.pixel_major import (
    Indices,
    PixelMajorTensor,
    apply_deferred_ops,
    build_raster_order,
    to_raster_order,
)
from repmaf.optimization.transforms import Matrix, compute_transforms
from repmaf.types import LoweringName

# Up to this many pixels, one MatMul over the whole feature map is the fastest input transform.
_MAX_SINGLE_MATMUL_PIXELS = 64


@dataclass(frozen=True)
class WinogradVariant:
    """The parameters of one lowering.

    Attributes:
        tile_size: The outputs per tile along each transformed axis.
        uses_gather: Whether a Gather copies the input tiles. Otherwise the input transform's
            matrices select them, which is faster on small feature maps.
        is_1d: Whether only the width is transformed.
    """

    tile_size: int
    uses_gather: bool = False
    is_1d: bool = False


LOWERINGS: dict[LoweringName, WinogradVariant] = {
    "winograd5": WinogradVariant(5),
    "winograd4": WinogradVariant(4),
    "winograd4-gather": WinogradVariant(4, uses_gather=True),
    "winograd2": WinogradVariant(2),
    "winograd2-gather": WinogradVariant(2, uses_gather=True),
    "winograd4-lines": WinogradVariant(4, is_1d=True),
}


@dataclass(frozen=True)
class AxisTiling:
    """The tiling of one spatial axis of a convolution. With dilation, the tiles interleave."""

    input_size: int
    output_size: int
    pad_begin: int
    dilation: int
    tile_size: int

    @property
    def slots(self) -> Indices:
        """The index of each output within its tile."""
        return np.arange(self.output_size) // self.dilation % self.tile_size

    @property
    def tile_starts(self) -> Indices:
        """The index of the first output of each tile."""
        return np.unique(self._starts_by_output)

    @property
    def tile_indices(self) -> Indices:
        """The index of each output's tile."""
        return np.searchsorted(self.tile_starts, self._starts_by_output)

    @property
    def input_indices(self) -> Indices:
        """The indices of each tile's inputs, as [a, tiles]. Those out of range are zero padding."""
        offsets = self.dilation * np.arange(self.tile_size + 2)
        return np.add.outer(offsets, self.tile_starts - self.pad_begin)

    @property
    def input_transform(self) -> Matrix:
        """The composition of padding, tiling and B, as [a, tiles, input_size]."""
        selection = self.input_indices[:, :, None] == np.arange(self.input_size)
        return np.tensordot(compute_transforms(self.tile_size).input, selection, 1)

    @property
    def _starts_by_output(self) -> Indices:
        return np.arange(self.output_size) - self.slots * self.dilation


def convolve_2d(
    builder: GraphBuilder,
    tensor: PixelMajorTensor,
    weight: ir.Value,
    bias: ir.Value | None,
    axes: Sequence[AxisTiling],
    uses_gather: bool,
) -> PixelMajorTensor:
    """Convolve `tensor` with the 3x3 `weight`, tiling the height and width as `axes` specify."""
    tensor = apply_deferred_ops(builder, tensor)
    transposed = replace(tensor, order=tensor.order.T)
    if uses_gather:
        tiles = _transform_input_by_gather(builder, tensor, axes)
    elif tensor.order.size <= _MAX_SINGLE_MATMUL_PIXELS:
        tiles = _transform_input_by_matmul(builder, tensor, axes)
    elif not _find_column_stride(tensor) and _find_column_stride(transposed):
        # Convolving the transposed input with the transposed kernel avoids reordering the rows.
        transposed_weight = builder.add_op("Transpose", weight, perm=[0, 1, 3, 2])
        copy_type_and_shape(weight, transposed_weight)
        result = convolve_2d(builder, transposed, transposed_weight, bias, axes[::-1], uses_gather)
        return replace(result, order=result.order.T)
    else:
        tiles = _transform_input_by_axis(builder, tensor, axes)
    assert weight.shape is not None
    products = _multiply_tiles(builder, tiles, tensor.channels, weight, axes[0].tile_size)
    return _transform_output(builder, products, weight.shape.numpy()[0], bias, axes)


# Each input transform returns [a along x, a along y, tiles along y, tiles along x, N, C].


def _transform_input_by_gather(
    builder: GraphBuilder, tensor: PixelMajorTensor, axes: Sequence[AxisTiling]
) -> ir.Value:
    padded = builder.add_op("Pad", tensor.value, [0, 0, 0, 1, 0, 0])  # A zero row, for padding.
    order = np.pad(tensor.order, 1, constant_values=tensor.row_count)
    y, x = (axis.input_indices.clip(-1, axis.input_size) + 1 for axis in axes)
    indices = order[y[None, :, :, None], x[:, None, None, :]]
    tiles = builder.add_op("Gather", padded, indices.ravel().astype(np.int32), axis=0)
    transform = compute_transforms(axes[0].tile_size).input
    matrix = np.kron(transform, transform)
    return builder.add_op("MatMul", matrix, builder.add_reshape(tiles, len(matrix), -1))


def _transform_input_by_matmul(
    builder: GraphBuilder, tensor: PixelMajorTensor, axes: Sequence[AxisTiling]
) -> ir.Value:
    y_transform, x_transform = (axis.input_transform for axis in axes)
    selection = tensor.order[:, :, None] == np.arange(tensor.row_count)
    matrix = np.einsum("ayh,bxw,hwr->bayxr", y_transform, x_transform, selection, optimize=True)
    rows = builder.add_reshape(tensor.value, tensor.row_count, -1)
    return builder.add_op("MatMul", matrix.reshape(-1, tensor.row_count), rows)


def _transform_input_by_axis(
    builder: GraphBuilder, tensor: PixelMajorTensor, axes: Sequence[AxisTiling]
) -> ir.Value:
    if not _find_column_stride(tensor):
        tensor = to_raster_order(builder, tensor)
    height, width = tensor.order.shape
    inner = _find_column_stride(tensor)
    outer = height // inner
    y_transform = axes[0].input_transform[:, :, np.argsort(tensor.order[:, 0])]
    x_transform = axes[1].input_transform[:, :, np.argsort(tensor.order[0])]
    input_tile_size, tile_count = x_transform.shape[:2]
    value = builder.add_reshape(tensor.value, outer, width, -1)
    value = builder.add_op("MatMul", x_transform.reshape(-1, width), value)
    value = builder.add_reshape(value, outer, input_tile_size, tile_count, inner, -1)
    value = builder.add_op("Transpose", value, perm=[1, 0, 3, 2, 4])
    value = builder.add_reshape(value, input_tile_size, height, -1)
    return builder.add_op("MatMul", y_transform.reshape(-1, height), value)


def _find_column_stride(tensor: PixelMajorTensor) -> int:
    """Return the row stride between the columns of `tensor`, or 0 if its order is irregular.

    With that stride as `inner`, rows reshaped to [outer, width, inner] have the columns on axis 1.
    """
    order = tensor.order
    height, width = order.shape
    inner = int(np.diff(np.sort(order[0]))[0]) if width > 1 else 1
    if tensor.row_count != order.size or not inner or height % inner:
        return 0
    expected = np.arange(order.size).reshape(-1, width, inner).swapaxes(1, 2).reshape(order.shape)
    actual = order[np.argsort(order[:, 0])][:, np.argsort(order[0])]
    return inner if np.array_equal(actual, expected) else 0


def _multiply_tiles(
    builder: GraphBuilder, tiles: ir.Value, channels: int, weight: ir.Value, tile_size: int
) -> ir.Value:
    """Multiply the transformed `tiles` by the transformed `weight`, and return [a*a, T*N*K]."""
    assert weight.shape is not None
    output_channels, group_inputs = weight.shape.numpy()[:2]
    groups = channels // group_inputs
    group_outputs = output_channels // groups
    position_count = (tile_size + 2) ** 2
    transform = compute_transforms(tile_size).kernel
    # The file stores the 3x3 kernels. Runtimes constant-fold their transform at load time.
    taps = builder.add_reshape(weight, groups, -1, group_inputs, 3, 3)
    taps = builder.add_op("Transpose", taps, perm=[4, 3, 0, 2, 1])
    taps = builder.add_reshape(taps, 9, -1)
    kernels = builder.add_op("MatMul", np.kron(transform, transform), taps)

    def swap_groups_and_tiles(value: ir.Value, *shape: int) -> ir.Value:
        # Each group has its own product, so the groups must precede the tiles during the MatMul.
        if groups == 1:
            return value
        value = builder.add_reshape(value, position_count, *shape)
        return builder.add_op("Transpose", value, perm=[0, 2, 1, 3])

    tiles = swap_groups_and_tiles(tiles, -1, groups, group_inputs)
    products = builder.add_op(
        "MatMul",
        builder.add_reshape(tiles, position_count * groups, -1, group_inputs),
        builder.add_reshape(kernels, position_count * groups, group_inputs, group_outputs),
    )
    products = swap_groups_and_tiles(products, groups, -1, group_outputs)
    return builder.add_reshape(products, position_count, -1)


def _transform_output(
    builder: GraphBuilder,
    products: ir.Value,
    channels: int,
    bias: ir.Value | None,
    axes: Sequence[AxisTiling],
) -> PixelMajorTensor:
    y_axis, x_axis = axes
    slots = _build_slot_order(y_axis.tile_size)
    transform = compute_transforms(y_axis.tile_size).output
    matrix = np.kron(transform, transform)[np.argsort(slots.T, axis=None)]
    pixels = builder.add_op("MatMul", matrix, products)

    tile_order = build_raster_order(len(y_axis.tile_starts), len(x_axis.tile_starts))
    pixel_slots = slots[y_axis.slots][:, x_axis.slots]
    pixel_tiles = tile_order[y_axis.tile_indices][:, x_axis.tile_indices]
    order = pixel_slots * tile_order.size + pixel_tiles
    row_count = slots.size * tile_order.size
    value = builder.add_reshape(pixels, row_count, -1, channels)
    return PixelMajorTensor(value, row_count, channels, order, bias, slots=(slots.size, pixels))


def _build_slot_order(tile_size: int) -> Indices:
    """Return the output index of each pixel of a tile, sorted by (x // 2, x % 2, y % 2, y // 2).

    In that order, a reshape without a copy puts a 2x2 window or a feature map column on one axis.
    """
    y, x = np.indices((tile_size, tile_size))
    slots: Indices = x * tile_size + y % 2 * ((tile_size + 1) // 2) + y // 2
    return slots
