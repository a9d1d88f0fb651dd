"""LiteRT on the CPU, through XNNPACK. The session converts between NCHW and NHWC."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.litert.artifact import read_manifest
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.errors import InputError
from repmaf.manifest.tensors import Tensors
from repmaf.utils.suppression import capture_native_stderr, suppress_library_output

_NAME = "LiteRT"


class LiteRtSession(Session):
    runtime = f"{_NAME} {version('ai-edge-litert')}"

    def __init__(self, path: Path, threads: int) -> None:
        self._path = path
        manifest = read_manifest(path)
        self.batch_sizes = manifest.batches
        with translate_library_errors(_NAME, "load"), capture_native_stderr():
            self._interpreter = Interpreter(model_content=path.read_bytes(), num_threads=threads)
            self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        self._is_image_input = manifest.input.kind == "image"
        example = manifest.input.build_example_inputs(1)
        expected_shapes = [self._convert_input(values).shape for values in example.values()]
        for shape in (output.shape for output in manifest.outputs):
            expected_shapes.append((1, *shape[1:], shape[0]) if len(shape) == 3 else (1, *shape))
        shapes = [tuple(details["shape"].tolist()) for details in (*inputs, *outputs)]
        if shapes != expected_shapes:
            raise InputError(
                f"{path} doesn't match its manifest: the input and output shapes are {shapes}, "
                f"not {expected_shapes}. Export it again."
            )
        self._input_indices = {name: x["index"] for name, x in zip(example, inputs, strict=True)}
        self._output_indices = {
            spec.name: x["index"] for spec, x in zip(manifest.outputs, outputs, strict=True)
        }

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        return cls(source, options.threads)

    def iterate_tensors(self, sample: Inputs) -> Iterator[NDArray[Any]]:
        with (
            translate_library_errors(_NAME, "run"),
            capture_native_stderr(),
            suppress_library_output("ai_edge_litert"),
        ):
            interpreter = Interpreter(str(self._path), experimental_preserve_all_tensors=True)
            interpreter.allocate_tensors()
            self._invoke_interpreter(interpreter, sample)
        for details in interpreter.get_tensor_details():
            scale, zero_point = details["quantization"]
            with suppress(ValueError):  # A scratch tensor has no data.
                values = interpreter.get_tensor(details["index"])
                yield (values.astype(np.float32) - zero_point) * scale if scale else values

    def _run_batch(self, inputs: Inputs) -> Tensors:
        with translate_library_errors(_NAME, "run"):
            self._invoke_interpreter(self._interpreter, inputs)
        outputs = {}
        for name, index in self._output_indices.items():
            values = self._interpreter.get_tensor(index)
            outputs[name] = values.transpose(0, 3, 1, 2) if values.ndim == 4 else values
        return outputs

    def _invoke_interpreter(self, interpreter: Interpreter, sample: Inputs) -> None:
        for name, index in self._input_indices.items():
            interpreter.set_tensor(index, self._convert_input(sample[name]))
        interpreter.invoke()

    def _convert_input(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self._is_image_input else to_channels_last(values)

    def _release_model(self) -> None:
        del self._interpreter


def to_channels_last(values: NDArray[Any]) -> NDArray[Any]:
    """Convert `values` from NCHW to contiguous NHWC if its rank is 4, or return it unchanged."""
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1)) if values.ndim == 4 else values
