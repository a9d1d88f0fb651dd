"""The fastest dtype and memory format for training on a device."""

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch

from repmaf.models.adapter import ModelAdapter
from repmaf.training.pixel_major import PixelMajorMode
from repmaf.utils.strided_convolutions import SubsamplingMode, has_affected_convolution

ModelT = TypeVar("ModelT", bound=ModelAdapter)


def select_training_dtype(device: torch.device, mixed_precision: bool = True) -> torch.dtype:
    """Return a 16-bit dtype if `device` supports one natively. Emulation is slower than FP32."""
    if mixed_precision and device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        return torch.float16 if torch.cuda.get_device_capability() >= (7, 0) else torch.float32
    has_bf16 = mixed_precision and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if has_bf16 else torch.float32


def move_to_device(model: ModelT, device: torch.device) -> ModelT:
    """Move `model` to `device`, in the channels-last memory format if it supports that."""
    memory_format = torch.channels_last if model.supports_channels_last else torch.contiguous_format
    moved: ModelT = model.to(device, memory_format=memory_format)  # type: ignore[call-overload]
    return moved


def create_forward_context(
    model: ModelAdapter, device: torch.device, dtype: torch.dtype, allow_pixel_major: bool = True
) -> AbstractContextManager[object]:
    """Return autocast for a 16-bit `dtype`, or the mode that `model` needs in FP32 on a CPU."""
    if dtype != torch.float32:
        return torch.autocast(device.type, dtype)
    if allow_pixel_major and device.type == "cpu" and model.supports_pixel_major_training:
        return PixelMajorMode()
    if device.type == "cpu" and has_affected_convolution(model):
        return SubsamplingMode()
    return nullcontext()
