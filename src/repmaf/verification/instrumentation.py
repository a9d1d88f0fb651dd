"""Instrumented forward passes that record module outputs and BN inputs, or simulate rounding."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from repmaf.backends.pytorch.session import TorchSession
from repmaf.manifest.tensors import Tensors
from repmaf.models.adapter import ModelAdapter
from repmaf.verification.sketching import ModuleCall, Trace, summarize_call

_CONVOLUTION_FUNCTIONS = functional.conv1d, functional.conv2d, functional.conv_transpose2d
_MEAN_FUNCTIONS = functional.adaptive_avg_pool2d, torch.mean, Tensor.mean
# Sequential summation is the worst case of any runtime, so it needs a smaller tolerance factor.
_SEQUENTIAL_ERROR_WEIGHT = 1 / 8
_FP16_FRACTION_BITS = 10
_ROOT_NAME = "the top-level forward()"


def trace_modules(session: TorchSession, sample: Tensors) -> Trace:
    """Return `session.run_trace(sample)`, and each call of a module that returned a new tensor."""
    return _trace_with_tracker(session.model, _DataflowTracker(session.convert_inputs(sample)))


def trace_with_fp16_rounding(session: TorchSession, sample: Tensors, dither: float) -> Trace:
    """Return `trace_modules(session, sample)` at FP16's precision, with no overflow or underflow.

    Each `dither` in [1, 2) scales the rounding grid, which produces independent errors.
    """
    inputs = [_round_to_fp16(x, dither) for x in session.convert_inputs(sample)]
    return _trace_with_tracker(session.model, _Fp16Rounding(inputs, dither))


@torch.no_grad()
def _trace_with_tracker(model: ModelAdapter, tracker: "_DataflowTracker") -> Trace:
    with ExitStack() as stack:
        for name, module in model.get_root_module().named_modules():
            with suppress(RuntimeError):  # A TorchScript module doesn't support hooks.
                hook = partial(tracker.record_call, name or _ROOT_NAME)
                stack.enter_context(module.register_forward_hook(hook))
        with tracker:
            outputs = model.trace_outputs(*tracker.inputs)
    return [output.cpu().numpy() for output in outputs], tracker.calls


def trace_with_sequential_pools(session: TorchSession, sample: Tensors) -> list[NDArray[Any]]:
    """Return `session.run_trace(sample)`, with the error of sequential sums in global pools."""
    with _SequentialPooling():
        return session.run_trace(sample)


def measure_batch_norm_deviation(session: TorchSession, sample: Tensors) -> float:
    """Return the largest RMS z-score of a BN's input: about 1 on a training image, 0 with no BN."""
    deviations = [0.0]

    def record_deviation(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        channels = inputs[0].transpose(0, 1).flatten(1)
        squares = (channels - norm.running_mean[:, None]).square().mean(1)
        deviations.append(math.sqrt((squares / (norm.running_var + norm.eps)).mean()))

    norms = [x for x in session.model.modules() if isinstance(x, _BatchNorm)]
    with ExitStack() as stack:
        for norm in norms:
            if norm.running_mean is not None:
                stack.enter_context(norm.register_forward_pre_hook(record_deviation))
        if norms:
            session.run(sample)
    return max(deviations)


class _SequentialPooling(TorchFunctionMode):
    """A mode that adds the error of sequential summation to global average pools.

    PyTorch sums pairwise. With a sequential sum, the error on a nearly constant feature map grows
    with its pixel count.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if (
            func not in _MEAN_FUNCTIONS
            or not args
            or args[0].ndim != 4
            or args[0].dtype != torch.float32
        ):
            return result
        planes = args[0].flatten(2)
        if result.shape[:2] != planes.shape[:2] or result.shape[2:].numel() != 1:
            return result
        sums = np.add.accumulate(planes.numpy(), axis=2)[..., -1]
        means = torch.from_numpy(sums / np.float32(planes.shape[2])).view_as(result)
        return result.lerp(means, _SEQUENTIAL_ERROR_WEIGHT)


class _DataflowTracker(TorchFunctionMode):
    """A mode that tracks each tensor that depends on `inputs`, and its producer module calls."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs
        self.calls: list[ModuleCall] = []
        self._producers: Any = WeakIdKeyDictionary()
        self._recorded_versions: Any = WeakIdKeyDictionary()
        for tensor in inputs:
            self._producers[tensor] = frozenset()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = _find_tensors((args, kwargs))
        producers = [self._producers[x] for x in operands if x in self._producers]
        if not producers:
            return func(*args, **kwargs or {})
        result = self.call_function(func, args, kwargs or {})
        for tensor in _find_tensors(args[0] if func is Tensor.__setitem__ else result):
            self._producers[tensor] = frozenset().union(*producers)
        return result

    def call_function(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `func`, one of whose operands depends on the inputs."""
        return func(*args, **kwargs)

    def record_call(self, name: str, module: nn.Module, inputs: Any, outputs: Any) -> None:
        """Append a `ModuleCall` for each new tensor in `outputs`. This is a forward hook."""
        for tensor in _find_tensors(pytree.tree_leaves(outputs)):
            if tensor not in self._producers or not tensor.is_floating_point():
                continue
            # A container returns the output of its last child, unchanged.
            if self._recorded_versions.get(tensor) != tensor._version:
                parents = tuple(sorted(self._producers[tensor]))
                self._producers[tensor] = frozenset([len(self.calls)])
                self._recorded_versions[tensor] = tensor._version
                self.calls.append(summarize_call(name, tensor.cpu().numpy(), parents))


class _Fp16Rounding(_DataflowTracker):
    """A tracker that also rounds weights and activations to FP16's precision."""

    def __init__(self, inputs: list[Tensor], dither: float) -> None:
        super().__init__(inputs)
        self._dither = dither

    def call_function(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if func in (*_CONVOLUTION_FUNCTIONS, functional.linear) and len(args) > 1:
            args = args[0], _round_to_fp16(args[1], self._dither), *args[2:]
        result = func(*args, **kwargs)
        for tensor in _find_tensors(result):
            # A view of an operand is rounded already, and may not be writable.
            if tensor.dtype == torch.float32 and not _shares_storage(tensor, args):
                tensor.copy_(_round_to_fp16(tensor, self._dither))
        return result


def _shares_storage(tensor: Tensor, operands: Any) -> bool:
    bases = (x if x._base is None else x._base for x in _find_tensors(operands))
    return any(tensor._base is base for base in bases)


def _round_to_fp16(tensor: Tensor, dither: float) -> Tensor:
    if tensor.dtype != torch.float32:
        return tensor
    ulp = 1 << (23 - _FP16_FRACTION_BITS)
    bits = (tensor * dither).view(torch.int32).add_(ulp // 2).bitwise_and_(-ulp)
    return bits.view(torch.float32).div_(dither)


def _find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in nested sequences and dicts. pytree is too slow for every operator."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _find_tensors(item)]
    return []
