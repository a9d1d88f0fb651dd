"""Analysis of which operators run in INT8, and which values share quantization parameters."""

from collections.abc import Collection
from dataclasses import dataclass, field

import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.decomposition.builder import VIEW_OPERATORS
from repmaf.graph.decomposition.operands import is_constant
from repmaf.quantization.affine import get_sole_consumer
from repmaf.quantization.calibration import Range
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.layers import find_layers, get_layer_name
from repmaf.types import FloatReason

# These operators only select, rearrange or interpolate, so they keep the input's range.
MOVEMENT_OPERATORS = (
    *(*VIEW_OPERATORS, "AveragePool", "DepthToSpace", "MaxPool", "Pad", "Resize", "Slice"),
    *("Split", "Transpose"),
)
CLIPPING_OPERATORS = ("Clip", "Relu")
_ARITHMETIC_OPERATORS = ("Add", "Conv", "Gemm", "MatMul", "Mul", "Sub")
# The operators that only --full-integer quantizes, each with whether it keeps the input's range.
_FULL_INTEGER_OPERATORS = {
    **dict.fromkeys(("Expand", "Gather", "ReduceMax", "ReduceMin", "SpaceToDepth", "Tile"), True),
    **dict.fromkeys(("ArgMax", "Cast", "ReduceMean", "ReduceSum", "Softmax"), False),
}
# LiteRT's kernels require these output ranges.
_FIXED_RANGES = {
    "Cast": (0.0, 255.0),
    "Sigmoid": (0.0, 255 / 256),
    "Softmax": (0.0, 255 / 256),
    "Tanh": (-1.0, 127 / 128),
}


@dataclass
class IntegerRegions:
    """The operators of a graph that run in INT8.

    Attributes:
        input_indices: The indices of the quantized inputs of each integer operator.
        outputs: The values that are quantized directly after their producer.
        range_sources: For each value that shares another's quantization range, that other value.
        fixed_ranges: The ranges that are not calibrated.
        float_reasons: The reason that each other operator on float values is not an integer one.
    """

    input_indices: dict[ir.Node, list[int]] = field(default_factory=dict)
    outputs: set[ir.Value] = field(default_factory=set)
    range_sources: dict[ir.Value, ir.Value] = field(default_factory=dict)
    fixed_ranges: dict[ir.Value, Range] = field(default_factory=dict)
    float_reasons: dict[ir.Node, FloatReason] = field(default_factory=dict)

    def find_range_source(self, value: ir.Value) -> ir.Value:
        """Return the value whose calibrated range `value` uses, which may be `value` itself."""
        while value in self.range_sources:
            value = self.range_sources[value]
        return value

    def list_activations(self) -> list[ir.Value]:
        """Return every value that is quantized and is not a constant, in graph order."""
        values = []
        for node, indices in self.input_indices.items():
            values += [matching.get_input(node, index) for index in indices]
            values += [value for value in node.outputs if value in self.outputs]
        return [value for value in dict.fromkeys(values) if not is_constant(value)]

    def find_overridable_source(self, value: ir.Value) -> ir.Value | None:
        """Return the range source of `value` if it can use the range of the consumer of `value`."""
        while get_sole_consumer(value) and value in self.outputs and value not in self.fixed_ranges:
            if value not in self.range_sources:
                return value
            value = self.range_sources[value]
            if (producer := value.producer()) and len(producer.outputs) > 1:
                break
        return None


def find_integer_regions(
    graph: ir.Graph,
    config: QuantizationConfig,
    fallback_layers: Collection[str] = (),
    minor_layers: Collection[str] = (),
) -> IntegerRegions:
    """Return the integer operators of the canonical `graph`.

    By default, a region starts at each layer, and ends after a global pool or before any operator
    that has no integer kernel. The operators after the last layer stay in float. With
    `config.full_integer` and no `fallback_layers`, every operator that has an integer form is used.

    Args:
        graph: The result of `canonicalize_model`.
        config: The format's scheme.
        fallback_layers: The layers that stay in float for accuracy.
        minor_layers: The layers that stay in float since they have too little work.
    """
    selector = _NodeSelector(graph, config, fallback_layers, minor_layers)
    regions = IntegerRegions()
    for node in graph:
        if not _has_float_operands(node):
            continue
        if reason := selector.explain_float_node(node):
            regions.float_reasons[node] = reason
            continue
        _add_node(regions, node, config)
        if config.scheme.has_integer_maps and node.op_type != "GlobalAveragePool":
            selector.integer_maps.update(node.outputs)
    if config.scheme.has_float_products and not config.full_integer:
        for node in regions.input_indices:
            consumers = node.outputs[0].consumers()
            if node.op_type == "Gemm" and regions.input_indices.keys().isdisjoint(consumers):
                regions.outputs.remove(node.outputs[0])
    return regions


def _has_float_operands(node: ir.Node) -> bool:
    values = filter(None, (*node.inputs[:2], *node.outputs))
    is_float = any(value.dtype in (ir.DataType.FLOAT, None) for value in values)
    return is_float and node.op_type not in ("Constant", "Shape", "Size")


def _list_data_indices(node: ir.Node) -> list[int]:
    if node.op_type == "Cast":
        return []
    is_nary = node.op_type in ("Add", "Concat", "MatMul", "Mul", "Sub")
    return list(range(len(node.inputs) if is_nary else 1))


