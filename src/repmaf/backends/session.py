"""The base class of sessions, and their optional capabilities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.spec import ModelForm
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import BatchSizeSpec
from repmaf.manifest.tensors import Tensors, concatenate_batches, get_batch_size, select_samples
from repmaf.types import ComputeUnits, Evidence, RunPrecision
from repmaf.utils.records import Record

Inputs = Mapping[str, NDArray[Any]]


class SessionOptions(Record):
    """The options with which a runtime loads and runs a model."""

    threads: int
    compute_units: ComputeUnits = "all"
    form: ModelForm = "fused"
    precision: RunPrecision = "fp32"  # The artifact's, or the one in which a checkpoint is run.
    factory: str | None = None  # The value of --model, for a checkpoint of the user's own model.
    postprocessing: Postprocessing = Postprocessing()  # A checkpoint file doesn't store it.


class Session(ABC):
    """A loaded model, used as a context manager. A session never times or verifies itself.

    Attributes:
        runtime: The name and version of the library.
        device: The device on which inference runs.
        evidence: Whether the outputs come from the real runtime or from an interpreter.
        batch_sizes: The supported batch sizes, into which `run` splits a batch of any other size.
    """

    runtime: str
    device: str = "CPU"
    evidence: Evidence = "run"
    batch_sizes: BatchSizeSpec | None = None

    @classmethod
    def describe_runtime(cls) -> str:
        """Return the library's version and the device that a session would use.

        Raises:
            RuntimeUnavailableError: If the runtime can't run on this machine.
        """
        return f"{cls.runtime} on {cls.device}"

    @classmethod
    @abstractmethod
    def load_model(cls, source: Any, options: SessionOptions) -> Self:
        """Load `source` with `options`, and return its session.

        Args:
            source: The `Path` of the model or, for a runtime of ONNX files, its serialized bytes.
            options: The thread count, precision and other settings.

        Raises:
            InputError: If the model is corrupt or unsupported.
            RuntimeUnavailableError: If this machine can't run it as `options` specify.
        """

    def run(self, inputs: Inputs) -> Tensors:
        """Run the model on `inputs`, a batch of any size.

        Args:
            inputs: Arrays by input name, with the batch axis first. Feature maps are NCHW, and
                an image input is uint8 NHWC.

        Returns:
            Arrays by output name, in the model's order. They are fully computed, in host memory,
            and not overwritten by a later call.

        Raises:
            InputError: If the runtime fails on the model or on `inputs`.
        """
        if self.batch_sizes is None or get_batch_size(inputs) == 1:
            return self._run_batch(inputs)
        outputs, start, sample_count = [], 0, get_batch_size(inputs)
        while start < sample_count:
            stop = start + self.batch_sizes.get_largest_batch_size(sample_count - start)
            outputs.append(self._run_batch(select_samples(inputs, slice(start, stop))))
            start = stop
        return concatenate_batches(outputs)

    @abstractmethod
    def _run_batch(self, inputs: Inputs) -> Tensors:
        """Run the model on `inputs`, whose batch size is in `batch_sizes`."""

    def _acquire_resources(self, stack: ExitStack) -> None:  # noqa: B027
        """Push the contexts and cleanup callbacks that the open session needs onto `stack`."""

    def _release_model(self) -> None:  # noqa: B027
        """Free the model's memory, which a caller's reference to the session would retain."""

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._release_model)
            self._acquire_resources(stack)
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()


@runtime_checkable
class BlockTracer(Protocol):
    """A session that can return the outputs of the network's blocks by name."""

    def trace_blocks(self, inputs: Inputs, block_names: Sequence[str]) -> Tensors:
        """Return the NCHW output of each block in `block_names` that the model has."""


@runtime_checkable
class TensorInspector(Protocol):
    """A session that can expose its intermediate tensors."""

    def iterate_tensors(self, sample: Inputs) -> Iterator[NDArray[Any]]:
        """Yield every intermediate tensor for `sample`, a batch of one, in the runtime's layout."""


@runtime_checkable
class GpuSession(Protocol):
    """A session whose inputs and outputs can stay in device memory."""

    def bind_on_device(self, inputs: Inputs) -> Callable[[], object]:
        """Copy `inputs` to the device, and return a synchronous call that makes no host copy."""
