"""Operators on tensors of a high rank, computed at a lower rank.

Adjacent axes that an operator treats alike are merged by a Reshape before it, and restored by one
after it. Consecutive reshapes then cancel, so that no tensor of the high rank remains.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import onnx_ir as ir

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition import normalization, operands
from repmaf.graph.decomposition.builder import VIEW_OPERATORS, Operand, ReplacementBuilder
from repmaf.graph.decomposition.layout import decompose_pad, merge_reshapes
from repmaf.graph.decomposition.operands import get_sizes, is_constant, multiply_sizes
from repmaf.graph.decomposition.products import decompose_gemm
from repmaf.graph.decomposition.rewriting import Replacement, Rule
from repmaf.graph.matching import get_input

ELEMENTWISE_OPERATORS = frozenset(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Sigmoid
    Sign Sin Sinh Softplus Softsign Sqrt Sub Swish Tan Tanh Where Xor""".split()  # noqa: SIM905
)
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
_DEFAULT_AXES = {
    **dict.fromkeys(("ArgMax", "ArgMin", "Concat", "CumSum", "Gather", "Split"), 0),
    **dict.fromkeys(("LogSoftmax", "Softmax", "TopK"), -1),
}


def limit_rank(max_rank: int, has_unit_batch: bool = False) -> Rule:
    """Return the rule that keeps computed tensors within `max_rank`.

    Args:
        max_rank: The highest rank, which is at least 4. A Transpose needs 5 with `has_unit_batch`.
        has_unit_batch: Whether each tensor must also have a first axis of size 1, which no
            operator moves, and another axis.
    """
    limit = _RankLimit(max_rank, (1,) if has_unit_batch else ())
    return Rule((), lambda graph, node: _RankReducer(limit, graph, node).rewrite_node())


@dataclass(frozen=True)
class _RankLimit:
    max_rank: int
    prefix: tuple[int, ...]  # The sizes with which each shape starts.

    def is_exceeded(self, value: ir.Value) -> bool:
        sizes = get_sizes(value)
        lacks_prefix = bool(self.prefix) and (len(sizes) < 2 or sizes[0] != 1)
        return len(sizes) > self.max_rank or lacks_prefix


