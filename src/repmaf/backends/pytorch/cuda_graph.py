"""CUDA graph capture, which replaces the per-kernel launches with a single launch."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")
# Kernel selection and compilation can't be captured, so they happen in these calls.
WARM_UP_CALLS = 3


def capture_cuda_graph(
    compute: Callable[[], T], warm_up_calls: int = WARM_UP_CALLS
) -> Callable[[], T]:
    """Capture `compute` after `warm_up_calls` calls, and return a function that replays it.

    The capture itself runs nothing. Every replay uses the same tensors, which must stay alive.
    """
    side_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(warm_up_calls):
            compute()
    torch.cuda.current_stream().wait_stream(side_stream)
    gc.collect()  # Freeing an earlier graph during the capture would invalidate it.
    graph = torch.cuda.CUDAGraph()
    # The graph must own its cuBLAS workspace, or destroying another graph would free it.
    torch._C._cuda_clearCublasWorkspaces()
    with torch.cuda.graph(graph):
        output = compute()
    torch._C._cuda_clearCublasWorkspaces()

    def replay_graph() -> T:
        graph.replay()
        return output

    return replay_graph
