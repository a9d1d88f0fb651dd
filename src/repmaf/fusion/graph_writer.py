"""Conversion of fused operations to ordinary layers and operators in a graph."""

from dataclasses import replace
from itertools import count

import torch
from torch import Tensor, fx, nn

from repmaf.fusion.algebra import Kernel
from repmaf.fusion.operations import AffineOp, SumOp, get_sample_shape

aten = torch.ops.aten
_LAYER_SUFFIX = "fused"


class _ChannelScale(nn.Module):
    """A per-channel scale and shift of samples of rank `sample_rank`."""

    def __init__(self, kernel: Kernel, sample_rank: int) -> None:
        super().__init__()
        shape = (-1, *[1] * (sample_rank - 1))
        self.weight = nn.Parameter(kernel.weight.view(shape))
        self.bias = nn.Parameter(kernel.bias.view(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight + self.bias


class GraphWriter:
    """The writer of fused operations into `traced`, which gives each new layer a unique name."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self._traced = traced
        self._graph = traced.graph
        self._used_names = {name for name, _ in traced.named_modules()}

    def write_affine_op(self, node: fx.Node, operation: AffineOp) -> str:
        """Make `node` call a new layer that computes `operation`, and return the layer's name."""
        kernel = operation.kernel
        (source,) = node.args
        if kernel.pad_begin != kernel.pad_end:
            pads = [kernel.pad_begin[1], kernel.pad_end[1], kernel.pad_begin[0], kernel.pad_end[0]]
            mode = kernel.padding_mode.replace("zeros", "constant")
            with self._graph.inserting_before(node):
                source = self._graph.call_function(aten.pad.default, (source, pads, mode))
            kernel = replace(kernel, pad_begin=(0, 0), pad_end=(0, 0), padding_mode="zeros")
        name = self._reserve_name(operation.module_names[0])
        layer = _build_layer(kernel, len(get_sample_shape(node))).to(node.meta["val"].dtype)
        self._traced.add_submodule(name, layer)
        node.op = "call_module"
        node.target = name
        node.args = (source,)
        return name

    def write_sum_op(self, node: fx.Node, operation: SumOp) -> None:
        """Make `node` the last of the binary additions that compute `operation`."""
        with self._graph.inserting_before(node):
            total, *middle_terms, last_term = (
                term if factor == 1 else self._graph.call_function(aten.mul.Tensor, (term, factor))
                for factor, term in operation.terms
            )
            for term in middle_terms:
                total = self._graph.call_function(aten.add.Tensor, (total, term))
        node.target = aten.add.Tensor
        node.args = (total, last_term)

    def _reserve_name(self, module_name: str) -> str:
        candidates = (f"{module_name}.{_LAYER_SUFFIX}{index or ''}" for index in count())
        name = next(name for name in candidates if name not in self._used_names)
        self._used_names.add(name)
        return name


def _build_layer(kernel: Kernel, sample_rank: int) -> nn.Module:
    if kernel.is_scale:
        return _ChannelScale(kernel, sample_rank)
    if sample_rank == 3:
        return kernel.to_conv_module()
    linear = nn.Linear(kernel.in_channels, kernel.out_channels, device="meta")
    linear.weight = nn.Parameter(kernel.weight.flatten(1))
    linear.bias = nn.Parameter(kernel.bias)
    return linear
