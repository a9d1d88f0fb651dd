"""Float64 algebra of convolutions: each linear branch, and each sum of them, is one kernel.

BN(x)                         = s x + beta - s mean,        s = gamma / sqrt(var + eps)
(W1 * x + b1) + (W2 * x + b2) = (W1 + W2) * x + (b1 + b2),  on the union of both kernels' taps
W2 * (W1 * x + b1) + b2       = (W2 W1) * x + W2 * b1 + b2, unless the intermediate map is padded

A function with `max_weights` raises CostLimitError before it allocates a larger kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from typing_extensions import Self

T = TypeVar("T")
Pair = tuple[int, ...]  # Height and width.


class NotFusableError(Exception):
    """Raised if no single convolution is equivalent to the operations, with the reason."""


class CostLimitError(NotFusableError):
    """Raised if the equivalent convolution would cost more than the original operations."""


@dataclass(frozen=True)
class Kernel:
    """The weight, bias and geometry of a 2D convolution."""

    weight: Tensor
    bias: Tensor
    stride: Pair = (1, 1)
    pad_begin: Pair = (0, 0)  # Top and left.
    pad_end: Pair = (0, 0)  # Bottom and right.
    dilation: Pair = (1, 1)
    groups: int = 1
    padding_mode: str = "zeros"

    @property
    def size(self) -> Pair:
        return tuple(self.weight.shape[2:])

    @property
    def in_channels(self) -> int:
        return self.weight.shape[1] * self.groups

    @property
    def out_channels(self) -> int:
        return len(self.weight)

    @property
    def is_padded(self) -> bool:
        return any(self.pad_begin + self.pad_end)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.in_channels == self.out_channels

    @property
    def is_pointwise(self) -> bool:
        return self.size == self.stride == (1, 1)

    @property
    def is_scale(self) -> bool:
        """Whether the kernel is only a per-channel scale and shift."""
        return self.is_depthwise and self.is_pointwise and not self.is_padded

    def get_tap_offsets(self, axis: int) -> range:
        """Return the input offsets of the taps along `axis`, relative to the output's position."""
        start = -self.pad_begin[axis]
        step = self.dilation[axis]
        return range(start, start + step * self.size[axis], step)

    def scale_output(self, factor: float) -> Self:
        """Return the kernel whose output is multiplied by `factor`."""
        return replace(self, weight=self.weight * factor, bias=self.bias * factor)

    def to_conv_module(self) -> nn.Conv2d:
        """Return the equivalent layer. `pad_begin` must equal `pad_end`."""
        assert self.pad_begin == self.pad_end
        geometry: dict[str, Any] = {
            name: getattr(self, name) for name in ("stride", "dilation", "groups", "padding_mode")
        }
        geometry |= {"kernel_size": self.size, "padding": self.pad_begin}
        conv = nn.Conv2d(self.in_channels, self.out_channels, device="meta", **geometry)
        conv.weight = nn.Parameter(self.weight)
        conv.bias = nn.Parameter(self.bias)
        return conv


def to_float64(tensor: Tensor) -> Tensor:
    """Return a detached float64 copy of `tensor` on the CPU."""
    return tensor.detach().to("cpu", torch.float64, copy=True)


def to_pair(value: int | Sequence[int]) -> Pair:
    """Return (height, width) from one number, or from a sequence of one or two."""
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def check_weight_limit(weight_count: int, max_weights: float) -> None:
    """Raise CostLimitError if `weight_count` exceeds `max_weights`."""
    if weight_count > max_weights:
        raise CostLimitError("a single convolution would cost more")


def build_conv_kernel(weight: Tensor, bias: Tensor | None, **geometry: Any) -> Kernel:
    """Return a kernel with float64 copies of `weight` and `bias`, which defaults to zero."""
    weight = to_float64(weight)
    bias = weight.new_zeros(len(weight)) if bias is None else to_float64(bias)
    return Kernel(weight, bias, **geometry)


def build_scale_kernel(
    channels: int, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0
) -> Kernel:
    """Return the depthwise 1x1 kernel of `x * scale + shift`, which defaults to the identity."""
    ones = torch.ones(channels, dtype=torch.float64, device="cpu")
    return Kernel((ones * scale).view(-1, 1, 1, 1), ones * shift, groups=channels)


