"""Exact ONNX-to-ONNX lowering of 3x3 convolutions to Winograd's algorithm.

The operators between lowered convolutions are rewritten for the pixel-major layout too, so that the
feature maps are not converted back to NCHW.
"""

import json
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from repmaf.backends.onnx.artifact import ROW_ORDERS_KEY
from repmaf.graph import matching
from repmaf.graph.attributes import decode_window_axes, get_attributes
from repmaf.graph.builder import GraphBuilder, copy_type_and_shape, run_cleanup_passes
from repmaf.manifest.schema import Lowering
from repmaf.optimization import pixel_major
from repmaf.optimization.micro_batches import build_micro_batch_loop
from repmaf.optimization.pixel_major import Indices, PixelMajorTensor
from repmaf.optimization.stages import Stage, find_stages, get_stage
from repmaf.optimization.winograd import LOWERINGS, AxisTiling, WinogradVariant, convolve_2d
from repmaf.optimization.winograd_1d import convolve_1d
from repmaf.types import LoweringName

# These operators keep the padding rows finite.
_ELEMENTWISE_OPERATORS = (
    "Add",
    "Clip",
    "Div",
    "Erf",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Mul",
    "Relu",
    "Sigmoid",
)


def build_uniform_lowering(
    model: ir.Model, name: LoweringName | None, chunk: int | None = None
) -> Lowering:
    """Return a lowering that applies the variant `name` to every stage of `model`.

    If `name` is None, no stage is lowered. `chunk` is the micro-batch size.
    """
    convolutions = {stage.key: name for stage in find_stages(model)} if name else {}
    return Lowering(convolutions=convolutions, chunk=chunk)


def lower_model(model: ir.Model, lowering: Lowering, blocks: Collection[str] = ()) -> ir.Model:
    """Apply `lowering` to a copy of `model`.

    Args:
        model: An FP32 model with inferred shapes.
        lowering: The Winograd variant of each stage, and the micro-batch size.
        blocks: The names of the values that the parity check reads. They keep their names, and
            the metadata records the row order of those that become pixel-major.

    Returns:
        A model with the same inputs and outputs.
    """
    lowered = model.clone()
    rewriter = _PixelMajorRewriter(lowered.graph, lowering, blocks)
    for node in list(lowered.graph):
        rewriter.rewrite_node(node)
    run_cleanup_passes(lowered)
    if lowering.chunk:
        lowered.graph = build_micro_batch_loop(lowered.graph, lowering.chunk)
    row_orders = {name: order.tolist() for name, order in rewriter.row_orders.items()}
    lowered.metadata_props[ROW_ORDERS_KEY] = json.dumps(row_orders, separators=(",", ":"))
    return lowered


