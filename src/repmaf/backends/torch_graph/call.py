"""A node with its operands, as the functions that translate it to PyTorch receive it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from torch import Tensor

from repmaf.graph.attributes import get_attributes
from repmaf.graph.decomposition.operands import DYNAMIC, NotStaticError, get_sizes

# For each symbolic size, a tensor and an axis that have it.
SizeSources = Mapping[str, tuple[Tensor, int]]


@dataclass(frozen=True)
class Call:
    """A node and its operands.

    Attributes:
        node: The node.
        operands: The tensor of each input, or None if it is omitted or is shape arithmetic.
        size_sources: The tensors from which a size that is not static can be read.
    """

    node: ir.Node
    operands: list[Any]
    size_sources: SizeSources

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the node sets."""
        return get_attributes(self.node)

    def get_operands(self, count: int) -> list[Any]:
        """Return the first `count` operands, padded with None."""
        return [*self.operands, *[None] * count][:count]

    def get_output_size(self, axis: int) -> Any:
        """Return the size of the output's `axis`, which may be read from another tensor."""
        size = self.find_output_size(axis)
        if size is None:
            raise NotStaticError(f"the size of its axis {axis} is not that of an earlier tensor")
        return size

    def find_output_size(self, axis: int) -> Any:
        """Return what `get_output_size` does, or None instead of raising."""
        output = self.node.outputs[0]
        if (size := get_sizes(output)[axis]) != DYNAMIC:
            return size
        source = self.size_sources.get(str(output.shape[axis]))  # type: ignore[index]
        return None if source is None else source[0].size(source[1])


# Returns the node's output or a tuple of its outputs. Raises ValueError for an unsupported form.
Translation = Callable[[Call], Any]
