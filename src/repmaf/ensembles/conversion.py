"""Converting a checkpoint of a timm model to path-ensemble form, or changing that form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from repmaf.ensembles.adapter import EnsembleModel, build_ensemble
from repmaf.ensembles.model import Ensemble
from repmaf.ensembles.spec import EnsembleSpec, StoredExternalSpec
from repmaf.errors import InputError
from repmaf.models.external_spec import TIMM_PREFIX
from repmaf.utils.records import drop_none

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint

_UNTRAINED_SCALE_FROM = 1e-5  # The shortest path's initial scale, for training from scratch.


def get_ensemble(checkpoint: Checkpoint) -> Ensemble:
    """Return the ensemble of `checkpoint`, converted with the default spec if it has none."""
    if checkpoint.model.get_stored_spec().get("ensemble") is None:
        checkpoint = convert_to_ensemble(checkpoint, {})
    return cast(Ensemble, checkpoint.model.get_root_module())


def convert_to_ensemble(
    checkpoint: Checkpoint, changes: Mapping[str, Any], untrained: bool = False
) -> Checkpoint:
    """Return `checkpoint` in path-ensemble form, keeping each weight that the new form uses.

    Args:
        checkpoint: A timm ViT, DeiT or Swin classifier, or an ensemble of one.
        changes: Fields of `EnsembleSpec`. A field that is None keeps the checkpoint's value.
        untrained: Whether the weights are untrained, which changes the default `scale_from`.

    Raises:
        InputError: If the model has no such form, or `changes` are invalid for it.
    """
    model = checkpoint.model
    if (
        not model.name.startswith(TIMM_PREFIX)
        or model.get_input_spec(checkpoint.preprocessing).tensors
        or model.task != "classify"
    ):
        raise InputError(
            "The path-ensemble form is for timm's ViT, DeiT and Swin classifiers of RGB images, "
            f"not {model.name}."
        )
    stored_spec = StoredExternalSpec.parse(model.get_stored_spec(), "model")
    spec = _apply_changes(stored_spec.ensemble or EnsembleSpec(), changes, untrained)
    ensemble = build_ensemble(stored_spec, spec)
    prefix = "" if stored_spec.ensemble else "backbone."
    weights = dict(model.get_root_module().state_dict(prefix=prefix))
    # When a block's path is split, both halves inherit its scale.
    for name, block in ensemble.block_by_path.items():
        if (block_scale := weights.get(f"scales.p{block}")) is not None:
            weights[f"scales.{name}"] = block_scale
    ensemble.load_state_dict(weights, strict=False)
    adapter = EnsembleModel(ensemble.eval(), stored_spec.copy_with(ensemble=spec))
    return replace(checkpoint, model=adapter, trainer={}, raw=None)


@torch.no_grad()
def set_head_weights(checkpoint: Checkpoint, weight: Tensor, bias: Tensor) -> None:
    """Set the classifier head of `checkpoint` to `weight` and `bias`.

    A distilled DeiT averages two heads, and both are set.
    """
    for key in checkpoint.model.get_head_keys():
        checkpoint.model.get_parameter(key).copy_(weight if key.endswith("weight") else bias)


def _apply_changes(
    current: EnsembleSpec, changes: Mapping[str, Any], untrained: bool
) -> EnsembleSpec:
    fields = dict(current)
    if changes.get("scale") is False:
        fields["scale_from"] = None
    spec = EnsembleSpec.parse(fields | drop_none(changes), "options")
    if untrained and spec.scale and not spec.scale_from:
        spec = spec.copy_with(scale_from=_UNTRAINED_SCALE_FROM)
    if current.exit and (spec.exit or 0) > current.exit:
        raise InputError(
            f"--exit is {spec.exit}, but the checkpoint ends at block {current.exit}. "
            f"Choose at most {current.exit}."
        )
    if current.scale and spec.scale and current.is_split and not spec.is_split:
        raise InputError(
            "The checkpoint's attention and FFN paths have separate scales, so they can't be "
            "merged. Keep --split, or pass --no-scale."
        )
    return spec
