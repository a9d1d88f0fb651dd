"""Data-parallel training in the processes that `torchrun` starts, or in a single process."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, distributed, nn

from repmaf.errors import InputError, RepmafError

T = TypeVar("T")

# Processes block while the main process reads or writes, and decoding a dataset can take hours.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class DistributedContext:
    """The device and rank of this process, and the collective operations of its group."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1  # The number of processes on this machine.

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, the only process that reads and writes the run directory."""
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """The slice of a sequence that this process handles, without padding or repetition."""
        return slice(self.rank, None, self.world_size)

    def cache_on_device(self, pixels: Tensor) -> Tensor:
        """Move `pixels` to the GPU if they occupy less than a quarter of its free memory."""
        fits = self.device.type == "cuda" and pixels.nbytes < torch.cuda.mem_get_info()[0] // 4
        return pixels.to(self.device) if fits else pixels

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Sum `values` over all processes in place, and return them."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Overwrite the buffers of `model` with those of the main process."""
        if self.world_size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)

    def run_on_main_process(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank returns its result or raises its RepmafError."""
        results: list[Any] = [None]
        try:
            results[0] = function() if self.is_main_process else None
        except RepmafError as error:
            results[0] = error
        if self.world_size > 1:
            distributed.broadcast_object_list(results)
        if isinstance(results[0], RepmafError):
            raise results[0]
        return cast(T, results[0])


SINGLE_CPU_PROCESS = DistributedContext(torch.device("cpu"))


def select_device() -> torch.device:
    """Return the CUDA device if PyTorch has one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def init_distributed() -> Iterator[DistributedContext]:
    """Yield the context that `torchrun`'s variables describe, with an initialized process group."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = select_device()
    if world_size == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        gpu_count = torch.cuda.device_count()
        if local_world_size > gpu_count:
            raise InputError(
                f"torchrun started {local_world_size} processes, but this machine has {gpu_count} "
                f"GPUs. Set --nproc-per-node to {gpu_count}."
            )
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    owns_process_group = not distributed.is_initialized()
    if owns_process_group:
        backend = "nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(device, distributed.get_rank(), world_size, local_world_size)
    finally:
        if owns_process_group:
            distributed.destroy_process_group()
