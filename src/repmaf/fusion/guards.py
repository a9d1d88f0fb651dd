"""Validation of the conditions that `torch.export` assumes about the input's shape.

An exported graph drops these guards, so it must be correct at every shape that it accepts.
PyTorch also adds guards that don't affect the graph, for memory layouts and index widths. They are
identified by tracing again at a shape that violates them, and comparing the two graphs.
Tracing assumes that each dynamic size is at least 2; the parity check covers a batch of 1.
"""

import re
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from repmaf.errors import OUTPUT_SHAPE_RULE, InputError
from repmaf.fusion.operations import CONVOLUTIONS
from repmaf.types import MAX_BATCH, Size

_MAX_EXTRA_TRACES = 8


class InputShape(NamedTuple):
    """The batch size of the inputs, and the height and width of the first feature map, if any."""

    batch_size: int
    size: Size | None

    @property
    def size_text(self) -> str:
        return "x".join(map(str, self.size or ()))


TraceFunction = Callable[[InputShape], fx.GraphModule]


def get_input_shape(example: Sequence[Tensor]) -> InputShape:
    """Return the shape at which `example` is traced, which has two samples."""
    return InputShape(2, next(((x.shape[2], x.shape[3]) for x in example if x.ndim == 4), None))


def resize_example(example: Sequence[Tensor], shape: InputShape) -> tuple[Tensor, ...]:
    """Return uninitialized inputs of `shape`. A large one is never paged in unless it is read."""
    default_size = get_input_shape(example).size
    sample_shapes = (
        (x.shape[1], *shape.size) if shape.size and x.shape[2:] == default_size else x.shape[1:]
        for x in example
    )
    return tuple(
        torch.empty(shape.batch_size, *sample_shape, dtype=x.dtype)
        for x, sample_shape in zip(example, sample_shapes, strict=True)
    )


def validate_batch_guards(traced: fx.GraphModule, trace: TraceFunction, size: Size | None) -> None:
    """Raise InputError unless `trace` returns the graph of `traced` for every batch size."""
    shapes = [InputShape(batch_size, size) for batch_size in range(2, MAX_BATCH + 1)]
    if violation := find_invalid_shape(traced, trace, shapes):
        shape, condition = violation
        raise InputError(
            f"Can't export the model: its graph is valid only if {condition}, which is false for "
            f"a batch of {shape.batch_size}. Remove the split, loop or condition on the batch "
            "size from forward(). For micro-batches, export with --chunk."
        )


def find_invalid_shape(
    traced: fx.GraphModule, trace: TraceFunction, shapes: Sequence[InputShape]
) -> tuple[InputShape, str] | None:
    """Return the first of `shapes` at which `traced` may be wrong, and its violated guard."""
    violations = _find_violations(traced, shapes)
    for _ in range(_MAX_EXTRA_TRACES):
        if not violations:
            break
        try:
            retraced = trace(next(iter(violations)))
        except InputError:
            break
        if not _have_equal_graphs(traced, retraced):
            break
        violations = {x: violations[x] for x in _find_violations(retraced, list(violations))}
    return next(iter(violations.items()), None)


def validate_output_shapes(traced: fx.GraphModule) -> None:
    """Raise InputError if the shape of an output of `traced` depends on the input's values."""
    for node in traced.graph.output_node().all_input_nodes:
        value = node.meta.get("val")
        if isinstance(value, Tensor) and free_unbacked_symbols(value):
            raise InputError(
                f"The size of an output of the model depends on the input's values. "
                f"{OUTPUT_SHAPE_RULE}"
            )


def _find_violations(traced: fx.GraphModule, shapes: Sequence[InputShape]) -> dict[InputShape, str]:
    """Map each of `shapes` that violates a guard of `traced` to the first such guard, in order."""
    inputs = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
    # `_expr` is the symbol itself, before any equality that tracing found is substituted.
    names = {
        str(size.node._expr): name
        for x in inputs
        for size, name in zip(x.shape[2:], ("height", "width"), strict=False)
        if isinstance(size, torch.SymInt)
    }

    def compile_expression(expression: Any) -> tuple[str, Callable[..., Any]]:
        # PyTorch prints and evaluates its guards in the same way. Any other symbol is a batch size.
        text = PythonPrinter().doprint(expression)
        text = re.sub(r"\bs\d+\b", lambda match: names.get(match[0], "batch_size"), text)
        return text, eval(f"lambda batch_size, height=0, width=0: {text}", dict(SYMPY_INTERP))

    guards = dict(compile_expression(x.expr) for x in inputs[0].shape[0].node.shape_env.guards)
    sides = dict(map(compile_expression, _collect_feature_map_sides(traced))) if names else {}
    violations = {}
    for shape in shapes:
        arguments = shape.batch_size, *(shape.size or ())
        # A later guard may be undefined where an earlier one is false.
        failed = next((text for text, check in guards.items() if not check(*arguments)), None)
        # Tracing specializes a side of 1, so it can't confirm the graph there.
        if failed and all(compute_side(*arguments) > 1 for compute_side in sides.values()):
            violations[shape] = failed
    return violations


def _collect_feature_map_sides(traced: fx.GraphModule) -> set[Any]:
    """Return the expressions of the symbolic heights and widths of the convolutions' outputs."""
    values = (x.meta["val"] for x in traced.graph.nodes if x.target in CONVOLUTIONS)
    sides = (side for value in values for side in value.shape[2:] if isinstance(side, torch.SymInt))
    return {side.node.expr for side in sides if not free_unbacked_symbols(side)}


def _have_equal_graphs(first: fx.GraphModule, second: fx.GraphModule) -> bool:
    if _describe_nodes(first.graph) != _describe_nodes(second.graph):
        return False
    getters = (attrgetter(str(node.target)) for node in first.graph.find_nodes(op="get_attr"))
    return all(_are_equal_attributes(get(first), get(second)) for get in getters)


def _are_equal_attributes(first: Any, second: Any) -> bool:
    if isinstance(first, fx.GraphModule):  # The body of a higher-order operator.
        return _have_equal_graphs(first, second)
    return not isinstance(first, Tensor) or torch.equal(first, second)


def _describe_nodes(graph: fx.Graph) -> list[str]:
    """Describe each node of `graph` with operand indices, since equal traces differ in names."""
    labels = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return [
        f"{node.target}{fx.map_arg((node.args, node.kwargs), labels.__getitem__)}"
        for node in graph.nodes
    ]
