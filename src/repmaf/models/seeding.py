"""Reproducible weight initialization."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU's default generator with `seed`, and restore the caller's state on exit."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
