"""Checkpoints of external models, which --model names or a caller passes in Python."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.tasks import count_classes
from repmaf.data.preprocessing import Preprocessing
from repmaf.ensembles.adapter import EnsembleModel
from repmaf.ensembles.model import Ensemble
from repmaf.errors import InputError
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import Source
from repmaf.models import timm_models
from repmaf.models.example_inputs import infer_input_signature
from repmaf.models.external import ExternalModel
from repmaf.models.external_spec import PRETRAINED_ARGUMENT, ExternalModelSpec
from repmaf.models.factory import build_module
from repmaf.types import Size
from repmaf.utils.module_copy import copy_module
from repmaf.utils.user_code import translate_user_errors

# A manifest always has a preprocessing, even if the model takes no image.
_PLACEHOLDER_PREPROCESSING = Preprocessing(size=(32, 32))


def build_named_checkpoint(
    model: str, arguments: Mapping[str, Any], input_size: Size | None
) -> Checkpoint:
    """Build the checkpoint of the --model value `model`, when there is no weights file."""
    spec = ExternalModelSpec.from_options(model, arguments)
    pretrained = False
    origin = "those that the factory initialized"
    if spec.is_timm:
        spec = timm_models.apply_input_size(spec, input_size)
        pretrained = bool(arguments.get(PRETRAINED_ARGUMENT, True))
        origin = "from the hub" if pretrained else "seeded and untrained"
    checkpoint = build_external_checkpoint(build_module(model, spec, pretrained), spec, input_size)
    note = f"No checkpoint was given, so the weights are {origin}."
    return replace(checkpoint, notes=(note, *checkpoint.notes))


def build_external_checkpoint(
    module: nn.Module, spec: ExternalModelSpec, input_size: Size | None, example: object = None
) -> Checkpoint:
    """Build a checkpoint of a copy of `module`, with its default preprocessing and labels.

    Only a timm model with a classifier head has the classification task by default.
    """
    model = wrap_module(module, spec, example)
    preprocessing = _get_default_preprocessing(model, input_size)
    class_count = count_classes(model, preprocessing)
    source = Source(architecture=spec.name)
    if timm_models.has_classifier_head(module, spec, class_count):
        labels = model.get_default_labels(class_count)
        return Checkpoint(model, preprocessing, labels, source=source)
    return Checkpoint(
        model.replace_task("generic", Postprocessing()), preprocessing, (), source=source
    )


def wrap_module(
    module: nn.Module, spec: ExternalModelSpec, example: object = None
) -> ExternalModel:
    """Return the adapter of a copy of `module`, on the CPU in float32 and in eval mode."""
    if example is None:
        example = getattr(module, "example_input_array", None)  # Lightning's attribute.
    with translate_user_errors("copy the model"):
        module = copy_module(module).to("cpu", torch.float32).eval()
    adapter_class = EnsembleModel if isinstance(module, Ensemble) else ExternalModel
    return adapter_class(module, spec, infer_input_signature(example))


def _get_default_preprocessing(model: ExternalModel, input_size: Size | None) -> Preprocessing:
    signature = model.signature
    if signature.tensors and input_size:
        raise InputError(
            "The example defines this model's inputs, so --input-size has no effect. Remove it."
        )
    if model.spec.is_timm:
        return timm_models.get_preprocessing(model.spec, input_size)
    if signature.tensors:
        return _PLACEHOLDER_PREPROCESSING
    if size := input_size or signature.image_size:
        return Preprocessing.parse({"size": size}, "input")
    raise InputError(
        f"The input shape of {model.name} is unknown. "
        "Add --input-size HxW or, in Python, `example`."
    )
