"""Diagnosis of a sum whose terms have no common source, other than a residual connection."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from repmaf.fusion.operations import AffineOp, GraphAnalysis, get_module_name, get_sample_shape

aten = torch.ops.aten
SHARED_RESULT_REASON = "the result of {} is used elsewhere"
_NONLINEAR_NAMES = ("max", "norm", "relu", "hardswish", "glu", "attention", "matmul", "bmm")
# In the graph of an ONNX model, the `meta` key of the operator type of each activation's producer.
ONNX_OPERATOR_KEY = "onnx_operator"
_LINEAR_ONNX_OPERATORS = (
    *("Add", "AveragePool", "Conv", "ConvTranspose", "GlobalAveragePool", "ReduceMean", "Resize"),
    *("Concat", "DepthToSpace", "Gather", "Pad", "Reshape", "ScatterND", "Slice", "Transpose"),
)


def explain_unfused_sum(
    terms: Sequence[fx.Node],
    sources: Sequence[fx.Node],
    analysis: GraphAnalysis,
    get_name: Callable[[fx.Node], str],
) -> str | None:
    """Return the reason that the sum of `terms` is unfused, or None if it is not a candidate.

    `sources` are the nodes where the linear branches that end in `terms` start.
    """
    last_source = max(sources)  # The branches fork before this node, so it is inside a branch.
    if (
        len(sources) == 1
        or last_source.op == "placeholder"
        or len(get_sample_shape(last_source)) != 3
    ):
        return None
    fork, inner_nodes = _find_branch_point(sources)
    nonlinear_node = next((node for node in inner_nodes if _is_nonlinear(node, analysis)), None)
    if nonlinear_node is not None:
        # A shortcut is an identity, a pool or a 1x1 projection.
        if not any(_is_spatial_convolution(term, fork, analysis) for term in terms):
            return None
        return f"{_describe_node(nonlinear_node)} is a non-linearity"
    if last_source in analysis.unsupported_reasons:
        return f"in {get_module_name(last_source)}, {analysis.unsupported_reasons[last_source]}"
    if last_source not in analysis.operations:
        return f"{_describe_node(last_source)} is not a convolution"
    if len(last_source.users) > 1:
        return SHARED_RESULT_REASON.format(get_name(last_source))
    return f"{get_name(last_source)} combines several tensors"


def _find_branch_point(sources: Sequence[fx.Node]) -> tuple[fx.Node, list[fx.Node]]:
    """Return the last common ancestor of `sources`, and the nodes after it in reverse order."""
    frontier = set(sources)
    inner_nodes = []
    while len(frontier) > 1:
        node = max(frontier)
        frontier.remove(node)
        inner_nodes.append(node)
        frontier.update(filter(_is_batched, node.all_input_nodes))
    return frontier.pop(), inner_nodes


def _is_batched(node: fx.Node) -> bool:
    """Return whether `node` computes activations, which have a symbolic dimension."""
    if ONNX_OPERATOR_KEY in node.meta:
        return True
    value = node.meta.get("val")
    value = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(value, Tensor) and any(type(size) is not int for size in value.shape)


def _is_nonlinear(node: fx.Node, analysis: GraphAnalysis) -> bool:
    if node in analysis.operations or node in analysis.unsupported_reasons:
        return False
    if ONNX_OPERATOR_KEY in node.meta:
        return node.meta[ONNX_OPERATOR_KEY] not in _LINEAR_ONNX_OPERATORS
    name = _get_operator_name(node) if isinstance(node.target, torch._ops.OpOverload) else ""
    if name in ("add", "sub", "copy", "fill"):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or any(part in name for part in _NONLINEAR_NAMES)


def _is_spatial_convolution(term: fx.Node, fork: fx.Node, analysis: GraphAnalysis) -> bool:
    operation = analysis.operations.get(term)
    if not isinstance(operation, AffineOp) or term.target is aten.avg_pool2d.default:
        return False
    return operation.source is fork and max(operation.kernel.size) >= 3


def _describe_node(node: fx.Node) -> str:
    return f"{_get_operator_name(node)} in {get_module_name(node)}"


def _get_operator_name(node: fx.Node) -> str:
    if ONNX_OPERATOR_KEY in node.meta:
        return str(node.meta[ONNX_OPERATOR_KEY])
    while not hasattr(node.target, "overloadpacket") and node.all_input_nodes:
        node = node.all_input_nodes[0]  # A `getitem` selects one result of its operator.
    return getattr(node.target, "__name__", "").strip("_").partition(".")[0]