class _RankReducer:
    """The rewrite of one node."""

    def __init__(self, limit: _RankLimit, graph: ReplacementBuilder, node: ir.Node) -> None:
        self._limit = limit
        self._graph = graph
        self._node = node
        self._offset = len(limit.prefix)
        self._max_group_count = limit.max_rank - self._offset

    def rewrite_node(self) -> Replacement:
        node, graph = self._node, self._graph
        values = [x for x in (*node.inputs, *node.outputs) if x and x.name and not is_constant(x)]
        if not (any(map(self._limit.is_exceeded, values)) or self._moves_batch_axis(values)):
            return None
        rewrites: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(VIEW_OPERATORS, lambda: merge_reshapes.rewrite(graph, node)),
            **dict.fromkeys(ELEMENTWISE_OPERATORS, self._rewrite_broadcast),
            **dict.fromkeys(_DEFAULT_AXES, self._rewrite_axis_operator),
            **dict.fromkeys(_REDUCTIONS, self._rewrite_reduction),
            **dict.fromkeys(("AveragePool", "MaxPool"), self._rewrite_pool),
            "BatchNormalization": lambda: normalization.decompose_batch_norm.rewrite(graph, node),
            "Expand": self._rewrite_expand,
            "Gemm": lambda: decompose_gemm.rewrite(graph, node),
            "InstanceNormalization": lambda: normalization.decompose_normalization.rewrite(
                graph, node
            ),
            "LayerNormalization": lambda: normalization.flatten_layer_norm.rewrite(graph, node),
            "MatMul": self._rewrite_matmul,
            "Pad": self._rewrite_pad,
            "Slice": self._rewrite_slice,
            "Tile": self._rewrite_tile,
            "Transpose": self._rewrite_transpose,
        }
        results = rewrites[node.op_type]() if node.op_type in rewrites else None
        if results is None or node.op_type in (*VIEW_OPERATORS, "Gemm"):
            return results
        results = [results] if isinstance(results, ir.Value) else results
        return list(map(graph.add_reshape, results, map(get_sizes, node.outputs)))

    def _moves_batch_axis(self, values: list[ir.Value]) -> bool:
        """Return whether the first axis must stay apart, but is moved, reduced or broadcast."""
        node = self._node
        if not self._limit.prefix:
            return False
        if node.op_type == "Transpose":
            return operands.get_permutation(node)[0] != 0
        if node.op_type in _REDUCTIONS:
            return 0 in operands.get_reduced_axes(node)
        is_broadcast = node.op_type == "MatMul" or node.op_type in ELEMENTWISE_OPERATORS
        return is_broadcast and len({len(get_sizes(value)) for value in values}) > 1

    def _merge_axes(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        return self._graph.add_reshape(value, [*self._limit.prefix, *(sizes or [1])])

    def _isolate_axis(self, value: ir.Value, sizes: list[int], axis: int) -> tuple[ir.Value, int]:
        """Merge the axes of `sizes` before `axis` and those after it, and return its new index."""
        before = [multiply_sizes(sizes[:axis])] if axis else []
        after = [multiply_sizes(sizes[axis + 1 :])] if axis + 1 < len(sizes) else []
        return self._merge_axes(value, [*before, sizes[axis], *after]), self._offset + len(before)

    def _copy_node(self, inputs: Sequence[Operand], **changes: Any) -> list[ir.Value]:
        node = self._node
        attributes = get_attributes(node) | changes
        return self._graph.add_node(node.op_type, inputs, attributes, len(node.outputs))

    def _rewrite_broadcast(self) -> list[ir.Value]:
        node = self._node
        inputs = [x for x in node.inputs if x and not (is_constant(x) and not get_sizes(x))]
        merged = self._merge_broadcast_axes(inputs, get_sizes(node.outputs[0]), 0)
        replacements = dict(zip(inputs, merged, strict=True))
        return self._copy_node([x and replacements.get(x, x) for x in node.inputs])

    def _rewrite_matmul(self) -> list[ir.Value] | None:
        left, right = get_input(self._node, 0), get_input(self._node, 1)
        sizes = get_sizes(left)
        if is_constant(right) and len(get_sizes(right)) == 2:
            rows = self._merge_axes(left, [multiply_sizes(sizes[:-1]), sizes[-1]])
            return self._copy_node([rows, right])
        if len(sizes) == 1:
            left = self._graph.add_reshape(left, [1, *sizes])
        if len(get_sizes(right)) == 1:
            right = self._graph.add_reshape(right, [*get_sizes(right), 1])
        batch_rank = max(len(get_sizes(left)), len(get_sizes(right))) - 2
        batch_sizes = get_sizes(self._node.outputs[0])[:batch_rank]
        return self._copy_node(self._merge_broadcast_axes([left, right], batch_sizes, 2))

    def _merge_broadcast_axes(
        self, inputs: list[ir.Value], sizes: list[int], kept_count: int
    ) -> list[ir.Value]:
        """Merge the axes of `inputs` that broadcast alike to `sizes`, except the last few."""
        rank = len(sizes) + kept_count
        shapes = [[1] * (rank - len(get_sizes(x))) + get_sizes(x) for x in inputs]
        axes = [axis for axis, size in enumerate(sizes) if size != 1]
        groups = [list(x) for _, x in groupby(axes, lambda i: [s[i] == 1 for s in shapes])]
        if len(groups) + kept_count > self._max_group_count:
            shapes = [sizes + shape[len(sizes) :] for shape in shapes]
            inputs = list(map(self._expand_value, inputs, shapes))
            groups = [axes]
        groups += [[axis] for axis in range(len(sizes), rank)]
        return [
            self._merge_axes(value, [multiply_sizes(shape[i] for i in group) for group in groups])
            for value, shape in zip(inputs, shapes, strict=True)
        ]

    def _rewrite_axis_operator(self) -> list[ir.Value] | None:
        node = self._node
        axis = operands.get_axis(node, _DEFAULT_AXES[node.op_type])
        inputs: list[Operand] = list(node.inputs)
        if node.op_type == "CumSum":
            axis = operands.require_constant(node, 1).item() % len(get_sizes(node.inputs[0]))
        for index in range(len(inputs) if node.op_type == "Concat" else 1):
            value = get_input(node, index)
            inputs[index], new_axis = self._isolate_axis(value, get_sizes(value), axis)
        if node.op_type == "CumSum":
            return self._copy_node([inputs[0], new_axis])
        if node.op_type == "Gather":
            inputs[1] = self._graph.add_reshape(get_input(node, 1), [-1])
            if self._limit.prefix and not is_constant(get_input(node, 1)):
                return None
        keeps_axis = {"keepdims": 1} if node.op_type.startswith("Arg") else {}
        return self._copy_node(inputs, axis=new_axis, **keeps_axis)

    def _rewrite_reduction(self) -> ir.Value:
        value, sizes = get_input(self._node, 0), get_sizes(self._node.inputs[0])
        axes = operands.get_reduced_axes(self._node)
        for _, run in groupby(reversed(axes), lambda axis: axis - axes.index(axis)):
            group = sorted(run)
            sizes[group[0] : group[-1] + 1] = [multiply_sizes(sizes[axis] for axis in group)]
            value, axis = self._isolate_axis(value, sizes, group[0])
            value = self._graph.add_op(self._node.op_type, value, [axis])
            sizes[group[0]] = 1
        return value

    def _rewrite_pool(self) -> list[ir.Value] | None:
        value, sizes = get_input(self._node, 0), get_sizes(self._node.inputs[0])
        if len(sizes) > self._limit.max_rank:
            return None
        planes = self._graph.add_reshape(value, [1, multiply_sizes(sizes[:2]), *sizes[2:]])
        return self._copy_node([planes])

    def _rewrite_slice(self) -> ir.Value:
        value, sizes = get_input(self._node, 0), get_sizes(self._node.inputs[0])
        for axis, bounds in operands.get_slices(self._node).items():
            value, new_axis = self._isolate_axis(value, sizes, axis)
            value = self._graph.add_slice(value, new_axis, bounds.start, bounds.stop, bounds.step)
            sizes[axis] = get_sizes(value)[new_axis]
        return value

    def _rewrite_pad(self) -> Replacement:
        node = self._node
        value, sizes = get_input(node, 0), get_sizes(node.inputs[0])
        if value.dtype != self._graph.float_type:
            return decompose_pad.rewrite(self._graph, node)
        for axis, pair in enumerate(operands.get_pads(node)):
            if any(pair):
                value = self._graph.add_reshape(
                    value, [1, *operands.merge_around_axis(sizes, axis)]
                )
                pads = [0, 0, pair[0], 0, 0, 0, pair[1], 0]
                (value,) = self._copy_node([value, pads, *node.inputs[2:3]])
                sizes[axis] = get_sizes(value)[2]
        return value

    def _rewrite_expand(self) -> ir.Value:
        return self._expand_value(get_input(self._node, 0), get_sizes(self._node.outputs[0]))

    def _expand_value(self, value: ir.Value, new_sizes: list[int]) -> ir.Value:
        sizes = [1] * (len(new_sizes) - len(get_sizes(value))) + get_sizes(value)
        repeats = [new if old == 1 else 1 for old, new in zip(sizes, new_sizes, strict=True)]
        return self._repeat_axes(value, sizes, operands.require_static_sizes(repeats))

    def _rewrite_tile(self) -> ir.Value:
        value = get_input(self._node, 0)
        repeats = operands.require_constant(self._node, 1).tolist()
        return self._repeat_axes(value, get_sizes(value), repeats)

    def _repeat_axes(self, value: ir.Value, sizes: list[int], repeats: list[int]) -> ir.Value:
        for axis, count in enumerate(repeats):
            if count != 1:
                value, new_axis = self._isolate_axis(value, sizes, axis)
                counts = [count if x == new_axis else 1 for x in range(len(get_sizes(value)))]
                value = self._graph.add_op("Tile", value, counts)
                sizes[axis] = multiply_sizes([sizes[axis], count])
        return value

    def _rewrite_transpose(self) -> ir.Value:
        value, sizes = get_input(self._node, 0), get_sizes(self._node.inputs[0])
        target = [axis for axis in operands.get_permutation(self._node) if sizes[axis] != 1]
        order = sorted(target)
        while order != target:
            # The runs of axes that are adjacent in both orders move together.
            shifts = {axis: index - target.index(axis) for index, axis in enumerate(order)}
            runs = [list(run) for _, run in groupby(order, shifts.get)]
            moved = sorted(runs, key=lambda run: target.index(run[0]))
            if len(runs) > self._max_group_count:
                # Move only the first misplaced run, by swapping two of at most four groups.
                start = next(i for i, run in enumerate(runs) if run != moved[i])
                stop = runs.index(moved[start])
                parts = runs[:start], runs[start:stop], [runs[stop]], runs[stop + 1 :]
                groups = [[axis for run in part for axis in run] for part in parts]
                runs = list(filter(None, groups))
                moved = list(filter(None, (groups[index] for index in (0, 2, 1, 3))))
            value = self._merge_axes(value, [multiply_sizes(sizes[i] for i in run) for run in runs])
            permutation = [self._offset + runs.index(run) for run in moved]
            value = self._graph.add_transpose(value, [*range(self._offset), *permutation])
            order = [axis for run in moved for axis in run]
        return value
