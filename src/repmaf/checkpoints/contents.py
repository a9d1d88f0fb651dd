"""Indexing the tensors and the pickled modules in a trainer's file."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from torch import Tensor

from repmaf.checkpoints.inert_pickle import Stub
from repmaf.errors import InputError
from repmaf.models.attributes import validate_tensor_sizes

_MAX_CONTAINER_DEPTH = 8
_MAX_KEY_LENGTH = 512
_MAX_MODULE_ENTRIES = 2**18  # A shared module counts once for each of its paths.


@dataclass
class CheckpointContents:
    """The tensors and the pickled modules of a file."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # Keyed by dotted path.
    # Keyed by the prefix of their tensors' paths.
    modules: dict[str, Stub] = field(default_factory=dict)


def index_contents(root: object) -> CheckpointContents:
    """Index `root`. A pickled module contributes the keys that its `state_dict()` would have."""
    contents = CheckpointContents()
    visited = set[int]()
    module_entry_count = 0
    # Breadth first, so that an object is named by its shortest path.
    queue = deque([("", root, 0)])
    while queue:
        prefix, value, depth = queue.popleft()
        if isinstance(value, Tensor):
            contents.tensors[prefix.removesuffix(".")] = value
        elif depth <= _MAX_CONTAINER_DEPTH and id(value) not in visited:
            visited.add(id(value))
            if is_module(value):
                module_entry_count = _index_module(value, prefix, contents, module_entry_count)
            elif isinstance(value, Stub):
                parts = value.arguments, value.elements, value.attributes, value.items
                queue.extendleft((prefix, part, depth) for part in parts)
            else:
                queue += (
                    (path, x, depth + 1)
                    for path, x in _iterate_child_prefixes(prefix, _list_children(value))
                )
    validate_tensor_sizes(contents.tensors.values())
    return contents


def is_module(value: object) -> TypeGuard[Stub]:
    return isinstance(value, Stub) and isinstance(value.attributes.get("_modules"), dict)


def get_module_members(module: Stub, kind: str) -> dict[Any, Any]:
    """Return the attribute `kind` of `module`: `_parameters`, `_buffers` or `_modules`."""
    members = module.attributes.get(kind)
    return members if isinstance(members, dict) else {}


def _index_module(root: Stub, prefix: str, contents: CheckpointContents, entry_count: int) -> int:
    """Add `root` and its submodules to `contents`, and return the new `entry_count`."""
    queue = deque([(prefix, root)])
    while queue:
        prefix, module = queue.popleft()
        contents.modules[prefix] = module
        parameters, buffers, children = (
            get_module_members(module, kind) for kind in ("_parameters", "_buffers", "_modules")
        )
        entry_count += 1 + len(parameters) + len(buffers) + len(children)
        if entry_count > _MAX_MODULE_ENTRIES or len(prefix) > _MAX_KEY_LENGTH:
            raise InputError("its pickled module contains itself, or is nested too deeply.")
        excluded = module.attributes.get("_non_persistent_buffers_set")
        if isinstance(excluded, set):
            buffers = {name: value for name, value in buffers.items() if name not in excluded}
        for path, value in _iterate_child_prefixes(prefix, parameters | buffers):
            if isinstance(value, Tensor):
                contents.tensors[path.removesuffix(".")] = value
        queue += (
            (path, child)
            for path, child in _iterate_child_prefixes(prefix, children)
            if is_module(child)
        )
    return entry_count


def _list_children(value: object) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}


def _iterate_child_prefixes(prefix: str, children: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each of `children` with its key prefix, omitting `torch.compile`'s `_orig_mod`."""
    for key, value in children.items():
        is_index = isinstance(key, int) and key.bit_length() <= 64
        is_name = isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH
        name = key if is_index or is_name else type(key).__name__
        yield prefix + f"{name}.".replace("_orig_mod.", ""), value
