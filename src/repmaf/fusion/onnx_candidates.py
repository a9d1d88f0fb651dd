"""A conservative test for fusable nodes in an ONNX graph, which doesn't import torch."""

import onnx_ir as ir

from repmaf.graph.dataflow import analyze_dataflow

_LAYER_OPERATORS = ("AveragePool", "BatchNormalization", "Conv", "Gemm", "Pad")
_ELEMENTWISE_OPERATORS = ("Add", "Div", "Mul", "Neg", "Sub")
_WEIGHTED_OPERATORS = ("BatchNormalization", "Conv", "Gemm")


def has_fusion_candidates(graph: ir.Graph) -> bool:
    """Return whether `graph` has parallel linear branches, or consecutive linear layers."""
    activations = analyze_dataflow(graph).activations
    # For the output of each linear node, the values from which linear nodes alone compute it.
    ancestors: dict[ir.Value, set[ir.Value]] = {}
    for node in graph:
        operands = [x for x in node.inputs if x is not None and x in activations]
        if not _is_linear(node, len(operands)):
            continue
        branches = [{x, *ancestors.get(x, ())} for x in operands]
        merged = set().union(*branches)
        producers = [x.producer() for x in operands if x in ancestors and len(x.uses()) == 1]
        if len(operands) > 1:
            has_common_source = len(merged) < sum(map(len, branches))
            if has_common_source or any(map(_is_parallel_convolution, producers)):
                return True
        elif any(_is_fusable_pair(x, node) for x in producers if x is not None):
            return True
        ancestors[node.outputs[0]] = merged
    return False


def _is_linear(node: ir.Node, operand_count: int) -> bool:
    shape = node.outputs[0].shape
    if shape is None or len(shape) not in (2, 4):
        return False
    if operand_count > 1:
        return node.op_type in ("Add", "Concat", "Sub")
    return operand_count == 1 and node.op_type in _LAYER_OPERATORS + _ELEMENTWISE_OPERATORS


def _is_fusable_pair(producer: ir.Node, consumer: ir.Node) -> bool:
    """Return whether two consecutive linear nodes may be one layer, other than after a sum."""
    has_weights = producer.op_type in _WEIGHTED_OPERATORS or consumer.op_type in _WEIGHTED_OPERATORS
    operand_count = sum(x is not None and not x.is_initializer() for x in producer.inputs)
    return has_weights and operand_count == 1


def _is_parallel_convolution(node: ir.Node | None) -> bool:
    """Return whether `node` is a convolution larger than 1x1 whose input has other consumers."""
    if node is None or node.op_type != "Conv":
        return False
    source, weight = node.inputs[:2]
    assert source is not None
    assert weight is not None
    return len(source.uses()) > 1 and list(weight.shape or ())[2:] != [1, 1]
