"""Deep copies of modules that contain non-leaf tensors."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ModuleType = TypeVar("ModuleType", bound=nn.Module)


class _DetachNonLeafTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def copy_module(module: ModuleType) -> ModuleType:
    """Return a deep copy of `module`, with its non-leaf tensors detached.

    `copy.deepcopy` rejects non-leaf tensors. They are stored by the hooks of `weight_norm`,
    `spectral_norm` and `prune`, and by any module that caches an activation.
    """
    with _DetachNonLeafTensors():
        return copy.deepcopy(module)
