"""Building the module that --model names."""

from torch import nn

from repmaf.errors import InputError
from repmaf.models import timm_models
from repmaf.models.attributes import set_attributes
from repmaf.models.external_spec import ExternalModelSpec
from repmaf.models.seeding import use_seed
from repmaf.utils.user_code import import_factory, translate_user_errors


def build_module(
    model: str, spec: ExternalModelSpec, pretrained: bool = False, seed: int = 0
) -> nn.Module:
    """Build the module of `spec`, seeded so that a later command builds the same weights.

    `model` is the value of --model, with its directory. Unless `spec` is a timm model, `model`
    is imported, so it must never be read from a file.
    """
    with use_seed(seed):
        if spec.is_timm:
            return timm_models.create_model(spec, pretrained)
        with import_factory(model) as factory, translate_user_errors(f"build {model}", factory):
            module = factory if isinstance(factory, nn.Module) else factory(**spec.arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"{model} must return an nn.Module, not a {type(module).__name__}.")
    set_attributes(module, spec.attributes)
    return module
