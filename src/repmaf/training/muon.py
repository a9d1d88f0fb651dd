"""The Muon optimizer for convolution kernels. PyTorch's implementation accepts only matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

# A quintic iteration that brings every singular value near 1 (Jordan et al., 2024).
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with an orthogonalized update. The class name is a key in `last.pth`.

    A learning rate of 0.01 changes each kernel by 1% of its initial norm. With `hold_norm`, the
    kernel is rescaled to that norm after each step, which replaces weight decay before a BatchNorm.
    """

    def __init__(
        self, kernels: Iterable[nn.Parameter], momentum: float = 0.9, hold_norm: bool = False
    ) -> None:
        super().__init__(kernels, {"lr": 0.0, "momentum": momentum, "hold_norm": hold_norm})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for kernel in group["params"]:
            if kernel.grad is None:
                continue
            state = self.state[kernel]
            if not state:
                state.update(momentum=torch.zeros_like(kernel), norm=kernel.norm())
            state["momentum"].lerp_(kernel.grad, 1 - group["momentum"])
            nesterov = kernel.grad.lerp(state["momentum"], group["momentum"]).movedim(1, -1)
            update = _orthogonalize_matrix(nesterov.flatten(1))
            step_size = group["lr"] * state["norm"] / min(update.shape) ** 0.5
            kernel.movedim(1, -1).addcmul_(update.reshape(nesterov.shape), step_size, value=-1)
            if group["hold_norm"]:
                kernel.mul_(state["norm"] / kernel.norm().clamp_min(1e-20))


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration on the small Gram matrix, multiplying `matrix` only twice."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    normalized: Tensor = matrix / (matrix.norm() + 1e-20)
    gram = normalized @ normalized.T
    product = None
    for remaining_steps in reversed(range(_NEWTON_SCHULZ_STEPS)):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        product = factor if product is None else factor @ product
        if remaining_steps:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ normalized
