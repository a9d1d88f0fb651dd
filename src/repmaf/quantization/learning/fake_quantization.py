"""Fake quantization with gradients for both ends of its range, as in LSQ+ (Bhalgat et al., 2020).

PyTorch's own operator for this, which torchao uses, is not vectorized on a CPU.
"""

from typing import Any

import torch
from torch import Tensor

_MAX_ROUNDING_ERROR = 0.501  # In steps. A value with a larger error was clipped.
_MIN_SPAN = 1e-12


class _FakeQuantization(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, low: Tensor, high: Tensor, step_count: int) -> Tensor:
        low_value, high_value = torch.stack([low, high]).tolist()
        scale = max(high_value - low_value, _MIN_SPAN) / step_count
        first_step = round(low_value / scale)
        scaled = x * (1 / scale)
        steps = scaled.round().clamp_(first_step, first_step + step_count)
        context.save_for_backward(scaled.sub_(steps))
        context.step_count = step_count
        return steps.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (residuals,) = context.saved_tensors
        limit, operators = _MAX_ROUNDING_ERROR, torch.ops.aten
        inside = operators.hardtanh_backward(gradient, residuals, -limit, limit)
        above = operators.threshold_backward(gradient, residuals, limit).sum()
        below = gradient.sum() - inside.sum() - above
        rounding = (inside * residuals).sum() / context.step_count
        return inside, below + rounding, above - rounding, None


def fake_quantize(x: Tensor, low: Tensor, high: Tensor, step_count: int) -> Tensor:
    """Round `x` to `step_count` steps from the scalar `low` to `high`, of which one ends at 0."""
    result: Tensor = _FakeQuantization.apply(x, low, high, step_count)
    return result
