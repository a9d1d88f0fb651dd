"""The layers in an ncnn .param file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

_MAGIC_NUMBER = "7767517"
# The parameters whose product is a layer's weight count.
_WEIGHT_COUNT_KEYS = {
    "Convolution": ("6",),
    "ConvolutionDepthWise": ("6",),
    "Deconvolution": ("6",),
    "DeconvolutionDepthWise": ("6",),
    "Gemm": ("8", "9"),
    "InnerProduct": ("2",),
}


@dataclass(eq=False)
class Layer:
    type: str
    name: str
    inputs: list[str]
    outputs: list[str]
    parameters: dict[str, str] = field(default_factory=dict)

    @property
    def weight_count(self) -> int:
        keys = _WEIGHT_COUNT_KEYS.get(self.type)
        return math.prod(int(self.parameters.get(key, 0)) for key in keys) if keys else 0


def parse_layers(text: str) -> list[Layer]:
    layers = []
    for line in text.splitlines()[2:]:
        layer_type, name, input_count, output_count, *words = line.split()
        start, end = int(input_count), int(input_count) + int(output_count)
        parameters = dict(word.split("=", 1) for word in words[end:])
        layers.append(Layer(layer_type, name, words[:start], words[start:end], parameters))
    return layers


def format_layers(layers: Sequence[Layer]) -> str:
    lines = [_MAGIC_NUMBER, f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for layer in layers:
        counts = f"{len(layer.inputs)} {len(layer.outputs)}"
        parameters = (f"{key}={value}" for key, value in layer.parameters.items())
        words = layer.type.ljust(24), layer.name.ljust(24), counts
        lines.append(" ".join([*words, *layer.inputs, *layer.outputs, *parameters]))
    return "\n".join([*lines, ""])
