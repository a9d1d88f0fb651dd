"""A Gemm rewrite to one row per sample, since LiteRT's GPU delegate needs a constant batch axis.

A MAF block reshapes its two pooled vectors to `[2 * batch, C]`, to apply one layer to both.
"""

import math

import numpy as np
import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.builder import GraphBuilder

_MAX_ROW_COUNT = 4  # The merged weight's size is quadratic in the row count.


def merge_gemm_rows(graph: ir.Graph) -> None:
    """Rewrite each Reshape-Gemm-Reshape in `graph` to use a block-diagonal weight, in place."""
    builder = GraphBuilder(graph, "merged_rows/")
    for node in list(graph):
        weight, bias = (matching.get_constant_input(node, index) for index in (1, 2))
        if node.op_type != "Gemm" or weight is None or node.attributes.get_int("transA"):
            continue
        source = node.inputs[0]
        results = _find_results_before_reshape(node.outputs[0])
        row_count = _count_rows_per_sample(source)
        if not (source and results and 1 < row_count <= _MAX_ROW_COUNT):
            continue
        if bias is not None and bias.shape != (_get_width(results[0]),):
            continue
        block_diagonal = np.kron(np.eye(row_count, dtype=weight.dtype), weight)
        node.replace_input_with(1, builder.add_constant(block_diagonal))
        if bias is not None:
            node.replace_input_with(2, builder.add_constant(np.tile(bias, row_count)))
        for value in (source, *results):
            value.shape = ir.Shape(["batch", row_count * _get_width(value)])
        reshape = source.producer()
        assert reshape is not None
        reshape.replace_input_with(1, builder.add_constant([-1, _get_width(source)]))


def _count_rows_per_sample(value: ir.Value | None) -> int:
    """Return the rows per sample of `value` if it is a Reshape's output with one use, or 0."""
    reshape = value.producer() if value and _has_one_use(value) else None
    source = reshape.inputs[0] if reshape and reshape.op_type == "Reshape" else None
    if not (value and source and source.shape and _get_width(value)):
        return 0
    sizes = [size if isinstance(size, int) else 0 for size in list(source.shape)[1:]]
    row_count, remainder = divmod(math.prod(sizes), _get_width(value))
    return 0 if remainder else row_count


def _find_results_before_reshape(value: ir.Value) -> list[ir.Value]:
    """Return `value` and its activation if only a Reshape to a constant shape then reads them."""
    if not (_has_one_use(value) and _get_width(value)):
        return []
    (consumer,) = value.consumers()
    if consumer.op_type == "Relu":
        later_results = _find_results_before_reshape(consumer.outputs[0])
        return [value, *later_results] if later_results else []
    shape = matching.get_constant_input(consumer, 1)
    return [value] if consumer.op_type == "Reshape" and shape is not None and shape.all() else []


def _has_one_use(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _get_width(value: ir.Value) -> int:
    width = value.shape[-1] if value.shape else None
    return width if isinstance(width, int) else 0
