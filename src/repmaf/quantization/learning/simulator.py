"""A differentiable simulation of a Q/DQ graph, whose rounding, biases and ranges can be learned."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from repmaf.backends.torch_graph.call import Call
from repmaf.backends.torch_graph.module import TRANSLATIONS, build_rejection
from repmaf.backends.torch_graph.preparation import prepare_graph
from repmaf.backends.torch_graph.quantization import dequantize_constant
from repmaf.graph import matching
from repmaf.graph.builder import run_cleanup_passes
from repmaf.graph.decomposition.operands import require_constant
from repmaf.manifest.inputs import InputSpec
from repmaf.quantization import affine, weights
from repmaf.quantization.calibration import Range
from repmaf.quantization.learning.fake_quantization import fake_quantize
from repmaf.quantization.parameters import QuantizationParameters, QuantizedLayer
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.quantization.qdq import LAYER_KEY, RANGE_KEY, get_clip_bounds

# Each tensor has the shape [samples, *shape], where `shape` is that of the value at batch size 1.
Activations = dict[ir.Value, Tensor]

# One learning rate serves all parameters, so each has a unit of comparable effect.
# A range's unit is the natural logarithm of a factor.
_WEIGHT_UNIT = 0.1  # In quantization steps.
_BIAS_UNIT = 8  # In the input's quantization steps.
_MAX_INITIAL_OFFSET = 0.49


class _LearnedRange(nn.Module):
    """The fake quantization of an activation, with a learned factor for each end of its range."""

    def __init__(self, value_range: Range, bounds: Range, symmetric: bool) -> None:
        super().__init__()
        self.initial = nn.Buffer(torch.tensor(value_range, dtype=torch.float32), persistent=False)
        self.exponents = nn.Parameter(torch.zeros(2))
        self._bounds = bounds
        self._symmetric = symmetric

    def compute_range(self) -> Tensor:
        return (self.initial * self.exponents.exp()).clamp(*self._bounds)

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.compute_range()
        if self._symmetric:
            high = torch.maximum(-low, high)
            return fake_quantize(x, -high, high, 254)
        return fake_quantize(x, low, high, 255)


class _LearnedLayer(nn.Module):
    """A layer's weight in quantization steps, which rounds straight through, and its bias."""

    def __init__(
        self, node: ir.Node, layer: QuantizedLayer, input_scale: float, is_reduced: bool
    ) -> None:
        super().__init__()
        weight, scales = matching.get_weight(node), layer.scales
        steps = affine.scale_output_channels(weight, 1 / scales)
        offsets = (steps - layer.weight).clip(-_MAX_INITIAL_OFFSET, _MAX_INITIAL_OFFSET)
        self.weight_offsets = nn.Parameter(torch.zeros(weight.shape))
        self.bias_offsets = nn.Parameter(torch.zeros(len(weight)))
        constants = {
            "float_weight": weight,
            "float_bias": affine.get_bias(node),
            "initial_steps": layer.weight + offsets,
            "initial_bias": layer.bias,
            "bias_unit": _BIAS_UNIT * input_scale * math.sqrt(weight[0].size) * scales,
            "scales": scales.reshape(-1, *[1] * (weight.ndim - 1)),
            "limits": weights.compute_limits(steps, is_reduced),
        }
        self._constants = nn.Module()
        for name, values in constants.items():
            self._constants.register_buffer(name, _to_tensor(values), persistent=False)

    def compute_operands(self, is_quantized: bool) -> tuple[Tensor, Tensor]:
        constants: Any = self._constants
        if not is_quantized:
            return constants.float_weight, constants.float_bias
        rounded = self._round_steps() + _WEIGHT_UNIT * (
            self.weight_offsets - self.weight_offsets.detach()
        )
        bias = constants.initial_bias + constants.bias_unit * self.bias_offsets
        return rounded * constants.scales, bias

    def export_layer(self) -> QuantizedLayer:
        constants: Any = self._constants
        tensors = (
            self._round_steps().char(),
            constants.scales.flatten(),
            self.compute_operands(True)[1],
        )
        return QuantizedLayer(*(x.detach().cpu().numpy() for x in tensors))

    def _round_steps(self) -> Tensor:
        constants: Any = self._constants
        steps: Tensor = constants.initial_steps + _WEIGHT_UNIT * self.weight_offsets.detach()
        return steps.round_().clamp_(-constants.limits, constants.limits)


def _to_tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))


