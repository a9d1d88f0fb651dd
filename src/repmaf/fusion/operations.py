"""Recognition of graph nodes as linear operations on NCHW feature maps.

An [N, C] tensor is treated as a feature map with one pixel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx

from repmaf.fusion import algebra
from repmaf.fusion.algebra import Kernel, NotFusableError, Pair

aten = torch.ops.aten
CONVOLUTIONS = (aten.conv2d.default, aten.conv2d.padding, aten.convolution.default)
_OPERAND_SIGNS = {aten.add: (1, 1), aten.sub: (1, -1), aten.rsub: (-1, 1)}

Term = tuple[float, fx.Node]  # A coefficient and its operand.


@dataclass(frozen=True)
class AffineOp:
    """The convolution of `source` with `kernel`."""

    source: fx.Node
    kernel: Kernel
    module_names: tuple[str, ...] = ()  # The modules fused into it, in order of decreasing cost.

    @property
    def operands(self) -> tuple[fx.Node, ...]:
        return (self.source,)


@dataclass(frozen=True)
class SumOp:
    """A weighted sum of tensors of the same shape."""

    terms: tuple[Term, ...]

    @property
    def operands(self) -> tuple[fx.Node, ...]:
        return tuple(operand for _, operand in self.terms)


@dataclass(frozen=True)
class ConcatOp:
    """A concatenation along the channel axis."""

    operands: tuple[fx.Node, ...]


LinearOp = AffineOp | SumOp | ConcatOp


def get_sample_shape(node: fx.Node) -> tuple[int, ...]:
    """Return the per-sample shape of `node`, or () unless it is a static 2D or 4D float tensor."""
    value = node.meta.get("val")
    if not isinstance(value, Tensor) or value.ndim not in (2, 4) or not value.is_floating_point():
        return ()
    return tuple(value.shape[1:]) if all(type(size) is int for size in value.shape[1:]) else ()


def count_pixels(node: fx.Node) -> int:
    """Return the height times the width of the output of `node`."""
    return math.prod(get_sample_shape(node)[1:])


def get_module_name(node: fx.Node) -> str:
    """Return the path of the innermost module of `node`, or the node's name in the root module."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1] if paths else "") or node.name


class GraphAnalysis:
    """The constants and linear operations of a traced graph.

    Attributes:
        operations: The linear operation of each node that computes one.
        unsupported_reasons: The reason for each node that has a linear operator but no kernel.
        constants: The value of each node that doesn't depend on the inputs.
    """

    def __init__(self, traced: fx.GraphModule) -> None:
        self.operations: dict[fx.Node, LinearOp] = {}
        self.unsupported_reasons: dict[fx.Node, str] = {}
        self.constants: dict[fx.Node, Any] = {}
        self._traced = traced
        for node in traced.graph.nodes:
            try:
                if not self._fold_constant(node) and (operation := self._match_operation(node)):
                    self.operations[node] = operation
            except NotFusableError as error:
                self.unsupported_reasons[node] = str(error)

    def get_arguments(self, node: Any) -> dict[str, Any]:
        """Return the arguments of `node` by name, with defaults, and with constants as tensors."""
        schema = node.target._schema.arguments
        arguments = {argument.name: argument.default_value for argument in schema}
        arguments |= dict(zip(arguments, node.args, strict=False)) | node.kwargs
        return dict(fx.map_arg(arguments, lambda value: self.constants.get(value, value)))

    @torch.no_grad()
    def _fold_constant(self, node: fx.Node) -> bool:
        """Evaluate `node` if it is constant, and return whether it is.

        A weight may be computed from other weights, as in a frozen batch normalization.
        """
        if node.op == "get_attr":
            self.constants[node] = attrgetter(str(node.target))(self._traced)
        elif (
            callable(node.target)
            and torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
            and all(source in self.constants for source in node.all_input_nodes)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.constants.__getitem__)
            self.constants[node] = node.target(*args, **kwargs)
        return node in self.constants

    def _match_operation(self, node: fx.Node) -> LinearOp | None:
        if not isinstance(node.target, torch._ops.OpOverload) or not get_sample_shape(node):
            return None
        operator = node.target.overloadpacket
        arguments = self.get_arguments(node)
        if operator in (*_OPERAND_SIGNS, aten.mul, aten.div) and not arguments.get("rounding_mode"):
            return _match_arithmetic(node, operator, arguments)
        if operator is aten.cat:
            return _match_concatenation(node, arguments)
        if operator in (aten.sum, aten.mean):
            return self._match_stack_reduction(node, operator, arguments)
        source, *parameters = arguments.values()
        if not _is_compatible_operand(source, node):
            return None
        if any(isinstance(value, fx.Node) for value in parameters):
            if node.target in CONVOLUTIONS:
                raise NotFusableError("its kernel depends on the input")
            return None
        kernel = _match_kernel(node, operator, source, arguments)
        return AffineOp(source, kernel) if kernel else None

    def _match_stack_reduction(
        self, node: fx.Node, operator: Any, arguments: dict[str, Any]
    ) -> SumOp | None:
        """Match a sum or mean over the axis that `torch.stack` created."""
        stack = arguments["self"]
        if getattr(stack, "target", None) is not aten.stack.default or len(stack.users) > 1:
            return None
        operands, axis = self.get_arguments(stack).values()
        if arguments.get("dim") != [axis] or not all(_has_same_shape(x, node) for x in operands):
            return None
        coefficient = 1 / len(operands) if operator is aten.mean else 1
        return SumOp(tuple((coefficient, operand) for operand in operands))


