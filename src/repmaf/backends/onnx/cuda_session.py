"""ONNX Runtime's CUDA provider. CPU fallback of an input-dependent operator is an error."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from typing_extensions import Self

from repmaf.backends.onnx.placement import assign_node_names, find_fallback_operators
from repmaf.backends.onnx.session import OrtSession, translate_ort_errors
from repmaf.backends.session import Inputs, SessionOptions
from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.utils.files import create_temporary_directory
from repmaf.utils.text import format_truncated_list

_PROVIDER = "CUDAExecutionProvider"


class OrtCudaSession(OrtSession):
    def __init__(self, model: bytes | Path, threads: int, allow_tf32: bool) -> None:
        self._provider = _PROVIDER, {"use_tf32": int(allow_tf32)}
        super().__init__(model, threads)
        self.device = _get_gpu_name()

    @classmethod
    def describe_runtime(cls) -> str:
        if _PROVIDER not in onnxruntime.get_available_providers():
            raise RuntimeUnavailableError(
                "this ONNX Runtime has no CUDA provider. Run `pip uninstall onnxruntime`, then "
                "`pip install onnxruntime-gpu cuda-bindings`."
            )
        return f"{cls.runtime} on {_get_gpu_name()}"

    @classmethod
    def load_model(cls, source: bytes | Path, options: SessionOptions) -> Self:
        # Disabling TF32 would also stop FP16 convolutions from using the tensor cores.
        return cls(source, options.threads, allow_tf32=options.precision != "fp32")

    def _create_session(self, model: bytes | Path, options: Any) -> Any:
        with translate_ort_errors("load"):
            content = model if isinstance(model, bytes) else model.read_bytes()
            source = onnx.load_model_from_string(content)
        assign_node_names(source)
        if not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"):
            # Before 1.24 the placement can't be read, so all CPU fallback is disabled.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            return self._initialize_provider(source, options)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with create_temporary_directory() as directory:
            options.optimized_model_filepath = str(directory / "optimized.onnx")
            session = self._initialize_provider(source, options)
            optimized = onnx.load(options.optimized_model_filepath)
        if operators := find_fallback_operators(session, _PROVIDER, (source, optimized)):
            raise RuntimeUnavailableError(
                f"{_PROVIDER} has no kernel for {format_truncated_list(operators)} in this "
                "model, which would run on the CPU. Use --runtime ort, or export without --tune "
                "and --chunk."
            )
        return session

    def _initialize_provider(self, model: onnx.ModelProto, options: Any) -> Any:
        with redirect_stdout(io.StringIO()) as preload_output:
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
        try:
            with translate_ort_errors("load"):
                session = onnxruntime.InferenceSession(
                    model.SerializeToString(), options, [self._provider], enable_fallback=False
                )
        except InputError as error:
            reason = str(error)
        else:
            if _PROVIDER in session.get_providers():
                return session
            reason = "Check that CUDA and cuDNN are installed."
        message = f"{_PROVIDER} failed to initialize. {reason} {preload_output.getvalue()}"
        raise RuntimeUnavailableError(" ".join(message.split()))

    def bind_on_device(self, inputs: Inputs) -> Callable[[], object]:
        binding = self._session.io_binding()
        for name, values in inputs.items():
            binding.bind_ortvalue_input(
                name, onnxruntime.OrtValue.ortvalue_from_numpy(values, "cuda")
            )
        for output in self._session.get_outputs():
            binding.bind_output(output.name, "cuda")
        # By default, a run synchronizes its stream before it returns.
        return partial(self._session.run_with_iobinding, binding)


def _get_gpu_name() -> str:
    # Imported late, since it requires cuda-bindings.
    from repmaf.backends.cuda_api import get_gpu_name

    return get_gpu_name()
