"""Exact substitutes for the PyTorch operators that `torch.onnx` lacks or approximates."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class OperatorSubstitution(TorchFunctionMode):
    """A mode that replaces those ATen operators while a fused graph is traced."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        substitute = (
            _SUBSTITUTES.get(str(func)) if isinstance(func, torch._ops.OpOverload) else None
        )
        result = substitute(*args, **kwargs or {}) if substitute else None
        return func(*args, **kwargs or {}) if result is None else result


def _compute_log_sigmoid(x: Tensor) -> Tensor:
    """Avoid log(sigmoid(x)), which magnifies the absolute error of a runtime's sigmoid."""
    return torch.sigmoid(x.abs()).log() - functional.relu(-x)


def _pool_adaptive_max(x: Tensor, output_size: Sequence[int]) -> tuple[Tensor, None] | None:
    """Take the maximum over each window's taps, one axis at a time. Equal windows are native."""
    sizes = x.shape[-len(output_size) :]
    if not all(isinstance(size, int) for size in sizes):
        return None
    if all(size % count == 0 for size, count in zip(sizes, output_size, strict=True)):
        return None
    for axis, (size, count) in enumerate(zip(sizes, output_size, strict=True), -len(sizes)):
        windows = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        # A shorter window repeats its last position.
        taps = (
            x.index_select(axis, torch.tensor([w[min(tap, len(w) - 1)] for w in windows]))
            for tap in range(max(map(len, windows)))
        )
        x = reduce(torch.maximum, list(taps))
    return x, None


def _convolve_deformable(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *parameters: Any
) -> Tensor:
    """Sample each tap with `grid_sample`, and combine the taps with a 1x1 convolution."""
    *geometry, groups, offset_groups, uses_mask = parameters
    strides, pads, dilations = geometry[0:2], geometry[2:4], geometry[4:6]
    channels, *input_size = x.shape[1:]
    kernel_size, output_size = weight.shape[2:], offsets.shape[2:]
    tap_count = kernel_size[0] * kernel_size[1]
    offsets = offsets.reshape(-1, tap_count, 2, *output_size)
    coordinates = []
    for axis in (1, 0):  # A grid is (x, y).
        taps = torch.arange(tap_count)
        taps = taps % kernel_size[1] if axis else taps // kernel_size[1]
        starts = torch.arange(output_size[axis]) * strides[axis] - pads[axis]
        base = taps.view(-1, 1, 1) * dilations[axis] + (starts if axis else starts[:, None])
        pixels = offsets[:, :, axis] + base.to(x.dtype)
        coordinates.append(((2 * pixels + 1) / input_size[axis] - 1).flatten(1, 2))
    planes = x.reshape(-1, channels // offset_groups, *input_size)
    samples = functional.grid_sample(planes, torch.stack(coordinates, 3), align_corners=False)
    if uses_mask:
        samples = samples * mask.reshape(-1, 1, *samples.shape[2:])
    columns = samples.reshape(-1, channels * tap_count, *output_size)
    return functional.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


# A substitute returns None to keep the operator.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "aten.log_sigmoid.default": _compute_log_sigmoid,
    "aten.adaptive_max_pool1d.default": _pool_adaptive_max,
    "aten.adaptive_max_pool2d.default": _pool_adaptive_max,
    "aten.adaptive_max_pool3d.default": _pool_adaptive_max,
    "torchvision.deform_conv2d.default": _convolve_deformable,
}
