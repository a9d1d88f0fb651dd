"""Each format's stock converter on a plain module, in FP32 and with a fixed input shape."""

import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import repmaf
from repmaf.backends.coreml.artifact import import_coremltools
from repmaf.backends.coreml.interpreter import Interpreter
from repmaf.backends.tensorrt.library import find_library
from sections.outcomes import Outcome, compare_outputs

Outputs = Sequence[NDArray[Any]]
# Converts a module into a directory, and returns its outputs on a batch, or None if it isn't run.
Converter = Callable[[nn.Module, Tensor, Path], Outputs | None]


class _TupleOutputWrapper(nn.Module):
    """A wrapper that returns a flat tuple, since TorchScript can't trace a dictionary."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(pytree.tree_leaves(self.module(x)))


def check_stock_converter(
    module: nn.Module,
    directory: Path,
    format: str,
    batch: Tensor,
    expected: Outputs,
    tolerance: float,
) -> Outcome:
    """Convert `module` in `directory`, and compare its outputs on `batch` with `expected`.

    If the stock converter of `format` has several front ends, the best outcome is returned.
    """
    outcomes = []
    for convert in _CONVERTERS[format]:
        try:
            with torch.no_grad():
                actual = convert(_TupleOutputWrapper(module).eval(), batch, directory)
        except Exception as error:  # The converters' exceptions share no base class.
            outcomes.append(Outcome("rejected", message=f"{type(error).__name__}: {error}"))
        else:
            is_run = actual is not None
            outcomes.append(
                compare_outputs(actual, expected, tolerance) if is_run else Outcome("built")
            )
        if outcomes[-1].status == "right":
            break
    return min(outcomes, key=lambda x: ("right", "built", "wrong", "rejected").index(x.status))


def _export_onnx(module: nn.Module, batch: Tensor, directory: Path) -> str:
    path = str(directory / "stock.onnx")
    torch.onnx.export(module, (batch,), path, input_names=["input"], external_data=False)
    return path


def _run_onnx(module: nn.Module, batch: Tensor, directory: Path) -> Outputs:
    import onnxruntime

    session = onnxruntime.InferenceSession(_export_onnx(module, batch, directory))
    return session.run(None, {"input": batch.numpy()})


def _build_tensorrt(module: nn.Module, batch: Tensor, directory: Path) -> None:
    library = find_library()
    builder = library.trt.Builder(library.logger)
    flags = 1 << int(library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = library.trt.OnnxParser(network, library.logger)
    is_parsed = parser.parse_from_file(_export_onnx(module, batch, directory))
    config = builder.create_builder_config()
    if not is_parsed or builder.build_serialized_network(network, config) is None:
        raise RuntimeError(library.pop_errors())


def _run_coreml(
    module: nn.Module, batch: Tensor, directory: Path, uses_torchscript: bool
) -> Outputs | None:
    coremltools = import_coremltools()
    if uses_torchscript:
        program = torch.jit.trace(module, batch, check_trace=False)
    else:
        program = torch.export.export(module, (batch,)).run_decompositions({})
    model = coremltools.convert(
        program,
        inputs=[coremltools.TensorType(shape=batch.shape, dtype=np.float32)],
        minimum_deployment_target=coremltools.target.iOS17,
        compute_precision=coremltools.precision.FLOAT32,
        skip_model_load=True,
    )
    function = model._mil_program.functions["main"]
    (input_name,) = function.inputs
    names = [output.name for output in function.outputs]
    try:
        outputs = Interpreter(function).evaluate_program({input_name: batch.numpy()}, names)
    except repmaf.InputError:  # The reference interpreter lacks an operator.
        return None
    return [outputs[name] for name in names]


def _run_litert(module: nn.Module, batch: Tensor, directory: Path) -> Outputs:
    import litert_torch

    return pytree.tree_leaves(litert_torch.convert(module, (batch,))(batch.numpy()))


def _run_ncnn(module: nn.Module, batch: Tensor, directory: Path) -> Outputs:
    import ncnn
    import pnnx

    torch.jit.trace(module, batch, check_trace=False).save(directory / "stock.pt")
    shape = ",".join(map(str, batch.shape))
    command = [pnnx.EXEC_PATH, "stock.pt", f"inputshape=[{shape}]", "fp16=0"]
    subprocess.run(command, cwd=directory, capture_output=True, check=True)
    with ncnn.Net() as net:
        net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        net.opt.use_bf16_storage = False
        prefix = directory / "stock.ncnn"
        if net.load_param(f"{prefix}.param") or net.load_model(f"{prefix}.bin"):
            raise RuntimeError("ncnn can't load the files that pnnx wrote")
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(batch[0].numpy()).clone())
            outputs = []
            for index, reference in enumerate(module(batch)):
                error_code, blob = extractor.extract(f"out{index}")
                if error_code:
                    raise RuntimeError(f"extracting out{index} returned {error_code}")
                outputs.append(np.array(blob).reshape(reference.shape))
    return outputs


_CONVERTERS: dict[str, tuple[Converter, ...]] = {
    "onnx": (_run_onnx,),
    "coreml": (
        partial(_run_coreml, uses_torchscript=True),
        partial(_run_coreml, uses_torchscript=False),
    ),
    "tensorrt": (_build_tensorrt,),
    "litert": (_run_litert,),
    "ncnn": (_run_ncnn,),
}
