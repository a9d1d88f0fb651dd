"""timm's models, with the preprocessing and labels of their pretrained configurations."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeVar

from torch import Tensor, nn

from repmaf.data.labels import make_index_labels
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import InputError
from repmaf.models.attributes import set_attributes
from repmaf.models.external_spec import PRETRAINED_ARGUMENT, TIMM_PREFIX, ExternalModelSpec
from repmaf.types import Size
from repmaf.utils.module_copy import copy_module
from repmaf.utils.suppression import suppress_library_output
from repmaf.utils.text import suggest_close_match
from repmaf.utils.user_code import translate_user_errors

Spec = TypeVar("Spec", bound=ExternalModelSpec)

_RESIZE_BY_CROP_MODE = {"center": "crop", "squash": "stretch", "border": "pad"}
# These arguments name files or URLs, which a checkpoint's stored arguments must never access.
_FORBIDDEN_ARGUMENT_PREFIXES = PRETRAINED_ARGUMENT, "checkpoint_path", "cache_dir"
_MAX_ARGUMENT_VALUE = 10**6


def create_model(spec: ExternalModelSpec, pretrained: bool = False) -> nn.Module:
    """Build the timm model of `spec`, and download its weights if `pretrained` is set."""
    _get_config(spec)  # Validates the name.
    _validate_arguments(spec.arguments)
    name = spec.name.removeprefix(TIMM_PREFIX)
    action = "fetch the weights of" if pretrained else "build"
    try:
        with (
            translate_user_errors(f"{action} {spec.name}", include_location=False),
            suppress_library_output("huggingface_hub"),
            suppress_library_output("timm"),
        ):
            module: nn.Module = _import_timm().create_model(
                name, pretrained=pretrained, **spec.arguments
            )
    except InputError as error:
        if not pretrained:
            raise
        create_model(spec)  # Raises if the cause is an invalid argument, which is more likely.
        raise InputError(
            f"{error} Pass a checkpoint, or --model-arg {PRETRAINED_ARGUMENT}=False for untrained "
            "weights."
        ) from None
    set_attributes(module, spec.attributes)
    return module


def apply_input_size(spec: Spec, size: Size | None) -> Spec:
    """Return `spec` with `img_size` set to `size`, if the model is built for one input size."""
    config = _get_config(spec)
    if not size or not config["fixed_input_size"] or size == tuple(config["input_size"][1:]):
        return spec
    return spec.copy_with(arguments={"img_size": size, **spec.arguments})


def apply_stored_class_count(spec: Spec, tensors: Mapping[str, Tensor]) -> Spec:
    """Return `spec` with `num_classes` defaulting to the row count of the head in `tensors`."""
    suffixes = tuple(f".{key}" for key in get_classifier_keys(spec))
    head_keys = [key for key in tensors if f".{key}".endswith(suffixes)]
    if not head_keys:
        return spec
    # The shortest key is the classifier's, since a block's layer may have the same name.
    class_count = len(tensors[min(head_keys, key=len)])
    return spec.copy_with(arguments={"num_classes": class_count} | spec.arguments)


def get_classifier_keys(spec: ExternalModelSpec) -> list[str]:
    """Return the state-dict keys of the weights with one row per class."""
    names = _get_config(spec)["classifier"] or ()
    layer_names = [names] if isinstance(names, str) else names
    return [f"{layer}.{parameter}" for layer in layer_names for parameter in ("weight", "bias")]


def has_classifier_head(module: nn.Module, spec: ExternalModelSpec, output_width: int) -> bool:
    """Return whether `module` is a timm model whose `output_width` values are class logits."""
    head_width = getattr(module, "num_classes", 0)
    if spec.is_timm:
        return bool(output_width and head_width)
    # The caller may have replaced the head of an instance that they built.
    return type(module).__module__.startswith("timm.") and 0 < output_width == head_width


def get_preprocessing(spec: ExternalModelSpec, size: Size | None) -> Preprocessing:
    """Return timm's evaluation preprocessing for `spec`, at `size` if that is not None."""
    config = _get_config(spec)
    default_size = spec.arguments.get("img_size", config["input_size"][1:])
    if isinstance(default_size, int):
        default_size = default_size, default_size
    fields = {
        "size": size or default_size,
        "resize": _RESIZE_BY_CROP_MODE[config["crop_mode"]],
        "interpolation": f"pillow-{config['interpolation']}",
        "crop_share": config["crop_pct"],
    }
    if len(config["mean"]) == 3:
        fields |= {"mean": config["mean"], "std": config["std"]}
    return Preprocessing.parse(fields, f"preprocessing of {spec.name}")


def get_labels(spec: ExternalModelSpec, class_count: int) -> tuple[str, ...]:
    """Return ImageNet labels, as in "n01440764 tench", or indices if the classes were changed."""
    timm_data = _import_timm().data
    subset = timm_data.infer_imagenet_subset({"num_classes": class_count})
    if class_count != _get_config(spec)["num_classes"] or not subset:
        return make_index_labels(class_count)
    info = timm_data.ImageNetInfo(subset)
    return tuple(
        f"{name} {info.label_name_to_description(name).partition(',')[0]}"
        for name in info.label_names()
    )


def reparameterize_module(module: nn.Module) -> nn.Module:
    """Fuse a copy of `module` with timm's own methods, for a benchmark's stock pipeline."""
    fused: nn.Module = _import_timm().utils.reparameterize_model(copy_module(module))
    return fused


def _import_timm() -> ModuleType:
    import timm  # Imported lazily, since the import takes several seconds.

    return timm


def _get_config(spec: ExternalModelSpec) -> Mapping[str, Any]:
    """Return the pretrained configuration of `spec`, or raise InputError for an unknown name."""
    timm = _import_timm()
    name = spec.name.removeprefix(TIMM_PREFIX)
    if not timm.is_model(name) or ":" in name:
        suggestion = suggest_close_match(name, timm.list_models())
        raise InputError(f"timm has no model {name!r}.{suggestion}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(f"timm has no weights {name!r}. Choose from: {', '.join(tags)}.") from None
    fields: Mapping[str, Any] = (config or timm.models.PretrainedCfg()).to_dict()
    return fields


def _validate_arguments(arguments: Mapping[str, Any]) -> None:
    for key in arguments:
        if key.startswith(_FORBIDDEN_ARGUMENT_PREFIXES):
            raise InputError(f"--model-arg doesn't accept {key}. Pass weights as the checkpoint.")
    for key, value in arguments.items():
        if _find_max_number(value) > _MAX_ARGUMENT_VALUE:
            raise InputError(
                f"The numbers in the model argument {key} must be at most {_MAX_ARGUMENT_VALUE:,}."
            )


def _find_max_number(value: object) -> float:
    if isinstance(value, list | tuple):
        return max(map(_find_max_number, value), default=0)
    return value if isinstance(value, int | float) else 0
