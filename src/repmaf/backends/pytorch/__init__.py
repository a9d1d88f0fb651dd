"""PyTorch on the CPU and on CUDA. It runs checkpoints, and so has no artifact format."""

from repmaf.backends.spec import CheckpointVariant, RuntimeSpec

DISTRIBUTIONS = ("torch", "triton")

RUNTIMES = (
    RuntimeSpec(
        name="torch",
        title="PyTorch",
        format=None,
        session_class=f"{__name__}.session:TorchSession",
        package="torch",
        fixed_precision="fp32",
        checkpoint_variants=(CheckpointVariant("fused", "fused", "fp32"),),
    ),
    RuntimeSpec(
        name="cuda",
        title="PyTorch CUDA",
        format=None,
        session_class=f"{__name__}.cuda_session:CudaSession",
        package="torch",
        is_gpu=True,
        checkpoint_variants=(
            # The first two are the speed columns of the paper's Table 1.
            CheckpointVariant("training form", "training", "fp32"),
            CheckpointVariant("fused", "stock", "fp32"),
            CheckpointVariant("tuned", "tuned", "fp16"),
            CheckpointVariant("torch.compile", "compiled", "fp16", is_baseline=True),
            CheckpointVariant("stock", "stock", "fp16", is_baseline=True),
        ),
    ),
)
