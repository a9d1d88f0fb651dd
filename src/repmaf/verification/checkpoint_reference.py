"""The parity reference of a checkpoint, computed on the CPU or, for a GPU runtime, on the GPU."""

import torch

from repmaf.backends.pytorch.session import TorchSession
from repmaf.backends.registry import get_runtime
from repmaf.checkpoints.format import Checkpoint
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.reference import Reference
from repmaf.verification.parity import ParityReference
from repmaf.verification.torch_reference import (
    compute_reference,
    recompute_reference,
    record_reference,
)


def open_reference_session(runtime: str, checkpoint: Checkpoint, threads: int) -> TorchSession:
    """Open the unfused `checkpoint` in float32, as the reference of `runtime` on many images."""
    if _uses_gpu_reference(runtime):
        from repmaf.backends.pytorch.cuda_session import CudaReferenceSession

        return CudaReferenceSession(checkpoint.model, threads)
    return TorchSession(checkpoint.model, threads)


def compute_parity_reference(
    runtime: str,
    checkpoint: Checkpoint,
    input_spec: InputSpec,
    threads: int,
    layout: Reference | None = None,
) -> ParityReference:
    """Compute the outputs that a model on `runtime` must match.

    Args:
        runtime: The name of the runtime under test.
        checkpoint: The unfused model.
        input_spec: The input specification of the model under test.
        threads: The thread count of PyTorch.
        layout: A stored reference whose probes and sketch layout to reuse. By default, they are
            chosen for `checkpoint`.

    Raises:
        InputError: If the model's outputs are not finite, or the check doesn't fit in memory.
    """
    model = checkpoint.model
    reference = layout
    if reference is None:
        output_specs = model.get_output_specs(checkpoint.preprocessing)
        reference = compute_reference(model, input_spec, output_specs, threads)
    if gpu_reference := compute_gpu_reference(runtime, checkpoint, input_spec, threads, reference):
        return gpu_reference
    if layout is not None:
        reference = recompute_reference(model, input_spec, layout, threads)
    origin = f"the unfused checkpoint in float{reference.bits}"
    return ParityReference(input_spec, reference, origin)


def compute_gpu_reference(
    runtime: str, checkpoint: Checkpoint, input_spec: InputSpec, threads: int, layout: Reference
) -> ParityReference | None:
    """Return the CUDA outputs of `checkpoint` in `layout`, or None if the CPU is the reference."""
    if not _uses_gpu_reference(runtime):
        return None
    with open_reference_session(runtime, checkpoint, threads) as session:
        origin = f"the unfused checkpoint in FP32 on {session.device}"
        return ParityReference(input_spec, record_reference(session, input_spec, layout), origin)


def _uses_gpu_reference(runtime: str) -> bool:
    """Return whether `runtime` runs on a GPU, and PyTorch can compute its reference on one too."""
    return get_runtime(runtime).is_gpu and torch.cuda.is_available()