class _PixelMajorRewriter:
    """A rewriter of nodes, in topological order, to the pixel-major layout.

    Each pixel-major result is also converted to NCHW for the consumers that are not rewritten.
    `run_cleanup_passes` removes the conversions that are unused.
    """

    def __init__(self, graph: ir.Graph, lowering: Lowering, blocks: Collection[str]) -> None:
        self.row_orders: dict[str, Indices] = {}
        self._builder = GraphBuilder(graph, "rows/")
        self._lowering = lowering
        self._blocks = blocks
        self._tensors: dict[ir.Value | None, PixelMajorTensor] = {}  # Keyed by the NCHW value.

    def rewrite_node(self, node: ir.Node) -> None:
        """Replace the output of `node` if the node has a pixel-major form."""
        output = node.outputs[0]
        shape = matching.get_feature_map_shape(output)
        if shape is None:
            return
        if matching.is_spatial_mean(node) and node.inputs[0] in self._tensors:
            mean = pixel_major.compute_spatial_mean(self._builder, self._tensors[node.inputs[0]])
            _replace_output(output, self._builder.add_reshape(mean, -1, *shape))
            return
        result = self._convert_node(node, shape)
        if result is None:
            return
        if output.name and output.name in self._blocks:
            result = pixel_major.apply_deferred_ops(self._builder, result)
            self.row_orders[output.name] = result.order
            (result.windows or result.value).name = output.name
        nchw = pixel_major.to_nchw(self._builder, result)
        self._tensors[nchw] = result
        _replace_output(output, nchw)

    def _convert_node(self, node: ir.Node, shape: tuple[int, int, int]) -> PixelMajorTensor | None:
        stage = get_stage(node)
        if stage and stage.key in self._lowering.convolutions:
            variant = LOWERINGS[self._lowering.convolutions[stage.key]]
            return self._convert_conv(node, stage, variant)
        if node.domain or not any(value in self._tensors for value in node.inputs):
            return None
        channels, height, width = shape
        return (
            self._convert_binary_op(node)
            or self._convert_gating(node, channels)
            or self._convert_unary_op(node, height, width)
        )

    def _convert_conv(
        self, node: ir.Node, stage: Stage, variant: WinogradVariant
    ) -> PixelMajorTensor:
        source = self._to_pixel_major(node.inputs[0])
        weight = matching.get_input(node, 1)
        bias = node.inputs[2] if len(node.inputs) > 2 else None
        axes = [
            AxisTiling(input_size, output_size, axis.pad_begin, axis.dilation, variant.tile_size)
            for input_size, output_size, axis in zip(
                source.order.shape,
                (stage.height, stage.width),
                decode_window_axes(node),
                strict=True,
            )
        ]
        if variant.is_1d:
            return convolve_1d(self._builder, source, weight, bias, axes)
        return convolve_2d(self._builder, source, weight, bias, axes, variant.uses_gather)

    def _convert_binary_op(self, node: ir.Node) -> PixelMajorTensor | None:
        """Convert an Add or a Mul of two feature maps, if neither is broadcast."""
        if node.op_type not in ("Add", "Mul"):
            return None
        if not all(_has_output_shape(value, node) for value in node.inputs):
            return None
        first, second = map(self._to_pixel_major, node.inputs)
        if node.op_type == "Add":
            return pixel_major.add_tensors(self._builder, first, second)
        if not (np.array_equal(first.order, second.order) and first.row_count == second.row_count):
            return None
        factor = pixel_major.apply_deferred_ops(self._builder, second).value
        return pixel_major.apply_elementwise_op(self._builder, first, "Mul", factor)

    def _convert_gating(self, node: ir.Node, channels: int) -> PixelMajorTensor | None:
        """Convert a Mul of a pixel-major feature map and a channel gate, in either order."""
        if node.op_type != "Mul":
            return None
        for value, gate in (node.inputs, node.inputs[::-1]):
            is_gating = _has_output_shape(value, node) and matching.is_channel_gate(gate, channels)
            if is_gating and value in self._tensors and gate is not None:
                return pixel_major.multiply_by_gate(self._builder, self._tensors[value], gate)
        return None

    def _convert_unary_op(self, node: ir.Node, height: int, width: int) -> PixelMajorTensor | None:
        """Convert an operator whose only feature map input is its first."""
        source = self._tensors.get(node.inputs[0])
        if source is None:
            return None
        scalars = [value for value in node.inputs[1:] if value and value.shape == ir.Shape([])]
        if node.op_type in _ELEMENTWISE_OPERATORS and len(scalars) == len(node.inputs) - 1:
            return pixel_major.apply_elementwise_op(
                self._builder, source, node.op_type, *scalars, **get_attributes(node)
            )
        if matching.is_max_pool_2x2(node):
            return pixel_major.max_pool_2x2(self._builder, source, height, width)
        if matching.is_upsample_2x(node):
            return replace(source, order=source.order.repeat(2, axis=0).repeat(2, axis=1))
        if matching.is_crop(node):
            return replace(source, order=source.order[:height, :width])
        return None

    def _to_pixel_major(self, value: ir.Value | None) -> PixelMajorTensor:
        shape = matching.get_feature_map_shape(value)
        assert value is not None
        assert shape is not None
        return self._tensors.get(value) or pixel_major.from_nchw(self._builder, value, *shape)


def _has_output_shape(value: ir.Value | None, node: ir.Node) -> bool:
    """Return whether `node` reads `value` without broadcasting it, even along the batch axis."""
    if value is None or not value.shape or value.shape[0] == 1:
        return False
    return matching.get_feature_map_shape(value) == matching.get_feature_map_shape(node.outputs[0])


def _replace_output(old: ir.Value, new: ir.Value) -> None:
    """Replace every use of `old` with `new`, which takes its name only if it is a graph output."""
    copy_type_and_shape(old, new)
    if old.is_graph_output():
        new.name = old.name
    old.replace_all_uses_with(new, replace_graph_outputs=True)
