"""A graph that resolves each near-tie in argmax, top-k, NMS or a threshold the other way.

Scores are reflected within buckets of twice the gap. Any two scores within the gap share a bucket
for one of the two signs, so their order is reversed.
"""

import numpy as np
import onnx_ir as ir

from repmaf.graph.builder import GraphBuilder
from repmaf.graph.dataflow import analyze_dataflow

# The scalar inputs: the gap relative to the largest score, and the direction, 1 or -1.
GAP_NAME = "ties/gap"
SIGN_NAME = "ties/sign"
_SCORE_INPUTS = {"ArgMax": 0, "ArgMin": 0, "NonMaxSuppression": 1, "TopK": 0}
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ROUNDINGS = ("Ceil", "Floor", "Round")


def add_tie_reversal(model: ir.Model, rounding_gap: float | None) -> tuple[ir.Model, set[str]]:
    """Return a copy of `model` with reversed near-ties, and the kinds of its decisions.

    Args:
        model: A model whose values have their types.
        rounding_gap: The fixed gap for rounding to integers. If it is None, neither rounding nor
            comparisons are reversed, since continuous functions use them too.
    """
    result = model.clone()
    graph = result.graph
    activations = analyze_dataflow(graph).activations
    gap, sign = (ir.val(name, ir.DataType.FLOAT, []) for name in (GAP_NAME, SIGN_NAME))
    graph.inputs.extend([gap, sign])
    builder = GraphBuilder(graph, "ties/")
    add_op = builder.add_op
    kinds = set()
    for node in list(graph):
        index = _SCORE_INPUTS.get(node.op_type, 0)
        if node.op_type in _COMPARISONS and node.inputs[0] not in activations:
            index = 1
        scores = node.inputs[index] if node.inputs else None
        if scores is None or scores not in activations or scores.dtype != ir.DataType.FLOAT:
            continue
        if node.op_type in _SCORE_INPUTS:
            kinds.add("sort")
            changed = _reflect_scores(builder, scores, gap, sign)
            if node.op_type == "TopK":  # The sorted scores stay unchanged.
                node = _split_indices(graph, node)
        elif rounding_gap and node.op_type in _COMPARISONS:
            kinds.add("comparison")
            changed = add_op("Add", scores, _scale_peak(builder, scores, add_op("Mul", gap, sign)))
        elif rounding_gap and _is_rounding(node):
            kinds.add("rounding")
            shift = _scale_peak(builder, scores, add_op("Mul", sign, np.array(rounding_gap)))
            has_fraction = add_op("Greater", scores, add_op("Floor", scores))
            changed = add_op("Where", has_fraction, add_op("Add", scores, shift), scores)
        else:
            continue
        node.replace_input_with(index, changed)
    graph.sort()
    return result, kinds


def _is_rounding(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return node.op_type in _ROUNDINGS or (
        node.op_type == "Cast" and dtype is not None and dtype.is_integer()
    )


def _scale_peak(builder: GraphBuilder, scores: ir.Value, factor: ir.Value) -> ir.Value:
    peak = builder.add_op("ReduceMax", builder.add_op("Abs", scores), keepdims=0)
    return builder.add_op("Mul", peak, factor)


def _reflect_scores(
    builder: GraphBuilder, scores: ir.Value, gap: ir.Value, sign: ir.Value
) -> ir.Value:
    add_op = builder.add_op
    width = _scale_peak(builder, scores, add_op("Add", gap, gap))
    offset = add_op("Mul", sign, np.array(0.25))
    position = add_op("Add", add_op("Div", scores, width), offset)
    fraction = add_op("Sub", position, add_op("Floor", position))
    change = add_op("Mul", add_op("Sub", add_op("Sub", np.array(1.0), fraction), fraction), width)
    # The change is NaN if the scores are all zero, or one is infinite.
    return add_op("Where", add_op("IsNaN", change), scores, add_op("Add", scores, change))


def _split_indices(graph: ir.Graph, top_k: ir.Node) -> ir.Node:
    """Return a copy of `top_k` that computes its indices instead."""
    copy = ir.Node("", "TopK", top_k.inputs, top_k.attributes.values(), num_outputs=2)
    graph.append(copy)
    old, new = top_k.outputs[1], copy.outputs[1]
    new.type = old.type
    new.name, old.name = old.name, f"{old.name}/original"
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    return copy
