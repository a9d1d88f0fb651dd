"""The pixel-major layout: feature maps as [rows, batch, channels], with one row per pixel.

Winograd's matrix products read and write this layout, so consecutive lowered convolutions never
convert to NCHW. The rows may be in any order. Upsampling and cropping therefore add no operator:
they only change the row index of each pixel.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph.builder import GraphBuilder

Indices = NDArray[np.int64]
_UNUSED = -1


@dataclass(frozen=True)
class PixelMajorTensor:
    """A feature map in the pixel-major layout, equal to `value * gate + offset`.

    `windows` and `slots` are the values that `value` is a reshape of. Operators read them where
    possible, since OpenVINO copies a tensor that is reshaped in two ways, and fuses nothing across
    a Reshape.

    Attributes:
        value: [row_count, batch, channels]. Rows that belong to no pixel contain finite padding.
        order: [height, width], the row index of each pixel.
        offset: A deferred addend, [batch, channels] or [channels].
        gate: A deferred factor, [batch, channels].
        windows: `value` as [outer, 4, inner, batch, channels], with 2x2 windows on axis 1.
        slots: The number of pixels per Winograd tile, and `value` as [pixels per tile, -1].
    """

    value: ir.Value
    row_count: int
    channels: int
    order: Indices
    offset: ir.Value | None = None
    gate: ir.Value | None = None
    windows: ir.Value | None = None
    slots: tuple[int, ir.Value] | None = None

    def replace_value(self, value: ir.Value, **changes: Any) -> "PixelMajorTensor":
        """Return a copy with `value` and `changes`, and without the views of the old value."""
        return replace(self, value=value, windows=None, slots=None, **changes)

    @property
    def is_upsampled(self) -> bool:
        """Whether several pixels share a row."""
        return np.unique(self.order).size < self.order.size


def build_raster_order(height: int, width: int) -> Indices:
    """Return the row-major index of each pixel, as [`height`, `width`]."""
    return np.arange(height * width, dtype=np.int64).reshape(height, width)


def from_nchw(
    builder: GraphBuilder, value: ir.Value, channels: int, height: int, width: int
) -> PixelMajorTensor:
    """Convert the NCHW `value` to the pixel-major layout, in raster order."""
    flattened = builder.add_reshape(value, -1, channels, height * width)
    rows = builder.add_op("Transpose", flattened, perm=[2, 0, 1])
    return PixelMajorTensor(rows, height * width, channels, build_raster_order(height, width))


def to_nchw(builder: GraphBuilder, tensor: PixelMajorTensor) -> ir.Value:
    """Convert `tensor` to NCHW."""
    rows = to_raster_order(builder, apply_deferred_ops(builder, tensor)).value
    flattened = builder.add_op("Transpose", rows, perm=[1, 2, 0])
    return builder.add_reshape(flattened, -1, tensor.channels, *tensor.order.shape)


def to_raster_order(builder: GraphBuilder, tensor: PixelMajorTensor) -> PixelMajorTensor:
    """Return `tensor` with exactly one row per pixel, in raster order."""
    value = _gather_rows(builder, tensor, tensor.order.ravel())
    order = build_raster_order(*tensor.order.shape)
    return tensor.replace_value(value, row_count=order.size, order=order)


def apply_deferred_ops(builder: GraphBuilder, tensor: PixelMajorTensor) -> PixelMajorTensor:
    """Return `tensor` with its gate and offset applied to its value."""
    if tensor.offset is None and tensor.gate is None:
        return tensor
    value = _apply_gate_and_offset(builder, tensor, tensor.value)
    return tensor.replace_value(value, offset=None, gate=None)


def _apply_gate_and_offset(
    builder: GraphBuilder, tensor: PixelMajorTensor, value: ir.Value
) -> ir.Value:
    """Apply the gate and offset of `tensor` to `value`, whose last axes are [batch, channels].

    They are deferred so that a runtime can fuse them with the next operator.
    """
    if tensor.gate is not None:
        value = builder.add_op("Mul", value, tensor.gate)
    if tensor.offset is not None:
        value = builder.add_op("Add", value, tensor.offset)
    return value


def apply_elementwise_op(
    builder: GraphBuilder,
    tensor: PixelMajorTensor,
    op_type: str,
    *operands: ir.Value,
    **attributes: Any,
) -> PixelMajorTensor:
    """Apply the elementwise operator `op_type` to `tensor` and any further `operands`."""
    tensor = apply_deferred_ops(builder, tensor)
    if tensor.windows is not None and all(value.shape == ir.Shape([]) for value in operands):
        windows = builder.add_op(op_type, tensor.windows, *operands, **attributes)
        return _from_windows(builder, tensor, windows)
    return tensor.replace_value(builder.add_op(op_type, tensor.value, *operands, **attributes))


def _from_windows(
    builder: GraphBuilder, template: PixelMajorTensor, windows: ir.Value
) -> PixelMajorTensor:
    value = builder.add_reshape(windows, template.row_count, -1, template.channels)
    return PixelMajorTensor(
        value, template.row_count, template.channels, template.order, windows=windows
    )


def multiply_by_gate(
    builder: GraphBuilder, tensor: PixelMajorTensor, gate: ir.Value
) -> PixelMajorTensor:
    """Defer the product of `tensor` and `gate`, which has one factor per sample and channel."""
    gate = builder.add_reshape(gate, -1, tensor.channels)
    offset = None if tensor.offset is None else builder.add_op("Mul", tensor.offset, gate)
    if tensor.gate is not None:
        gate = builder.add_op("Mul", tensor.gate, gate)
    return replace(tensor, offset=offset, gate=gate)


def compute_spatial_mean(builder: GraphBuilder, tensor: PixelMajorTensor) -> ir.Value:
    """Return the mean of the pixels of `tensor`, as [batch, channels].

    The mean is a MatMul, which reads the rows in memory order, unlike ReduceMean.
    """
    row_weights = np.bincount(tensor.order.ravel(), minlength=tensor.row_count) / tensor.order.size
    value = tensor.value
    if tensor.slots and (row_weights == row_weights[0]).all():
        slot_count, slots = tensor.slots
        value = builder.add_op("MatMul", np.ones((1, slot_count)), slots)
        row_weights = row_weights[: tensor.row_count // slot_count]
    rows = builder.add_reshape(value, len(row_weights), -1)
    mean = builder.add_op("MatMul", row_weights[None], rows)
    return _apply_gate_and_offset(builder, tensor, builder.add_reshape(mean, -1, tensor.channels))


def add_tensors(
    builder: GraphBuilder, first: PixelMajorTensor, second: PixelMajorTensor
) -> PixelMajorTensor:
    """Return `first + second`, in the row order of an operand that is not upsampled."""
    base, addend = sorted((first, second), key=lambda tensor: tensor.is_upsampled)
    if base.is_upsampled:
        base = to_raster_order(builder, base)
    # Adding both offsets to the smaller operand saves a pass over the larger one.
    if base.offset is not None and addend.offset is not None:
        addend = replace(addend, offset=builder.add_op("Add", base.offset, addend.offset))
        base = replace(base, offset=None)
    addend = apply_deferred_ops(builder, addend)

    addend_rows = np.full(base.row_count, _UNUSED)
    addend_rows[base.order] = addend.order
    if inner := _find_window_stride(base):
        windows = addend_rows.reshape(-1, 4, inner)
        window_rows = windows.max(axis=1, keepdims=True)
        if ((windows == window_rows) | (windows == _UNUSED)).all():
            # Each 2x2 window adds one row of the addend, which can be broadcast.
            fine = builder.add_reshape(base.value, len(windows), 4, inner, -1, base.channels)
            coarse = _gather_rows(builder, addend, window_rows.ravel())
            coarse = builder.add_reshape(coarse, len(windows), 1, inner, -1, base.channels)
            total = builder.add_op("Add", _apply_gate_and_offset(builder, base, fine), coarse)
            return _from_windows(builder, base, total)
    base = apply_deferred_ops(builder, base)
    total = builder.add_op("Add", base.value, _gather_rows(builder, addend, addend_rows))
    return base.replace_value(total)


def max_pool_2x2(
    builder: GraphBuilder, tensor: PixelMajorTensor, height: int, width: int
) -> PixelMajorTensor:
    """Max-pool `tensor` to `height` x `width`. A partial window repeats its edge pixels."""
    tensor = apply_deferred_ops(builder, tensor)
    y, x = (
        np.minimum(np.arange(2 * output_size), input_size - 1)
        for output_size, input_size in zip((height, width), tensor.order.shape, strict=True)
    )
    taps = tensor.order[y][:, x].reshape(height, 2, width, 2).transpose(1, 3, 0, 2)
    taps = np.sort(taps.reshape(4, height, width), axis=0)
    inner = _find_window_stride(tensor)
    has_window_axis = inner and np.array_equal(
        taps, taps[0] - taps[0] // inner % 4 * inner + inner * np.arange(4)[:, None, None]
    )
    if has_window_axis:
        outer = tensor.row_count // (4 * inner)
        windows = tensor.windows or builder.add_reshape(tensor.value, outer, 4, -1)
        row_count = tensor.row_count // 4
        order = taps[0] // (4 * inner) * inner + taps[0] % inner
    else:
        windows = builder.add_reshape(_gather_rows(builder, tensor, taps.ravel()), 1, 4, -1)
        row_count = height * width
        order = build_raster_order(height, width)
    corners = [builder.add_op("Gather", windows, np.array(i, np.int32), axis=1) for i in range(4)]
    maximum = builder.add_op("Max", *corners)  # Faster than ReduceMax on OpenVINO.
    value = builder.add_reshape(maximum, row_count, -1, tensor.channels)
    return PixelMajorTensor(value, row_count, tensor.channels, order)


def _find_window_stride(tensor: PixelMajorTensor) -> int:
    """Return the row stride between the pixels of a 2x2 window of `tensor`, or 0 if none fits.

    With that stride as `inner`, rows reshaped to [outer, 4, inner] may have the windows on axis 1.
    """
    window = np.unique(tensor.order[:2, :2])
    inner = int(window[1] - window[0]) if window.size == 4 else 0
    return inner if inner and tensor.row_count % (4 * inner) == 0 else 0


def _gather_rows(builder: GraphBuilder, tensor: PixelMajorTensor, indices: Indices) -> ir.Value:
    """Return the rows of `tensor` at `indices`, with an arbitrary row for each `_UNUSED`."""
    is_used = indices != _UNUSED
    if len(indices) == tensor.row_count and (indices == np.arange(len(indices)))[is_used].all():
        return tensor.value
    valid_indices = np.where(is_used, indices, 0).astype(np.int32)
    return builder.add_op("Gather", tensor.value, valid_indices, axis=0)
