"""The opset and IR version of every export, and the conversion of a model to them."""

import onnx
import onnx.inliner
import onnx.version_converter
import onnx_ir as ir

from repmaf.errors import InputError

# Pinned to versions that ONNX Runtime 1.17 loads, since mobile apps often use an old release.
OPSET = 18
IR_VERSION = 8

_RESIZE_MODES_OPSET = 11  # An earlier Resize or Upsample has asymmetric coordinates.
_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}  # Renamed in opset 20.
# These operators exist in OPSET, but with other semantics.
_REDEFINED_OPERATORS = ("GroupNormalization",)
_NEWER_ATTRIBUTE_VALUES = ("wrap", "half_pixel_symmetric")


def convert_to_pinned_opset(model: ir.Model) -> ir.Model:
    """Return `model`, which has only standard operators, with `OPSET` and `IR_VERSION`.

    `model` may be modified. Its values must have their types.

    Raises:
        InputError: If a node has no equivalent in `OPSET`.
        RuntimeError: If ONNX's converter fails.
    """
    opset = model.opset_imports[""]
    model = _upgrade_model(model, opset) if opset < OPSET else _downgrade_model(model, opset)
    model.ir_version = IR_VERSION
    model.opset_imports.clear()
    model.opset_imports[""] = OPSET
    return model


def _upgrade_model(model: ir.Model, opset: int) -> ir.Model:
    model = ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OPSET))
    for node in model.graph.all_nodes():
        if node.op_type == "Resize" and opset < _RESIZE_MODES_OPSET:
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
            node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    return model


def _downgrade_model(model: ir.Model, opset: int) -> ir.Model:
    """Inline the operators that are newer than `OPSET`, and remove the newer attributes.

    ONNX's converter lacks most of these steps. Almost every newer version of an operator only adds
    tensor types.
    """
    op_types = {node.op_type for node in model.graph.all_nodes()}
    if inlined := [("", x) for x in op_types if x in _REDEFINED_OPERATORS or not _is_in_opset(x)]:
        proto = onnx.inliner.inline_selected_functions(
            ir.to_proto(model), inlined, inline_schema_functions=True
        )
        model = ir.from_proto(proto)
    for node in model.graph.all_nodes():
        if not _downgrade_node(node, opset):
            raise InputError(
                f"The {node.op_type} node {node.name} of opset {opset} has no equivalent in opset "
                f"{OPSET}, which repmaf writes. Export the model with opset {OPSET} or lower."
            )
    return model


def _downgrade_node(node: ir.Node, opset: int) -> bool:
    """Convert the attributes of `node` from `opset`, and return whether it is valid in `OPSET`."""
    if not _is_in_opset(node.op_type):
        return False
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    for name, attribute in list(node.attributes.items()):
        if name not in schema.attributes:
            default = onnx.defs.get_schema(node.op_type, opset).attributes[name].default_value
            is_default = default.type and attribute.value == ir.from_proto(default).value
            if not (is_default or (name == "dilations" and set(attribute.value) == {1})):
                return False
            del node.attributes[name]
        elif attribute.type == ir.AttributeType.STRING:
            if attribute.value in _NEWER_ATTRIBUTE_VALUES:
                return False
            if node.op_type == "GridSample" and attribute.value in _GRID_SAMPLE_MODES:
                node.attributes.add(ir.AttrString(name, _GRID_SAMPLE_MODES[attribute.value]))
    return len(node.inputs) <= schema.max_input


def _is_in_opset(op_type: str) -> bool:
    return onnx.defs.has(op_type, OPSET)
