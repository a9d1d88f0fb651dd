"""Classify an image with TensorRT and no repmaf: python trt_example.py MODEL.engine IMAGE

This has not been run.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import runtime as cuda
from example_input import load_batch


def check_cuda_status(status, *results):
    """Return the `results` of a CUDA call, or exit if its `status` is an error."""
    if status != cuda.cudaError_t.cudaSuccess:
        sys.exit(f"CUDA failed: {status.name}")
    return results


manifest = json.loads(Path(f"{sys.argv[1]}.json").read_bytes())
trt = importlib.import_module(manifest["engine"]["library"])
logger = trt.Logger()  # It must outlive the runtime.
runtime = trt.Runtime(logger)
engine = runtime.deserialize_cuda_engine(Path(sys.argv[1]).read_bytes())
context = engine.create_execution_context()
batch = load_batch(sys.argv[2], manifest)
logits = np.empty(len(manifest["labels"]), np.float32)
(input_pointer,) = check_cuda_status(*cuda.cudaMalloc(batch.nbytes))
(output_pointer,) = check_cuda_status(*cuda.cudaMalloc(logits.nbytes))
context.set_input_shape("input", batch.shape)
context.set_tensor_address("input", input_pointer)
context.set_tensor_address("logits", output_pointer)

copy_kind = cuda.cudaMemcpyKind.cudaMemcpyDefault
check_cuda_status(*cuda.cudaMemcpy(input_pointer, batch.ctypes.data, batch.nbytes, copy_kind))
if not context.execute_async_v3(0):  # On the default stream, which the next copy waits for.
    sys.exit("TensorRT failed to enqueue the inference.")
check_cuda_status(*cuda.cudaMemcpy(logits.ctypes.data, output_pointer, logits.nbytes, copy_kind))
print(manifest["labels"][logits.argmax()], logits.max())
