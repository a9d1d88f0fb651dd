"""Fusion of each linear subgraph into one convolution, where that doesn't increase the cost.

Nodes are visited once, in topological order. An affine operation is composed with its producer. At
a sum, each term is traced back to its source, and the terms with a common source are added. The
cost is the number of multiplications, plus one for each value that a layer writes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from torch import fx

from repmaf.fusion import algebra
from repmaf.fusion.algebra import CostLimitError, Kernel, NotFusableError
from repmaf.fusion.borders import rewrite_filled_borders
from repmaf.fusion.diagnosis import SHARED_RESULT_REASON, explain_unfused_sum
from repmaf.fusion.graph_writer import GraphWriter
from repmaf.fusion.operations import (
    AffineOp,
    ConcatOp,
    GraphAnalysis,
    LinearOp,
    SumOp,
    Term,
    count_pixels,
    get_module_name,
    get_sample_shape,
)
from repmaf.fusion.report import FusionLog

# The maximum number of consecutive unfused operations in a branch. It keeps the search linear.
_MAX_BRANCH_DEPTH = 6
# The maximum size of an intermediate kernel, as a multiple of the limit for the fused kernel.
_MAX_INTERMEDIATE_RATIO = 4


@dataclass(frozen=True)
class _Branch:
    """The subgraph from `source` to `end`, whose `nodes` have no consumer outside it."""

    source: fx.Node
    end: fx.Node
    nodes: tuple[fx.Node, ...] = ()
    coefficient: float = 1


class OperationWriter(Protocol):
    """The receiver of the fused operations, in topological order."""

    def write_affine_op(self, node: fx.Node, operation: AffineOp) -> str:
        """Make `node` compute `operation`, and return the name of the new layer."""

    def write_sum_op(self, node: fx.Node, operation: SumOp) -> None:
        """Make `node` compute `operation`."""


def fuse_graph(traced: fx.GraphModule) -> FusionLog:
    """Fuse the linear subgraphs of `traced` in place, and return the log."""
    rewrite_filled_borders(traced)
    return fuse_linear_operations(traced, GraphWriter(traced))


def fuse_linear_operations(traced: fx.GraphModule, writer: OperationWriter) -> FusionLog:
    """Fuse the graph of `traced`, pass each changed node to `writer`, and return the log."""
    fusion_pass = _LinearFusionPass(traced)
    for node in list(traced.graph.nodes):
        fusion_pass.visit_node(node)
    log = FusionLog()
    for node in list(traced.graph.nodes):
        operation = fusion_pass.operations.get(node)
        if reason := fusion_pass.unfused_reasons.get(node):
            log.record_unfused_reason(fusion_pass.get_layer_name(node), reason)
        if node.target is _mark_node_rewritten and isinstance(operation, AffineOp):
            log.fused[writer.write_affine_op(node, operation)] = operation.module_names
        elif node.target is _mark_node_rewritten and isinstance(operation, SumOp):
            writer.write_sum_op(node, operation)
    return log


def _mark_node_rewritten(*operands: object) -> None:
    """Serve as the placeholder target of a node until the writer writes its operation."""


class _LinearFusionPass:
    """A pass that fuses a graph's linear operations, and records a reason for each unfused one."""

    def __init__(self, traced: fx.GraphModule) -> None:
        self._analysis = GraphAnalysis(traced)
        self._graph = traced.graph
        self.operations = self._analysis.operations
        self.unfused_reasons: dict[fx.Node, str] = {}

    def visit_node(self, node: fx.Node) -> None:
        """Fuse `node` with its producers, which must have been visited."""
        operation = self.operations.get(node)
        if isinstance(operation, AffineOp):
            self._fuse_chain(node)
        elif isinstance(operation, SumOp) and not self._is_partial_sum(node):
            self.operations[node] = SumOp(self._flatten_terms(operation))
            while self._fuse_sum(node):
                pass

    def get_layer_name(self, node: fx.Node) -> str:
        """Return the name of the highest-cost module that `node` computes."""
        return self._list_module_names([node])[0]

    def _fuse_chain(self, node: fx.Node) -> None:
        """Compose the affine operation of `node` with its producers until one can't be fused."""
        while isinstance(operation := self.operations[node], AffineOp):
            source = operation.source
            producer = self.operations.get(source)
            if isinstance(producer, AffineOp) and len(source.users) > 1:
                if operation.kernel.is_scale and not producer.kernel.is_scale:
                    name = self.get_layer_name(source)
                    self.unfused_reasons[node] = SHARED_RESULT_REASON.format(name)
                return
            depth = 1 if isinstance(producer, AffineOp) else _MAX_BRANCH_DEPTH
            branch = self._trace_operands(node, depth)
            if len(branch.nodes) == 1:
                return
            try:
                self._replace_operation(node, self._merge_branches([branch], node))
            except CostLimitError:  # A factorized layer, such as a depthwise and then a 1x1.
                return
            except NotFusableError as error:
                self.unfused_reasons[node] = f"after {self.get_layer_name(source)}, {error}"
                return

    def _fuse_sum(self, node: fx.Node) -> bool:
        """Merge the terms of `node` that have a common source, and return whether to repeat.

        A merge can leave the source with one consumer, which makes the source fusable too.
        """
        operation = self.operations[node]
        if not isinstance(operation, SumOp):
            return False
        branches_by_source: dict[fx.Node, list[_Branch]] = {}
        for coefficient, term in operation.terms:
            branch = replace(self._trace_branch(term, _MAX_BRANCH_DEPTH), coefficient=coefficient)
            branches_by_source.setdefault(branch.source, []).append(branch)
        self.unfused_reasons.pop(node, None)
        results = [
            result
            for branches in branches_by_source.values()
            for result in self._merge_compatible_branches(branches, node)
        ]
        merged_ops = [result for result in results if isinstance(result, AffineOp)]
        if not merged_ops:
            reason = self.unfused_reasons.get(node) or explain_unfused_sum(
                operation.operands, list(branches_by_source), self._analysis, self.get_layer_name
            )
            if reason:
                self.unfused_reasons[node] = reason
            return False
        if len(results) == 1:
            self._replace_operation(node, merged_ops[0])
            self._fuse_chain(node)
            return False
        merged_nodes = [self._insert_node(merged_op, node) for merged_op in merged_ops]
        terms = [(x.coefficient, x.end) for x in results if isinstance(x, _Branch)]
        terms += [(1, merged_node) for merged_node in merged_nodes]
        self._replace_operation(node, SumOp(tuple(terms)))
        for merged_node in merged_nodes:
            self._fuse_chain(merged_node)
        return True

    def _merge_compatible_branches(
        self, branches: list[_Branch], sum_node: fx.Node
    ) -> list[AffineOp | _Branch]:
        """Merge all `branches`, or else merge each into the highest-cost compatible group."""
        if len(branches) == 1:
            return [*branches]
        try:
            return [self._merge_branches(branches, sum_node)]
        except NotFusableError as error:
            self.unfused_reasons[sum_node] = str(error)
        groups: list[tuple[list[_Branch], AffineOp | _Branch]] = []
        for branch in sorted(branches, key=lambda branch: -self._compute_cost(branch.nodes)):
            for index, (members, _) in enumerate(groups):
                candidates = [*members, branch]
                try:
                    groups[index] = candidates, self._merge_branches(candidates, sum_node)
                except NotFusableError:
                    continue
                break
            else:
                groups.append(([branch], branch))
        return [result for _, result in groups]

    def _is_partial_sum(self, node: fx.Node) -> bool:
        """Return whether the only use of `node` is as one term of another sum."""
        consumer = self.operations.get(next(iter(node.users))) if len(node.users) == 1 else None
        return isinstance(consumer, SumOp) and consumer.operands.count(node) == 1

    def _flatten_terms(self, operation: SumOp) -> tuple[Term, ...]:
        """Return the terms of `operation`, with each partial sum replaced by its own terms."""
        terms = []
        stack = list(reversed(operation.terms))
        while stack:
            coefficient, term = stack.pop()
            producer = self.operations.get(term)
            if isinstance(producer, SumOp) and self._is_partial_sum(term):
                stack += [(coefficient * factor, x) for factor, x in reversed(producer.terms)]
            else:
                terms.append((coefficient, term))
        return tuple(terms)

    def _trace_branch(self, node: fx.Node, depth: int) -> _Branch:
        """Return the longest branch of at most `depth` operations that ends at `node`."""
        if depth and node in self.operations and len(node.users) == 1:
            return self._trace_operands(node, depth - 1)
        return _Branch(node, node)

    def _trace_operands(self, node: fx.Node, depth: int) -> _Branch:
        """Return the branch through `node`, or an empty one if its operands' sources differ."""
        branches = [self._trace_branch(x, depth) for x in self.operations[node].operands]
        if len({branch.source for branch in branches}) > 1:
            return _Branch(node, node)
        inner_nodes = (x for branch in branches for x in branch.nodes)
        return _Branch(branches[0].source, node, (node, *inner_nodes))

    def _merge_branches(self, branches: Sequence[_Branch], result: fx.Node) -> AffineOp:
        """Return the sum of `branches` as one operation, or raise NotFusableError.

        The operation must not cost more than `branches` and their additions do.
        """
        source = branches[0].source
        channels = get_sample_shape(result)[0]
        nodes = list(dict.fromkeys(node for branch in branches for node in branch.nodes))
        cost_per_pixel = self._compute_cost(nodes) / count_pixels(result)
        max_weights = max(cost_per_pixel + channels * (len(branches) - 2), channels)
        max_intermediate_weights = _MAX_INTERMEDIATE_RATIO * max_weights
        kernels = []
        for branch in branches:
            kernel = self._compute_kernel(branch.end, source, max_intermediate_weights)
            kernels.append(kernel.scale_output(branch.coefficient))
        kernel = algebra.add_kernels(kernels, max_weights) if len(kernels) > 1 else kernels[0]
        algebra.check_weight_limit(kernel.weight.numel(), max_weights)
        affine_nodes = [node for node in nodes if isinstance(self.operations[node], AffineOp)]
        return AffineOp(source, kernel, self._list_module_names(affine_nodes or [result]))

    def _compute_kernel(self, node: fx.Node, source: fx.Node, max_weights: float) -> Kernel:
        """Return the kernel that maps `source` to `node`."""
        if node is source:
            return algebra.build_scale_kernel(get_sample_shape(node)[0])
        match self.operations[node]:
            case AffineOp(operand, kernel) if operand is source:
                return kernel
            case AffineOp(operand, kernel):
                first = self._compute_kernel(operand, source, max_weights)
                return algebra.compose_kernels(first, kernel, max_weights)
            case SumOp(terms):
                kernels = [
                    self._compute_kernel(term, source, max_weights).scale_output(coefficient)
                    for coefficient, term in terms
                ]
                return algebra.add_kernels(kernels, max_weights)
            case ConcatOp(operands):
                kernels = [self._compute_kernel(x, source, max_weights) for x in operands]
                return algebra.concatenate_kernels(kernels, max_weights)
        raise AssertionError(node)

    def _compute_cost(self, nodes: Iterable[fx.Node]) -> int:
        cost = 0
        for node in nodes:
            operation = self.operations[node]
            if isinstance(operation, AffineOp):
                cost += operation.kernel.weight.numel() * count_pixels(node)
            write_count = len(operation.terms) - 1 if isinstance(operation, SumOp) else 1
            cost += write_count * math.prod(get_sample_shape(node))
        return cost

    def _list_module_names(self, nodes: Sequence[fx.Node]) -> tuple[str, ...]:
        """Return the names of the modules that `nodes` compute, in order of decreasing cost."""
        names: list[str] = []
        for node in sorted(nodes, key=lambda node: -self._compute_cost([node])):
            operation = self.operations[node]
            fused_names = operation.module_names if isinstance(operation, AffineOp) else ()
            names += fused_names or [get_module_name(node)]
        return tuple(dict.fromkeys(names))

    def _insert_node(self, operation: AffineOp, sum_node: fx.Node) -> fx.Node:
        with self._graph.inserting_before(sum_node):
            node = self._graph.call_function(_mark_node_rewritten, operation.operands)
        node.meta = dict(sum_node.meta)
        self.operations[node] = operation
        return node

    def _replace_operation(self, node: fx.Node, operation: LinearOp) -> None:
        """Make `node` compute `operation`, in place so that references to `node` stay valid."""
        previous_inputs = node.all_input_nodes
        self.operations[node] = operation
        node.target = _mark_node_rewritten
        node.args = operation.operands
        node.kwargs = {}
        self.unfused_reasons.pop(node, None)
        self._erase_unused_nodes(previous_inputs)

    def _erase_unused_nodes(self, nodes: list[fx.Node]) -> None:
        while nodes:
            node = nodes.pop()
            if not node.users and not node._erased and node.op != "placeholder":
                nodes += node.all_input_nodes
                self._graph.erase_node(node)
                self.operations.pop(node, None)
