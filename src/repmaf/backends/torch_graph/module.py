"""An ONNX graph as a PyTorch module for one sample, for the converters that read PyTorch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from repmaf.backends.torch_graph import layout, operators, quantization, windows
from repmaf.backends.torch_graph.call import Call, Translation
from repmaf.errors import UnsupportedOperatorError
from repmaf.graph import matching
from repmaf.graph.decomposition.builder import get_original_name
from repmaf.manifest.inputs import InputSpec

TRANSLATIONS: dict[str, Translation] = {
    **layout.TRANSLATIONS,
    **operators.TRANSLATIONS,
    **quantization.TRANSLATIONS,
    **windows.TRANSLATIONS,
}


# The operators whose other inputs are read as arrays, or are implied by the output's shape.
_UNARY_OPERATORS = (
    *("CumSum", "DequantizeLinear", "Expand", "Pad", "QuantizeLinear", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "Reshape", "Resize", "Slice", "Split", "Squeeze"),
    *("Tile", "TopK", "Unsqueeze"),
)


def build_example_inputs(spec: InputSpec) -> list[Tensor]:
    """Return one sample of each input in `spec`, with an image in NCHW."""
    inputs = [torch.from_numpy(values) for values in spec.build_example_inputs(1).values()]
    return [inputs[0].permute(0, 3, 1, 2).contiguous()] if spec.kind == "image" else inputs


def build_rejection(node: ir.Node, format_title: str, cause: object) -> UnsupportedOperatorError:
    """Return the error for a `node` that the format can't represent because of `cause`."""
    message = f"{format_title} can't represent this {node.op_type}: {cause}."
    return UnsupportedOperatorError(message, get_original_name(node.outputs[0]))


class Uint8InputWrapper(nn.Module):
    """A cast to float before `module`. LiteRT's converter can't move a transpose across a cast."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, image: Tensor) -> Any:
        return self.module(image.float())


class TorchGraph(nn.Module):
    """A PyTorch module that computes a graph, and takes an image input as NCHW.

    Sizes come from the graph's shapes, so its shape arithmetic is skipped. `forward` raises
    UnsupportedOperatorError for a node that has no translation.

    Args:
        graph: The result of `prepare_graph`.
        format_title: The format's name, for messages.
        translations: The format's own translations, which take precedence over `TRANSLATIONS`.
    """

    def __init__(
        self,
        graph: ir.Graph,
        format_title: str,
        translations: Mapping[str, Translation] | None = None,
    ) -> None:
        super().__init__()
        self._graph = graph
        self._format_title = format_title
        self._translations = {**TRANSLATIONS, **(translations or {})}
        self._buffer_names: dict[ir.Value | None, str] = {}
        self._nodes = [node for node in graph if not matching.is_shape_arithmetic(node)]
        for weight in graph.initializers.values():
            assert weight.const_value is not None
            array = weight.const_value.numpy()
            if array.dtype.kind == "f" or any(_is_data_input(*use) for use in weight.uses()):
                self._register_constant(weight, array)
        for node in graph:
            if node.op_type == "DequantizeLinear" and matching.get_input(node, 0).is_initializer():
                self._register_constant(node.outputs[0], quantization.dequantize_constant(node))
                zero_points = matching.get_constant_input(node, 2)
                self._register_constant(node.inputs[2], np.array(zero_points, np.int64))
        self.eval()

    def _register_constant(self, value: ir.Value | None, array: NDArray[Any]) -> None:
        name = self._buffer_names.setdefault(value, f"constant{len(self._buffer_names)}")
        dtype = np.float32 if array.dtype.kind == "f" else array.dtype
        self.register_buffer(name, torch.from_numpy(np.array(array, dtype)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        tensors: dict[ir.Value | None, Any] = dict(zip(self._graph.inputs, inputs, strict=True))
        tensors |= {value: getattr(self, name) for value, name in self._buffer_names.items()}
        size_sources: dict[str, tuple[Tensor, int]] = {}
        for node in self._nodes:
            operands: list[Any] = [tensors.get(value) for value in node.inputs]
            for index, value in enumerate(node.inputs):
                if quantization.needs_scale_barrier(value, node):
                    operands[index] = operands[index] + quantization.SCALE_BARRIER
                if value and operands[index] is not None and not self._is_nhwc_image(value):
                    for axis, size in enumerate(value.shape or ()):
                        if isinstance(size, ir.SymbolicDim) and size.value:
                            size_sources[size.value] = operands[index], axis
            if matching.is_input_transpose(node):
                results: Any = operands[0]
            elif node.outputs[0] in self._buffer_names:
                weight = tensors[node.outputs[0]]
                if operands[1].ndim:
                    results = quantization.fake_quantize_weight(weight, *operands[1:])
                else:
                    results = quantization.apply_qdq_pair(Call(node, [weight], {}))
            else:
                results = self._apply_node(Call(node, operands, size_sources))
            tensors.update(
                zip(
                    node.outputs, results if isinstance(results, tuple) else [results], strict=False
                )
            )
        return tuple(tensors[output] for output in self._graph.outputs)

    @staticmethod
    def _is_nhwc_image(value: ir.Value) -> bool:
        """Return whether the tensor of `value` is NCHW although its shape in the graph is NHWC."""
        return any(
            matching.is_input_transpose(node)
            or (node.op_type == "Cast" and TorchGraph._is_nhwc_image(node.outputs[0]))
            for node in value.consumers()
        )

    def _apply_node(self, call: Call) -> Any:
        node = call.node
        try:
            if node.domain or node.op_type not in self._translations:
                raise ValueError("it has no equivalent operator")
            self._check_operands(call)
            results = self._translations[node.op_type](call)
            count = len(results) if isinstance(results, tuple) else 1
            if any(x.uses() or x.is_graph_output() for x in node.outputs[count:]):
                raise ValueError(f"only {count} of its {len(node.outputs)} outputs can be computed")
        except (RuntimeError, ValueError) as error:  # PyTorch raises RuntimeError.
            raise build_rejection(node, self._format_title, str(error).rstrip(".")) from None
        return results

    @staticmethod
    def _check_operands(call: Call) -> None:
        for index, value in enumerate(call.node.inputs):
            if value and call.operands[index] is None and _is_data_input(call.node, index):
                raise ValueError("it reads values that are computed from the input size")


def _is_data_input(node: ir.Node, index: int) -> bool:
    if node.op_type == "DequantizeLinear" and matching.get_input(node, 0).is_initializer():
        return False
    return index == 0 or node.op_type not in _UNARY_OPERATORS
