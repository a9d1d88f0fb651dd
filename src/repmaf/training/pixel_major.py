"""A CPU forward pass with feature maps in pixel-major layout: [height, width, batch, channels].

The Winograd convolution requires that layout. The other layers receive views for which PyTorch has
fast kernels, so no feature map is copied between layers. Shapes stay NCHW, so the network's code is
unchanged.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from repmaf.training import winograd

# The kernel size, followed by the bias, stride, padding, dilation and groups of `conv2d`.
_WINOGRAD_SIGNATURE = ((3, 3), None, (1, 1), (1, 1), (1, 1), 1)
_POINTWISE_SIGNATURE = ((1, 1), None, (1, 1), (0, 0), (1, 1), 1)


class PixelMajorMode(TorchFunctionMode):
    """A context manager that dispatches layers to their pixel-major implementations."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.conv2d and not kwargs:
            return _dispatch_conv(*args)
        if func in _PIXEL_MAJOR_HANDLERS and _is_pixel_major(args[0]):
            return _PIXEL_MAJOR_HANDLERS[func](func, *args, **kwargs)
        return func(*args, **kwargs)


def _is_pixel_major(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[2:].numel() > 1 and x.permute(2, 3, 0, 1).is_contiguous()


def _dispatch_conv(x: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    signature = (weight.shape[2:], *arguments)
    if signature == _WINOGRAD_SIGNATURE and winograd.is_faster_than_direct(x, weight):
        return winograd.convolve_3x3(x, weight)
    if signature == _POINTWISE_SIGNATURE:
        return _apply_per_pixel(functional.linear, x, weight.flatten(1))
    if _is_pixel_major(x):
        x = x.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(x, weight, *arguments)


def _apply_per_pixel(func: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply `func` to a [pixels, channels] view of `x`."""
    pixels = x.permute(2, 3, 0, 1)
    y = func(pixels.flatten(0, 2), *args, **kwargs)
    return y.view(*pixels.shape[:3], -1).permute(2, 3, 0, 1)


def _apply_per_plane(func: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Apply `func` to a view of `x` as one channels-last image with batch x channels planes."""
    y = func(x.permute(2, 3, 0, 1).flatten(2)[None].permute(0, 3, 1, 2), *args, **kwargs)
    return y.permute(0, 2, 3, 1).reshape(*y.shape[2:], *x.shape[:2]).permute(2, 3, 0, 1)


def _apply_average_pool(func: Callable[..., Tensor], x: Tensor, output_size: Any) -> Tensor:
    if output_size != 1:
        return func(x, output_size)
    # The gradient of a sum is a broadcast view, which needs no copy.
    return x.sum((2, 3), keepdim=True) / x.shape[2:].numel()


_PIXEL_MAJOR_HANDLERS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    functional.batch_norm: _apply_per_pixel,
    functional.max_pool2d: _apply_per_plane,
    functional.interpolate: _apply_per_plane,
    functional.adaptive_avg_pool2d: _apply_average_pool,
}
