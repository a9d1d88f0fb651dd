"""The builder with which a rule writes the replacement of a node."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from repmaf.graph.decomposition.inference import evaluate_node, infer_outputs
from repmaf.graph.decomposition.operands import (
    DYNAMIC,
    NotStaticError,
    get_permutation,
    get_sizes,
)
from repmaf.graph.matching import get_input

Operand = ir.Value | ArrayLike | None
VIEW_OPERATORS = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
SLICE_END = np.iinfo(np.int64).max
_NAME_SEPARATOR = "/decomposed_"


def get_original_name(value: ir.Value) -> str:
    """Return the name of the value whose decomposition added `value`, or else its own name."""
    return str(value.name).partition(_NAME_SEPARATOR)[0]


class ReplacementBuilder:
    """A builder that inserts nodes before `node`, infers their shapes, and folds constants.

    An operand that is not a value becomes a constant: floats get the float type of `node`, and
    Python integers get int64.

    Attributes:
        nodes: The inserted nodes, in order.
        opset: The version of the standard operator set.
        float_type: The type of the first float input or output of `node`, or else float32.
    """

    def __init__(self, node: ir.Node, opset: int, counter: Iterator[int]) -> None:
        assert isinstance(node.graph, ir.Graph)
        self.nodes: list[ir.Node] = []
        self.opset = opset
        dtypes = (value.dtype for value in (*node.inputs[:1], *node.outputs) if value)
        self.float_type = next(
            (x for x in dtypes if x and x.is_floating_point()), ir.DataType.FLOAT
        )
        self._node = node
        self._graph = node.graph
        self._counter = counter

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Insert a node with one output, and return that output."""
        return self.add_node(op_type, operands, attributes, 1)[0]

    def add_node(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: dict[str, Any],
        output_count: int,
    ) -> list[ir.Value]:
        """Insert a node, and return its `output_count` outputs."""
        inputs = [x if x is None else self.add_constant(x) for x in operands]
        outputs = [ir.Value(name=self._generate_name()) for _ in range(output_count)]
        node = ir.node(op_type, inputs, attributes, outputs=outputs, name=outputs[0].name)
        self._graph.insert_before(self._node, node)
        if (arrays := evaluate_node(node, self.opset)) is not None:
            self._graph.remove(node, safe=True)
            return list(map(self._register_initializer, arrays))
        infer_outputs(node, self.opset)
        self.nodes.append(node)
        return outputs

    def add_constant(self, values: ir.Value | ArrayLike) -> ir.Value:
        """Return an initializer for `values`, or `values` itself if it is already a value."""
        if isinstance(values, ir.Value):
            return values
        array = np.asarray(values)
        if not array.size and not isinstance(values, np.ndarray):
            array = array.astype(np.int64)
        is_float = array.dtype.kind == "f"
        return self._register_initializer(
            array.astype(self.float_type.numpy()) if is_float else array
        )

    def add_reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """Reshape `value` to `sizes`, of which one may be `DYNAMIC`, bypassing earlier reshapes."""
        sizes = list(sizes)
        if sizes.count(DYNAMIC) > 1:
            raise NotStaticError("it needs a reshape with two sizes that are not fixed")
        while (producer := value.producer()) and producer.op_type in VIEW_OPERATORS:
            value = get_input(producer, 0)
        if value.shape is not None and get_sizes(value) == sizes:
            return value
        return self.add_op("Reshape", value, sizes)

    def add_transpose(self, value: ir.Value, permutation: Sequence[int]) -> ir.Value:
        """Transpose `value`, merging `permutation` with that of a Transpose that produces it."""
        permutation = list(map(int, permutation))
        if (producer := value.producer()) and producer.op_type == "Transpose":
            value = get_input(producer, 0)
            permutation = [get_permutation(producer)[axis] for axis in permutation]
        if permutation == sorted(permutation):
            return value
        return self.add_op("Transpose", value, perm=permutation)

    def add_slice(
        self, value: ir.Value, axis: int, start: int, stop: int, step: int = 1
    ) -> ir.Value:
        """Return `value[start:stop:step]` along `axis`."""
        size = get_sizes(value)[axis]
        if (start, step) == (0, 1) and stop >= (SLICE_END if size == DYNAMIC else size):
            return value
        return self.add_op("Slice", value, [start], [stop], [axis], [step])

    def add_concat(self, parts: Sequence[ir.Value], axis: int) -> ir.Value:
        """Concatenate `parts` along `axis`."""
        return parts[0] if len(parts) == 1 else self.add_op("Concat", *parts, axis=axis)

    def add_pad(
        self, value: ir.Value, pads: Sequence[tuple[int, int]], fill: float = 0.0
    ) -> ir.Value:
        """Pad the last axes of the float `value` with `fill`, by the (begin, end) pairs `pads`."""
        if not np.any(pads):
            return value
        pairs = [(0, 0)] * (len(get_sizes(value)) - len(pads)) + list(pads)
        return self.add_op("Pad", value, np.array(pairs, np.int64).T.ravel(), float(fill))

    def _register_initializer(self, array: ArrayLike) -> ir.Value:
        tensor = ir.tensor(np.asarray(array, order="C"), name=self._generate_name())
        value = ir.val(tensor.name, tensor.dtype, np.shape(array), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _generate_name(self) -> str:
        origin = get_original_name(self._node.outputs[0])
        return f"{origin}{_NAME_SEPARATOR}{next(self._counter)}"


def find_free_index(graph: ir.Graph) -> int:
    """Return a number above that of every name that a `ReplacementBuilder` gave in `graph`."""
    names = [*graph.initializers, *(str(value.name) for node in graph for value in node.outputs)]
    suffixes = (name.rpartition(_NAME_SEPARATOR)[2] for name in names if _NAME_SEPARATOR in name)
    return max((int(suffix) + 1 for suffix in suffixes if suffix.isdigit()), default=0)
