"""Einsum and Gemm as MatMul."""

import string

import onnx_ir as ir

from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.operands import get_sizes, multiply_sizes
from repmaf.graph.decomposition.rewriting import define_rule
from repmaf.graph.matching import get_input

_Term = tuple[ir.Value, str]  # An operand, and the label of each of its axes.


@define_rule("Gemm")
def decompose_gemm(graph: ReplacementBuilder, node: ir.Node) -> ir.Value:
    """Apply the transposes, the factors and the bias as separate nodes."""
    factors = [
        graph.add_transpose(get_input(node, index), [1, 0] if is_transposed else [0, 1])
        for index, is_transposed in enumerate(map(node.attributes.get_int, ("transA", "transB")))
    ]
    terms = [graph.add_op("MatMul", *factors), *filter(None, node.inputs[2:])]
    for index, name in enumerate(("alpha", "beta")[: len(terms)]):
        if (factor := node.attributes.get_float(name, 1.0)) != 1:
            terms[index] = graph.add_op("Mul", terms[index], factor)
    return terms[0] if len(terms) == 1 else graph.add_op("Add", *terms)


@define_rule("Einsum")
def decompose_einsum(graph: ReplacementBuilder, node: ir.Node) -> ir.Value | None:
    """Contract the operands from left to right. A diagonal is left unchanged."""
    terms, output = _parse_equation(node)
    if any(len(set(labels)) < len(labels) for _, labels in terms):
        return None
    result, *remaining = terms
    while remaining:
        term = remaining.pop(0)
        needed = output + "".join(labels for _, labels in remaining)
        left = _sum_axes(graph, result, needed + term[1])
        result = _contract_terms(graph, left, _sum_axes(graph, term, needed + left[1]), needed)
    value, labels = _sum_axes(graph, result, output)
    return graph.add_transpose(value, [labels.index(label) for label in output])


def _parse_equation(node: ir.Node) -> tuple[list[_Term], str]:
    """Return the operands and the output's labels, with a digit for each axis of an ellipsis."""
    inputs, arrow, output = node.attributes.get_string("equation", "").partition("->")
    terms, ellipsis = [], ""
    for value, labels in zip(filter(None, node.inputs), inputs.split(","), strict=True):
        labels = labels.replace(" ", "")
        digits = string.digits[: len(get_sizes(value)) - len(labels.replace("...", ""))][::-1]
        terms.append((value, labels.replace("...", digits)))
        ellipsis = max(ellipsis, digits, key=len)
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    return terms, output.replace(" ", "").replace("...", ellipsis)


def _sum_axes(graph: ReplacementBuilder, term: _Term, needed: str) -> _Term:
    value, labels = term
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        value = graph.add_op("ReduceSum", value, axes, keepdims=0)
    return value, "".join(label for label in labels if label in needed)


def _contract_terms(graph: ReplacementBuilder, left: _Term, right: _Term, needed: str) -> _Term:
    batch = [label for label in left[1] if label in right[1] and label in needed]
    summed = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    matrices, free_sizes = [], []
    for (value, labels), groups in ((left, (rows, summed)), (right, (summed, columns))):
        sizes = dict(zip(labels, get_sizes(value), strict=True))
        value = graph.add_transpose(value, [labels.index(x) for x in batch + groups[0] + groups[1]])
        merged = [multiply_sizes(sizes[label] for label in group) for group in groups]
        matrices.append(graph.add_reshape(value, [sizes[label] for label in batch] + merged))
        free_sizes += [sizes[label] for label in rows + columns if label in labels]
    product = graph.add_op("MatMul", *matrices)
    product = graph.add_reshape(product, get_sizes(product)[:-2] + free_sizes)
    return product, "".join(batch + rows + columns)
