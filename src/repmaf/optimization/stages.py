"""Stages: the groups of convolutions that share one lowering."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from repmaf.graph import matching
from repmaf.graph.attributes import decode_window_axes


@dataclass(frozen=True)
class Stage:
    """The convolutions that have the same output shape, group count and largest dilation."""

    channels: int
    height: int
    width: int
    groups: int = 1
    dilation: int = 1

    @property
    def key(self) -> str:
        """The stage's key in `Lowering.convolutions`, such as "64x16x16" or "64x16x16g2d3"."""
        groups = f"g{self.groups}" if self.groups > 1 else ""
        dilation = f"d{self.dilation}" if self.dilation > 1 else ""
        return f"{self.channels}x{self.height}x{self.width}{groups}{dilation}"

    @property
    def pixel_count(self) -> int:
        """The number of pixels in each output channel."""
        return self.height * self.width


def get_stage(node: ir.Node) -> Stage | None:
    """Return the stage of `node`, or None unless it is a convolution that can be lowered."""
    shape = matching.get_feature_map_shape(node.outputs[0])
    if shape is None or not matching.is_winograd_conv(node):
        return None
    dilation = max(axis.dilation for axis in decode_window_axes(node))
    return Stage(*shape, node.attributes.get_int("group", 1), dilation)


def count_multiplications(model: ir.Model) -> Counter[Stage]:
    """Return the multiplications per sample in each stage of `model`, before any lowering."""
    counts: Counter[Stage] = Counter()
    for node in model.graph:
        if stage := get_stage(node):
            counts[stage] += matching.get_weight(node).size * stage.pixel_count
    return counts


def find_stages(model: ir.Model) -> list[Stage]:
    """Return the stages of `model`, in order of decreasing multiplication count."""
    return [stage for stage, _ in count_multiplications(model).most_common()]
