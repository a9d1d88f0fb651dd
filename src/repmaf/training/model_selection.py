"""Selection of the default network for a dataset, a device and a time limit.

Nothing is timed: the same arguments always select the same network. The network is a plain stack
of 3x3 convolutions, which has a low training and inference cost.
"""

import math

import torch

from repmaf.models.spec import ARCHITECTURES, ModelSpec
from repmaf.types import Size

MODEL_NAME = "vgg"
# A 2x2 max-pool precedes each group of blocks.
_STEM_WIDTH = 48
_GROUP_WIDTHS = ((64, 64), (128, 128, 128), (256,))
_MAX_FIRST_GROUP_SIDE = 28  # Larger feature maps get additional one-block groups.
_MIN_POOLED_SIDE = 2
_MAX_WIDTH_FOR_CLASSES = 1024

_WIDTH_MULTIPLIERS = (0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
_MIN_IMAGES_TO_WIDEN = 10_000  # Per unit of the multiplier, for multipliers above 1.
_MIN_IMAGES_FOR_FULL_WIDTH = 1000
_MIN_EPOCHS = 24  # A narrower network is selected if fewer epochs fit the time limit.
# Nominal training throughput, in forward-pass multiplications per second.
_CPU_THREAD_THROUGHPUT = 16e9
_GPU_THROUGHPUT = 1e12
# Without a time limit, the selection does not depend on the thread count.
_DEFAULT_CPU_THREAD_MINUTES = 100
_DEFAULT_GPU_MINUTES = 10


def select_model_spec(
    image_count: int,
    input_size: Size,
    class_count: int,
    device: torch.device,
    worker_count: int,
    minutes: float | None,
) -> ModelSpec:
    """Return the widest network that `image_count` and `minutes` allow, or else the narrowest.

    `worker_count` is the number of GPUs or CPU threads, over all processes.
    """
    max_multiplier = max(1.0, image_count / _MIN_IMAGES_TO_WIDEN)
    if image_count < _MIN_IMAGES_FOR_FULL_WIDTH:
        max_multiplier = _WIDTH_MULTIPLIERS[0]
    if device.type == "cuda":
        budget = _GPU_THROUGHPUT * 60 * (minutes or _DEFAULT_GPU_MINUTES) * worker_count
    elif minutes:
        budget = _CPU_THREAD_THROUGHPUT * 60 * minutes * worker_count
    else:
        budget = _CPU_THREAD_THROUGHPUT * 60 * _DEFAULT_CPU_THREAD_MINUTES
        max_multiplier = min(max_multiplier, 1.0)
    for multiplier in reversed(_WIDTH_MULTIPLIERS):
        spec = _build_spec(multiplier, input_size, class_count)
        cost = _MIN_EPOCHS * image_count * count_multiplications(spec, input_size)
        if multiplier <= max_multiplier and cost <= budget:
            break
    return spec


def count_multiplications(spec: ModelSpec, input_size: Size) -> int:
    """Count the multiplications per image of a VGG network that has one block per stage."""
    pixel_count = math.prod(input_size) / spec.stem_stride**2
    total = pixel_count * 5 * 5 * 3 * spec.stem_width
    pixel_count /= spec.architecture.stem_pool**2
    input_width = spec.stem_width
    for stage, width in enumerate(spec.widths, 1):
        if stage in spec.halved:
            pixel_count /= 4
        total += pixel_count * 3 * 3 * input_width * width
        input_width = width
    return round(total + input_width * spec.classes)


def _build_spec(multiplier: float, input_size: Size, class_count: int) -> ModelSpec:
    side = math.sqrt(math.prod(input_size)) / 2  # Of the feature map after the stem's pool.
    stem_stride = 2 if side > _MAX_FIRST_GROUP_SIDE and min(input_size) >= 8 else 1
    side /= stem_stride
    extra_group_count = max(0, math.ceil(math.log2(side / _MAX_FIRST_GROUP_SIDE)))
    groups = [(_STEM_WIDTH,)] * extra_group_count + list(_GROUP_WIDTHS)

    short_side = min(input_size) // (2 * stem_stride)
    widths: list[int] = []
    pooled_stages = []
    for group in groups:
        if widths and short_side >= 2 * _MIN_POOLED_SIDE:
            short_side //= 2
            pooled_stages.append(len(widths) + 1)
        widths += [_scale_width(width, multiplier) for width in group]
    # Fewer features than classes would limit the rank of the classifier.
    widths[-1] = max(widths[-1], _scale_width(min(class_count, _MAX_WIDTH_FOR_CLASSES), 1))
    return ModelSpec(
        architecture=ARCHITECTURES[MODEL_NAME],
        classes=class_count,
        stem_width=_scale_width(_STEM_WIDTH, multiplier),
        widths=tuple(widths),
        depths=(1,) * len(widths),
        stem_stride=stem_stride,
        halved=tuple(pooled_stages),
    )


def _scale_width(width: int, multiplier: float) -> int:
    """Return `width * multiplier`, rounded up to the 8-channel block of CPU and GPU kernels."""
    return 8 * math.ceil(width * multiplier / 8)
