"""Fusion of an ONNX graph: the graph pass runs on its FX form, and its results are written back."""

from collections.abc import Mapping
from itertools import count

import numpy as np
import onnx_ir as ir
from torch import fx

from repmaf.fusion.algebra import Kernel
from repmaf.fusion.graph_pass import fuse_linear_operations
from repmaf.fusion.onnx_mirror import PADDING_MODES, mirror_graph
from repmaf.fusion.operations import AffineOp, SumOp, get_sample_shape
from repmaf.fusion.report import FusionLog
from repmaf.graph.builder import GraphBuilder, replace_value, run_cleanup_passes

_ONNX_PADDING_MODES = {mode: onnx_mode for onnx_mode, mode in PADDING_MODES.items()}


def fuse_onnx_graph(model: ir.Model, shapes: Mapping[ir.Value, tuple[int, ...]]) -> FusionLog:
    """Fuse the linear subgraphs of `model` in place.

    Args:
        model: An FP32 model of the pinned opset, whose constants are initializers.
        shapes: The shape of each activation for one input batch.

    Returns:
        The log, in which a module's name is that of its ONNX node.
    """
    module, values = mirror_graph(model.graph, shapes)
    log = fuse_linear_operations(module, _OnnxWriter(model.graph, values))
    run_cleanup_passes(model)
    return log


class _OnnxWriter:
    """An `OperationWriter` that replaces the ONNX value of each fused node."""

    def __init__(self, graph: ir.Graph, values: dict[fx.Node, ir.Value]) -> None:
        self._graph = graph
        self._builder = GraphBuilder(graph, "fused/")
        self._values = values

    def write_affine_op(self, node: fx.Node, operation: AffineOp) -> str:
        names = (f"{operation.module_names[0]}.fused{index or ''}" for index in count())
        name = next(x for x in names if f"{x}.weight" not in self._graph.initializers)
        source = self._values[operation.source]
        rank = len(get_sample_shape(node))
        self._bind_value(node, self._add_layer(name, source, operation.kernel, rank))
        return name

    def write_sum_op(self, node: fx.Node, operation: SumOp) -> None:
        add_op = self._builder.add_op
        total, *others = (
            self._values[term]
            if factor == 1
            else add_op("Mul", self._values[term], np.array(factor, np.float32))
            for factor, term in operation.terms
        )
        for term in others:
            total = add_op("Add", total, term)
        self._bind_value(node, total)

    def _add_layer(self, name: str, source: ir.Value, kernel: Kernel, sample_rank: int) -> ir.Value:
        add_op = self._builder.add_op
        weight, bias = kernel.weight.numpy(), kernel.bias.numpy()
        if kernel.is_scale:
            weight, bias = (x.reshape(-1, *[1] * (sample_rank - 1)) for x in (weight, bias))
        elif sample_rank == 1:
            weight = weight[..., 0, 0]
        weight_value = self._builder.add_weight(f"{name}.weight", weight)
        bias_value = self._builder.add_weight(f"{name}.bias", bias)
        if kernel.is_scale:
            return add_op("Add", add_op("Mul", source, weight_value), bias_value)
        if sample_rank == 1:
            return add_op("Gemm", source, weight_value, bias_value, transB=1)
        pads = [*kernel.pad_begin, *kernel.pad_end]
        if kernel.is_padded and kernel.padding_mode != "zeros":
            widths = [0, 0, *kernel.pad_begin, 0, 0, *kernel.pad_end]
            source = add_op("Pad", source, widths, mode=_ONNX_PADDING_MODES[kernel.padding_mode])
            pads = [0] * 4
        return add_op(
            "Conv",
            source,
            weight_value,
            bias_value,
            kernel_shape=list(kernel.size),
            strides=list(kernel.stride),
            pads=pads,
            dilations=list(kernel.dilation),
            group=kernel.groups,
        )

    def _bind_value(self, node: fx.Node, value: ir.Value) -> None:
        if node in self._values:  # Otherwise, the pass inserted `node`.
            replace_value(self._values[node], value)
        self._values[node] = value
