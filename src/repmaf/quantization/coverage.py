"""The share of a model's multiplications that are in integers, and its float operators."""

import onnx_ir as ir

from repmaf.graph.decomposition.builder import VIEW_OPERATORS
from repmaf.manifest.schema import FloatOperator, IntegerCoverage
from repmaf.quantization.layers import (
    PRODUCT_OPERATORS,
    count_multiplications,
    find_layers,
    get_layer_name,
    is_weighted_layer,
    map_values_to_layers,
)
from repmaf.quantization.regions import IntegerRegions

# A Gemm or MatMul with less of both the multiplications and the weights is a minor layer.
_MAX_MINOR_FRACTION = 0.01
_NEGLIGIBLE_WEIGHT_COUNT = 2**14


def find_minor_layers(model: ir.Model) -> frozenset[str]:
    """Return the layers whose quantization would cost accuracy, and save no time or memory.

    They are small gates and heads, and the convolution that decodes a detector's box distribution.
    """
    counts = count_multiplications(model)
    layers = find_layers(model.graph)
    sizes = {x: x.inputs[1].const_value.size for x in filter(is_weighted_layer, layers)}  # type: ignore[union-attr]
    max_count, max_size = (_MAX_MINOR_FRACTION * sum(x.values()) for x in (counts, sizes))
    return frozenset(
        get_layer_name(node)
        for node in layers
        if counts.get(str(node.outputs[0].name), 0) < max_count
        and sizes.get(node, 0) <= max(max_size, _NEGLIGIBLE_WEIGHT_COUNT)
        and (node.op_type != "Conv" or any(x.op_type == "Softmax" for x in node.predecessors()))
    )


def measure_coverage(model: ir.Model, regions: IntegerRegions) -> IntegerCoverage:
    """Return the coverage of `regions` in the float `model`. Views compute nothing."""
    counts = count_multiplications(model)
    total = sum(counts.values()) or 1
    layers = map_values_to_layers(model.graph)
    rows: dict[tuple[str, ...], FloatOperator] = {}
    for node, reason in regions.float_reasons.items():
        if node.op_type in VIEW_OPERATORS:
            continue
        name = str(node.outputs[0].name)
        layer = layers.get(name, "the input")
        key = node.op_type, reason, layer if node.op_type in PRODUCT_OPERATORS else ""
        row = rows.get(key) or FloatOperator(
            name=layer, operator=node.op_type, count=0, multiplications=0, reason=reason
        )
        percentage = row.multiplications + 100 * counts.get(name, 0) / total
        rows[key] = row.copy_with(count=row.count + 1, multiplications=percentage)
    operators = sorted(rows.values(), key=lambda row: -row.multiplications)
    return IntegerCoverage(
        multiplications=max(0, 100 - sum(row.multiplications for row in operators)),
        float_operators=tuple(operators),
    )
