"""Center splitting: an exact rewrite for a fused kernel whose center taps are outliers.

They become a separate 1x1 convolution, with its own quantization parameters.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from repmaf.graph import matching
from repmaf.graph.builder import GraphBuilder, copy_type_and_shape, replace_value
from repmaf.quantization import weights
from repmaf.quantization.layers import SUFFIX_SEPARATOR, find_convolutions, get_layer_name

# A center tap this many times larger than the other taps reduces their precision by two bits.
_OUTLIER_RATIO = 4


def find_center_outlier_layers(graph: ir.Graph) -> list[str]:
    """Return the 3x3 layers of `graph` in which an output channel has an outlier center tap."""
    return [
        get_layer_name(node)
        for node in filter(matching.is_dense_3x3_conv, find_convolutions(graph))
        if _has_center_outlier(matching.get_weight(node))
    ]


def _has_center_outlier(weight: NDArray[Any]) -> bool:
    magnitudes = np.abs(weight).reshape(*weight.shape[:2], 9)
    off_center_peaks = np.delete(magnitudes, 4, axis=2).max((1, 2))
    return bool((magnitudes.max((1, 2)) > _OUTLIER_RATIO * off_center_peaks).any())


def split_center_taps(graph: ir.Graph, layers: Collection[str], is_reduced: bool = True) -> None:
    """Split each of `layers` into a 1x1 kernel of its quantized center taps and a 3x3 residual.

    `is_reduced` selects the weight range, as in `quantize_weight`.
    """
    builder = GraphBuilder(graph, "c")
    for node in filter(matching.is_dense_3x3_conv, find_convolutions(graph)):
        if get_layer_name(node) in layers:
            _split_layer(builder, node, is_reduced)


def _split_layer(builder: GraphBuilder, node: ir.Node, is_reduced: bool) -> None:
    prefix = get_layer_name(node) + SUFFIX_SEPARATOR
    source = matching.get_input(node, 0)
    output = node.outputs[0]
    weight = matching.get_weight(node)
    center = weight[:, :, 1:2, 1:2]
    scales = weights.compute_min_scales(center, is_reduced).clip(min=1e-30)
    rounded_center = (
        weights.quantize_weight(center, scales, is_reduced) * scales[:, None, None, None]
    )
    residual = weight - np.pad(rounded_center, [(0, 0), (0, 0), (1, 1), (1, 1)])
    center_weight = builder.add_weight(f"{prefix}center", rounded_center)
    residual_weight = builder.add_weight(f"{prefix}residual", residual)
    optional_bias = filter(None, node.inputs[2:])
    terms = (
        builder.add_op("Conv", source, residual_weight, *optional_bias, pads=[1] * 4),
        builder.add_op("Conv", source, center_weight),
    )
    for term in terms:
        copy_type_and_shape(output, term)
    replace_value(output, builder.add_op("Add", *terms))
