"""Edits to the inputs and outputs of a graph: their names, layout and type."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from repmaf.graph.builder import GraphBuilder, copy_type_and_shape, run_cleanup_passes
from repmaf.types import RGB

# These compute the same values from uint8 pixels as from their float32 form.
_PIXEL_MOVING_OPERATORS = ("Gather", "Identity", "Slice", "Transpose")


def rename_interface(
    model: ir.Model, input_names: list[str], output_names: Mapping[str, str]
) -> None:
    """Rename the inputs, and keep and rename the outputs in `output_names`, in place."""
    graph = model.graph
    by_name = {value.name: value for value in graph.outputs}
    graph.outputs[:] = [by_name[name] for name in output_names]
    for index, value in enumerate(graph.outputs):
        if value.producer() is None:  # An input or a constant can't have two names.
            identity = ir.node("Identity", [value])
            copy_type_and_shape(value, identity.outputs[0])
            graph.append(identity)
            graph.outputs[index] = identity.outputs[0]
    values = [*graph.inputs, *graph.outputs]
    for value, name in zip(values, [*input_names, *output_names.values()], strict=True):
        if (initializer := graph.initializers.get(name)) is not None:
            initializer.name = f"{name}/initializer"
        value.name = name
    NameFixPass()(model)  # Renames an intermediate value that has one of the new names.
    run_cleanup_passes(model)


def find_pixel_values(image: ir.Value) -> list[ir.Value]:
    """Return the uint8 `image` and its rearranged copies, or [] unless casts alone consume them."""
    values = [image]
    for value in values:
        if value.is_graph_output():
            return []
        for consumer, index in value.uses():
            if consumer.op_type in _PIXEL_MOVING_OPERATORS and index == 0:
                values += consumer.outputs
            elif consumer.op_type not in ("Cast", "Shape"):
                return []
    return values


def convert_input_to_float(model: ir.Model) -> None:
    """Make the uint8 input of `model` float32, in place. See `find_pixel_values`."""
    for value in find_pixel_values(model.graph.inputs[0]):
        value.type = ir.TensorType(ir.DataType.FLOAT)


def convert_input_to_nchw(model: ir.Model) -> None:
    """Make the NHWC input of `model` NCHW, in place."""
    inner, outer = _replace_input(model, (0, 3, 1, 2), model.graph.inputs[0].dtype)
    builder = GraphBuilder(model.graph, "layout/")
    _connect_input(model, inner, builder.add_op("Transpose", outer, perm=[0, 2, 3, 1]))


def add_image_normalization(model: ir.Model, mean: RGB, std: RGB) -> None:
    """Make `model`, whose input is a normalized NCHW tensor, take uint8 NHWC pixels, in place."""
    inner, outer = _replace_input(model, (0, 2, 3, 1), ir.DataType.UINT8)
    builder = GraphBuilder(model.graph, "image/")
    # The cast is first, since it is TensorRT's only operation on uint8.
    value = builder.add_op("Cast", outer, to=ir.DataType.FLOAT.value)
    value.type, value.shape = inner.type, outer.shape
    value = builder.add_op("Transpose", value, perm=[0, 3, 1, 2])
    for op_type, statistic, identity in (("Sub", mean, 0), ("Div", std, 1)):
        constant = 255 * np.reshape(statistic, (3, 1, 1))
        if (constant != identity).any():
            copy_type_and_shape(inner, value)
            value = builder.add_op(op_type, value, constant)
    _connect_input(model, inner, value)


def _replace_input(
    model: ir.Model, permutation: tuple[int, ...], dtype: ir.DataType | None
) -> tuple[ir.Value, ir.Value]:
    """Replace the only input with one whose axes are permuted. Return the old and the new one."""
    inner = model.graph.inputs[0]
    assert inner.shape is not None
    outer = ir.val(inner.name, dtype, ir.Shape([inner.shape[axis] for axis in permutation]))
    model.graph.inputs[0] = outer
    return inner, outer


def _connect_input(model: ir.Model, inner: ir.Value, value: ir.Value) -> None:
    copy_type_and_shape(inner, value)
    inner.replace_all_uses_with(value)
    model.graph.sort()
