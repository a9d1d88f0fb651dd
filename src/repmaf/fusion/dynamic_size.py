"""Finding the heights and widths at which a model's traced graph is valid."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from repmaf.errors import InputError
from repmaf.fusion.capture import prepare_for_tracing, trace_model
from repmaf.fusion.guards import InputShape, find_invalid_shape, get_input_shape, resize_example
from repmaf.manifest.sizes import choose_other_sizes
from repmaf.types import MAX_SIDE, Size
from repmaf.utils.module_copy import copy_module


def resolve_dynamic_sizes(
    model: nn.Module, example: Sequence[Tensor], sizes: Sequence[Size]
) -> tuple[tuple[Size, ...], int]:
    """Return the other sizes to check, and the number that each side must be a multiple of.

    Args:
        model: The unfused model.
        example: A batch of each input, at the default size.
        sizes: The sizes that the user listed. If there are none, two odd multiples are chosen.

    Raises:
        InputError: If no single graph computes `model` at those sizes.
    """
    model = prepare_for_tracing(model, example, is_size_dynamic=True)
    default = get_input_shape(example)
    assert default.size is not None
    trace = partial(trace_model, model, example, is_size_dynamic=True)
    traced = trace(default)
    common_divisor = math.gcd(*default.size, *(side for size in sizes for side in size))
    reason = ""
    for multiple in (x for x in range(1, common_divisor + 1) if common_divisor % x == 0):
        other_sizes = tuple(sizes) or choose_other_sizes(default.size, multiple)
        if not other_sizes:
            continue
        next_size = default.size[0] + multiple, default.size[1] + multiple
        # Running the model rejects most multiples much faster than tracing it again does.
        if failure := _find_failing_size(model, example, (*other_sizes, next_size)):
            reason = failure
            continue
        shapes = _list_shapes(default.size, other_sizes, multiple)
        violation = find_invalid_shape(traced, trace, shapes)
        if violation is None:
            return other_sizes, multiple
        shape, condition = violation
        reason = f"its graph is valid only if {condition}, which is false at {shape.size_text}"
    raise InputError(
        f"--dynamic-size can't export the model: {reason}. Remove any condition or loop on the "
        "height and width from forward(), change --sizes, or export each size with --input-size."
    )


def _list_shapes(default: Size, other_sizes: Sequence[Size], multiple: int) -> list[InputShape]:
    """Return `other_sizes`, and each larger multiple on either axis and on both, nearest first."""
    smallest = min(side for size in (default, *other_sizes) for side in size)
    sides = range(smallest, MAX_SIDE + 1, multiple)
    sizes = {*other_sizes}
    for side in sides:
        sizes |= {(side, default[1]), (default[0], side), (side, side)}
    return [InputShape(2, size) for size in sorted(sizes, key=partial(math.dist, default))]


def _find_failing_size(model: nn.Module, example: Sequence[Tensor], sizes: Sequence[Size]) -> str:
    """Return the reason that `model` fails on one of `sizes`, or "" if it runs on all."""
    model = copy_module(model)  # A forward pass may fill a cache.
    for size in sizes:
        shape = InputShape(1, size)
        try:
            with torch.no_grad():
                model(*(x.zero_() for x in resize_example(example, shape)))
        except Exception as error:  # User code can raise any exception.
            message = str(error).strip().partition("\n")[0].rstrip(".")
            return f"it fails at {shape.size_text} with {type(error).__name__}: {message}"
    return ""