def build_batch_norm_kernel(
    mean: Tensor | None, var: Tensor | None, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> Kernel:
    """Return the kernel of a batch normalization with the running statistics `mean` and `var`."""
    if mean is None or var is None:
        raise NotFusableError("its batch normalization has no running statistics")
    scale = (1.0 if gamma is None else to_float64(gamma)) / torch.sqrt(to_float64(var) + eps)
    shift = (0.0 if beta is None else to_float64(beta)) - to_float64(mean) * scale
    return build_scale_kernel(len(mean), scale, shift)


def build_average_pool_kernel(
    channels: int,
    size: Pair,
    stride: Pair,
    padding: Pair,
    divisor: int | None,
    has_constant_divisor: bool,
) -> Kernel:
    """Return the depthwise kernel of an average pool. `divisor` defaults to the window's area."""
    if not has_constant_divisor:
        raise NotFusableError("its average pool has a different divisor at the border")
    kernel = build_scale_kernel(channels, 1 / (divisor or math.prod(size)))
    weight = kernel.weight.repeat(1, 1, *size)
    return replace(kernel, weight=weight, stride=stride, pad_begin=padding, pad_end=padding)


def add_kernels(kernels: Sequence[Kernel], max_weights: float = math.inf) -> Kernel:
    """Return the kernel that computes the sum of `kernels`, whose output sizes must be equal."""
    channel_counts = [(kernel.in_channels, kernel.out_channels) for kernel in kernels]
    in_channels, out_channels = _require_common_value("channels", channel_counts)
    stride = _require_common_value("stride", [kernel.stride for kernel in kernels])
    # A kernel with no padding never reads past the border, so it is compatible with any mode.
    modes = [kernel.padding_mode for kernel in kernels if kernel.is_padded] or ["zeros"]
    mode = _require_common_value("padding mode", modes)
    grids = [_compute_tap_grid([x.get_tap_offsets(axis) for x in kernels]) for axis in (0, 1)]
    total = _allocate_kernel(in_channels, out_channels, kernels, grids, max_weights)
    for kernel in kernels:
        rows, columns = (_get_grid_slice(kernel.get_tap_offsets(i), grids[i]) for i in (0, 1))
        weight = _merge_groups(kernel.weight, kernel.groups, total.groups)
        total.weight[:, :, rows, columns] += weight
        total.bias.add_(kernel.bias)
    pad_end = tuple(
        max(kernels, key=lambda kernel: kernel.get_tap_offsets(axis)[-1]).pad_end[axis]
        for axis in (0, 1)
    )
    return replace(total, stride=stride, pad_end=pad_end, padding_mode=mode)


def concatenate_kernels(kernels: Sequence[Kernel], max_weights: float = math.inf) -> Kernel:
    """Return the kernel that concatenates the outputs of `kernels` along the channel axis.

    It is the sum of the kernels, each extended with zeros in the output channels of the others.
    """
    out_channels = sum(kernel.out_channels for kernel in kernels)
    extended_kernels = []
    start = 0
    for kernel in kernels:
        check_weight_limit(out_channels * kernel.in_channels * math.prod(kernel.size), max_weights)
        dense_weight = _merge_groups(kernel.weight, kernel.groups, 1)
        weight = dense_weight.new_zeros(out_channels, *dense_weight.shape[1:])
        bias = dense_weight.new_zeros(out_channels)
        stop = start + kernel.out_channels
        weight[start:stop] = dense_weight
        bias[start:stop] = kernel.bias
        extended_kernels.append(replace(kernel, weight=weight, bias=bias, groups=1))
        start = stop
    return add_kernels(extended_kernels, max_weights)


def compose_kernels(first: Kernel, second: Kernel, max_weights: float = math.inf) -> Kernel:
    """Return the kernel that applies `first` and then `second`."""
    if second.is_padded and not _commutes_with_padding(first, second.padding_mode):
        raise NotFusableError("its intermediate feature map is padded, so the border would differ")
    # For each axis and each tap of `second`, the input offsets that `first` reads.
    offsets = [
        [
            _shift_range(first.get_tap_offsets(axis), tap * first.stride[axis])
            for tap in second.get_tap_offsets(axis)
        ]
        for axis in (0, 1)
    ]
    grids = list(map(_compute_tap_grid, offsets))
    result = _allocate_kernel(
        first.in_channels, second.out_channels, (first, second), grids, max_weights
    )
    for (y, row_offsets), (x, column_offsets) in product(*map(enumerate, offsets)):
        tap = second.weight[:, :, y : y + 1, x : x + 1]
        rows = _get_grid_slice(row_offsets, grids[0])
        columns = _get_grid_slice(column_offsets, grids[1])
        result.weight[:, :, rows, columns] += _multiply_tap(tap, second, first, result.groups)
    tap_sums = torch.unflatten(second.weight.sum((2, 3)), 0, (second.groups, -1))
    return replace(
        result,
        bias=(tap_sums @ first.bias.view(second.groups, -1, 1)).flatten() + second.bias,
        stride=tuple(a * b for a, b in zip(first.stride, second.stride, strict=True)),
        pad_end=tuple(a + b for a, b in zip(first.pad_end, second.pad_end, strict=True)),
        padding_mode=(second if second.is_padded else first).padding_mode,
    )


def _commutes_with_padding(kernel: Kernel, mode: str) -> bool:
    """Return whether padding the input of `kernel` in `mode` equals padding its output."""
    if mode != "zeros":
        return kernel.is_pointwise and not kernel.is_padded
    is_mode_compatible = kernel.padding_mode == mode or not kernel.is_padded
    return kernel.is_pointwise and is_mode_compatible and not kernel.bias.any()


def _multiply_tap(tap: Tensor, second: Kernel, first: Kernel, groups: int) -> Tensor:
    """Return the product of one `tap` of `second` and the weight of `first`, in `groups` groups.

    The depthwise cases avoid allocating a dense matrix that is mostly zeros.
    """
    if second.is_depthwise:
        return tap * first.weight
    if first.is_depthwise:
        inner = first.weight.view(groups, 1, -1, *first.size)
        return (torch.unflatten(tap, 0, (groups, -1)) * inner).flatten(0, 1)
    outer = torch.unflatten(_merge_groups(tap, second.groups, groups), 0, (groups, -1))
    inner = torch.unflatten(_merge_groups(first.weight, first.groups, groups), 0, (groups, -1))
    return torch.einsum("gom,gmihw->goihw", outer[..., 0, 0], inner).flatten(0, 1)


def _allocate_kernel(
    in_channels: int,
    out_channels: int,
    operands: Sequence[Kernel],
    grids: Sequence[range],
    max_weights: float,
) -> Kernel:
    """Return a zero kernel with the taps of `grids` and the most groups that `operands` allow."""
    groups = math.gcd(*(operand.groups for operand in operands))
    shape = out_channels, in_channels // groups, *map(len, grids)
    check_weight_limit(math.prod(shape), max_weights)
    weight = operands[0].weight.new_zeros(shape)
    return Kernel(
        weight,
        weight.new_zeros(out_channels),
        pad_begin=tuple(-grid.start for grid in grids),
        dilation=tuple(grid.step for grid in grids),
        groups=groups,
    )


def _merge_groups(weight: Tensor, groups: int, target_groups: int) -> Tensor:
    """Return the block-diagonal weight of the same convolution in `target_groups` groups."""
    merge_factor = groups // target_groups
    if merge_factor == 1:
        return weight
    blocks = torch.unflatten(weight, 0, (target_groups, merge_factor, -1))
    merged = blocks.new_zeros(*blocks.shape[:3], merge_factor, *blocks.shape[3:])
    merged.diagonal(dim1=1, dim2=3).copy_(blocks.movedim(1, -1))
    return merged.flatten(3, 4).flatten(0, 2)


def _compute_tap_grid(tap_offsets: Sequence[range]) -> range:
    """Return the range with the largest step that contains all of `tap_offsets`."""
    offsets = sorted({offset for taps in tap_offsets for offset in taps})
    return range(offsets[0], offsets[-1] + 1, math.gcd(*(x - offsets[0] for x in offsets)) or 1)


def _get_grid_slice(taps: range, grid: range) -> slice:
    """Return the indices of `taps` in `grid`."""
    return slice(grid.index(taps[0]), grid.index(taps[-1]) + 1, max(1, taps.step // grid.step))


def _shift_range(values: range, offset: int) -> range:
    return range(values.start + offset, values.stop + offset, values.step)


def _require_common_value(property_name: str, values: Sequence[T]) -> T:
    """Return the common value of `values`, or raise NotFusableError that names `property_name`."""
    if len(set(values)) > 1:
        raise NotFusableError(f"its branches differ in {property_name}")
    return values[0]
