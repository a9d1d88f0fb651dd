"""A workaround for heap corruption in PyTorch 2.14's backward pass on x86.

It occurs in a strided 1x1 convolution of a channels-last input with few channels, as in MobileOne's
stem. Subsampling the input first gives the same result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_VECTOR_SIZE = 16  # The floats in an AVX-512 register.


def has_affected_convolution(module: nn.Module) -> bool:
    """Return whether training `module` on a CPU needs `SubsamplingMode`."""
    layers = (x for x in module.modules() if isinstance(x, nn.Conv2d))
    return any(_is_affected(x.weight, x.stride, x.padding, x.groups) for x in layers)


def _is_affected(weight: torch.Tensor, stride: Any, padding: Any, groups: int) -> bool:
    is_pointwise = weight.shape[2:] == (1, 1) and padding in (0, (0, 0), [0, 0])
    is_strided = not isinstance(stride, int) and max(stride) > 1
    return is_pointwise and is_strided and groups == 1 and weight.shape[1] % _VECTOR_SIZE != 0


class SubsamplingMode(TorchFunctionMode):
    """A mode in which each affected convolution subsamples its input, and has a stride of 1."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.conv2d and len(args) == 7:
            x, weight, bias, stride, padding, _, groups = args
            if _is_affected(weight, stride, padding, groups):
                return function(x[..., :: stride[0], :: stride[-1]], weight, bias)
        return function(*args, **kwargs or {})
