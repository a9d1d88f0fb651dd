"""The candidates that `bench` and `report` measure, and the builder of their files."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repmaf.backends.artifacts import read_manifest
from repmaf.backends.library_errors import translate_library_errors
from repmaf.backends.registry import get_backend
from repmaf.backends.session import SessionOptions
from repmaf.backends.spec import BackendSpec, StockQuantizer
from repmaf.data.splits import Splits
from repmaf.evaluation.gate import PREFERRED_GATE_IMAGES
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.schema import Manifest
from repmaf.manifest.tensors import Tensors, iterate_samples
from repmaf.options.export import ExportOptions
from repmaf.progress import Progress
from repmaf.types import InputKind, Precision
from repmaf.verification.parity import ParityReference

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint
    from repmaf.exporting.schema import ExportReport
    from repmaf.verification.onnx_source import SourceModel


@dataclass(frozen=True)
class BenchmarkCandidate:
    """One model file on one runtime.

    Attributes:
        name: The name of its row in a report.
        runtime: The name of the runtime.
        path: The artifact or checkpoint that the runtime opens.
        options: The options of its sessions.
        input_spec: The specification of the model's inputs.
        parity_reference: The reference for the timed session's parity check. None skips it, for
            an artifact that has already passed `BenchmarkRunner.verify_artifact`.
        companion_paths: Other files that count toward its size.
    """

    name: str
    runtime: str
    path: Path
    options: SessionOptions
    input_spec: InputSpec
    parity_reference: ParityReference | None = field(default=None, compare=False)
    companion_paths: tuple[Path, ...] = ()


@dataclass(eq=False)
class CandidateBuilder:
    """A cache of the files that are derived from one model, each built when first requested.

    The exporters are imported on demand, so that timing an existing artifact does not load them.

    Attributes:
        directory: A temporary directory for the files.
        checkpoint: The model. None if only an artifact is available.
        input_spec: The input specification of the stock exports.
        threads: The thread count of every export.
        progress: Receives the progress of the exports.
        splits: The decoded images, for INT8.
        tolerance: The --tolerance of the plain ONNX exports, the source of the other artifacts.
        artifact_manifest: The manifest of an existing export of `checkpoint`, if there is one.
        onnx_source: The ONNX file that replaces `checkpoint`. It requires `artifact_manifest`.
    """

    directory: Path
    checkpoint: "Checkpoint | None"
    input_spec: InputSpec
    threads: int
    progress: Progress
    splits: Splits | None = None
    tolerance: float | None = None
    artifact_manifest: Manifest | None = None
    onnx_source: "SourceModel | None" = None
    _exports: "dict[Path, tuple[ExportOptions, ExportReport]]" = field(
        default_factory=dict, init=False
    )

    def build_plain_onnx(self, input_kind: InputKind = "tensor") -> Path:
        """Return repmaf's FP32 ONNX export of the checkpoint, without lowerings."""
        from repmaf.exporting.command import export_source_model, run_export

        path = self.directory / f"plain.{input_kind}.onnx"
        if not path.exists():
            options = ExportOptions(
                self.onnx_source.file.path if self.onnx_source else self._get_checkpoint(),
                path,
                input=input_kind,
                tolerance=self.tolerance,
                threads=self.threads,
            )
            if self.onnx_source:
                export_source_model(self.onnx_source, options)
            else:
                run_export(options)
        return path

    def build_artifact(self, source: Path, stem: str, **export_options: Any) -> "ExportReport":
        """Export the ONNX file `source` with `export_options`, the fields of `ExportOptions`.

        The builder sets `threads`, `progress` and, for INT8, `data`. A call with the same `stem`
        and other options overwrites the earlier file, so the exporter can reuse its build cache.
        """
        from repmaf.exporting.command import run_export

        options = ExportOptions(source, **export_options)
        splits = self._gate_splits if options.precision == "int8" else None
        path = self.directory / f"{stem}{get_backend(options.format).suffixes[0]}"
        options = options.copy_with(
            output=path,
            data=splits.root if splits else None,
            threads=self.threads,
            progress=self.progress,
        )
        if path not in self._exports or self._exports[path][0] != options:
            self._exports[path] = options, run_export(options, splits)
        return self._exports[path][1]

    def build_stock_onnx(self) -> Path:
        """Return the stock FP32 ONNX export of the checkpoint, or else the source ONNX file."""
        path = self.directory / "stock.onnx"
        if path.exists():
            return path
        if self.onnx_source and self.artifact_manifest:
            from repmaf.exporting.onnx_baseline import write_source_baseline

            write_source_baseline(self.onnx_source, self.artifact_manifest, path)
        else:
            from repmaf.exporting.from_checkpoint import write_stock_onnx

            write_stock_onnx(self._get_checkpoint(), self.input_spec, self.threads, path)
        return path

    def build_stock_conversion(self, backend: BackendSpec, precision: Precision) -> Path:
        """Return the stock export of the checkpoint for a `backend` that converts from PyTorch."""
        from repmaf.exporting.from_checkpoint import write_stock_conversion

        path = self.directory / f"stock.{precision}{backend.suffixes[0]}"
        if not path.exists():
            manifest = self.artifact_manifest or read_manifest(self.build_plain_onnx())
            write_stock_conversion(self._get_checkpoint(), manifest, backend, precision, path)
        return path

    def build_stock_int8(self, backend: BackendSpec, quantizer: StockQuantizer) -> list[Path]:
        """Quantize the stock FP32 export, and return the model's path and then its other files."""
        if backend.converts_from_pytorch:
            source = self.build_stock_conversion(backend, "fp32")
        else:
            source = self.build_stock_onnx()
        batches = self._calibration_set
        if self.onnx_source:  # Its batch size may be fixed at 1.
            batches = [sample for batch in batches for sample in iterate_samples(batch)]
        with translate_library_errors(quantizer.title, "quantize"):
            return quantizer.quantize_function(source, batches)

    def save_checkpoint(self) -> Path:
        """Save the checkpoint without its trainer state for a PyTorch runtime. Return its path."""
        path = self.directory / "model.pth"
        if not path.exists():
            replace(self._get_checkpoint(), trainer={}).save(path)
        return path

    def _get_checkpoint(self) -> "Checkpoint":
        assert self.checkpoint is not None
        return self.checkpoint

    @cached_property
    def _gate_splits(self) -> Splits:
        """The gate's splits, with a classifier's small test set enlarged as in `repmaf export`."""
        assert self.splits is not None
        if len(self.splits.test) >= PREFERRED_GATE_IMAGES or self.splits.is_prelisted:
            return self.splits
        return Splits.for_model(
            self.splits.root,
            self.onnx_source or self._get_checkpoint(),
            self.input_spec.preprocessing,
            self.progress,
            PREFERRED_GATE_IMAGES,
        )

    @cached_property
    def _calibration_set(self) -> list[Tensors]:
        from repmaf.quantization.calibration import load_calibration_set

        assert self.splits is not None
        return load_calibration_set(self.splits, self.input_spec)
