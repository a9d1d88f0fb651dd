"""Selecting the candidates of `bench`: repmaf's models first, and then their peers."""

from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from repmaf.backends.artifacts import read_manifest
from repmaf.backends.registry import GRAPH_BACKEND, get_backend
from repmaf.backends.runtimes import explain_unavailability
from repmaf.backends.spec import BackendSpec, RuntimeSpec, StockQuantizer
from repmaf.benchmarking.candidates import BenchmarkCandidate, CandidateBuilder
from repmaf.benchmarking.runner import open_candidate_session
from repmaf.benchmarking.schema import STOCK_NAME
from repmaf.benchmarking.settings import BenchSettings
from repmaf.benchmarking.subject import BenchmarkSubject
from repmaf.manifest.schema import Lowering
from repmaf.quantization.config import select_runtime_form
from repmaf.types import RunPrecision
from repmaf.verification.parity import ParityReference, run_probes
from repmaf.verification.tolerance import Tolerance


@dataclass(frozen=True)
class CandidateSelector:
    """The rules that map the settings of `bench` to candidates, whose files `builder` creates."""

    settings: BenchSettings
    subject: BenchmarkSubject
    builder: CandidateBuilder

    def select_candidates(self, batch_size: int) -> list[BenchmarkCandidate]:
        """Return the candidates for `batch_size`, in the order of the report's rows."""
        if self.settings.runtime.format is None:
            return self._select_checkpoint_candidates()
        candidates = [self._select_exported_candidate(batch_size)]
        if self.settings.options.tune:
            report = self.builder.build_artifact(
                candidates[0].path,
                "tuned",
                tune=True,
                runtime=self.settings.runtime.name,
                batch=batch_size,
            )
            candidates.insert(0, self._create_candidate("tuned", report.path, self._precision))
        if self.settings.options.compare:
            candidates += self._select_stock_candidates(batch_size)
        return candidates

    @property
    def _backend(self) -> BackendSpec:
        assert self.settings.runtime.format is not None
        return get_backend(self.settings.runtime.format)

    @property
    def _precision(self) -> RunPrecision:
        return self.settings.precision or self._backend.default_precision

    def _select_checkpoint_candidates(self) -> list[BenchmarkCandidate]:
        """Return a candidate for each form in which the runtime runs a checkpoint."""
        compare = self.settings.options.compare
        variants = self.settings.runtime.checkpoint_variants
        path = self.builder.save_checkpoint()
        assert self.subject.checkpoint is not None
        postprocessing = self.subject.checkpoint.model.postprocessing
        candidates = []
        for variant in variants:
            if compare or not variant.is_baseline:
                precision = self.settings.precision or variant.default_precision
                candidate = self._create_candidate(variant.name, path, precision)
                options = candidate.options.copy_with(
                    form=variant.form, postprocessing=postprocessing
                )
                candidates.append(replace(candidate, options=options))
        if compare and not any(variant.is_baseline for variant in variants):
            stock = self._create_candidate(STOCK_NAME, self.builder.build_stock_onnx(), "fp32")
            candidates.append(replace(stock, runtime=GRAPH_BACKEND.runtimes[0].name))
        return candidates

    def _select_exported_candidate(self, batch_size: int) -> BenchmarkCandidate:
        """Return the candidate of the user's artifact, or else of an export of the checkpoint."""
        path = self.subject.artifact_path
        manifest = self.subject.manifest
        if path is None:
            path = self._convert_graph(self.builder.build_plain_onnx(), "plain", batch_size)
            manifest = read_manifest(path) if self._precision == "int8" else None
        if manifest and manifest.quantization:
            # An INT8 artifact is named after its form, and checked against its stored outputs.
            candidate = self._create_candidate(manifest.quantization.form, path, "int8")
            return replace(candidate, parity_reference=ParityReference.from_manifest(manifest))
        name = "tuned" if manifest and manifest.lowering != Lowering() else "plain"
        return self._create_candidate(name, path, self._precision)

    def _select_stock_candidates(self, batch_size: int) -> list[BenchmarkCandidate]:
        """Return the stock export on this runtime and, in FP32, on the other CPU runtimes."""
        precision = self._precision
        if precision == "int8":
            return self._stock_int8_candidates
        if self._backend.converts_from_pytorch:
            assert precision != "bf16"
            path = self.builder.build_stock_conversion(self._backend, precision)
        else:
            path = self._convert_graph(self.builder.build_stock_onnx(), STOCK_NAME, batch_size)
        stock = self._create_candidate(STOCK_NAME, path, precision)
        if precision != "fp32" or self.settings.runtime.is_gpu:
            return [stock]
        peers = [
            replace(stock, name=f"{STOCK_NAME} {runtime.title}", runtime=runtime.name)
            for runtime in self._backend.runtimes
            if runtime != self.settings.runtime and _is_available_on_cpu(runtime)
        ]
        return [stock, *peers]

    @cached_property
    def _stock_int8_candidates(self) -> list[BenchmarkCandidate]:
        """One candidate per stock quantizer of the format. The runtime's own is the baseline."""
        self.settings.options.progress.update("Running the stock quantizers", 0)
        selected_runtime = self.settings.runtime
        runtimes: dict[StockQuantizer, RuntimeSpec] = {}
        for runtime in self._backend.runtimes:
            if runtime.stock_quantizer:
                runtimes.setdefault(runtime.stock_quantizer, runtime)
        candidates = []
        for quantizer, runtime in runtimes.items():
            if quantizer == selected_runtime.stock_quantizer:
                candidates.append(self._quantize_stock(STOCK_NAME, quantizer, selected_runtime))
            elif _is_installed(quantizer) and not explain_unavailability(runtime.name):
                name = f"{STOCK_NAME} {quantizer.title}"
                candidates.append(self._quantize_stock(name, quantizer, runtime))
        return candidates

    def _quantize_stock(
        self, name: str, quantizer: StockQuantizer, runtime: RuntimeSpec
    ) -> BenchmarkCandidate:
        """Return a stock INT8 candidate, whose parity check requires only finite outputs.

        Such a model has no reference outputs, so its top-1 is the only measure of its accuracy.
        """
        path, *companion_paths = self.builder.build_stock_int8(self._backend, quantizer)
        candidate = replace(
            self._create_candidate(name, path, "int8"),
            runtime=runtime.name,
            companion_paths=tuple(companion_paths),
        )
        input_spec = candidate.input_spec
        with open_candidate_session(candidate) as session:
            probes = self.subject.parity_reference.reference.copy_with(blocks={}, modules=())
            logits, _ = run_probes(session, ParityReference(input_spec, probes, ""))
        outputs = probes.copy_with(logits=logits)
        tolerance = Tolerance(1, "any finite output")
        reference = ParityReference(input_spec, outputs, "its own outputs", tolerance)
        return replace(candidate, parity_reference=reference)

    def _convert_graph(self, source: Path, stem: str, batch_size: int) -> Path:
        """Return the FP32 ONNX file `source` in the runtime's format and the selected precision."""
        backend = self._backend
        precision = self._precision
        if precision == "bf16" or (backend.stores_onnx_graph and precision == "fp32"):
            return source
        return self.builder.build_artifact(
            source,
            f"{stem}.{precision}",
            format=backend.name,
            precision=precision,
            form=select_runtime_form(self.settings.runtime) if precision == "int8" else None,
            batch=None if backend.stores_onnx_graph else batch_size,
        ).path

    def _create_candidate(
        self, name: str, path: Path, precision: RunPrecision
    ) -> BenchmarkCandidate:
        return BenchmarkCandidate(
            name,
            self.settings.runtime.name,
            path,
            self.settings.session_options.copy_with(precision=precision),
            self.subject.input_spec,
            self.subject.parity_reference,
        )


def _is_available_on_cpu(runtime: RuntimeSpec) -> bool:
    is_timed_on_cpu = runtime.evidence == "run" and not runtime.is_gpu
    return is_timed_on_cpu and not explain_unavailability(runtime.name)


def _is_installed(quantizer: StockQuantizer) -> bool:
    return quantizer.package is None or find_spec(quantizer.package) is not None
