"""Graph editing: adding nodes and constants, and replacing values."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

Operand = ir.Value | NDArray[Any] | Sequence[int]


class GraphBuilder:
    """A builder that appends nodes and constants to a graph, and reuses identical ones.

    New values are named `prefix` followed by a counter. Nodes are appended at the end of the graph,
    so call `run_cleanup_passes` after a rewrite.
    """

    def __init__(self, graph: ir.Graph, prefix: str) -> None:
        self._graph = graph
        self._prefix = prefix
        self._cache: dict[object, ir.Value] = {}

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Append a node with one output, unless an identical one was added, and return the output.

        Arrays and integer sequences among `operands` become constants, as in `add_constant`.
        """
        inputs = [x if isinstance(x, ir.Value) else self.add_constant(x) for x in operands]
        key = (op_type, *inputs, repr(attributes))
        if key not in self._cache:
            node = ir.node(op_type, inputs, attributes, name=self._generate_name())
            node.outputs[0].name = node.name
            self._graph.append(node)
            self._cache[key] = node.outputs[0]
        return self._cache[key]

    def add_reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        """Reshape `value` to `shape`, bypassing a Reshape that produces `value`.

        `shape` may contain one -1, for the dimension that depends on the batch size.
        """
        producer = value.producer()
        if producer is not None and producer.op_type == "Reshape":
            value = producer.inputs[0] or value
        return self.add_op("Reshape", value, shape)

    def add_constant(self, values: NDArray[Any] | Sequence[int]) -> ir.Value:
        """Return an initializer for `values`, converting sequences to int64, float64 to float32."""
        array = np.asarray(values, None if isinstance(values, np.ndarray) else np.int64, order="C")
        if array.dtype == np.float64:
            array = array.astype(np.float32)
        key = (array.dtype.str, array.shape, array.tobytes())
        if key not in self._cache:
            self._cache[key] = self._register_initializer(self._generate_name(), array)
        return self._cache[key]

    def add_weight(self, name: str, values: NDArray[Any], dtype: Any = np.float32) -> ir.Value:
        """Add an unshared initializer, called `name` or, if that is in use, `name` and a number."""
        names = chain([name], (f"{name}.{index}" for index in count(1)))
        name = next(x for x in names if x not in self._graph.initializers)
        return self._register_initializer(name, np.ascontiguousarray(values, dtype))

    def _register_initializer(self, name: str, array: NDArray[Any]) -> ir.Value:
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _generate_name(self) -> str:
        return f"{self._prefix}{len(self._cache)}"


def copy_type_and_shape(source: ir.Value, destination: ir.Value) -> None:
    """Copy the type and shape of `source` to `destination`."""
    destination.type = source.type
    destination.shape = source.shape


def redirect_uses(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    """Make each consumer in `uses` read `value` at its input index."""
    for consumer, index in uses:
        consumer.replace_input_with(index, value)


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Replace every use of `old` with `new`, which takes the name, type and shape of `old`."""
    copy_type_and_shape(old, new)
    new.name, old.name = old.name, new.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def run_cleanup_passes(model: ir.Model) -> ir.Model:
    """Sort the nodes of `model` topologically and remove unused ones, in place, and return it."""
    model.graph.sort()
    RemoveUnusedNodesPass()(model)
    return model
