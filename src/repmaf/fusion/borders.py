"""Conversion of a border that is filled by slice assignment to fusable zero padding.

DBB pads the output of a BN with BN(0), and ECBSR pads that of a 1x1 convolution with its bias.
For any pointwise affine f:

    pad(f(x), value=f(0)) = f(pad(x, value=0))
"""

from typing import Any

import torch
from torch import Tensor, fx

from repmaf.fusion import algebra
from repmaf.fusion.operations import AffineOp, GraphAnalysis, get_sample_shape

aten = torch.ops.aten
_PAD_OPERATORS = (aten.pad.default, aten.constant_pad_nd.default)
_SCATTER_OPERATORS = (aten.slice_scatter.default, aten.select_scatter.default)
_INDEXING_OPERATORS = (*_SCATTER_OPERATORS, aten.slice.Tensor, aten.select.int)
_ASSIGNMENT_OPERATORS = (aten.copy.default, aten.fill.Tensor, aten.fill.Scalar)
_OPEN_SLICE_END = 2**62  # An omitted end is traced as the largest int64.
_FIRST_ELEMENT_ID = 2**40  # Much larger than any expected border constant.
# The model computes f(0) in its own precision, but the algebra uses float64.
_TOLERANCE_ULPS = 16


def rewrite_filled_borders(traced: fx.GraphModule) -> None:
    """Rewrite the graph of `traced` in place. Any other assignment is left unchanged."""
    graph = traced.graph
    if not any(node.target in _SCATTER_OPERATORS for node in graph.nodes):
        return
    analysis = GraphAnalysis(traced)
    for pad in [node for node in graph.nodes if node.target in _PAD_OPERATORS]:
        match = _match_filled_border(pad, analysis)
        if not match:
            continue
        result, fill = match
        if chain := _find_pointwise_chain(pad, fill, analysis):
            _move_padding(pad, result, chain, analysis)
    graph.eliminate_dead_code()


def _match_filled_border(pad: fx.Node, analysis: GraphAnalysis) -> tuple[fx.Node, Tensor] | None:
    """Return the result of the assignments that follow `pad`, and each channel's border value.

    The assignments are evaluated on a feature map in which each element is a unique ID.
    """
    operation = analysis.operations.get(pad)
    if not isinstance(operation, AffineOp) or operation.kernel.padding_mode != "zeros":
        return None
    channels, height, width = get_sample_shape(operation.source)
    ids = torch.arange(channels * height * width, dtype=torch.float64) + _FIRST_ELEMENT_ID
    expected = aten.constant_pad_nd(ids.view(1, channels, height, width), pad.args[1])
    values = _evaluate_assignments(pad, expected, analysis)
    results = [node for node in values if not node.users.keys() <= values.keys()]
    if (
        len(results) != 1
        or results[0].target not in _SCATTER_OPERATORS
        or not operation.kernel.is_padded
    ):
        return None
    actual = values[results[0]]
    is_border = expected == 0
    if actual.shape != expected.shape:
        return None
    fill = actual[is_border].view(channels, -1)[:, 0]
    expected = torch.where(is_border, fill.view(-1, 1, 1), expected)
    return (results[0], fill) if torch.equal(actual, expected) else None


def _evaluate_assignments(
    pad: fx.Node, padded: Tensor, analysis: GraphAnalysis
) -> dict[fx.Node, Tensor]:
    """Evaluate, for one sample, the indexing and the assignments of constants that follow `pad`."""
    values = {pad: padded}
    constants = dict(analysis.constants)
    batch_size = str(pad.meta["val"].shape[0])
    for node in pad.graph.nodes:
        if node.target is aten.sym_size.int and str(node.meta["val"]) == batch_size:
            constants[node] = 1
        elif node.target is aten.expand.default and constants.keys() >= set(node.all_input_nodes):
            constants[node] = _evaluate_node(node, constants)
        elif (
            any(x in values for x in node.all_input_nodes)
            and all(x in values or x in constants for x in node.all_input_nodes)
            and _is_batch_invariant(node, analysis)
        ):
            values[node] = _evaluate_node(node, constants | values)
    return values


def _evaluate_node(node: Any, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)


def _is_batch_invariant(node: fx.Node, analysis: GraphAnalysis) -> bool:
    if node.target not in _INDEXING_OPERATORS:
        return node.target in _ASSIGNMENT_OPERATORS
    arguments = analysis.get_arguments(node)
    if any(isinstance(arguments.get(key), fx.Node) for key in ("start", "end", "step", "index")):
        return False
    if arguments["dim"] % node.all_input_nodes[0].meta["val"].ndim:
        return True
    is_open_ended = arguments.get("end") is None or arguments["end"] >= _OPEN_SLICE_END
    return arguments.get("step") == 1 and not arguments["start"] and is_open_ended


def _find_pointwise_chain(pad: fx.Node, fill: Tensor, analysis: GraphAnalysis) -> list[fx.Node]:
    """Return the pointwise nodes before `pad` that map zero to `fill`, in order of execution."""
    epsilon = min(torch.finfo(pad.meta["val"].dtype).eps, torch.finfo(torch.float32).eps)
    chain: list[fx.Node] = []
    kernel = algebra.build_scale_kernel(len(fill))
    node = pad.all_input_nodes[0]
    while isinstance(operation := analysis.operations.get(node), AffineOp) and len(node.users) == 1:
        if not operation.kernel.is_pointwise or operation.kernel.is_padded:
            break
        chain.insert(0, node)
        kernel = algebra.compose_kernels(operation.kernel, kernel)
        if (kernel.bias - fill).abs().max() <= _TOLERANCE_ULPS * epsilon * kernel.bias.abs().max():
            return chain
        node = operation.source
    return []


def _move_padding(
    pad: fx.Node, result: fx.Node, chain: list[fx.Node], analysis: GraphAnalysis
) -> None:
    """Pad the input of `chain` with zeros, and replace `result` with the output of `chain`."""
    (source,) = (x for x in chain[0].all_input_nodes if x not in analysis.constants)
    with pad.graph.inserting_before(chain[0]):
        zero_pad = pad.graph.call_function(aten.constant_pad_nd.default, (source, pad.args[1]))
    zero_pad.meta = pad.meta | {"val": source.meta["val"]}
    chain[0].replace_input_with(source, zero_pad)
    for node in (zero_pad, *chain):
        value = node.meta["val"]
        node.meta["val"] = value.new_empty((*value.shape[:2], *get_sample_shape(pad)[1:]))
    result.replace_all_uses_with(chain[-1])
