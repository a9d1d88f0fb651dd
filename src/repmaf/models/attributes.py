"""Setting a module's plain attributes to values from an untrusted file."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repmaf.errors import InputError

_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))
_OPTION_NAME = re.compile(r"[\w-]{0,64}")  # Never matches a path or an expression.
_MAX_ATTRIBUTE_SIZE = 4096  # The element count, summed over all nesting levels.
_MAX_ATTRIBUTE_DEPTH = 6
_MAX_BROADCAST_VALUES = 2**24  # Tensor elements in excess of the tensors' storage.
_MISSING = object()


def set_attributes(model: nn.Module, attributes: Mapping[str, Any]) -> None:
    """Set `attributes` on `model` by dotted path, or raise InputError if one is not plain data."""
    modules = dict(model.named_modules())
    for path, value in attributes.items():
        parent, _, name = path.rpartition(".")
        if parent not in modules or not is_settable(modules[parent], name, value):
            raise InputError(
                f"The model has no attribute {path} that accepts the checkpoint's value."
            )
        setattr(modules[parent], name, _copy_as_float32(value))


def is_settable(module: nn.Module, name: object, value: object) -> bool:
    """Return whether `value` and the attribute `name` are plain data outside the state dict."""
    if not isinstance(name, str) or name in _BASE_ATTRIBUTES or name.startswith("__"):
        return False
    if name in module._non_persistent_buffers_set:
        return isinstance(value, Tensor) and _is_plain_data(value)
    current = vars(module).get(name, getattr(type(module), name, _MISSING))
    return _is_plain_data(current) and _is_plain_data(value)


def validate_tensor_sizes(tensors: Iterable[Tensor]) -> None:
    """Raise InputError if `tensors` are broadcast views that would exhaust memory when copied."""
    excess_counts = (x.numel() - x.untyped_storage().nbytes() // x.element_size() for x in tensors)
    if sum(max(0, count) for count in excess_counts) > _MAX_BROADCAST_VALUES:
        raise InputError(
            f"its tensor shapes declare over {_MAX_BROADCAST_VALUES:,} more values "
            "than the file stores."
        )


def _is_plain_data(value: object) -> bool:
    """Return whether `value` has only numbers, option names and tensors, within the size limits.

    They may be nested in lists, tuples and dicts.
    """
    stack = [(value, 0)]
    for _ in range(_MAX_ATTRIBUTE_SIZE):
        if not stack:
            return True
        value, depth = stack.pop()
        if isinstance(value, list | tuple | dict):
            if depth == _MAX_ATTRIBUTE_DEPTH or len(value) > _MAX_ATTRIBUTE_SIZE:
                return False
            elements = [*value, *value.values()] if isinstance(value, dict) else value
            stack += ((element, depth + 1) for element in elements)
        elif isinstance(value, Tensor):
            validate_tensor_sizes([value])
        elif isinstance(value, str):
            if not _OPTION_NAME.fullmatch(value):
                return False
        elif not isinstance(value, int | float | None):
            return False
    return False


def _copy_as_float32(value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(
        Tensor,
        lambda x: x.to(torch.float32 if x.is_floating_point() else x.dtype, copy=True),
        value,
    )
