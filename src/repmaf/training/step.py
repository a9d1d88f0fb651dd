"""The optimization step that training and distillation share."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from repmaf.models.adapter import ModelAdapter
from repmaf.training.distributed import DistributedContext
from repmaf.training.hardware import create_forward_context

# The key of a parameter group's multiplier of the learning rate. `last.pth` stores it.
LR_MULTIPLIER_KEY = "share"


class Loss(NamedTuple):
    """The result of a loss function."""

    objective: Tensor  # The scalar to minimize.
    reported: Tensor  # The values that the step returns, such as each sample's loss.


LossFunction = Callable[[Any, Tensor], Loss]  # Takes the model's outputs and the targets.


class TrainStep:
    """A model with its loss function, its optimizers and its exponential moving average (EMA).

    Args:
        model: The model, on the device of `context`. Steps run in the mode (training or eval) that
            `model` has at construction.
        compute_loss: The loss function. It runs outside autocast.
        optimizers: The optimizers of the parameters of `model`, each of a different class.
        context: The device and the process group.
        dtype: The dtype of the forward pass. FP16 enables gradient scaling.
        ema_fraction: The EMA's time constant as a fraction of the steps so far, or 0 for no EMA.
        compiled: Whether to apply `torch.compile` to the forward pass.
        allow_pixel_major: Whether an eager FP32 forward pass on a CPU may use pixel-major kernels.
    """

    def __init__(
        self,
        model: ModelAdapter,
        compute_loss: LossFunction,
        optimizers: Sequence[torch.optim.Optimizer],
        context: DistributedContext,
        dtype: torch.dtype,
        *,
        ema_fraction: float = 0,
        compiled: bool = False,
        allow_pixel_major: bool = True,
    ) -> None:
        self.model = model
        self.dtype = dtype
        self.step_count = 0
        self._compute_loss = compute_loss
        self._optimizers = optimizers
        self._context = context
        self._is_training = model.training
        self._allow_pixel_major = allow_pixel_major and not compiled
        self._ema_fraction = ema_fraction
        self._ema_model = copy.deepcopy(model) if ema_fraction else model
        self._scaler = torch.GradScaler(context.device.type, enabled=dtype == torch.float16)
        forward: nn.Module = model
        if context.world_size > 1:
            forward = DistributedDataParallel(
                model, find_unused_parameters=model.may_have_unused_parameters
            )
        self._forward = torch.compile(forward, dynamic=False) if compiled else forward

    def train_on_batch(self, inputs: Tensor, targets: Tensor, learning_rate: float) -> Tensor:
        """Update the weights and the EMA once, and return the loss's `reported` values."""
        losses = self._update_weights(inputs, targets, learning_rate)
        self.step_count += 1
        if self._ema_fraction:
            self._update_ema()
        return losses

    def prepare_eval_model(self) -> ModelAdapter:
        """Synchronize buffers across processes, and return the EMA, or the model, in eval mode."""
        for model in (self.model, self._ema_model):
            self._context.broadcast_buffers(model)
        return self._ema_model.eval()

    def state_dict(self) -> dict[str, Any]:
        """Return the step count and the state of both models, the scaler and the optimizers."""
        states = {name: part.state_dict() for name, part in self._get_stateful_components().items()}
        return {"steps": self.step_count, **states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state`, which may have been saved on another device."""
        self.step_count = state["steps"]
        for name, part in self._get_stateful_components().items():
            # The scaler's state is empty if it was disabled on the device that saved it.
            if state[name]:
                part.load_state_dict(state[name])

    def _update_weights(self, inputs: Tensor, targets: Tensor, learning_rate: float) -> Tensor:
        if self._is_training:
            self.model.train()  # `prepare_eval_model` may have changed the mode.
        device = self._context.device
        with create_forward_context(self.model, device, self.dtype, self._allow_pixel_major):
            outputs = self._forward(inputs)
        loss = self._compute_loss(outputs, targets)
        self.model.zero_grad()
        torch.autograd.backward(self._scaler.scale(loss.objective))
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get(LR_MULTIPLIER_KEY, 1)
            self._scaler.step(optimizer)
        self._scaler.update()
        return loss.reported.detach()

    def _get_stateful_components(self) -> dict[str, Any]:
        optimizers = {type(optimizer).__name__: optimizer for optimizer in self._optimizers}
        return {"raw": self.model, "ema": self._ema_model, "scaler": self._scaler, **optimizers}

    @torch.no_grad()
    def _update_ema(self) -> None:
        """Update the EMA. Its time constant grows with the step count, to suit any run length."""
        weight = 1 / (1 + self._ema_fraction * self.step_count)
        ema_tensors = _list_float_tensors(self._ema_model)
        torch._foreach_lerp_(ema_tensors, _list_float_tensors(self.model), weight)


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [x for x in (*model.parameters(), *model.buffers()) if x.is_floating_point()]
