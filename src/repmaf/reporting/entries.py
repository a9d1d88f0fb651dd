"""Conversion of the benchmark pipeline's results to report entries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repmaf.backends.registry import GRAPH_BACKEND, get_runtime
from repmaf.backends.runtimes import explain_unavailability
from repmaf.backends.session import SessionOptions
from repmaf.benchmarking.candidates import BenchmarkCandidate, CandidateBuilder
from repmaf.benchmarking.runner import BenchmarkRunner, TimedCall
from repmaf.errors import RepmafError, RuntimeUnavailableError
from repmaf.manifest.inputs import InputSpec
from repmaf.options.report import ReportOptions
from repmaf.reporting.schema import ReportEntry
from repmaf.reporting.variants import ArtifactVariant, format_export_command, select_runtimes
from repmaf.timing.statistics import estimate_speedup, summarize_timing
from repmaf.utils.naming import get_default_stem


@dataclass(frozen=True)
class CheckedEntry:
    """An entry before timing, and its candidate if it passed its checks on a real runtime."""

    entry: ReportEntry
    candidate: BenchmarkCandidate | None = None


@dataclass(frozen=True)
class EntryCollector:
    """A collector of report entries. It records a failed export or check instead of raising."""

    options: ReportOptions
    max_drop: float
    labels: Sequence[str]
    builder: CandidateBuilder
    runner: BenchmarkRunner

    def check_variant(self, variant: ArtifactVariant) -> Iterator[CheckedEntry]:
        """Export `variant` from the plain ONNX export, and yield its entry for each runtime."""
        backend = variant.backend
        export_options = self._build_export_options(variant)
        entry = ReportEntry(
            name=variant.name,
            format=backend.name,
            precision=variant.precision,
            runtime=variant.runtimes[0],
            status="built, not run",
            command=self._format_command(variant, export_options),
        )
        self.options.progress.log(f"Exporting {variant.name} for {' and '.join(variant.runtimes)}")
        try:
            backend.exporter.require_tools()
            source = self.builder.build_plain_onnx(backend.default_input)
            export = self.builder.build_artifact(
                source, f"model.{variant.tag}", format=backend.name, **export_options
            )
        except RepmafError as error:
            yield _record_failure(entry, error)
            return
        for runtime in variant.runtimes:
            entry = entry.copy_with(runtime=runtime, file_bytes=export.file_bytes)
            if unavailability := explain_unavailability(runtime):
                yield CheckedEntry(entry.copy_with(parity=export.parity, problem=unavailability))
            else:
                yield self._check_artifact(entry, export.path, export.input)

    def check_stock_export(self) -> Iterator[CheckedEntry]:
        """Yield the entry of the stock FP32 ONNX export for each available runtime."""
        for runtime in select_runtimes(GRAPH_BACKEND):
            entry = ReportEntry(
                name=f"Stock {GRAPH_BACKEND.title} FP32",
                format=GRAPH_BACKEND.name,
                precision="fp32",
                runtime=runtime.name,
                status="built, not run",
                command=None,
            )
            try:
                path = self.builder.build_stock_onnx()
            except RepmafError as error:
                yield _record_failure(entry, error)
                return
            entry = entry.copy_with(file_bytes=path.stat().st_size)
            yield self._check_artifact(entry, path, self.builder.input_spec)

    def time_entries(self, checked_entries: Sequence[CheckedEntry]) -> list[ReportEntry]:
        """Time the entries that have a candidate, and return them fastest first, then the rest."""
        batch_size = self.options.batch
        entries = {x.candidate: x.entry for x in checked_entries if x.candidate}
        result = self.runner.time_candidates(list(entries), batch_size)
        rounds = {candidate: result.rounds[TimedCall(candidate)] for candidate in entries}
        timings = {
            candidate: summarize_timing(rounds[candidate], batch_size) for candidate in rounds
        }
        ranking = sorted(timings, key=lambda candidate: -timings[candidate].images_per_second.value)
        stock_rounds = next((rounds[x] for x in ranking if entries[x].is_stock), None)
        timed_entries = [
            entries[candidate].copy_with(
                timing=timings[candidate],
                speedup=estimate_speedup(rounds[candidate], stock_rounds) if stock_rounds else None,
            )
            for candidate in ranking
        ]
        return timed_entries + [x.entry for x in checked_entries if x.candidate is None]

    def _check_artifact(
        self, entry: ReportEntry, path: Path, input_spec: InputSpec
    ) -> CheckedEntry:
        """Add the parity and the accuracy of the artifact at `path` to `entry`."""
        session_options = SessionOptions(threads=self.builder.threads, precision=entry.precision)
        candidate = BenchmarkCandidate(entry.name, entry.runtime, path, session_options, input_spec)
        try:
            parity = self.runner.verify_artifact(candidate)
        except RepmafError as error:
            return _record_failure(entry, error)
        evaluation = self.runner.evaluations[candidate]
        accuracy = evaluation.evaluate_accuracy_gate(self.labels, self.max_drop)
        entry = entry.copy_with(
            parity=parity,
            accuracy=accuracy,
            scores=evaluation.scores,
            images=evaluation.image_count,
        )
        # This may use a subset of the test set, so only a drop whose whole confidence interval is
        # over the limit overrides the accuracy gate of the export.
        if accuracy and accuracy.drop.low > self.max_drop:
            problem = accuracy.format_failure("The artifact")
            return CheckedEntry(entry.copy_with(status="failed", problem=problem))
        evidence = get_runtime(entry.runtime).evidence
        entry = entry.copy_with(status=evidence)
        return CheckedEntry(entry, candidate if evidence == "run" else None)

    def _build_export_options(self, variant: ArtifactVariant) -> dict[str, Any]:
        """Return the fields of `ExportOptions` for `variant`, in command-line order."""
        options = self.options
        fields: dict[str, Any] = {"precision": variant.precision, "form": variant.form}
        if variant.precision == "int8":
            fields |= {"data": Path(options.data), "max_drop": self.max_drop}
            fields |= {"masks": options.masks, "annotations": options.annotations}
        if variant.is_tuned:
            fields |= {"tune": True, "runtime": variant.runtimes[0]}
            fields["threads"] = self.builder.threads
        if variant.is_tuned or variant.backend.optimizes_for_batch:
            fields["batch"] = options.batch
        if variant.precision == "fp32":
            fields["tolerance"] = options.tolerance
        return fields

    def _format_command(self, variant: ArtifactVariant, export_options: dict[str, Any]) -> str:
        """Return the command that exports `variant` from the user's checkpoint."""
        options = self.options
        checkpoint = None if options.checkpoint is None else Path(options.checkpoint)
        stem = get_default_stem(checkpoint, options.model)
        fields = {
            **dict.fromkeys(("model", "model_args", "task")),  # Puts these flags first.
            **options.to_checkpoint_options().to_dict(),
            **export_options,
            "output": Path(f"{stem}.{variant.tag}{variant.backend.suffixes[0]}"),
        }
        return format_export_command(variant.backend.name, checkpoint, fields)


def _record_failure(entry: ReportEntry, error: RepmafError) -> CheckedEntry:
    status = "unavailable" if isinstance(error, RuntimeUnavailableError) else "failed"
    return CheckedEntry(entry.copy_with(status=status, problem=str(error)))