def _add_node(regions: IntegerRegions, node: ir.Node, config: QuantizationConfig) -> None:
    source, output = matching.get_input(node, 0), node.outputs[0]
    regions.input_indices[node] = _list_data_indices(node)
    if not config.scheme.has_integer_maps or node.op_type == "ArgMax":
        return
    producer = source.producer()
    if node.op_type in CLIPPING_OPERATORS and producer in regions.input_indices:
        assert producer is not None
        if producer.op_type in _ARITHMETIC_OPERATORS and get_sole_consumer(source):
            regions.outputs.remove(source)  # Quantizing to the output's range applies the clip.
            regions.input_indices[node] = []
    elif node.op_type in MOVEMENT_OPERATORS or _FULL_INTEGER_OPERATORS.get(node.op_type):
        regions.range_sources |= dict.fromkeys(node.outputs, source)
    elif node.op_type == "Concat":
        sources = map(regions.find_overridable_source, filter(None, node.inputs))
        regions.range_sources |= dict.fromkeys(filter(None, sources), output)
    elif node.op_type in _FIXED_RANGES:
        regions.fixed_ranges[output] = _FIXED_RANGES[node.op_type]
    regions.outputs.update(node.outputs)


class _NodeSelector:
    """The rules for which nodes run in integers. They must be asked in graph order.

    Attributes:
        integer_maps: The values so far that an integer operator can continue from.
    """

    def __init__(
        self,
        graph: ir.Graph,
        config: QuantizationConfig,
        fallback_layers: Collection[str],
        minor_layers: Collection[str],
    ) -> None:
        self.integer_maps: set[ir.Value | None] = set()
        self._scheme = config.scheme
        self._is_full_integer = config.full_integer and not fallback_layers
        self._layers = {node: get_layer_name(node) for node in find_layers(graph)}
        self._fallback_layers = fallback_layers
        self._minor_layers = minor_layers
        self._body: set[ir.Node] = set()  # The nodes on which a layer or a global pool depends.
        self._output_stage: set[ir.Node] = set()  # Those that only rearrange the graph's outputs.
        for node in reversed(graph):
            is_layer = node in self._layers and self._layers[node] not in minor_layers
            successors = node.successors()
            if is_layer or node.op_type == "GlobalAveragePool" or self._body & {*successors}:
                self._body.add(node)
            if node.op_type in (*VIEW_OPERATORS, "Concat", "Transpose"):
                self._output_stage |= {node} if self._output_stage >= {*successors} else set()

    def explain_float_node(self, node: ir.Node) -> FloatReason | None:
        """Return the reason that `node` stays in float, or None if it runs in integers."""
        if node in self._layers:
            if self._layers[node] in self._fallback_layers:
                return "fallback"
            return "minor" if self._layers[node] in self._minor_layers else None
        if not self._has_integer_kernel(node):
            return "no kernel"
        is_integer = [node.inputs[index] in self.integer_maps for index in _list_data_indices(node)]
        if self._is_full_integer:
            return self._explain_output_stage(node)
        is_fused = node.op_type in CLIPPING_OPERATORS and node.predecessors()
        if node not in self._body and not (is_fused and node.predecessors()[0] in self._layers):
            return "output"
        if node.op_type == "Mul":
            return None if _is_gating(node, is_integer) else "float input"
        return None if all(is_integer) else "float input"

    def _explain_output_stage(self, node: ir.Node) -> FloatReason | None:
        """Keep a Concat of the outputs in float, since boxes and scores must not share a scale."""
        if node not in self._output_stage:
            return None
        producers = [x for x in node.predecessors() if x in self._output_stage]
        is_after_concat = any(x.outputs[0] not in self.integer_maps for x in producers)
        return "joins outputs" if node.op_type == "Concat" or is_after_concat else None

    def _has_integer_kernel(self, node: ir.Node) -> bool:
        operator = node.op_type
        if node.domain or not self._scheme.has_integer_maps:
            return False
        if operator == "Cast":
            source = matching.get_input(node, 0)
            is_image = source.is_graph_input() and source.dtype == ir.DataType.UINT8
            return is_image and self._is_full_integer
        if operator in ("Clip", "Pad"):
            fill = matching.get_constant_input(node, 2) if operator == "Pad" else None
            return all(map(is_constant, filter(None, node.inputs[1:]))) and not (
                fill and fill.any()
            )
        if operator == "Resize" and node.attributes.get_string("mode") == "cubic":
            return False  # Its results may exceed the input's range.
        if operator == "MaxPool" and len(node.outputs) > 1:
            return False
        return (
            operator in (*MOVEMENT_OPERATORS, "Add", "Concat", "GlobalAveragePool", "Mul", "Relu")
            or operator in self._scheme.operators
            or (operator in _FULL_INTEGER_OPERATORS and self._is_full_integer)
        )


def _is_gating(node: ir.Node, is_integer: list[bool]) -> bool:
    """Return whether the Mul `node` has two integer feature maps, or one and a channel gate.

    An activation such as GELU has neither, and stays in float.
    """
    shapes = [matching.get_feature_map_shape(value) for value in node.inputs]
    if not any(is_integer) or any(map(is_constant, filter(None, node.inputs))) or None in shapes:
        return False
    return all(is_integer) or any(shape and shape[1:] == (1, 1) for shape in shapes)
