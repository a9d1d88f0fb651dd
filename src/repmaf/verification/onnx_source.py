"""A source ONNX file as a model with a task, and its session, which is the parity reference."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.onnx.source_file import SourceFile, load_source_file
from repmaf.backends.onnx.source_interface import (
    SourceInputs,
    resolve_source_inputs,
    sanitize_output_names,
)
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.data.holdout import HeldOutLimits
from repmaf.errors import OUTPUT_SHAPE_RULE, InputError
from repmaf.graph.dataflow import analyze_dataflow
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing, resolve_output_names
from repmaf.manifest.tasks import resolve_task_outputs
from repmaf.manifest.tensors import (
    OUTPUT_NAME,
    Tensors,
    TensorSpec,
    concatenate_batches,
    get_batch_size,
    select_samples,
)
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import Task

_CHECKPOINT_ONLY_OPTIONS = ("arch", "model", "weights")


@dataclass(frozen=True)
class SourceModel:
    """A source ONNX file, with the inputs, outputs and labels that its exports have.

    Attributes:
        output_names: The exported name of each selected output of the file, before any NMS.
    """

    file: SourceFile
    inputs: SourceInputs
    output_names: dict[str, str]
    task: Task = "generic"
    postprocessing: Postprocessing = Postprocessing()  # noqa: RUF009
    labels: tuple[str, ...] = ()
    explicit_labels: bool = False
    held_out: HeldOutLimits = ()

    def open_session(self, threads: int, variant: ir.Model | None = None) -> "SourceSession":
        """Open the unmodified file or, if it is set, an instrumented `variant` of `file.model`."""
        content = serialize_model(variant) if variant else self.file.proto.SerializeToString()
        return SourceSession(self, OrtSession(content, threads, optimize=False))


class SourceSession(Session):
    """A source file on ONNX Runtime without graph optimizations, with the interface of its exports.

    Attributes:
        extra_inputs: The values of the inputs that an instrumented graph adds.
    """

    runtime = OrtSession.runtime

    def __init__(self, model: SourceModel, session: OrtSession) -> None:
        self.extra_inputs: Tensors = {}
        self._model = model
        self._session = session
        self._batch_size = model.inputs.batch_size or 1

    @classmethod
    def load_model(cls, source: SourceModel, options: SessionOptions) -> Self:
        content = source.file.proto.SerializeToString()
        return cls(source, OrtSession(content, options.threads, optimize=False))

    def run_graph(self, inputs: Inputs) -> Tensors:
        """Return every output of the graph by its own name. `inputs` repeat to fill one batch."""
        batch = select_samples(inputs, np.arange(self._batch_size) % get_batch_size(inputs))
        return self._session.run(self._model.inputs.convert_inputs(batch) | self.extra_inputs)

    def convert_outputs(self, values: Mapping[str, NDArray[Any]], sample_count: int) -> Tensors:
        """Return the exported outputs for the first `sample_count` samples of a `run_graph`."""
        outputs = {}
        for source_name, name in self._model.output_names.items():
            output = values[source_name]
            if not isinstance(output, np.ndarray) or output.shape[:1] != (self._batch_size,):
                shape = list(output.shape) if isinstance(output, np.ndarray) else "not a tensor"
                _reject_output(self._model.file, source_name, f"is {shape} for one input batch")
            outputs[name] = output[:sample_count]
        postprocessing = self._model.postprocessing
        if not (postprocessing.nms and postprocessing.box_layout):
            return outputs
        from repmaf.models.nms import apply_nms_to_array  # Imports torch.

        raw_output = next(iter(outputs.values()))
        return apply_nms_to_array(raw_output, postprocessing.box_layout, postprocessing.nms)

    def infer_output_specs(self, input_spec: InputSpec) -> tuple[TensorSpec, ...]:
        """Return the spec of each exported output, for the default size of `input_spec`."""
        outputs = self.run(input_spec.to_tensor_input().build_example_inputs(1))
        return tuple(
            TensorSpec.parse(
                {"name": name, "shape": values.shape[1:], "dtype": values.dtype.name},
                f"output {name} of {self._model.file.path}",
            )
            for name, values in outputs.items()
        )

    def _run_batch(self, inputs: Inputs) -> Tensors:
        size = self._batch_size
        starts = range(0, get_batch_size(inputs), size)
        parts = (select_samples(inputs, slice(start, start + size)) for start in starts)
        return concatenate_batches(
            [self.convert_outputs(self.run_graph(part), get_batch_size(part)) for part in parts]
        )

    def _release_model(self) -> None:
        del self._session


def load_source_model(path: Path, options: CheckpointOptions, threads: int) -> SourceModel:
    """Load the ONNX file at `path`, which has no manifest, and run it once.

    Args:
        path: The file.
        options: Its task, outputs, labels, input size and preprocessing.
        threads: The thread count of that run.

    Raises:
        InputError: If the file is invalid or unsupported, or `options` don't suit it.
    """
    for name in _CHECKPOINT_ONLY_OPTIONS:
        if getattr(options, name):
            raise InputError(f"--{name} is for a PyTorch checkpoint, but {path} is an ONNX file.")
    return resolve_source_model(load_source_file(path), options, threads)


def resolve_source_model(file: SourceFile, options: CheckpointOptions, threads: int) -> SourceModel:
    """Return the result of `load_source_model` for a `file` that is already loaded."""
    inputs = resolve_source_inputs(file, options)
    all_names = [str(value.name) for value in file.model.graph.outputs]
    selection = resolve_output_names(options.outputs or (), all_names)
    output_names = sanitize_output_names(selection or {name: name for name in all_names})
    _require_static_outputs(file, output_names)

    # An output keeps the file's name until the task has accepted it, for the error messages.
    model = SourceModel(file, inputs, {name: name for name in output_names})
    with model.open_session(threads) as session:
        specs = session.infer_output_specs(inputs.spec)
    task = options.requested_task or "generic"
    task_options = options.copy_with(outputs=None)
    postprocessing, labels = resolve_task_outputs(task, specs, task_options, str(file.path))
    stored_labels = file.read_class_names()
    if not options.labels and len(set(stored_labels) - {""}) == len(stored_labels) == len(labels):
        labels = stored_labels
    if task == "classify":
        output_names = dict.fromkeys(output_names, OUTPUT_NAME)
    return replace(
        model,
        output_names=output_names,
        task=task,
        postprocessing=postprocessing.copy_with(names=selection),
        labels=labels,
        explicit_labels=bool(options.labels),
    )


def _require_static_outputs(file: SourceFile, names: Mapping[str, str]) -> None:
    causes = analyze_dataflow(file.model.graph).shape_causes
    for value in file.model.graph.outputs:
        if value.name in names and (node := causes.get(value)):
            problem = f"has a size that depends on the data, through {node.op_type} {node.name}"
            _reject_output(file, str(value.name), problem)


def _reject_output(file: SourceFile, name: str, problem: str) -> NoReturn:
    hint = " To omit it, use --outputs." if len(file.model.graph.outputs) > 1 else ""
    raise InputError(f"The output {name} of {file.path} {problem}. {OUTPUT_SHAPE_RULE}{hint}")
