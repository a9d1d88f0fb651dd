"""Comparing a built model with a pickled module's layer types and attributes.

A state dict has neither, but a model with the same weights and a different BN `eps`, stride or
activation computes different outputs. So the pickled module's plain attributes are copied to the
built model, as `torch.load` would restore them, and any difference in code is an error.
"""

import re
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from repmaf.checkpoints.contents import get_module_members
from repmaf.checkpoints.inert_pickle import Global, Stub
from repmaf.errors import InputError
from repmaf.models.attributes import is_settable
from repmaf.utils.text import format_truncated_list

_EQUIVALENT_LAYERS = (
    re.compile(r"(Sync|Frozen)?BatchNorm(\dd)?"),
    re.compile(r"Identity|Dropout(\dd)?|DropPath"),  # In eval mode.
)


def find_changed_attributes(
    model: nn.Module, saved_modules: Mapping[str, Stub], prefix: str
) -> dict[str, Any]:
    """Return the plain attributes of `saved_modules` under `prefix` that differ from `model`'s.

    The result is keyed by dotted path.

    Raises:
        InputError: If a layer's type, a function or an enum member differs.
    """
    changes = {}
    conflicts: list[str] = []
    for path, module in model.named_modules():
        module_prefix = f"{path}." if path else ""
        if (saved := saved_modules.get(prefix + module_prefix)) is None:
            continue
        conflicts += _find_conflicts(module, saved, module_prefix)
        values = saved.attributes | get_module_members(saved, "_buffers")
        for name, value in values.items():
            if is_settable(module, name, value) and not _are_values_equal(
                value, getattr(module, name)
            ):
                changes[module_prefix + name] = value
    if conflicts:
        raise InputError(
            f"its pickled module differs from the model: {format_truncated_list(conflicts, 2)}. "
            "Make the factory build the same model or, to keep the factory's layers, save only "
            "the state dict."
        )
    return changes


def _are_values_equal(saved: Any, built: Any) -> bool:
    """Return whether `saved` equals `built`. Tensors are compared in the dtype of `saved`."""
    if isinstance(saved, Tensor) and isinstance(built, Tensor):
        return torch.equal(saved, built.to("cpu", saved.dtype))
    if isinstance(saved, dict) and isinstance(built, dict):
        return _are_values_equal(list(saved.items()), list(built.items()))
    if isinstance(saved, list | tuple) and isinstance(built, list | tuple):
        return len(saved) == len(built) and all(map(_are_values_equal, saved, built))
    return not isinstance(saved, Tensor) and not isinstance(built, Tensor) and saved == built


def _find_conflicts(module: nn.Module, saved: Stub, prefix: str) -> Iterator[str]:
    def describe_conflict(name: str, saved_value: object, built_value: object) -> str:
        return f"{prefix}{name} is {saved_value} in the file and {built_value} in the model"

    saved_children = get_module_members(saved, "_modules")
    for name in dict.fromkeys([*module._modules, *saved_children]):
        child, saved_child = module._modules.get(name), saved_children.get(name)
        built_type = "absent" if child is None else type(child).__name__
        saved_type = saved_child.name if isinstance(saved_child, Stub) else "absent"
        if not _are_equivalent_layers(child, saved_child):
            yield describe_conflict(name, saved_type.rpartition(".")[2], built_type)
    for name, value in saved.attributes.items():
        match value, vars(module).get(name):
            case Global(qualified_name), built if callable(built):
                saved_value, built_value = (
                    qualified_name.rpartition(".")[2],
                    _get_function_name(built),
                )
            case Stub("builtins.getattr", (_, str(function_name))), built if callable(built):
                saved_value, built_value = function_name, _get_function_name(built)
            case Stub(arguments=(str() | int() as member,)), Enum() as built:
                saved_value, built_value = str(member), str(built.value)
            case _:
                continue
        if saved_value != built_value:
            yield describe_conflict(name, saved_value, built_value)


def _are_equivalent_layers(built: nn.Module | None, saved: object) -> bool:
    """Return whether the layers `built` and `saved` have equivalent class names.

    Containers always match, since a container's class may have been renamed.
    """
    saved = saved if isinstance(saved, Stub) else None
    has_children = [
        built is not None and bool(built._modules),
        saved is not None and bool(get_module_members(saved, "_modules")),
    ]
    if built is not None and saved is not None and any(has_children):
        return True
    names = [
        "Identity" if built is None else type(built).__name__,
        "Identity" if saved is None else saved.name.rpartition(".")[2],
    ]
    return names[0] == names[1] or any(all(map(x.fullmatch, names)) for x in _EQUIVALENT_LAYERS)


def _get_function_name(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
