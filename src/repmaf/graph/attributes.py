"""Decoding of node attributes, with ONNX's defaults."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir


@dataclass(frozen=True)
class WindowAxis:
    """The parameters of a convolution or a pool along one spatial axis.

    The defaults are ONNX's, and describe the identity.
    """

    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_begin: int = 0
    pad_end: int = 0


def get_attributes(node: ir.Node) -> dict[str, Any]:
    """Return the values of the attributes that `node` sets, by name."""
    return {name: attribute.value for name, attribute in node.attributes.items()}


def has_attributes(node: ir.Node, **expected: Any) -> bool:
    """Return whether `node` sets every attribute in `expected` to its expected value."""
    return expected.keys() <= node.attributes.keys() and has_default_attributes(node, **expected)


def has_default_attributes(node: ir.Node, **defaults: Any) -> bool:
    """Return whether every attribute in `defaults` is unset on `node`, or has that value."""
    return all(
        np.array_equal(node.attributes[name].value, value)
        for name, value in defaults.items()
        if name in node.attributes
    )


def decode_window_axes(node: ir.Node, rank: int = 2) -> list[WindowAxis]:
    """Return the parameters of the convolution or pool `node` along its `rank` spatial axes.

    `auto_pad` is ignored. The kernel size is 1 if a convolution omits `kernel_shape`.
    """
    kernel_sizes, strides, dilations = (
        node.attributes.get_ints(name, [1] * rank)
        for name in ("kernel_shape", "strides", "dilations")
    )
    pads = node.attributes.get_ints("pads", [0] * 2 * rank)
    return list(map(WindowAxis, kernel_sizes, strides, dilations, pads[:rank], pads[rank:]))


def encode_pads(axes: list[WindowAxis]) -> list[int]:
    """Return the `pads` attribute of `axes`: every leading pad, then every trailing pad."""
    return [*(axis.pad_begin for axis in axes), *(axis.pad_end for axis in axes)]
