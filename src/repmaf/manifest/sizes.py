"""The sizes at which an export with --dynamic-size is checked."""

from collections.abc import Sequence

from repmaf.errors import InputError
from repmaf.types import MAX_SIDE, MIN_SIDE, Size

# The default sizes, relative to the example. The axes differ, so that a swap of them is detected.
_SMALLER_RATIOS = (0.75, 0.625)
_LARGER_RATIOS = (1.25, 1.5)
_MIN_REDUCIBLE_SIDE = 32  # Many models reduce a smaller input to nothing.


def list_requested_sizes(sizes: Sequence[Size], default: Size) -> list[Size]:
    """Return the unique `sizes` of --sizes except `default`, or raise InputError if it is alone."""
    other_sizes = [size for size in dict.fromkeys(sizes) if size != default]
    if sizes and not other_sizes:
        raise InputError("--sizes has only the default size. Add another, or remove --sizes.")
    return other_sizes


def choose_other_sizes(default: Size, multiple: int) -> tuple[Size, ...]:
    """Return up to two sizes other than `default`, whose sides are odd multiples of `multiple`."""

    def scale_side(side: int, ratio: float) -> int:
        count = int(side * ratio) // multiple | 1
        if ratio < 1 and (side <= _MIN_REDUCIBLE_SIDE or not 3 <= count < side // multiple):
            return scale_side(side, ratio + 1)
        if ratio > 1 and count * multiple <= side:
            count += 2
        return multiple * min(count, (MAX_SIDE // multiple - 1) | 1)

    sizes: list[Size] = []
    for height_ratio, width_ratio in (_SMALLER_RATIOS, _LARGER_RATIOS):
        height, width = scale_side(default[0], height_ratio), scale_side(default[1], width_ratio)
        if height == width:
            width += 2 * multiple if width + 2 * multiple <= MAX_SIDE else -2 * multiple
        sizes.append((width, height) if (height, width) in sizes else (height, width))
    return tuple(size for size in sizes if size != default and min(size) >= MIN_SIDE)
