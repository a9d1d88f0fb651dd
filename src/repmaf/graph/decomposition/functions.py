"""Operators that ONNX defines in terms of others, such as Selu, ReduceL2 and GroupNormalization."""

from typing import Any

import onnx
import onnx_ir as ir

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.builder import ReplacementBuilder
from repmaf.graph.decomposition.inference import find_schema
from repmaf.graph.decomposition.rewriting import define_rule


@define_rule()
def inline_function(graph: ReplacementBuilder, node: ir.Node) -> list[ir.Value] | None:
    """Replace `node` with its definition in the ONNX standard, if it has one."""
    schema: Any = find_schema(node, graph.opset)
    function = schema and _find_function(schema, node, graph.opset)
    if not function:
        return None
    arguments = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    } | get_attributes(node)
    values = dict(zip(function.input, node.inputs, strict=False))
    for proto in function.node:
        attributes = {
            x.name: arguments.get(x.ref_attr_name)
            if x.ref_attr_name
            else ir.serde.deserialize_attribute(x).value
            for x in proto.attribute
        }
        operands = [values.get(name) for name in proto.input]
        results = graph.add_node(proto.op_type, operands, attributes, len(proto.output))
        values.update(zip(proto.output, results, strict=True))
    return list(filter(None, map(values.get, function.output)))


def _find_function(schema: Any, node: ir.Node, opset: int) -> onnx.FunctionProto | None:
    opset = max(opset, schema.since_version)
    if versions := [x for x in schema.function_opset_versions if x <= opset]:
        content = schema.get_function_with_opset_version(max(versions))
    elif versions := [x for x in schema.context_dependent_function_opset_versions if x <= opset]:
        types = [ir.serde.serialize_value(x).type if x else onnx.TypeProto() for x in node.inputs]
        content = schema.get_context_dependent_function_with_opset_version(
            max(versions),
            ir.serde.serialize_node(node).SerializeToString(),
            [x.SerializeToString() for x in types],
        )
    else:
        return None
    function = onnx.FunctionProto.FromString(content)
    has_subgraph = any(x.HasField("g") for proto in function.node for x in proto.attribute)
    return function if function.node and not has_subgraph else None
