"""Dataflow analysis: which values, and which shapes, depend on the contents of a graph's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

_DATA_DEPENDENT_SHAPE_OPERATORS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# For these operators, the contents of the inputs from this index on determine the output's shape.
_FIRST_SHAPE_INPUT = {"ConstantOfShape": 0, "Range": 0} | dict.fromkeys(
    ("Expand", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), 1
)


@dataclass
class Dataflow:
    """A classification of the values of a graph. Any other value is a constant.

    Attributes:
        activations: The values that depend on the contents of the inputs.
        shape_values: The values that depend only on the shapes of the inputs.
        shape_causes: For each activation whose shape depends on the contents of the inputs, the
            node that causes it.
    """

    activations: set[ir.Value] = field(default_factory=set)
    shape_values: set[ir.Value] = field(default_factory=set)
    shape_causes: dict[ir.Value, ir.Node] = field(default_factory=dict)


def analyze_dataflow(graph: ir.Graph) -> Dataflow:
    """Classify the inputs and the node outputs of the topologically sorted `graph`."""
    dataflow = Dataflow(activations=set(graph.inputs))
    for node in graph:
        inputs = list(iterate_inputs(node))
        if cause := _find_shape_cause(node, dataflow):
            dataflow.shape_causes |= dict.fromkeys(node.outputs, cause)
            dataflow.activations.update(node.outputs)
        elif node.op_type in ("Shape", "Size"):
            dataflow.shape_values.update(node.outputs)
        elif node.op_type.startswith("Random") or not dataflow.activations.isdisjoint(inputs):
            dataflow.activations.update(node.outputs)
        elif not dataflow.shape_values.isdisjoint(inputs):
            dataflow.shape_values.update(node.outputs)
    return dataflow


def iterate_inputs(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the inputs of `node`, and of the nodes in its subgraphs."""
    for inner_node in _iterate_nested_nodes(node):
        yield from filter(None, inner_node.inputs)


def _iterate_nested_nodes(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def _find_shape_cause(node: ir.Node, dataflow: Dataflow) -> ir.Node | None:
    """Return the node that makes the output shapes of `node` depend on the data, if any."""
    inputs = list(iterate_inputs(node))
    # A scatter has the shape of its first input.
    for value in inputs[:1] if node.op_type.startswith("Scatter") else inputs:
        if value in dataflow.shape_causes:
            return dataflow.shape_causes[value]
    shape_inputs = node.inputs[_FIRST_SHAPE_INPUT.get(node.op_type, len(node.inputs)) :]
    if not dataflow.activations.isdisjoint(shape_inputs):
        return node
    if dataflow.activations.isdisjoint(inputs):
        return None
    nodes = _iterate_nested_nodes(node)
    return next((x for x in nodes if x.op_type in _DATA_DEPENDENT_SHAPE_OPERATORS), None)
