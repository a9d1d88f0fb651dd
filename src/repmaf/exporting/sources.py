"""The interface of an export's source, and its implementation for an earlier ONNX export."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from repmaf.backends.artifacts import require_intact_weights
from repmaf.backends.onnx.artifact import hash_weights
from repmaf.backends.registry import get_backend
from repmaf.errors import InputError
from repmaf.exporting.settings import ExportSettings
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Lowering, Manifest
from repmaf.optimization.origin import restore_origin
from repmaf.options.export import ExportOptions
from repmaf.verification.parity import ParityReference

if TYPE_CHECKING:
    from repmaf.exporting.traced_model import TracedModel


@dataclass(frozen=True)
class SourceGraph:
    """The input of the export pipeline: an ONNX graph without lowerings, and its manifest."""

    proto: onnx.ModelProto
    manifest: Manifest
    fusion: FusionReport | None = None
    gpu_reference: ParityReference | None = None  # For a GPU runtime, if PyTorch has a GPU.
    notes: tuple[str, ...] = ()
    traced_model: "TracedModel | None" = None  # If the graph was traced from PyTorch.


class ExportSource(ABC):
    """A model that can be exported. These attributes are available before its graph is built.

    Attributes:
        input_spec: The model's input spec. The export may change its `kind`.
        manifest: The manifest of the source, if it is an earlier export.
        data_paths: The other files of the source, which the export must not overwrite.
    """

    input_spec: InputSpec
    manifest: Manifest | None = None
    data_paths: tuple[Path, ...] = ()

    @abstractmethod
    def build_graph(self, settings: ExportSettings) -> SourceGraph:
        """Build the graph that the pipeline starts from.

        Args:
            settings: The settings of the export, adapted to `input_spec`.

        Returns:
            The graph, with the input kind of `settings`. Its parity is not yet checked.

        Raises:
            InputError: If the model cannot be represented in ONNX.
        """


class OnnxSource(ExportSource):
    """An existing ONNX export, read without torch. A lowered file's original graph is restored.

    Raises:
        ParityError: If the weights of `proto` differ from the hash in `manifest`.
    """

    manifest: Manifest

    def __init__(self, path: Path, proto: onnx.ModelProto, manifest: Manifest) -> None:
        require_intact_weights(path, manifest, {"weights_sha256": hash_weights(proto)})
        if manifest.lowering != Lowering():
            proto = ir.to_proto(restore_origin(ir.from_proto(proto), path))
            manifest = manifest.copy_with(lowering=Lowering())
        self.manifest = manifest
        self.input_spec = manifest.input
        self._path = path
        self._proto = proto

    def build_graph(self, settings: ExportSettings) -> SourceGraph:
        return SourceGraph(self._proto, self.manifest)

    def require_convertible_graph(self, options: ExportOptions) -> None:
        """Raise InputError if the export in `options` cannot start from this file."""
        manifest = self.manifest
        backend = get_backend(options.format)
        quantization = manifest.quantization
        if quantization:
            is_convertible = (
                quantization.symmetric
                and backend.int8.symmetric
                and not backend.converts_from_pytorch
            )
        else:
            is_convertible = manifest.precision == "fp32" or not backend.converts_from_pytorch
        if not is_convertible:
            raise InputError(
                f"{self._path} is {manifest.precision.upper()} already, and cannot be exported to "
                f"{backend.title}. Export from the checkpoint or from an FP32 ONNX export."
            )
        if options.input not in (None, manifest.input.kind):
            raise InputError(
                f"--input {options.input} needs the checkpoint, but {self._path} is an ONNX file "
                f"with --input {manifest.input.kind}."
            )
        if manifest.precision != "fp32" and options.precision not in (None, manifest.precision):
            raise InputError(
                f"--precision {options.precision} needs the checkpoint, but {self._path} is an "
                f"ONNX file in {manifest.precision.upper()}."
            )
