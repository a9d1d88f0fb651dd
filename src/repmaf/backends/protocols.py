"""The functions that a backend's modules provide."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from repmaf.manifest.schema import BatchSizeSpec, Manifest
from repmaf.manifest.tensors import Tensors
from repmaf.types import InputKind

if TYPE_CHECKING:
    import onnx
    from torch import nn


class ArtifactStore(Protocol):
    """A backend's `artifact` module, which must not need torch."""

    def read_manifest(self, path: Path) -> Manifest:
        """Return the manifest of the artifact at `path`.

        Raises:
            InputError: If the artifact is corrupt, or has no manifest.
            RuntimeUnavailableError: If the library that parses the format is missing.
        """

    def write_manifest(self, path: Path, manifest: Manifest) -> None:
        """Store `manifest`, with the current hashes, in the staged artifact at `path`."""

    def compute_hashes(self, path: Path) -> dict[str, str]:
        """Hash the artifact at `path`.

        Returns:
            The values of the manifest fields `weights_sha256` and, if used, `layers_sha256`.
        """


class Exporter(Protocol):
    """A backend's `exporter` module."""

    def require_tools(self) -> None:
        """Raise RuntimeUnavailableError if the converter is missing or unusable on this machine."""

    def resolve_batch_sizes(
        self, input_kind: InputKind, sizes: Sequence[int], max_size: int | None, input_count: int
    ) -> BatchSizeSpec:
        """Return the batch sizes that the artifact will take.

        Args:
            input_kind: Whether the artifact takes normalized tensors or 8-bit images.
            sizes: The values of --batch. Empty selects the default.
            max_size: The value of --max-batch.
            input_count: The number of input tensors of the model.

        Raises:
            InputError: If the format doesn't support `sizes` or `max_size`.
        """

    def export_graph(
        self, graph: "onnx.ModelProto", manifest: Manifest, path: Path, destination: Path
    ) -> None:
        """Convert the verified `graph`, and write it to `path` with its manifest and sidecars.

        Args:
            graph: The model, in the manifest's precision, or in FP32 if
                `converts_from_pytorch` is set.
            manifest: The manifest to store. The exporter adds its hashes and tool versions.
            path: The staging path to write.
            destination: The final path, at which an earlier export may have left a cache.

        Raises:
            InputError: If the converter doesn't support the graph.
            RuntimeUnavailableError: If the artifact can't be built on this machine.
        """


class ModuleExporter(Exporter, Protocol):
    """The `exporter` module of a backend whose stock converter reads PyTorch modules."""

    def export_module(self, module: "nn.Module", manifest: Manifest, path: Path) -> None:
        """Write the stock conversion of `module`, which maps NCHW tensors to a tuple, to `path`.

        Raises:
            InputError: If the converter doesn't support the module.
        """


class QuantizeFunction(Protocol):
    """The function of a `StockQuantizer`."""

    def __call__(self, source: Path, calibration_batches: Sequence[Tensors]) -> list[Path]:
        """Quantize the stock FP32 file at `source`, and write the result in its directory.

        Returns:
            The path that a session opens, and then any other files that it needs.
        """
