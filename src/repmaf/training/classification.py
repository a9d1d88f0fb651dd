"""The loss and the optimizers with which a recipe trains a classifier."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from repmaf.models.adapter import ModelAdapter
from repmaf.training.distributed import DistributedContext
from repmaf.training.hardware import move_to_device, select_training_dtype
from repmaf.training.muon import Muon
from repmaf.training.recipe import Recipe
from repmaf.training.step import LR_MULTIPLIER_KEY, Loss, TrainStep

# AdamW's multipliers of the recipe's learning rate.
_READOUT_LR_MULTIPLIER = 0.18
_BODY_LR_MULTIPLIER = 0.09
_DENSE_BODY_LR_MULTIPLIER = 0.03  # If AdamW may train whole layers, such as a transformer's.
_ATTENTION_MODULE_NAMES = "gate", "squeeze", "select"


def build_classification_step(
    model: ModelAdapter, recipe: Recipe, context: DistributedContext, compiled: bool
) -> TrainStep:
    """Move `model` to the device of `context`, and return the step that `recipe` specifies."""
    model = move_to_device(model, context.device).train()
    model.set_dropout(recipe.dropout)
    return TrainStep(
        model,
        partial(_compute_classification_loss, label_smoothing=recipe.label_smoothing),
        _build_optimizers(model, recipe),
        context,
        select_training_dtype(context.device, recipe.mixed_precision),
        ema_fraction=recipe.ema_share,
        compiled=compiled,
    )


def _compute_classification_loss(
    outputs: Tensor | list[Tensor], targets: Tensor, label_smoothing: float
) -> Loss:
    """Return each sample's cross-entropy. The objective adds the auxiliary losses in `outputs`."""
    logits, *auxiliary_losses = outputs if isinstance(outputs, list) else [outputs]
    losses = functional.cross_entropy(
        logits.float(), targets, reduction="none", label_smoothing=label_smoothing
    )
    return Loss(objective=sum(auxiliary_losses, losses).mean(), reported=losses)


def _build_optimizers(model: ModelAdapter, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Return SGD, AdamW, or Muon for the convolution kernels with AdamW for the other weights."""
    weight_decay = recipe.weight_decay
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(
            model.parameters(), momentum=recipe.momentum, weight_decay=weight_decay
        )
        return [sgd]
    uses_muon = recipe.optimizer == "muon"
    readout_keys = model.get_readout_keys()
    kernels: list[nn.Parameter] = []
    body: list[nn.Parameter] = []
    readout: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if name in readout_keys:
            readout.append(parameter)
        elif uses_muon and _is_muon_kernel(name, parameter):
            kernels.append(parameter)
        else:
            body.append(parameter)
    has_dense_body = model.may_have_dense_layers or not uses_muon
    body_multiplier = _DENSE_BODY_LR_MULTIPLIER if has_dense_body else _BODY_LR_MULTIPLIER
    groups = [
        {"params": body, LR_MULTIPLIER_KEY: body_multiplier},
        {"params": readout, LR_MULTIPLIER_KEY: _READOUT_LR_MULTIPLIER},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True)
    return [Muon(kernels, recipe.momentum, hold_norm=True), adam] if kernels else [adam]


def _is_muon_kernel(name: str, parameter: nn.Parameter) -> bool:
    if parameter.ndim != 4 or any(module_name in name for module_name in _ATTENTION_MODULE_NAMES):
        return False
    return bool(parameter.any())  # Muon preserves the norm, so a zero kernel would stay zero.