class QuantizationSimulator(nn.Module):
    """The model of `plan` in PyTorch, with or without its quantization.

    Args:
        quantizer: The source of the model.
        plan: A plan with calibrated parameters.
        spec: The model's input.
        output_names: The values to compute.

    Attributes:
        nodes: The nodes that depend on the input, in order.
        input: The graph's input.
        outputs: The values of `output_names`.

    Raises:
        UnsupportedOperatorError: If a node has no translation to PyTorch.
    """

    def __init__(
        self,
        quantizer: Quantizer,
        plan: QuantizationPlan,
        spec: InputSpec,
        output_names: Sequence[str],
    ) -> None:
        super().__init__()
        model = quantizer.build_annotated_model(plan)
        values = ir.convenience.create_value_mapping(model.graph)
        model.graph.outputs[:] = [values[name] for name in output_names]
        graph = prepare_graph(ir.to_proto(run_cleanup_passes(model)), spec, ())
        self.input, self.outputs = graph.inputs[0], list(graph.outputs)
        self.nodes: list[ir.Node] = []
        self._initial = quantizer.get_parameters(plan)
        self._config = quantizer.config
        self._float_values = ir.convenience.create_value_mapping(
            quantizer.get_float_model(plan).graph
        )
        self._constants = {x: np.array(x.const_value.numpy()) for x in graph.initializers.values()}  # type: ignore[union-attr]
        self._tensors: dict[ir.Value, Tensor] = {}
        self._ranges: dict[str, _LearnedRange] = {}
        self._layers: dict[str, _LearnedLayer] = {}
        for node in graph:
            if node.op_type == "DequantizeLinear" and node.inputs[0] in self._constants:
                self._constants[node.outputs[0]] = dequantize_constant(node).astype(np.float32)
            else:
                self._add_node(node)
        self.learned = nn.ModuleList([*self._ranges.values(), *self._layers.values()])

    def _add_node(self, node: ir.Node) -> None:
        if node.op_type not in TRANSLATIONS:
            raise build_rejection(node, "PyTorch", "it has no equivalent operator")
        self.nodes.append(node)
        name = node.metadata_props.get(RANGE_KEY) or node.metadata_props.get(LAYER_KEY, "")
        producer = self._float_values[name].producer() if name else None
        if node.op_type == "QuantizeLinear":
            if name in self._initial.ranges and name not in self._ranges:
                is_clipped = producer is not None and producer.op_type == "Clip"
                low, high = (
                    get_clip_bounds(producer) if producer and is_clipped else (-np.inf, np.inf)
                )
                bounds, symmetric = (min(low, 0), max(high, 0)), self._config.scheme.symmetric
                self._ranges[name] = _LearnedRange(self._initial.ranges[name], bounds, symmetric)
        elif producer:
            input_scale = require_constant(node.predecessors()[0], 1).item()
            layer, is_reduced = self._initial.layers[name], self._config.has_reduced_weights
            self._layers[name] = _LearnedLayer(producer, layer, input_scale, is_reduced)

    def list_parameters(self, nodes: Iterable[ir.Node]) -> list[nn.Parameter]:
        """Return the parameters that `nodes` use."""
        modules = nn.ModuleList(filter(None, map(self._find_module, nodes)))
        return list(modules.parameters())

    def _find_module(self, node: ir.Node) -> nn.Module | None:
        metadata = node.metadata_props
        return self._ranges.get(metadata.get(RANGE_KEY, "")) or self._layers.get(
            metadata.get(LAYER_KEY, "")
        )

    @torch.no_grad()
    def export_parameters(self) -> QuantizationParameters:
        """Return the current parameters."""
        ranges = {name: tuple(x.compute_range().tolist()) for name, x in self._ranges.items()}
        layers = {name: x.export_layer() for name, x in self._layers.items()}
        initial = self._initial
        return QuantizationParameters({**initial.ranges, **ranges}, {**initial.layers, **layers})

    def run_nodes(
        self,
        nodes: Sequence[ir.Node],
        inputs: Activations,
        outputs: Sequence[ir.Value],
        is_quantized: bool,
    ) -> Activations:
        """Compute `outputs` from `inputs` with `nodes`, as the INT8 model or as the float one."""
        tensors = dict(inputs)
        last_uses = {value: node for node in nodes for value in node.inputs if value not in outputs}
        for node in nodes:
            results = self._run_node(node, tensors, is_quantized)
            tensors.update(
                zip(
                    node.outputs, results if isinstance(results, tuple) else [results], strict=False
                )
            )
            for value in filter(None, node.inputs):
                if last_uses.get(value) is node:
                    tensors.pop(value, None)
        return {value: tensors[value] for value in outputs}

    def _run_node(self, node: ir.Node, tensors: Activations, is_quantized: bool) -> Any:
        x = next(tensors[value] for value in node.inputs if value in tensors)
        module = self._find_module(node)
        if node.op_type == "QuantizeLinear" and is_quantized:
            if module:
                return module(x)
            scale, zero_point = (require_constant(node, index).item() for index in (1, 2))
            low, high = x.new_tensor([-zero_point, 255 - zero_point]) * scale
            return fake_quantize(x, low, high, 255)
        if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
            return x
        if isinstance(module, _LearnedLayer):
            if x.ndim == 5:  # With channels last, a depthwise layer trains several times faster.
                rows = x.flatten(0, 1).contiguous(memory_format=torch.channels_last)
            else:
                rows = x.flatten(0, 1)
            operands = module.compute_operands(is_quantized)
            return _translate_node(node, rows, *operands).unflatten(0, (len(x), -1))
        axes = tuple(0 if value in tensors else None for value in node.inputs)
        inputs = [
            tensors[v] if v in tensors else self._get_constant(v, x.device) for v in node.inputs
        ]
        return torch.vmap(partial(_translate_node, node), axes)(*inputs)

    def _get_constant(self, value: ir.Value | None, device: torch.device) -> Tensor | None:
        if value is not None and value not in self._tensors:
            self._tensors[value] = torch.from_numpy(self._constants[value]).to(device)
        return None if value is None else self._tensors[value]


def _translate_node(node: ir.Node, *operands: Any) -> Any:
    return TRANSLATIONS[node.op_type](Call(node, list(operands), {}))
