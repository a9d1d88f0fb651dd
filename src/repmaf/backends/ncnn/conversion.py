"""Running pnnx, and finding the operators that it leaves unconverted without an error."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pnnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.ncnn.param import Layer, parse_layers
from repmaf.backends.torch_graph.module import TorchGraph, build_example_inputs
from repmaf.backends.torch_graph.preparation import list_input_shapes
from repmaf.errors import InputError, UnsupportedOperatorError
from repmaf.manifest.inputs import InputSpec
from repmaf.utils.suppression import suppress_library_output

# pnnx's warnings about a layer that it may write wrongly, and on which ncnn may crash.
_UNSUPPORTED_LAYER = re.compile(r"^.*(?:not supported|unsupported).*$", re.MULTILINE)
# ncnn can't parse an infinite parameter, such as the padding before a max pool.
_INFINITY = re.compile(r"(?<=[=,])(-?)inf\b")
_MAX_FLOAT32 = "3.402823e+38"
_TRIAL_RUN = """
import ncnn, numpy
with ncnn.Net() as net:
    net.opt.num_threads = 1
    assert not (net.load_param("model.ncnn.param") or net.load_model("model.ncnn.bin"))
    with net.create_extractor() as extractor:
        for index, values in enumerate(numpy.load("inputs.npz").values()):
            extractor.input(f"in{index}", ncnn.Mat(values).clone())
        assert not any(extractor.extract(name)[0] for name in net.output_names())
"""


def run_pnnx(
    module: nn.Module, spec: InputSpec, weights_path: Path, fp16_weights: bool
) -> list[Layer]:
    """Convert `module`, write its weights to `weights_path`, and return its layers.

    Raises:
        UnsupportedOperatorError: If ncnn has no layer for an operator.
        InputError: If tracing or pnnx fails.
    """
    example = [x.float() for x in build_example_inputs(spec)]
    options = [f"inputshape={_format_shapes(x.shape for x in example)}", f"fp16={fp16_weights:d}"]
    if spec.dynamic_size:
        other_shapes = list_input_shapes(spec.to_tensor_input())[-1].values()
        options.append(f"inputshape2={_format_shapes(other_shapes)}")
    with tempfile.TemporaryDirectory(dir=weights_path.parent) as directory:
        with (
            translate_library_errors("TorchScript", "trace"),
            suppress_library_output("torch"),
            torch.no_grad(),
        ):
            traced = torch.jit.trace(module, example, check_trace=False)  # type: ignore[no-untyped-call]
            # Serialize to a buffer, since PyTorch's file writer aborts the process on a full disk.
            Path(directory, "model.pt").write_bytes(traced.save_to_buffer())
        # pnnx.convert is avoided: it ignores a failure, and then runs the Python that it generated.
        process = subprocess.run(
            [pnnx.EXEC_PATH, "model.pt", *options], cwd=directory, capture_output=True
        )
        log = process.stderr.decode(errors="replace").strip()
        if process.returncode:
            raise InputError(f"pnnx can't convert the model: {log.splitlines()[-1] if log else ''}")
        param_path = Path(directory, "model.ncnn.param")
        param_path.write_text(_INFINITY.sub(rf"\g<1>{_MAX_FLOAT32}", param_path.read_text()))
        layers = parse_layers(param_path.read_text())
        _require_ncnn_layers(layers, module, example)
        warning = _UNSUPPORTED_LAYER.search(log)
        if warning or not isinstance(module, TorchGraph):
            _require_trial_run(directory, example, warning[0].strip(" !") if warning else None)
        shutil.move(Path(directory, "model.ncnn.bin"), weights_path)
    return layers


def _require_trial_run(directory: str, example: list[Tensor], warning: str | None) -> None:
    """Run the files in `directory` in another process, since a wrong layer may crash ncnn."""
    np.savez(Path(directory, "inputs.npz"), *(x[0].numpy() for x in example))
    command = [sys.executable, "-c", _TRIAL_RUN]
    if code := subprocess.run(command, cwd=directory, capture_output=True).returncode:
        cause = warning or f"a trial run exited with code {code}"
        raise UnsupportedOperatorError(f"ncnn can't run what pnnx wrote: {cause}.")


def _format_shapes(shapes: Iterable[Sequence[int]]) -> str:
    return ",".join(str(list(shape)).replace(" ", "") for shape in shapes)


def _require_ncnn_layers(layers: list[Layer], module: nn.Module, example: list[Tensor]) -> None:
    """Raise UnsupportedOperatorError if a layer's type is still a name from PyTorch."""
    names = [layer.type for layer in layers if not layer.type.isalnum()]
    if not names:
        return
    # A `TorchGraph` names the node that makes the call. An expression only feeds another layer.
    name = min(names, key=lambda name: name.startswith("pnnx."))
    cause = f"pnnx has no ncnn layer for {name}"
    with suppress(ValueError), _FailingFunctionMode(re.split(r"\W", name)[-1], cause):
        module(*example)
    raise UnsupportedOperatorError(f"{cause}.")


class _FailingFunctionMode(TorchFunctionMode):
    """A mode in which the PyTorch function `name` raises ValueError with `message`."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__()
        self._name = name
        self._message = message

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", None) == self._name:
            raise ValueError(self._message)
        return function(*args, **kwargs or {})
