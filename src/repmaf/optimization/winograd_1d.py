"""Winograd's algorithm along the width, with the runtime's own convolution along the height.

    [H, W, C] -> input transform -> [H, T, a*C] -> 3-tap Conv in a groups -> output transform
              -> [H, W, K]

This halves the multiplications and only doubles the weights. It suits batch size 1, where loading
the weights takes as long as the multiplications.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder
from repmaf.optimization.pixel_major import PixelMajorTensor, apply_deferred_ops, to_raster_order
from repmaf.optimization.transforms import compute_transforms
from repmaf.optimization.winograd import AxisTiling


def convolve_1d(
    builder: GraphBuilder,
    tensor: PixelMajorTensor,
    weight: ir.Value,
    bias: ir.Value | None,
    axes: Sequence[AxisTiling],
) -> PixelMajorTensor:
    """Convolve `tensor` with the 3x3 `weight`, tiling only the width, which is `axes[1]`."""
    assert weight.shape is not None
    y_axis, x_axis = axes
    output_channels, group_inputs = weight.shape.numpy()[:2]
    input_tile_size, tile_count = x_axis.input_indices.shape
    tiles = _transform_input(builder, tensor, x_axis)

    taps = builder.add_reshape(builder.add_op("Transpose", weight, perm=[3, 0, 1, 2]), 3, -1)
    tiles = builder.add_op("Transpose", tiles, perm=[0, 3, 1, 2])
    kernels = builder.add_op("MatMul", compute_transforms(x_axis.tile_size).kernel, taps)
    pad_end = y_axis.output_size + 2 * y_axis.dilation - y_axis.input_size - y_axis.pad_begin
    products = builder.add_op(
        "Conv",
        tiles,
        builder.add_reshape(kernels, input_tile_size * output_channels, group_inputs, 1, 3),
        group=input_tile_size * tensor.channels // group_inputs,
        dilations=[1, y_axis.dilation * tile_count],
        pads=[0, y_axis.pad_begin * tile_count, 0, pad_end * tile_count],
    )
    products = builder.add_op("Transpose", products, perm=[0, 2, 3, 1])
    return _transform_output(builder, products, output_channels, bias, axes)


def _transform_input(
    builder: GraphBuilder, tensor: PixelMajorTensor, x_axis: AxisTiling
) -> ir.Value:
    """Return the transformed tiles of `tensor` as [N, 1, H*T, a*C].

    All tiles form one line, since convolution kernels are slow on short lines.
    """
    tensor = apply_deferred_ops(builder, tensor)
    if not _has_contiguous_lines(tensor):
        tensor = to_raster_order(builder, tensor)
    height = len(tensor.order)
    line_length = tensor.row_count // height
    input_tile_size, tile_count = x_axis.input_indices.shape
    matrix = np.zeros((tile_count, input_tile_size, line_length))
    matrix[:, :, tensor.order[0]] = x_axis.input_transform.swapaxes(0, 1)
    lines = builder.add_reshape(tensor.value, height, line_length, -1)
    tiles = builder.add_op("MatMul", matrix.reshape(-1, line_length), lines)
    tiles = builder.add_reshape(tiles, height * tile_count, input_tile_size, -1, tensor.channels)
    tiles = builder.add_op("Transpose", tiles, perm=[2, 0, 1, 3])  # Moves no data if N is 1.
    return builder.add_reshape(tiles, -1, 1, height * tile_count, input_tile_size * tensor.channels)


def _transform_output(
    builder: GraphBuilder,
    products: ir.Value,
    channels: int,
    bias: ir.Value | None,
    axes: Sequence[AxisTiling],
) -> PixelMajorTensor:
    """Transform `products`, which are [N, 1, H*T, a*K], to the convolution's output."""
    y_axis, x_axis = axes
    height = y_axis.output_size
    input_tile_size, tile_count = x_axis.input_indices.shape
    products = builder.add_reshape(products, -1, height * tile_count * input_tile_size, channels)
    products = builder.add_op("Transpose", products, perm=[1, 0, 2])
    products = builder.add_reshape(products, height, tile_count * input_tile_size, -1)

    # Even columns come first, which puts each 2x2 window on one axis.
    even_count = (x_axis.output_size + 1) // 2
    line_length = 2 * even_count
    columns = np.arange(x_axis.output_size)
    line_order = columns % 2 * even_count + columns // 2
    transform = compute_transforms(x_axis.tile_size).output
    matrix = np.zeros((line_length, tile_count, input_tile_size))
    matrix[line_order, x_axis.tile_indices] = transform[x_axis.slots]
    pixels = builder.add_op("MatMul", matrix.reshape(line_length, -1), products)
    row_count = height * line_length
    order = np.add.outer(np.arange(height) * line_length, line_order)
    value = builder.add_reshape(pixels, row_count, -1, channels)
    return PixelMajorTensor(value, row_count, channels, order, bias)


def _has_contiguous_lines(tensor: PixelMajorTensor) -> bool:
    """Return whether the lines of `tensor` are consecutive and have the same column order."""
    height = len(tensor.order)
    line_length, remainder = divmod(tensor.row_count, height)
    expected = np.add.outer(np.arange(height) * line_length, tensor.order[0])
    return not (remainder or tensor.is_upsampled) and np.array_equal(tensor.order, expected)
