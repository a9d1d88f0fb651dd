"""OpenVINO on the CPU, in an explicit precision: its default is BF16 where available."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import openvino
from typing_extensions import Self

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.errors import RuntimeUnavailableError
from repmaf.manifest.schema import BatchSizeSpec
from repmaf.manifest.tensors import Tensors, get_batch_size

_NAME = "OpenVINO"
_MAX_COMPILED_BATCH_SIZES = 4
_RESULT_SUFFIX = "/sink_port_0"  # A Result node's name is the ONNX output's name plus this.


class OpenVinoSession(Session):
    runtime = f"{_NAME} {openvino.__version__.partition('-')[0]}"

    def __init__(self, model: bytes | Path, options: SessionOptions) -> None:
        self._core = openvino.Core()
        self._threads = options.threads
        is_bf16 = options.precision == "bf16"
        self._float_type = openvino.Type.bf16 if is_bf16 else openvino.Type.f32
        float_name = "BF16" if is_bf16 else "FP32"
        type_names = f"INT8 and {float_name}" if options.precision == "int8" else float_name
        self.device = f"CPU, computing in {type_names}"
        # Without CPU support, OpenVINO would fall back to another type or emulate this one.
        if float_name not in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            raise RuntimeUnavailableError(f"{_NAME} can't compute in {float_name} on this CPU.")
        with translate_library_errors(_NAME, "load"):
            self._model = self._core.read_model(model)
        self._output_names = [
            result.friendly_name.removesuffix(_RESULT_SUFFIX) for result in self._model.results
        ]
        if self._model.inputs[0].get_partial_shape()[0] == 1:
            self.batch_sizes = BatchSizeSpec(listed=(1,))
        self._get_request = lru_cache(_MAX_COMPILED_BATCH_SIZES)(self._compile_request)
        self._get_request(1)

    @classmethod
    def load_model(cls, source: bytes | Path, options: SessionOptions) -> Self:
        return cls(source, options)

    def _compile_request(self, batch_size: int) -> Any:
        """Compile the model for `batch_size`, since static shapes are faster."""
        with translate_library_errors(_NAME, "load"):
            model = self._model.clone()
            shapes = {value: value.get_partial_shape() for value in model.inputs}
            for shape in shapes.values():
                shape[0] = batch_size
            model.reshape(shapes)
            config = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": self._threads,
                "INFERENCE_PRECISION_HINT": self._float_type,
            }
            compiled = self._core.compile_model(model, "CPU", config)
        actual_type = compiled.get_property("INFERENCE_PRECISION_HINT")
        if actual_type != self._float_type:
            raise RuntimeUnavailableError(
                f"{_NAME} selected the precision {actual_type}, not {self._float_type}."
            )
        return compiled.create_infer_request()

    def _run_batch(self, inputs: Inputs) -> Tensors:
        request = self._get_request(get_batch_size(inputs))
        with translate_library_errors(_NAME, "run"):
            outputs = request.infer(dict(inputs), share_inputs=True).to_tuple()
        return dict(zip(self._output_names, outputs, strict=True))

    def _release_model(self) -> None:
        self._get_request.cache_clear()
        del self._model
