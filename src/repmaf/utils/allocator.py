"""The allocator settings for training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Parameters of glibc's mallopt: the identifier, the value during training, and the value after it.
_MALLOPT_SETTINGS = (
    (-4, 0, 65536),  # M_MMAP_MAX
    (-1, 2**31 - 1, 2**26),  # M_TRIM_THRESHOLD
    (-3, 2**25, 2**25),  # M_MMAP_THRESHOLD, which stops adapting once any parameter is set.
)


@contextmanager
def configure_for_training() -> Iterator[None]:
    """Enable cuDNN's algorithm search, and make glibc retain the memory that a step frees.

    By default, glibc returns large allocations to the OS, and each step page-faults them in again.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    previous_benchmark = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    if libc:
        for parameter, value, _ in _MALLOPT_SETTINGS:
            libc.mallopt(parameter, value)
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous_benchmark
        if libc:
            for parameter, _, default in _MALLOPT_SETTINGS:
                libc.mallopt(parameter, default)
            libc.malloc_trim(0)
