"""Eager PyTorch on the CPU."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.checkpoints.format import Checkpoint
from repmaf.checkpoints.loading import load_checkpoint
from repmaf.manifest.tensors import Tensors
from repmaf.models.adapter import ModelAdapter


def load_session_checkpoint(source: Path, options: SessionOptions) -> Checkpoint:
    """Load the checkpoint at `source`, with the factory and the postprocessing in `options`."""
    checkpoint = load_checkpoint(source, model=options.factory)
    model = checkpoint.model
    if options.postprocessing == model.postprocessing:
        return checkpoint
    return replace(checkpoint, model=model.replace_task(model.task, options.postprocessing))


class TorchSession(Session):
    """Runs a copy of a model in eval mode, so that the caller's model is unchanged."""

    runtime = f"PyTorch {torch.__version__}"

    def __init__(
        self,
        model: ModelAdapter,
        threads: int,
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        self.model = model.build_reference_form(device, dtype)
        self._torch_device = device
        self._dtype = dtype
        self._threads = threads

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        checkpoint = load_session_checkpoint(source, options)
        return cls(checkpoint.model.fuse(checkpoint.preprocessing)[0], options.threads)

    @torch.inference_mode()
    def run_trace(self, inputs: Inputs) -> list[NDArray[Any]]:
        """Return the output of each block, followed by the model's outputs."""
        return [
            output.cpu().numpy()
            for output in self.model.trace_outputs(*self.convert_inputs(inputs))
        ]

    def convert_inputs(self, inputs: Inputs) -> list[torch.Tensor]:
        """Return `inputs` as tensors on the session's device, with floats in its dtype."""
        tensors = (torch.from_numpy(values).to(self._torch_device) for values in inputs.values())
        return [x.to(self._dtype) if x.is_floating_point() else x for x in tensors]

    @torch.inference_mode()
    def _run_batch(self, inputs: Inputs) -> Tensors:
        outputs = self.model.compute_outputs(*self.convert_inputs(inputs))
        return {name: values.cpu().numpy() for name, values in outputs.items()}

    def _acquire_resources(self, stack: ExitStack) -> None:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(self._threads)
