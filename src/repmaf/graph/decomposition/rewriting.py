"""Rules, and their application to a graph until none matches."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import onnx_ir as ir
from onnx.shape_inference import InferenceError

from repmaf.errors import UnsupportedOperatorError
from repmaf.graph.builder import replace_value, run_cleanup_passes
from repmaf.graph.decomposition.builder import (
    ReplacementBuilder,
    find_free_index,
    get_original_name,
)
from repmaf.graph.decomposition.operands import NotStaticError

_MAX_DEPTH = 32
_OBSTACLE_KEY = "decomposition_obstacle"

Replacement = ir.Value | Sequence[ir.Value] | None
Rewrite = Callable[[ReplacementBuilder, ir.Node], Replacement]


@dataclass(frozen=True)
class Rule:
    """An exact rewrite of one node.

    Attributes:
        op_types: The standard operators to which the rule applies. Empty selects all.
        rewrite: Returns the replacements of the node's outputs, or None to leave it unchanged.
    """

    op_types: Collection[str]
    rewrite: Rewrite

    def exclude_nodes(self, predicate: Callable[[ir.Node], bool]) -> "Rule":
        """Return this rule without the nodes that match `predicate`, such as native ones."""
        return replace(
            self, rewrite=lambda graph, node: None if predicate(node) else self.rewrite(graph, node)
        )

    def select_operators(self, *op_types: str) -> "Rule":
        """Return this rule for only `op_types`."""
        return replace(self, op_types=op_types)


def define_rule(*op_types: str) -> Callable[[Rewrite], Rule]:
    """Return a decorator that makes a function the `Rule` for `op_types`."""
    return lambda rewrite: Rule(op_types, rewrite)


def decompose_model(model: ir.Model, rules: Iterable[Rule]) -> ir.Model:
    """Replace each node of `model` by the first of `rules` that matches it, in place.

    A replaced value keeps its name, unless it equals an existing value. `get_original_name` maps
    each added value to that name.

    Args:
        model: A model of opset 18 or later, whose values have types and shapes.
        rules: The rules, in order of priority. They also apply to the nodes that they add.

    Returns:
        `model`, without unused nodes and initializers.

    Raises:
        UnsupportedOperatorError: If the rules keep matching the nodes that they add.
    """
    rules = list(rules)
    counter = count(find_free_index(model.graph))
    pending = deque((node, 0) for node in model.graph)
    while pending:
        node, depth = pending.popleft()
        if depth > _MAX_DEPTH:
            raise UnsupportedOperatorError(
                f"The decomposition of this {node.op_type} doesn't end after {_MAX_DEPTH} levels.",
                get_original_name(node.outputs[0]),
            )
        if node.domain or not any(x.uses() or x.is_graph_output() for x in node.outputs):
            continue
        for rule in rules:
            if rule.op_types and node.op_type not in rule.op_types:
                continue
            builder = ReplacementBuilder(node, model.opset_imports[""], counter)
            if _apply_rule(rule, builder, node):
                model.graph.remove(node, safe=True)
                pending.extendleft((added, depth + 1) for added in reversed(builder.nodes))
                break
            model.graph.remove(builder.nodes, safe=True)
    return run_cleanup_passes(model)


def get_obstacle(node: ir.Node) -> str | None:
    """Return the missing size or constant for which a rule first left `node` unchanged, if any."""
    return node.meta.get(_OBSTACLE_KEY)


def _apply_rule(rule: Rule, builder: ReplacementBuilder, node: ir.Node) -> bool:
    try:
        replacement = rule.rewrite(builder, node)
    except (NotStaticError, InferenceError) as error:
        node.meta.setdefault(_OBSTACLE_KEY, str(error))
        return False
    if replacement is None:
        return False
    values = [replacement] if isinstance(replacement, ir.Value) else replacement
    if any(x.uses() or x.is_graph_output() for x in node.outputs[len(values) :]):
        return False
    for old, new in zip(node.outputs, values, strict=False):
        is_added = new.producer() in builder.nodes
        if not is_added and old.is_graph_output():
            if node.op_type == "Identity":
                return False
            identity = ir.node("Identity", [new], outputs=[ir.Value(name=f"{old.name}/copy")])
            node.prepend(identity)
            new, is_added = identity.outputs[0], True
        if is_added:
            old.type = old.type or new.type
            old.shape = new.shape if old.shape is None else old.shape
            replace_value(old, new)
        else:
            old.replace_all_uses_with(new)
    return True
