"""Module-by-module fusion of the built-in networks.

This pass needs no example input, and preserves the block structure that pruning and the CUDA
kernels depend on.
"""

from collections.abc import Callable
from functools import reduce

from torch import nn

from repmaf.fusion import algebra
from repmaf.fusion.algebra import Kernel, NotFusableError
from repmaf.fusion.layers import BranchSum, LinearChain, MultiHeadUnit
from repmaf.fusion.report import FusionLog
from repmaf.utils.module_copy import copy_module

Rule = Callable[[nn.Module], nn.Module]


def rewrite_modules(model: nn.Module, *rules: Rule) -> tuple[nn.Module, FusionLog]:
    """Apply each of `rules` in turn to every submodule of a copy of `model`."""
    log = FusionLog()
    fused = copy_module(model)
    for rule in rules:
        fused = _apply_rule(rule, fused, "", log)
    return fused, log


def fold_branches(module: nn.Module) -> nn.Module:
    """Return the equivalent convolution if `module` is a linear container, or else `module`."""
    if isinstance(module, BranchSum | LinearChain | MultiHeadUnit):
        return extract_kernel(module).to_conv_module()
    return module


def extract_kernel(module: nn.Module, channels: int = 0) -> Kernel:
    """Return the kernel that is equivalent to `module` in eval mode, or raise NotFusableError.

    `channels` is the input channel count, which an identity or an average pool requires.
    """
    if type(module) is nn.Conv2d:
        return _convert_conv(module)
    if type(module) is nn.BatchNorm2d:
        statistics = module.running_mean, module.running_var
        return algebra.build_batch_norm_kernel(*statistics, module.weight, module.bias, module.eps)
    if type(module) is nn.Identity and channels:
        return algebra.build_scale_kernel(channels)
    if type(module) is nn.AvgPool2d and channels:
        return _convert_average_pool(module, channels)
    if isinstance(module, LinearChain):
        first_layer, *other_layers = module
        return reduce(_compose_with_module, other_layers, extract_kernel(first_layer, channels))
    if type(module) is BranchSum:
        convs = (layer for layer in module.modules() if isinstance(layer, nn.Conv2d))
        channels = next((conv.in_channels for conv in convs), channels)
        return algebra.add_kernels([extract_kernel(branch, channels) for branch in module.values()])
    if type(module) is MultiHeadUnit:
        kernels = [extract_kernel(unit) for unit in module.units]
        if module.merge is None:
            return algebra.add_kernels(kernels)
        concatenation = algebra.concatenate_kernels(kernels)
        return algebra.compose_kernels(concatenation, _convert_conv(module.merge))
    raise NotFusableError(f"{type(module).__name__} is not a linear branch")


def _apply_rule(rule: Rule, module: nn.Module, name: str, log: FusionLog) -> nn.Module:
    """Apply `rule` to `module`, whose path is `name`, and then to the children of the result."""
    try:
        result = rule(module)
    except NotFusableError as error:
        log.record_unfused_reason(name, str(error))
        result = module
    if isinstance(result, nn.Conv2d) and result is not module:
        layers = module.named_modules(prefix=name)
        log.fused[name] = tuple(path for path, layer in layers if not any(layer.children()))
    for child_name, child in result.named_children():
        path = f"{name}.{child_name}" if name else child_name
        setattr(result, child_name, _apply_rule(rule, child, path, log))
    return result


def _compose_with_module(kernel: Kernel, module: nn.Module) -> Kernel:
    return algebra.compose_kernels(kernel, extract_kernel(module, kernel.out_channels))


def _convert_conv(conv: nn.Conv2d) -> Kernel:
    if isinstance(conv.padding, str):
        raise NotFusableError(f"its padding is {conv.padding!r}, not a number")
    geometry = {key: getattr(conv, key) for key in ("stride", "dilation", "groups", "padding_mode")}
    return algebra.build_conv_kernel(
        conv.weight, conv.bias, pad_begin=conv.padding, pad_end=conv.padding, **geometry
    )


def _convert_average_pool(pool: nn.AvgPool2d, channels: int) -> Kernel:
    size, stride, padding = map(algebra.to_pair, (pool.kernel_size, pool.stride, pool.padding))
    has_constant_divisor = not pool.ceil_mode and (pool.count_include_pad or not any(padding))
    return algebra.build_average_pool_kernel(
        channels, size, stride, padding, pool.divisor_override, has_constant_divisor
    )
