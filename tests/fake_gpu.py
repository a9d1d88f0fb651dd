"""A fake of CUDA and TensorRT that computes with ONNX Runtime.

Work on a stream happens only when the stream is synchronized, and fresh memory holds NaN.
"""

import ctypes
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from repmaf.backends.onnx.session import OrtSession


class FakeGpu:
    def __init__(self, cudart, model=None):
        """Fake `cudart`. If `model` is None, an engine's content is loaded as the ONNX model."""
        self.cudart = cudart
        self.model = model
        self.properties = SimpleNamespace(name=b"Fake\0", major=8, minor=6)
        self.live = {}  # Each handle that has not been freed, to its kind and content.
        self.queue, self.capture, self.log = [], None, []
        self.shape, self.warm_shape, self.addresses = None, None, {}
        self.loads = True

    def build_functions(self):
        """Return the fake CUDA functions by name. Each returns a status first."""
        table = {
            "cudaGetDeviceCount": lambda: 1,
            "cudaGetDevice": lambda: 0,
            "cudaGetDeviceProperties": lambda device: self.properties,
            "cudaMalloc": partial(self._allocate_memory, "device"),
            "cudaMallocHost": partial(self._allocate_memory, "pinned"),
            "cudaFree": partial(self._free_handle, "device"),
            "cudaFreeHost": partial(self._free_handle, "pinned"),
            "cudaStreamCreate": lambda: self._create_handle("stream", []),
            "cudaStreamDestroy": partial(self._free_handle, "stream"),
            "cudaStreamSynchronize": self._synchronize_stream,
            "cudaMemcpyAsync": self._copy_async,
            "cudaStreamBeginCapture": self._begin_capture,
            "cudaStreamEndCapture": self._end_capture,
            "cudaGraphInstantiate": lambda graph, flags: self._create_handle(
                "exec", [*self.live[graph][1]]
            ),
            "cudaGraphLaunch": lambda graph, stream: self.queue.extend(self.live[graph][1]),
            "cudaGraphDestroy": partial(self._free_handle, "graph"),
            "cudaGraphExecDestroy": partial(self._free_handle, "exec"),
        }
        return {
            name: partial(self._call_function, name, function) for name, function in table.items()
        }

    def _call_function(self, name, function, *arguments):
        self.log.append(name)
        result = function(*arguments)
        return (self.cudart.cudaError_t.cudaSuccess, *([] if result is None else [result]))

    def _create_handle(self, kind, content, handle=None):
        handle = handle or id(content)
        self.live[handle] = kind, content
        return handle

    def _allocate_memory(self, kind, size):
        memory = np.full(size, 255, np.uint8)
        return self._create_handle(kind, memory, memory.ctypes.data)

    def _free_handle(self, kind, handle):
        assert not self.queue, "freed while work is in flight"
        assert self.live.pop(handle)[0] == kind

    def _synchronize_stream(self, stream):
        assert self.capture is None
        while self.queue:
            self.queue.pop(0)()

    def _copy_async(self, destination, source, size, kind, stream):
        is_upload = kind == self.cudart.cudaMemcpyKind.cudaMemcpyHostToDevice
        for address, memory_kind in zip(
            (source, destination), ["pinned", "device"][:: 1 if is_upload else -1], strict=True
        ):
            assert (self.live[address][0], len(self.live[address][1])) == (memory_kind, size)
        self.queue.append(partial(ctypes.memmove, destination, source, size))

    def _begin_capture(self, stream, mode):
        self.capture = []

    def _end_capture(self, stream):
        captured, self.capture = self.capture, None
        return self._create_handle("graph", captured)

    # TensorRT's runtime, engine and context.

    def deserialize_cuda_engine(self, content):
        self.session = OrtSession(self.model or content, 1)
        return self if self.loads else None

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        self.shape = tuple(shape)
        return name == "input"

    def get_tensor_shape(self, name):
        return self.session.run({"input": np.zeros(self.shape, np.float32)})[name].shape

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return self.live[address][0] == "device"

    def execute_async_v3(self, stream):
        assert self.live[stream][0] == "stream"
        assert self.capture is None or self.warm_shape == self.shape, "captured before a first run"
        self.warm_shape = self.shape
        work = partial(self._run_model, self.shape, dict(self.addresses))
        (self.queue if self.capture is None else self.capture).append(work)
        return True

    def _run_model(self, shape, addresses):
        assert shape == self.shape, "a graph outlived its shape"
        buffers = {name: self.live[address][1] for name, address in addresses.items()}
        inputs = {"input": buffers["input"].view(np.float32).reshape(shape)}
        for name, values in self.session.run(inputs).items():
            buffers[name].view(values.dtype)[:] = values.ravel()


def install_fake_session(monkeypatch, model):
    """Make the TensorRT session run the ONNX file `model` on a FakeGpu, and return that."""
    from repmaf.backends.tensorrt import session
    from repmaf.backends.tensorrt.library import Library

    fake = FakeGpu(session.cudart, model)
    for name, function in fake.build_functions().items():
        monkeypatch.setattr(session.cudart, name, function)
    trt = SimpleNamespace(__version__="10.3.0", Runtime=lambda logger: fake)
    monkeypatch.setattr(session, "find_library", lambda *_: Library("tensorrt", trt, None, []))
    return fake


def install_fake_jetson():
    """Replace CUDA's functions and the `tensorrt` module for the rest of this process."""
    from cuda.bindings import runtime

    gpu = FakeGpu(runtime)
    gpu.properties.minor = 7
    for name, function in gpu.build_functions().items():
        setattr(runtime, name, function)
    trt = Mock(__version__="10.3.0", __spec__=ModuleSpec("tensorrt", None), ILogger=object)
    trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED = 1
    trt.Runtime.return_value = gpu
    builder, parse = trt.Builder.return_value, trt.OnnxParser.return_value.parse
    builder.build_serialized_network = lambda network, config: parse.call_args.args[0]
    cache = builder.create_builder_config().create_timing_cache()
    cache.serialize.return_value = b"timings"
    sys.modules["tensorrt"] = trt
