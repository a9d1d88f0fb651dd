"""The three fusion methods, each of which returns a new module and a report."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from repmaf.errors import InputError
from repmaf.fusion import capture, module_pass
from repmaf.fusion.graph_pass import fuse_graph
from repmaf.fusion.operations import CONVOLUTIONS
from repmaf.fusion.report import FusionLog, FusionReport


class SelfFusingModule(nn.Module, ABC):
    """A module that builds its own deploy form, instead of using the module and graph passes."""

    @abstractmethod
    def build_deploy_form(self) -> nn.Module:
        """Return a new module in eval mode whose outputs equal this module's in eval mode."""

    def fuse(self) -> tuple[nn.Module, FusionReport]:
        """Return the deploy form and its report."""
        fused = self.build_deploy_form()
        return fused, _build_report(self, _count_convolutions(self), fused, FusionLog())


def fuse_with_rules(model: nn.Module, *rules: module_pass.Rule) -> tuple[nn.Module, FusionReport]:
    """Apply `rules` to each submodule of a copy of `model`, which keeps its device and dtype."""
    fused, log = module_pass.rewrite_modules(model, *rules)
    parameter = next(model.parameters(), None)
    if parameter is not None:
        fused.to(parameter.device, parameter.dtype)
    return fused.eval(), _build_report(model, _count_convolutions(model), fused, log)


def fuse_with_example(
    model: nn.Module, example: object, is_size_dynamic: bool = False
) -> tuple[nn.Module, FusionReport]:
    """Capture the graph of `model` on the `example` inputs, and fuse its linear operators."""
    graph_module = capture.capture_graph(model, to_input_tuple(example), is_size_dynamic)
    convolution_count = _count_convolutions(graph_module)
    log = fuse_graph(graph_module)
    fused = capture.finalize_graph(graph_module, next(model.parameters(), torch.empty(0)).device)
    return fused, _build_report(model, convolution_count, fused, log)


def to_input_tuple(example: object) -> tuple[Tensor, ...]:
    """Return `example` as a tuple of tensors, or raise InputError if it is not one batch."""
    parts: Sequence[Any] = example if isinstance(example, list | tuple) else [example]
    inputs = tuple(torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in parts)
    if not inputs or not all(isinstance(x, Tensor) and x.ndim and x.numel() for x in inputs):
        raise InputError("The example must be a tensor, or a tuple of them, with the batch first.")
    batch_sizes = [len(x) for x in inputs]
    if len(set(batch_sizes)) > 1:
        raise InputError(
            f"The example's tensors differ in their first dimension: {batch_sizes}. "
            "Use the same batch size for all of them."
        )
    return inputs


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _count_convolutions(model: nn.Module) -> int:
    nodes = list(model.graph.nodes if isinstance(model, fx.GraphModule) else ())
    layer_count = sum(isinstance(module, nn.Conv2d) for module in model.modules())
    return layer_count + sum(node.target in CONVOLUTIONS for node in nodes)


def _build_report(
    model: nn.Module, convolutions_before: int, fused: nn.Module, log: FusionLog
) -> FusionReport:
    return FusionReport(
        parameters_before=count_parameters(model),
        parameters_after=count_parameters(fused),
        convolutions_before=convolutions_before,
        convolutions_after=_count_convolutions(fused),
        fused=log.fused,
        unfused=log.unfused,
    )
