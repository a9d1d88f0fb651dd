"""Detection of the input-dependent operators that ONNX Runtime assigned to the CPU.

A GPU provider leaves shape arithmetic and some weight dequantization to the CPU by design. Neither
reads the input's values, so a session with only those nodes on the CPU still runs on the GPU.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import onnx

from repmaf.graph.protos import iterate_graphs

_SHAPE_OPERATORS = ("Shape", "Size")


def assign_node_names(model: onnx.ModelProto) -> None:
    """Make the node names in `model` unique, since ONNX Runtime reports providers by node name."""
    nodes = (node for graph in iterate_graphs(model.graph) for node in graph.node)
    for index, node in enumerate(nodes):
        node.name = f"{node.op_type}#{index}"


def find_fallback_operators(
    session: Any, provider: str, models: Iterable[onnx.ModelProto]
) -> list[str]:
    """Return the sorted types of the nodes outside `provider` that depend on input values.

    `models` are the graphs before and after optimization, which adds and removes nodes. A node
    that is in neither counts as dependent.
    """
    nodes = [entry for model in models for entry in _classify_nodes(model.graph, set())]
    independent_names = {name for name, is_dependent in nodes if not is_dependent}
    independent_names -= {name for name, is_dependent in nodes if is_dependent}
    return sorted(
        {
            node.op_type
            for partition in session.get_provider_graph_assignment_info()
            for node in partition.get_nodes()
            if partition.ep_name != provider and node.name not in independent_names
        }
    )


def _classify_nodes(graph: onnx.GraphProto, outer_values: set[str]) -> Iterator[tuple[str, bool]]:
    """Yield each node's name, and whether it depends on graph inputs or on `outer_values`."""
    dependent_values = outer_values | {value.name for value in graph.input}
    for node in graph.node:
        subgraphs = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for subgraph in subgraphs:
            yield from _classify_nodes(subgraph, dependent_values)
        reads_values = node.op_type not in _SHAPE_OPERATORS
        is_dependent = bool(subgraphs or (reads_values and dependent_values & set(node.input)))
        if is_dependent:
            dependent_values.update(filter(None, node.output))
        yield node.name, is_dependent