def _match_concatenation(node: fx.Node, arguments: dict[str, Any]) -> ConcatOp | None:
    operands = tuple(arguments["tensors"])
    is_channel_axis = arguments["dim"] % (len(get_sample_shape(node)) + 1) == 1
    if is_channel_axis and all(_is_compatible_operand(operand, node) for operand in operands):
        return ConcatOp(operands)
    return None


def _match_kernel(
    node: fx.Node, operator: Any, source: fx.Node, arguments: dict[str, Any]
) -> Kernel | None:
    """Return the kernel that `node` applies to `source`, or None for another operator."""
    channels, *input_size = get_sample_shape(source)
    if operator is aten.neg:
        return algebra.build_scale_kernel(channels, -1)
    if operator is aten.batch_norm and not arguments["training"]:
        names = "running_mean", "running_var", "weight", "bias", "eps"
        return algebra.build_batch_norm_kernel(*(arguments[name] for name in names))
    if not input_size:
        if operator is not aten.linear:
            return None
        return algebra.build_conv_kernel(arguments["weight"][..., None, None], arguments["bias"])
    if node.target in CONVOLUTIONS and not arguments.get("transposed"):
        return _convert_conv(arguments)
    if operator is aten.avg_pool2d:
        return _convert_average_pool(channels, input_size, get_sample_shape(node)[1:], arguments)
    if operator in (aten.pad, aten.constant_pad_nd):
        return _convert_pad(channels, arguments)
    return None


