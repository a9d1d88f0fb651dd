"""The layers of a graph, which are its products: their names, and their multiplication counts."""

import math
import re

import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.decomposition.inference import set_input_shapes
from repmaf.graph.decomposition.operands import get_sizes, is_constant

# A rewrite names the weights that it derives `<layer>#<suffix>`, so they keep their layer name.
SUFFIX_SEPARATOR = "#"
PRODUCT_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def get_layer_name(node: ir.Node) -> str:
    """Return the module name of the product `node`, parsed from the name of its weight.

    A product of two activations is named after its output.
    """
    weight = matching.get_input(node, 1)
    name = str((weight if is_constant(weight) else node.outputs[0]).name)
    if (
        node.op_type in ("Gemm", "MatMul")
        and ".weight" not in name
        and SUFFIX_SEPARATOR not in name
    ):
        # Transposing a linear layer's weight loses its name.
        readers = [node] if node.op_type == "Gemm" else node.successors()
        operands = (str(x.name) for reader in readers for x in filter(None, reader.inputs))
        name = next((x for x in operands if x.endswith(".bias")), name)
    name = name.partition(SUFFIX_SEPARATOR)[0]
    return re.sub(r"^network\.(module\.)?|(\.fused)?\.(weight|bias)$", "", name)


def is_weighted_layer(node: ir.Node | None) -> bool:
    """Return whether `node` is a Conv or a Gemm with constant weights of shape [outputs, ...].

    The Conv must be 2D, and the Gemm must have no scale factors.
    """
    if node is None or node.domain or node.op_type not in ("Conv", "Gemm"):
        return False
    weight, bias = (matching.get_constant_input(node, index) for index in (1, 2))
    if weight is None or not all(map(is_constant, filter(None, node.inputs[2:]))):
        return False
    if node.op_type == "Conv":
        return weight.ndim == 4
    attributes = node.attributes
    return (
        (attributes.get_int("transA", 0), attributes.get_int("transB", 0)) == (0, 1)
        and attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1
        and (bias is None or bias.shape == weight.shape[:1])
    )


def is_depthwise_layer(node: ir.Node) -> bool:
    """Return whether each output channel of the weighted layer `node` reads one input channel."""
    return bool(matching.get_weight(node).shape[1] == 1)


def find_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """Return the 2D convolutions of `graph` that have constant weights."""
    return [node for node in graph if node.op_type == "Conv" and is_weighted_layer(node)]


def find_layers(graph: ir.Graph) -> list[ir.Node]:
    """Return the products of `graph` that have an integer form."""
    return [node for node in graph if is_weighted_layer(node) or _is_activation_product(node)]


def _is_activation_product(node: ir.Node) -> bool:
    operands = list(filter(None, node.inputs))
    return node.op_type == "MatMul" and all(
        value.dtype == ir.DataType.FLOAT and not is_constant(value) for value in operands
    )


def map_values_to_layers(graph: ir.Graph) -> dict[str, str]:
    """Return, by value name, the name of the nearest product that computes or precedes it."""
    layers: dict[str, str] = {}
    for node in graph:
        if node.op_type in PRODUCT_OPERATORS:
            layer: str | None = get_layer_name(node)
        else:
            sources = (layers.get(str(value.name)) for value in filter(None, node.inputs))
            layer = next(filter(None, sources), None)
        if layer:
            layers |= {str(value.name): layer for value in node.outputs}
    return layers


def count_multiplications(model: ir.Model) -> dict[str, int]:
    """Return the multiplications per sample of each product and Mul, by the name of its output."""
    model = model.clone()
    shapes = {str(value.name): [1, *get_sizes(value)[1:]] for value in model.graph.inputs}
    set_input_shapes(model, [shapes])
    return {
        str(node.outputs[0].name): _count_node_multiplications(node)
        for node in model.graph
        if node.op_type in (*PRODUCT_OPERATORS, "Div", "Mul")
    }


def _count_node_multiplications(node: ir.Node) -> int:
    values = (*node.inputs[:2], node.outputs[0])
    if not all(value and value.shape is not None and value.shape.is_static() for value in values):
        return 0
    source, weight, output = map(get_sizes, values)
    match node.op_type:
        case "Conv":
            return math.prod(output) * math.prod(weight[1:])
        case "ConvTranspose":
            return math.prod(source) * math.prod(weight[1:])
        case "Gemm":
            return math.prod(source) * output[1]
        case "MatMul":
            return math.prod(output) * source[-1]
    return math.prod(output)
