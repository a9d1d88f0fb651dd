"""ncnn on the CPU. It has no batch axis, so it takes one sample at a time."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.ncnn.artifact import get_weights_path, read_manifest
from repmaf.backends.ncnn.param import parse_layers
from repmaf.backends.session import Inputs, Session, SessionOptions
from repmaf.errors import InputError, RuntimeUnavailableError
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.tensors import Tensors, TensorSpec
from repmaf.utils.suppression import capture_native_stderr

# pnnx's notation for a Reshape of the batch axis. An older ncnn misreads it, and may crash.
_BATCH_RESHAPE = re.compile(r"^Reshape .* 1[23]=", re.MULTILINE)


def load_net(param_text: str, weights_path: Path, threads: int) -> ncnn.Net:
    if _BATCH_RESHAPE.search(param_text) and not hasattr(ncnn.Mat, "n"):
        raise RuntimeUnavailableError(
            f"This model reshapes the batch axis, which ncnn {ncnn.__version__} doesn't support. "
            "Run `pip install --upgrade ncnn`."
        )
    net = ncnn.Net()
    net.opt.num_threads = threads
    with capture_native_stderr() as read_message:
        if net.load_param_mem(param_text) or net.load_model(str(weights_path)):
            raise InputError(f"ncnn can't load the model: {read_message()}.")
    return net


def extract_blobs(
    net: ncnn.Net, spec: InputSpec, sample: Inputs, names: Iterable[str]
) -> Iterator[tuple[str, ncnn.Mat]]:
    """Run `net` on `sample`, and yield each output or intermediate blob in `names`."""
    with translate_library_errors("ncnn", "run"), net.create_extractor() as extractor:
        extractor.set_light_mode(False)
        _set_inputs(extractor, spec, sample)
        for name in names:
            yield name, _extract_blob(extractor, name)


def _set_inputs(extractor: ncnn.Extractor, spec: InputSpec, sample: Inputs) -> None:
    for index, values in enumerate(sample[name] for name in spec.names):
        values = values.transpose(0, 3, 1, 2) if spec.kind == "image" else values
        planes = np.ascontiguousarray(values[0], np.float32)
        extractor.input(f"in{index}", ncnn.Mat(planes).clone())  # Cloning aligns the memory.


def _extract_blob(extractor: ncnn.Extractor, name: str) -> ncnn.Mat:
    error_code, blob = extractor.extract(name)
    if error_code:
        raise RuntimeError(f"extracting blob {name} returned {error_code}")
    return blob


class NcnnSession(Session):
    runtime = f"ncnn {ncnn.__version__}"

    def __init__(self, path: Path, threads: int) -> None:
        self._manifest = read_manifest(path)
        self.batch_sizes = self._manifest.batches
        self._param_text = path.read_text()
        self._net = load_net(self._param_text, get_weights_path(path), threads)

    @classmethod
    def load_model(cls, source: Path, options: SessionOptions) -> Self:
        return cls(source, options.threads)

    def iterate_tensors(self, sample: Inputs) -> Iterator[NDArray[Any]]:
        names = [name for layer in parse_layers(self._param_text) for name in layer.outputs]
        for _, blob in extract_blobs(self._net, self._manifest.input, sample, names):
            yield np.array(blob)

    def _run_batch(self, inputs: Inputs) -> Tensors:
        with translate_library_errors("ncnn", "run"), self._net.create_extractor() as extractor:
            _set_inputs(extractor, self._manifest.input, inputs)
            return {
                spec.name: self._convert_output(_extract_blob(extractor, f"out{index}"), spec)
                for index, spec in enumerate(self._manifest.outputs)
            }

    def _convert_output(self, blob: ncnn.Mat, spec: TensorSpec) -> NDArray[Any]:
        """Return `blob` with a batch axis, and in the output's type, since ncnn has only floats."""
        values = np.array(blob)
        if self._manifest.input.dynamic_size is None or values.ndim != len(spec.shape):
            values = values.reshape(spec.shape)
        return values[None].astype(spec.dtype, copy=False)

    def _release_model(self) -> None:
        self._net.clear()