def _convert_conv(arguments: dict[str, Any]) -> Kernel:
    weight = arguments["weight"]
    padding = arguments["padding"]
    dilation = algebra.to_pair(arguments["dilation"])
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
        pad_begin = tuple(total // 2 for total in totals)
        pad_end = tuple(total - total // 2 for total in totals)
    elif isinstance(padding, list) and len(padding) == 4:  # The `pads` of an ONNX node.
        pad_begin, pad_end = tuple(padding[:2]), tuple(padding[2:])
    else:
        pad_begin = pad_end = algebra.to_pair(0 if padding == "valid" else padding)
    return algebra.build_conv_kernel(
        weight,
        arguments["bias"],
        stride=algebra.to_pair(arguments["stride"]),
        pad_begin=pad_begin,
        pad_end=pad_end,
        dilation=dilation,
        groups=arguments["groups"],
    )


def _convert_average_pool(
    channels: int, input_size: Sequence[int], output_size: Pair, arguments: dict[str, Any]
) -> Kernel:
    size = algebra.to_pair(arguments["kernel_size"])
    padding = algebra.to_pair(arguments["padding"])
    stride = algebra.to_pair(arguments["stride"] or size)
    divisor = arguments["divisor_override"]
    # With `ceil_mode`, a larger output has partial windows.
    floor_size = tuple(
        (length + 2 * pad - window) // step + 1
        for length, pad, window, step in zip(input_size, padding, size, stride, strict=True)
    )
    has_constant_divisor = output_size == floor_size and bool(
        divisor or arguments["count_include_pad"] or not any(padding)
    )
    return algebra.build_average_pool_kernel(
        channels, size, stride, padding, divisor, has_constant_divisor
    )


def _convert_pad(channels: int, arguments: dict[str, Any]) -> Kernel | None:
    left, right, top, bottom, *other_pads = list(arguments["pad"]) + [0] * 2
    if any(other_pads) or min(left, right, top, bottom) < 0:
        return None
    if arguments["value"]:
        raise NotFusableError("it pads with a nonzero value, so the border would differ")
    mode = arguments.get("mode", "constant").replace("constant", "zeros")
    identity = algebra.build_scale_kernel(channels)
    return replace(identity, pad_begin=(top, left), pad_end=(bottom, right), padding_mode=mode)


def _match_arithmetic(node: fx.Node, operator: Any, arguments: dict[str, Any]) -> LinearOp | None:
    """Match a sum of two tensors, or a tensor combined with a per-channel constant."""
    x, y = arguments["self"], arguments["other"]
    alpha = arguments.get("alpha", 1)
    if isinstance(alpha, fx.Node):
        return None
    is_additive = operator in _OPERAND_SIGNS
    signs = _OPERAND_SIGNS.get(operator, (1, 1))
    factors = (signs[0] * alpha, 1) if operator is aten.rsub else (1, signs[1] * alpha)
    if _has_same_shape(x, node) and _has_same_shape(y, node):
        return SumOp(((factors[0], x), (factors[1], y))) if is_additive else None
    if _has_same_shape(y, node) and operator is not aten.div:
        x, y = y, x
        factors = factors[::-1]
    values = _match_channel_constant(y, node) if _has_same_shape(x, node) else None
    if values is None:
        return None
    channels = get_sample_shape(node)[0]
    if is_additive:
        return AffineOp(x, algebra.build_scale_kernel(channels, factors[0], factors[1] * values))
    scale = 1 / values if operator is aten.div else values
    if not scale.isfinite().all():
        return None
    return AffineOp(x, algebra.build_scale_kernel(channels, scale))


def _match_channel_constant(value: Any, node: fx.Node) -> Tensor | None:
    """Return `value` as a vector if it is a finite constant that varies only by channel."""
    if isinstance(value, fx.Node):
        return None
    values = algebra.to_float64(torch.as_tensor(value, dtype=torch.float64))
    shape = (1,) * (len(get_sample_shape(node)) + 1 - values.ndim) + tuple(values.shape)
    return values.flatten() if shape[1] == values.numel() and values.isfinite().all() else None


def _is_compatible_operand(value: Any, node: fx.Node) -> bool:
    """Return whether `value` is a node with the rank, dtype and batch size of `node`."""
    if not isinstance(value, fx.Node):
        return False
    if len(get_sample_shape(value)) != len(get_sample_shape(node)):
        return False
    operand, result = value.meta["val"], node.meta["val"]
    return bool(operand.dtype == result.dtype and str(operand.shape[0]) == str(result.shape[0]))


def _has_same_shape(value: Any, node: fx.Node) -> bool:
    return _is_compatible_operand(value, node) and get_sample_shape(value) == get_sample_shape(node)
