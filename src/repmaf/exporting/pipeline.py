"""The stages from a source graph to a verified artifact.

The graph's parity is checked in FP32 before any stage changes it, since the tolerance of a lower
precision would mask errors. The artifact is checked again before it is moved to its output path.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx
import onnx_ir as ir

from repmaf.backends.artifacts import read_manifest, store_manifest
from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.registry import get_runtime
from repmaf.backends.runtimes import explain_unavailability, open_session
from repmaf.backends.sidecar import get_sidecar_path
from repmaf.data.splits import Splits
from repmaf.errors import InputError, ParityError, UnsupportedOperatorError
from repmaf.exporting.destination import Destination
from repmaf.exporting.settings import ExportSettings
from repmaf.exporting.sources import SourceGraph
from repmaf.graph.fp16_simulation import simulate_fp16
from repmaf.graph.serialization import serialize_model
from repmaf.graph.validation import validate_graph
from repmaf.manifest.schema import MANIFEST_VERSION, Manifest
from repmaf.optimization import lowering_search
from repmaf.optimization.fp16 import convert_to_fp16
from repmaf.optimization.fp16_accumulation import add_accumulation_error
from repmaf.optimization.lowering import build_uniform_lowering, lower_model
from repmaf.optimization.origin import embed_origin
from repmaf.optimization.tuner import TuningReport
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.report import Int8Report
from repmaf.types import DEFAULT_FULL_INTEGER_MINUTES, DEFAULT_MAX_DROP
from repmaf.utils.files import stage_output
from repmaf.verification.artifacts import check_artifact, record_int8_outputs
from repmaf.verification.onnx_parity import require_parity
from repmaf.verification.parity import ParityReference, ParityReport, check_parity

if TYPE_CHECKING:
    from repmaf.quantization.quantize import QuantizationResult

_FAILURE_SUBJECT = "Nothing was written: the export"
# The --tolerance of a lower precision widens the FP32 check of the source up to this value.
_MAX_INHERITED_TOLERANCE = 5e-3


@dataclass(frozen=True)
class ExportResult:
    """The manifest of a written artifact, and the reports of the stages."""

    manifest: Manifest
    parity: ParityReport
    tuning: TuningReport | None
    int8: Int8Report | None
    notes: tuple[str, ...]


def run_export_pipeline(
    source: SourceGraph, settings: ExportSettings, destination: Destination, splits: Splits | None
) -> ExportResult:
    """Transform `source` as `settings` specify, and write the verified artifact.

    Args:
        source: The source graph and its manifest.
        settings: The settings of the export.
        destination: The validated output path.
        splits: The images for INT8 quantization, or None if the export does not quantize.

    Returns:
        The manifest of the artifact, and the results of its checks.

    Raises:
        ParityError: If a parity check or the accuracy gate fails. Nothing is written.
        InputError: If the format's converter does not support the graph.
    """
    if settings.options.is_size_dynamic and not source.manifest.input.dynamic_size:
        raise InputError(
            "The source has one input size. For --dynamic-size, export the checkpoint."
        )
    pipeline = _ExportPipeline(source, settings)
    pipeline.check_source()
    if splits:
        pipeline.quantize_graph(splits, destination.path)
    elif pipeline.changes_precision:
        pipeline.convert_graph_to_fp16()
    if settings.applies_lowering:
        pipeline.lower_graph()
    pipeline.finalize_graph()
    return pipeline.write_artifact(destination)


class _LazyGraph:
    """A graph as an `ir.Model` for passes and as a ModelProto, converted at most once."""

    def __init__(self, graph: ir.Model | onnx.ModelProto) -> None:
        self._graph = graph

    @cached_property
    def model(self) -> ir.Model:
        return self._graph if isinstance(self._graph, ir.Model) else ir.from_proto(self._graph)

    @cached_property
    def proto(self) -> onnx.ModelProto:
        return ir.to_proto(self._graph) if isinstance(self._graph, ir.Model) else self._graph


class _ExportPipeline:
    """The state of one export. Each public method is a stage, which updates that state."""

    def __init__(self, source: SourceGraph, settings: ExportSettings) -> None:
        self.changes_precision = settings.precision != source.manifest.precision
        self._settings = settings
        self._options = settings.options
        self._backend = settings.backend
        self._runtime = settings.runtime
        self._gpu_reference = source.gpu_reference
        self._traced_model = source.traced_model
        self._graph = _LazyGraph(source.proto)
        self._manifest = source.manifest.copy_with(version=MANIFEST_VERSION)
        self._parity: ParityReport | None = None
        self._verified_graph: _LazyGraph | None = None  # The graph that `_parity` describes.
        self._tuning: TuningReport | None = None
        self._quantization: QuantizationResult | None = None
        self._int8_report: Int8Report | None = None

    def check_source(self) -> None:
        """Check the parity of the source graph, unless it is written and checked unchanged."""
        tolerance = self._options.tolerance
        if tolerance is not None:
            if self.changes_precision:
                current = ParityReference.from_manifest(self._manifest).get_tolerance("fp32").value
                tolerance = max(current, min(tolerance, _MAX_INHERITED_TOLERANCE))
            self._update_manifest(tolerance=tolerance)
        changes_graph = self.changes_precision or self._settings.applies_lowering
        if changes_graph or not self._backend.stores_onnx_graph:
            self._require_parity(self._graph)

    def quantize_graph(self, splits: Splits, output_path: Path) -> None:
        """Quantize the graph to INT8, and apply the accuracy gate."""
        # Imported lazily, since an installation on a target device cannot import this module.
        from repmaf.quantization.quantize import quantize_model

        options = self._options
        is_converted = not self._backend.stores_onnx_graph
        default_minutes = DEFAULT_FULL_INTEGER_MINUTES if options.is_full_integer else 0
        result = quantize_model(
            self._graph.model,
            self._manifest,
            splits,
            QuantizationConfig(self._backend.int8, options.is_full_integer, options.target),
            form=self._settings.tuning_target or options.form or "plain",
            minutes=default_minutes if options.minutes is None else options.minutes,
            output_path=output_path,
            max_drop=DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop,
            threads=self._settings.threads,
            progress=options.progress,
        )
        self._quantization = result
        self._int8_report = result.report
        self._tuning = result.tuning
        self._graph = _LazyGraph(result.model)
        self._manifest = result.manifest.copy_with(tolerance=options.tolerance)
        if is_converted:
            self._require_parity(self._graph)

    def convert_graph_to_fp16(self) -> None:
        """Convert the graph to FP16, check it, and record its simulated rounding error."""
        self._update_manifest(tolerance=self._options.tolerance, precision=self._settings.precision)
        fp16_graph = self._build_fp16_graph()
        parity = self._require_parity(fp16_graph)
        if parity.fp16_error is not None:
            self._update_manifest(fp16_error=parity.fp16_error)
        if self._backend.accumulates_in_fp16:
            error = self._measure_accumulation_error(fp16_graph.model)
            self._update_manifest(fp16_error=min(error, 1), accumulates_in_fp16=True)
        if not self._backend.converts_from_pytorch:  # Such a converter rounds the FP32 graph.
            self._graph = fp16_graph

    def lower_graph(self) -> None:
        """Apply the tuned or the requested lowering, and embed the original graph."""
        options = self._options
        original = self._graph.model
        if target := self._settings.tuning_target:
            lowering, self._tuning = lowering_search.tune_lowering(
                original, self._manifest, target, options.progress
            )
        else:
            lowering = build_uniform_lowering(original, options.lowering, options.chunk)
        lowered = lower_model(original, lowering, list(self._manifest.reference.blocks))
        self._graph = _LazyGraph(embed_origin(lowered, original))
        self._update_manifest(lowering=lowering)

    def finalize_graph(self) -> None:
        """Validate the graph, and convert an INT8 graph's float operators for an FP16 format."""
        validate_graph(self._graph.proto, f"The {self._manifest.precision.upper()} graph")
        if self._manifest.quantization and self._backend.default_precision == "fp16":
            self._graph = self._build_fp16_graph()

    def write_artifact(self, destination: Destination) -> ExportResult:
        """Write the artifact to a staging path, check it, and move it to `destination`."""
        # Some formats can be built on a machine that cannot run them.
        unavailability = explain_unavailability(self._runtime)
        self._update_manifest(
            format=self._backend.name,
            batches=self._settings.batch_sizes,
            evidence="built, not run" if unavailability else get_runtime(self._runtime).evidence,
        )
        self._options.progress.update("Writing and checking", 0.9)
        manifest = self._manifest
        failures: list[InputError | ParityError] = []
        for export in self._iterate_converters(manifest, destination):
            try:
                with stage_output(destination.path) as path:
                    export(path)
                    if unavailability:
                        self._manifest = read_manifest(path)
                    else:
                        self._check_artifact(path)
                    if destination.preserved_sidecar_suffix:
                        get_sidecar_path(path, destination.preserved_sidecar_suffix).unlink()
                break
            except (InputError, ParityError) as error:
                failures.append(error)
        else:
            raise self._add_location(failures[0]) from None
        assert self._parity is not None
        if self._quantization:
            self._quantization.remove_resume_file()
        notes = [unavailability] if unavailability else []
        if failures:
            notes.append(
                f"Converted from the PyTorch module, since the graph failed: {failures[0]}"
            )
        return ExportResult(
            self._manifest, self._parity, self._tuning, self._int8_report, tuple(notes)
        )

    def _iterate_converters(
        self, manifest: Manifest, destination: Destination
    ) -> Iterator[Callable[[Path], None]]:
        """Yield the conversion of the graph, and then the format's own ones of the module."""
        exporter = self._backend.exporter
        yield lambda path: exporter.export_graph(
            self._graph.proto, manifest, path, destination.path
        )
        # Only the graph has INT8 scales and a mixed-precision fallback.
        needs_graph = manifest.quantization or manifest.kept_fp32
        if self._traced_model and hasattr(exporter, "export_module") and not needs_graph:
            for module in self._traced_model.iterate_modules():
                yield partial(self._backend.module_exporter.export_module, module, manifest)

    def _add_location(self, error: InputError | ParityError) -> InputError | ParityError:
        """Return `error` or, for an unsupported operator, one with its origin and a remedy."""
        if not isinstance(error, UnsupportedOperatorError):
            return error
        location = error.value_name and f"the node that computes {error.value_name}"
        if self._traced_model and error.value_name:
            location = self._traced_model.locate_value(error.value_name) or location
        return error.add_location(location or "the model", self._backend.title)

    def _check_artifact(self, path: Path) -> None:
        """Check the staged artifact at `path` on its runtime, and store its INT8 outputs."""
        stored_graph = None
        if self._backend.stores_onnx_graph:
            stored_graph, manifest = read_onnx(path)
        else:
            manifest = read_manifest(path)
        if stored_graph and self._is_verified_graph(stored_graph):
            self._manifest = manifest
            return
        session_options = self._settings.session_options
        # A converted INT8 artifact has runtime-specific rounding, so the accuracy gate is repeated.
        is_gated_again = stored_graph is None and manifest.evidence == "run"
        quantization = self._quantization if is_gated_again else None

        expected = ParityReference.from_manifest(manifest)
        if self._gpu_reference and not manifest.quantization:
            expected = self._gpu_reference.replace_tolerance(expected.tolerance)
        if quantization and self._options.tolerance is None:
            expected = expected.replace_tolerance(quantization.conversion_tolerance)
        self._parity = check_artifact(
            path, manifest, self._runtime, session_options, expected, stored_graph
        ).require_passed_check(_FAILURE_SUBJECT)
        if quantization:
            with open_session(self._runtime, path, session_options) as session:
                self._int8_report = quantization.check_artifact_accuracy(session)
        if manifest.quantization:
            manifest = record_int8_outputs(path, manifest, self._runtime, session_options)
            store_manifest(path, manifest)
        self._manifest = manifest

    def _is_verified_graph(self, stored_graph: onnx.ModelProto) -> bool:
        """Return whether the last parity check already ran `stored_graph` on this runtime."""
        return (
            self._verified_graph is self._graph
            and self._options.runtime is None
            and self._manifest.precision == "fp16"
            and stored_graph.graph == self._graph.proto.graph
        )

    def _require_parity(self, graph: _LazyGraph) -> ParityReport:
        self._parity = require_parity(
            graph.proto, self._manifest, self._settings.session_options, _FAILURE_SUBJECT
        )
        self._verified_graph = graph
        return self._parity

    def _build_fp16_graph(self) -> _LazyGraph:
        """Return the graph in FP16, and record the layers that stay in FP32 in the manifest."""
        samples = self._manifest.input.generate_extreme_inputs()
        model, fp32_layers = convert_to_fp16(self._graph.model, samples, self._settings.threads)
        self._update_manifest(kept_fp32=fp32_layers)
        return _LazyGraph(model)

    def _measure_accumulation_error(self, fp16_model: ir.Model) -> float:
        """Return the simulated relative error of `fp16_model` with FP16 accumulation."""
        simulation = add_accumulation_error(simulate_fp16(fp16_model))
        expected = ParityReference.from_manifest(self._manifest)
        with OrtSession(serialize_model(simulation), self._settings.threads) as session:
            return check_parity(session, expected, "fp16", batches=[1]).error

    def _update_manifest(self, **changes: object) -> None:
        self._manifest = self._manifest.copy_with(**changes)
