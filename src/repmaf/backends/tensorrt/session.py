"""A TensorRT session with pinned buffers, one stream, and a CUDA graph for one input shape."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.cuda_api import check_status, cudart, get_gpu_name
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.backends.sidecar import get_sidecar_path, read_manifest
from repmaf.backends.tensorrt import ONNX_SUFFIX
from repmaf.backends.tensorrt.library import find_library
from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.manifest.tensors import Tensors, get_batch_size


@dataclass(frozen=True)
class _Buffer:
    host: NDArray[Any]  # Pinned, so that copies are asynchronous.
    device: int


class TrtSession(Session):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._manifest = read_manifest(path)
        if self._manifest.engine is None:
            raise InputError(f"The manifest of {path} doesn't describe an engine. Export it again.")
        self._engine_info = self._manifest.engine
        self._library = find_library(self._engine_info.library)
        self.runtime = f"{self._library.name} {self._library.version}"
        self.device = get_gpu_name()
        self.batch_sizes = self._manifest.batches
        self._input_shapes: list[tuple[int, ...]] = []  # Of the buffers and the CUDA graph.

    @classmethod
    def describe_runtime(cls) -> str:
        library = find_library()
        return f"{library.name} {library.version} on {get_gpu_name()}"

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        return cls(source)

    def _acquire_resources(self, stack: ExitStack) -> None:
        # Cleanup runs in reverse order: the buffers, the context, the engine, and then the stream.
        self._load_engine()
        self._stream = check_status(cudart.cudaStreamCreate())
        stack.callback(cudart.cudaStreamDestroy, self._stream)
        stack.callback(self._unload_engine)
        self._batch_resources = stack.enter_context(ExitStack())
        stack.callback(cudart.cudaStreamSynchronize, self._stream)

    def _unload_engine(self) -> None:
        del self._context, self._rtx_config, self._engine, self._runtime

    def bind_on_device(self, inputs: Inputs) -> Callable[[], object]:
        self._run_batch(inputs)

        def launch_graph() -> None:
            self._enqueue_inference()
            check_status(cudart.cudaStreamSynchronize(self._stream))

        return launch_graph

    def _run_batch(self, inputs: Inputs) -> Tensors:
        if [x.shape for x in inputs.values()] != self._input_shapes:
            self._prepare_shape(inputs)
        directions = cudart.cudaMemcpyKind
        for name, values in inputs.items():
            source = self._inputs[name]
            source.host[...] = values
            self._copy_async(
                source.device, source.host.ctypes.data, source, directions.cudaMemcpyHostToDevice
            )
        self._enqueue_inference()
        for result in self._outputs.values():
            self._copy_async(
                result.host.ctypes.data, result.device, result, directions.cudaMemcpyDeviceToHost
            )
        check_status(cudart.cudaStreamSynchronize(self._stream))
        return {name: result.host.copy() for name, result in self._outputs.items()}

    def _enqueue_inference(self) -> None:
        if self._graph is None:
            context: Any = self._context
            self._require_success(context.execute_async_v3(int(self._stream)))
        else:
            check_status(cudart.cudaGraphLaunch(self._graph, self._stream))

    def _copy_async(self, destination: int, source: int, buffer: _Buffer, direction: Any) -> None:
        check_status(
            cudart.cudaMemcpyAsync(destination, source, buffer.host.nbytes, direction, self._stream)
        )

    def _load_engine(self) -> None:
        trt = self._library.trt
        self._runtime = trt.Runtime(self._library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(self._path.read_bytes())
        self._context = self._rtx_config = None
        if self._engine is not None and self._library.name == "tensorrt_rtx":
            rtx, rtx_engine = trt, self._engine
            self._rtx_config = rtx_engine.create_runtime_config()
            # Otherwise the graph would capture the slow fallback kernels used during compilation.
            eager = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
            self._rtx_config.dynamic_shapes_kernel_specialization_strategy = eager
            self._context = rtx_engine.create_execution_context(self._rtx_config)
        elif self._engine is not None:
            self._context = self._engine.create_execution_context()
        if self._context is None:
            info = self._engine_info
            raise RuntimeUnavailableError(
                f"{self._path.name} was built by {info.library} {info.version} for {info.gpu}, "
                f"and doesn't load in {self.runtime} on {self.device}. Rebuild it on this machine, "
                "with `tensorrt` installed: "
                f"`repmaf export tensorrt {get_sidecar_path(self._path, ONNX_SUFFIX).name}`. "
                f"TensorRT reported: {self._library.pop_errors()}"
            )

    def _prepare_shape(self, inputs: Inputs) -> None:
        """Allocate buffers and capture a graph for `inputs`, replacing the previous shape's."""
        self._batch_resources.close()
        self._input_shapes = []
        self._inputs = {name: self._allocate_buffer(x.shape, x.dtype) for name, x in inputs.items()}
        context: Any = self._context
        for name, buffer in self._inputs.items():
            self._require_success(context.set_input_shape(name, buffer.host.shape))
        self._outputs = {}
        for output in self._manifest.outputs:
            shape = (get_batch_size(inputs), *output.shape)
            if self._manifest.input.dynamic_size:
                shape = tuple(context.get_tensor_shape(output.name))
            self._outputs[output.name] = self._allocate_buffer(shape, np.dtype(output.dtype))
        for name, buffer in (self._inputs | self._outputs).items():
            self._require_success(context.set_tensor_address(name, buffer.device))
        # NMS has a data-dependent shape, which TensorRT reads on the host. That can't be captured.
        self._graph = None if self._manifest.postprocessing.nms else self._capture_graph()
        self._input_shapes = [x.shape for x in inputs.values()]

    def _capture_graph(self) -> Any:
        context: Any = self._context
        # The first run at a new shape does work that can't be captured.
        self._require_success(context.execute_async_v3(int(self._stream)))
        check_status(cudart.cudaStreamSynchronize(self._stream))
        mode = cudart.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        check_status(cudart.cudaStreamBeginCapture(self._stream, mode))
        enqueued = context.execute_async_v3(int(self._stream))
        capture_result = cudart.cudaStreamEndCapture(self._stream)
        # Checked first, since TensorRT's error is more specific than CUDA's.
        self._require_success(enqueued)
        graph = check_status(capture_result)
        self._batch_resources.callback(cudart.cudaGraphDestroy, graph)
        executable = check_status(cudart.cudaGraphInstantiate(graph, 0))
        self._batch_resources.callback(cudart.cudaGraphExecDestroy, executable)
        return executable

    def _allocate_buffer(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Buffer:
        size = int(np.prod(shape)) * dtype.itemsize
        host = check_status(cudart.cudaMallocHost(size))
        self._batch_resources.callback(cudart.cudaFreeHost, host)
        device = check_status(cudart.cudaMalloc(size))
        self._batch_resources.callback(cudart.cudaFree, device)
        memory = memoryview((ctypes.c_byte * size).from_address(int(host)))
        return _Buffer(np.frombuffer(memory, dtype).reshape(shape), int(device))

    def _require_success(self, succeeded: bool) -> None:
        if not succeeded:
            raise RuntimeUnavailableError(f"TensorRT failed: {self._library.pop_errors()}")
