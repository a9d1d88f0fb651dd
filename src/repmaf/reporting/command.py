"""The `report` command."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.registry import BACKENDS, get_backend, list_packages
from repmaf.benchmarking.candidates import CandidateBuilder
from repmaf.benchmarking.runner import BenchmarkRunner
from repmaf.benchmarking.scoring import load_test_set, open_evaluator
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.data.splits import SplitsReport
from repmaf.errors import InputError, require_range
from repmaf.evaluation.evaluation import Evaluation
from repmaf.evaluation.gate import MIN_GATE_IMAGES
from repmaf.evaluation.intervals import ProportionEstimate, estimate_proportion
from repmaf.evaluation.setup import EvaluationSetup, ModelDescription
from repmaf.options.report import ReportOptions
from repmaf.reporting.block_timing import time_blocks
from repmaf.reporting.entries import EntryCollector
from repmaf.reporting.page import render_page
from repmaf.reporting.schema import ComparisonReport, ReportEntry
from repmaf.reporting.variants import iterate_variants
from repmaf.timing.machine import describe_machine
from repmaf.types import DEFAULT_MAX_DROP, MAX_BATCH, Precision
from repmaf.utils.files import create_temporary_directory, stage_output, validate_output_path
from repmaf.utils.naming import get_default_stem
from repmaf.utils.resources import resolve_thread_count
from repmaf.verification.tolerance import create_tolerance_override

_MIN_INT8_IMAGES = 4 * MIN_GATE_IMAGES  # With no splits, a quarter of them are the test set.


def run_report(options: ReportOptions) -> ComparisonReport:
    """Compare the exports of the checkpoint in `options`, as `repmaf.report` documents."""
    max_drop = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
    _validate_ranges(options, max_drop)
    backends = [get_backend(name) for name in dict.fromkeys(options.formats or BACKENDS)]
    checkpoint_path = None if options.checkpoint is None else Path(options.checkpoint)
    page_path = _resolve_page_path(options, checkpoint_path)
    threads = resolve_thread_count(options.threads)
    progress = options.progress

    checkpoint = resolve_checkpoint(checkpoint_path, options.to_checkpoint_options())
    setup = EvaluationSetup(ModelDescription.from_checkpoint(checkpoint), options)
    input_spec = setup.model.input_spec
    test_set = load_test_set(Path(options.data), setup, progress, options.images)
    if not test_set.splits and test_set.available_count >= _MIN_INT8_IMAGES:
        test_set = load_test_set(Path(options.data), setup, progress, options.images, True)
    splits = test_set.splits
    # It is built before calibration increases the duplicate count.
    splits_report = splits.build_report() if splits else None

    with create_temporary_directory() as directory, ExitStack() as stack:
        evaluator = open_evaluator(stack, setup, test_set, checkpoint, threads, progress)
        baseline = evaluator.evaluate_session(None, progress, "Scoring the checkpoint")
        builder = CandidateBuilder(
            directory, checkpoint, input_spec, threads, progress, splits, options.tolerance
        )
        runner = BenchmarkRunner(evaluator, options.seconds, progress)
        collector = EntryCollector(options, max_drop, checkpoint.labels, builder, runner)
        plain_path = builder.build_plain_onnx()  # A failure here is an error, not an entry.
        checked_entries = [
            checked_entry
            for backend in backends
            for variant in iterate_variants(backend)
            if splits or variant.precision != "int8"
            for checked_entry in collector.check_variant(variant)
        ]
        entries = collector.time_entries([*checked_entries, *collector.check_stock_export()])
        inputs = input_spec.build_example_inputs(options.batch)
        blocks = time_blocks(read_onnx(plain_path)[0], inputs, threads, 2 * options.seconds)

    is_classifier = setup.model.task == "classify"
    is_labeled = test_set.images.targets is not None
    notes = [
        *checkpoint.notes,
        *test_set.notes,
        *_list_data_notes(splits_report, is_labeled or not is_classifier),
    ]
    notes += (note for evaluation in runner.evaluations.values() for note in evaluation.notes)
    report = ComparisonReport(
        page=page_path,
        checkpoint=checkpoint_path,
        source=checkpoint.source,
        input_size=input_spec.preprocessing.size,
        batch=options.batch,
        threads=threads,
        max_drop=max_drop,
        machine=describe_machine(list_packages()),
        task=setup.model.task,
        metric=(setup.metric if is_labeled else setup.metric.agreement).name,
        data=test_set.origin,
        splits=splits_report,
        images=len(evaluator),
        checkpoint_top1=_estimate_checkpoint_top1(baseline) if is_classifier else None,
        checkpoint_scores=baseline.scores,
        entries=tuple(entries),
        fastest=_find_fastest_index(entries),
        fastest_exact=_find_fastest_index(entries, "fp32"),
        blocks=blocks,
        notes=tuple(dict.fromkeys(notes)),
    )
    _write_report(report)
    return report


def _validate_ranges(options: ReportOptions, max_drop: float) -> None:
    require_range("--batch", options.batch, 1, MAX_BATCH)
    require_range("--images", options.images, 1, 10**9)
    require_range("--max-drop", max_drop, 0, 100)
    require_range("--seconds", options.seconds, 0.01, 3600)
    create_tolerance_override(options.tolerance)


def _resolve_page_path(options: ReportOptions, checkpoint_path: Path | None) -> Path:
    """Return the path of the HTML page, or raise InputError if it or its JSON can't be written."""
    if checkpoint_path is None and options.model is None:
        raise InputError("No model was given. Pass a checkpoint, or name a model with --model.")
    path = Path(options.output or f"{get_default_stem(checkpoint_path, options.model)}.report.html")
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output must end in .html, but it is {path}.")
    json_path = path.with_suffix(".json")
    for output_path in (path, json_path):
        validate_output_path(output_path, [checkpoint_path, options.labels, options.annotations])
    if json_path.exists() and not path.exists():
        raise InputError(
            f"{json_path} exists, and is not part of an earlier report. Choose another -o."
        )
    return path


def _estimate_checkpoint_top1(baseline: Evaluation) -> ProportionEstimate:
    """Return the top-1 in `baseline` or, with no labels, the checkpoint's agreement with itself."""
    scores = baseline.accuracy_scores
    return scores[0].estimate if scores else estimate_proportion(100, baseline.image_count)


def _list_data_notes(splits: SplitsReport | None, is_labeled: bool) -> list[str]:
    if splits is None:
        return [f"INT8 is skipped, since it needs at least {_MIN_INT8_IMAGES} images to score."]
    if not is_labeled:
        return ["The test set has no labels, so top-1 is the agreement with the checkpoint."]
    if not splits.held_out:
        return ["The checkpoint may have been trained on the test set, so scores may be too high."]
    return []


def _find_fastest_index(
    entries: Sequence[ReportEntry], precision: Precision | None = None
) -> int | None:
    """Return the index of the first timed repmaf artifact in `entries`, in `precision` if set."""
    for index, entry in enumerate(entries):
        if entry.timing and not entry.is_stock and precision in (None, entry.precision):
            return index
    return None


def _write_report(report: ComparisonReport) -> None:
    """Write the HTML page and its JSON file. Neither is replaced unless both are complete."""
    with stage_output(report.page) as staging_path:
        staging_path.write_bytes(render_page(report).encode(errors="backslashreplace"))
        text = json.dumps(report.model_dump(mode="json"), indent=2)
        staging_path.with_suffix(".json").write_text(f"{text}\n")
