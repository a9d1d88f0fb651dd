"""PyTorch sessions on a GPU, in each benchmarked form. FP32 never uses TF32."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import singledispatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from repmaf.backends.pytorch.cuda_graph import capture_cuda_graph
from repmaf.backends.pytorch.operators import HAS_TRITON
from repmaf.backends.pytorch.session import TorchSession, load_session_checkpoint
from repmaf.backends.pytorch.tuned_network import TunedNetwork
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.backends.spec import ModelForm
from repmaf.checkpoints.format import Checkpoint
from repmaf.data.preprocessing import Preprocessing
from repmaf.errors import RuntimeUnavailableError
from repmaf.manifest.tensors import Tensors
from repmaf.models.adapter import ModelAdapter
from repmaf.models.network import Network


@dataclass(frozen=True)
class _BatchPlan:
    """The buffers and the forward pass for one batch size."""

    model: object  # A CUDA graph reads the weights, but doesn't keep them alive.
    pinned_inputs: list[Tensor]
    device_inputs: list[Tensor]
    compute_outputs: Callable[[], dict[str, Tensor]]


class CudaSession(Session):
    def __init__(self, checkpoint: Checkpoint, options: SessionOptions) -> None:
        self._form = options.form
        self.runtime = TorchSession.runtime
        if self._form == "tuned":
            self.runtime += " with Triton" if HAS_TRITON else " without Triton"
        self.device = torch.cuda.get_device_name()
        is_fp16 = options.precision == "fp16"
        # Tensor cores need channels-last. The paper timed FP32 in PyTorch's default layout.
        is_channels_last = is_fp16 or self._form in ("tuned", "compiled")
        self._dtype = torch.float16 if is_fp16 else torch.float32
        self._layout = torch.channels_last if is_channels_last else torch.contiguous_format
        model: Any = _build_form(checkpoint, self._form).to("cuda", self._dtype)
        model = model.to(memory_format=self._layout).eval()
        self._converts_inputs = not getattr(model, "converts_inputs", False)
        self._forward: Callable[..., dict[str, Tensor]] = model.compute_outputs
        if self._form == "compiled":
            self._forward = torch.compile(
                self._forward, mode="reduce-overhead", fullgraph=True, dynamic=False
            )
        self._plans: dict[tuple[tuple[int, ...], ...], _BatchPlan] = {}

    @classmethod
    def describe_runtime(cls) -> str:
        if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            raise RuntimeUnavailableError(
                "this PyTorch was built without CUDA. Install a CUDA build."
            )
        if not torch.cuda.is_available():
            raise RuntimeUnavailableError(
                "it needs an NVIDIA GPU and a driver, and PyTorch finds none."
            )
        return f"{TorchSession.runtime} on {torch.cuda.get_device_name()}"

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        with disable_tf32():
            return cls(load_session_checkpoint(source, options), options)

    def bind_on_device(self, inputs: Inputs) -> Callable[[], object]:
        self.run(inputs)
        plan = self._get_plan(inputs)

        @torch.no_grad()
        def run_on_device() -> None:
            plan.compute_outputs()
            torch.cuda.synchronize()

        return run_on_device

    @torch.no_grad()
    def _run_batch(self, inputs: Inputs) -> Tensors:
        plan = self._get_plan(inputs)
        for values, pinned, on_device in zip(
            inputs.values(), plan.pinned_inputs, plan.device_inputs, strict=True
        ):
            pinned.numpy()[...] = values
            on_device.copy_(pinned, non_blocking=True)
        # A copy to the host synchronizes the stream.
        return {name: values.cpu().numpy() for name, values in plan.compute_outputs().items()}

    def _get_plan(self, inputs: Inputs) -> _BatchPlan:
        shapes = tuple(values.shape for values in inputs.values())
        if shapes not in self._plans:
            self._plans[shapes] = self._create_plan(inputs)
        return self._plans[shapes]

    def _create_plan(self, inputs: Inputs) -> _BatchPlan:
        examples = list(map(torch.from_numpy, inputs.values()))
        device_inputs = [torch.zeros(x.shape, dtype=x.dtype, device="cuda") for x in examples]
        pinned_inputs = [torch.empty(x.shape, dtype=x.dtype, pin_memory=True) for x in examples]

        def compute_outputs() -> dict[str, Tensor]:
            outputs = self._forward(*map(self._convert_input, device_inputs))
            return {name: y.float() if y.is_floating_point() else y for name, y in outputs.items()}

        forward = capture_cuda_graph(compute_outputs) if self._form == "tuned" else compute_outputs
        return _BatchPlan(self._forward, pinned_inputs, device_inputs, forward)

    def _convert_input(self, x: Tensor) -> Tensor:
        if not (self._converts_inputs and x.is_floating_point()):
            return x
        layout = self._layout if x.ndim == 4 else torch.preserve_format
        return x.to(dtype=self._dtype, memory_format=layout)

    def _acquire_resources(self, stack: ExitStack) -> None:
        if self._form == "compiled":
            stack.callback(torch.compiler.reset)  # All sessions share one recompilation limit.
        stack.enter_context(disable_tf32())


class CudaReferenceSession(TorchSession):
    """The unfused model on the GPU in FP32: the parity reference for GPU runtimes."""

    def __init__(self, model: ModelAdapter, threads: int) -> None:
        super().__init__(model, threads, device="cuda")
        self.device = torch.cuda.get_device_name()

    def _acquire_resources(self, stack: ExitStack) -> None:
        stack.enter_context(disable_tf32())
        super()._acquire_resources(stack)


def _build_form(checkpoint: Checkpoint, form: ModelForm) -> nn.Module:
    match form:
        case "training":
            return checkpoint.model
        case "stock" | "compiled":
            return checkpoint.model.build_stock_form()
        case "fused":
            return checkpoint.model.fuse(checkpoint.preprocessing, "cuda")[0]
        case "tuned":
            return _build_tuned_form(checkpoint.model, checkpoint.preprocessing)


@singledispatch
def _build_tuned_form(model: ModelAdapter, preprocessing: Preprocessing) -> nn.Module:
    """Return the fused form of `model`: the default for a model type without custom kernels."""
    return model.fuse(preprocessing, "cuda")[0]


@_build_tuned_form.register
def _build_tuned_network(model: Network, preprocessing: Preprocessing) -> nn.Module:
    return TunedNetwork(model)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32 and enable cuDNN's autotuner, and restore both settings on exit."""
    cudnn: Any = torch.backends.cudnn
    backends = cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul
    previous_precisions, previous_benchmark = (
        [backend.fp32_precision for backend in backends],
        cudnn.benchmark,
    )
    # PyTorch raises on reading allow_tf32 unless it agrees with fp32_precision.
    cudnn.allow_tf32, cudnn.benchmark = False, True
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.benchmark = previous_precisions[0] == "tf32", previous_benchmark
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision
