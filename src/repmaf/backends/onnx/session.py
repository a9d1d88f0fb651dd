"""ONNX Runtime on the CPU, with its default optimizations."""

from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime
from typing_extensions import Self

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.onnx import FULL_RANGE_KEY
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.manifest.schema import BatchSizeSpec
from repmaf.manifest.tensors import Tensors

# For a program that imported ONNX Runtime before repmaf could set its environment variable.
onnxruntime.disable_telemetry_events()

_LOG_LEVEL_FATAL = 4
translate_ort_errors = partial(translate_library_errors, "ONNX Runtime")


class OrtSession(Session):
    runtime = f"ONNX Runtime {onnxruntime.__version__}"

    def __init__(self, model: bytes | Path, threads: int, optimize: bool = True) -> None:
        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_LEVEL_FATAL  # Errors are also raised as exceptions.
        # Idle threads would busy-wait, and compete for the CPU with subsequent code.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = self._create_session(model, options)
        if FULL_RANGE_KEY in self._session.get_modelmeta().custom_metadata_map:
            # On a CPU that would saturate, this selects slower kernels for unsigned weights.
            options.add_session_config_entry("session.x64quantprecision", "1")
            self._session = self._create_session(model, options)
        self._output_names = [output.name for output in self._session.get_outputs()]
        if any(value.shape[:1] == [1] for value in self._session.get_inputs()[:1]):
            self.batch_sizes = BatchSizeSpec(listed=(1,))

    @classmethod
    def load_model(cls, source: bytes | Path, options: SessionOptions) -> Self:
        return cls(source, options.threads)

    def _create_session(self, model: bytes | Path, options: Any) -> Any:
        with translate_ort_errors("load"):
            return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def _run_batch(self, inputs: Inputs) -> Tensors:
        with translate_ort_errors("run"):
            outputs = self._session.run(self._output_names, dict(inputs))
        return dict(zip(self._output_names, outputs, strict=True))

    def _release_model(self) -> None:
        del self._session
