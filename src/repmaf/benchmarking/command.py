"""The `bench` command."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from repmaf.backends.artifacts import (
    detect_backend,
    get_artifact_size,
    is_onnx_source,
    read_manifest,
)
from repmaf.backends.registry import list_packages
from repmaf.benchmarking.baseline import read_baseline
from repmaf.benchmarking.candidates import BenchmarkCandidate, CandidateBuilder
from repmaf.benchmarking.runner import BenchmarkResult, BenchmarkRunner, TimedCall
from repmaf.benchmarking.schema import (
    STOCK_NAME,
    BaselineChange,
    BenchReport,
    Measurement,
    is_peer_name,
)
from repmaf.benchmarking.scoring import ScoredImages, load_test_set, open_evaluator
from repmaf.benchmarking.selection import CandidateSelector
from repmaf.benchmarking.settings import resolve_max_slowdown, resolve_settings
from repmaf.benchmarking.subject import (
    BenchmarkSubject,
    load_artifact_subject,
    load_checkpoint_subject,
    load_onnx_subject,
)
from repmaf.errors import ParityError, require_range
from repmaf.evaluation.datasets import count_images
from repmaf.evaluation.evaluator import Evaluator
from repmaf.evaluation.metrics import TOP1, find_score
from repmaf.evaluation.setup import EvaluationSetup, ModelDescription, describe_missing_comparison
from repmaf.options.bench import BenchOptions
from repmaf.timing.machine import describe_machine
from repmaf.timing.statistics import Estimate, estimate_speedup, summarize_timing
from repmaf.utils.files import create_temporary_directory

_MAX_ATTEMPTS = 2  # A slowdown counts only if it repeats, since the machine may have been busy.


def run_bench(options: BenchOptions) -> BenchReport:
    """Benchmark the model in `options`, as `repmaf.bench` documents."""
    require_range("--seconds", options.seconds, 0.01, 3600)
    options.require_data_option(options.data)
    max_slowdown = resolve_max_slowdown(options)
    baseline = None if options.baseline is None else read_baseline(Path(options.baseline))
    options.to_checkpoint_options()  # Rejects contradictory options before any file is read.
    path = None if options.model is None else Path(options.model)
    is_source = path is not None and is_onnx_source(path)
    manifest = read_manifest(path) if path and detect_backend(path) and not is_source else None
    settings = resolve_settings(options, manifest)
    threads = settings.session_options.threads
    machine = describe_machine(list_packages())
    if baseline:
        baseline.require_comparable_run(machine, threads, settings.batch_sizes, options.compare)

    options.progress.update("Preparing the models", 0)
    if path and manifest:
        subject = load_artifact_subject(path, manifest, settings)
    elif path and is_source:
        subject = load_onnx_subject(path, settings)
    else:
        subject = load_checkpoint_subject(path, settings)
    if baseline:
        baseline.require_input_size(subject.input_spec.preprocessing.size)
    notes = list(subject.notes)
    quantizes = settings.precision == "int8" and (manifest is None or options.compare)

    measurements: list[Measurement] = []
    changes: list[BaselineChange] = []
    with create_temporary_directory() as directory, ExitStack() as stack:
        test_set, evaluator = _load_data(stack, options, subject, threads, quantizes)
        splits = test_set.splits if test_set else None
        runner = BenchmarkRunner(evaluator, options.seconds, options.progress)
        builder = CandidateBuilder(
            directory,
            subject.checkpoint,
            subject.input_spec,
            threads,
            options.progress,
            splits,
            artifact_manifest=subject.manifest,
            onnx_source=subject.onnx_source,
        )
        selector = CandidateSelector(settings, subject, builder)
        for batch_size in settings.batch_sizes:
            candidates = selector.select_candidates(batch_size)
            for _ in range(_MAX_ATTEMPTS):
                rows = _measure_candidates(runner, candidates, batch_size)
                row_changes = (
                    baseline.compute_changes(rows, machine, max_slowdown) if baseline else []
                )
                if not any(change.slower for change in row_changes):
                    break
            measurements += rows
            changes += row_changes

    if test_set:
        notes += test_set.notes
        if evaluator is None:
            notes.append(describe_missing_comparison(subject.task))
        notes += (note for evaluation in runner.evaluations.values() for note in evaluation.notes)
    report = BenchReport(
        model=subject.architecture,
        input=subject.input_spec,
        threads=threads,
        machine=machine,
        top1_images=len(splits.test) if splits and subject.task == "classify" else None,
        images=count_images(test_set.images) if test_set else None,
        data=test_set.origin if test_set else None,
        measurements=tuple(measurements),
        changes=tuple(changes),
        notes=tuple(dict.fromkeys(notes)),
    )
    if slowdowns := [str(change) for change in changes if change.slower]:
        raise ParityError(f"Slower than {options.baseline}: {'; '.join(slowdowns)}.", report)
    return report


def _load_data(
    stack: ExitStack,
    options: BenchOptions,
    subject: BenchmarkSubject,
    threads: int,
    quantizes: bool,
) -> tuple[ScoredImages | None, Evaluator | None]:
    """Return the test set of --data, if it is set, and an evaluator if anything can be scored."""
    if options.data is None:
        return None, None
    checkpoint = subject.checkpoint or subject.onnx_source
    if subject.manifest:
        model = ModelDescription.from_manifest(subject.manifest)
    else:
        assert subject.checkpoint is not None
        model = ModelDescription.from_checkpoint(subject.checkpoint)
    setup = EvaluationSetup(model, options)
    test_set = load_test_set(Path(options.data), setup, options.progress, quantizes=quantizes)
    is_labeled = test_set.images.targets is not None
    if model.task == "classify" and is_labeled and not setup.user_metric:
        checkpoint = None  # Top-1 doesn't need the slow, unfused model.
    if not (is_labeled or checkpoint or setup.user_metric):
        return test_set, None
    return test_set, open_evaluator(stack, setup, test_set, checkpoint, threads, options.progress)


def _measure_candidates(
    runner: BenchmarkRunner, candidates: Sequence[BenchmarkCandidate], batch_size: int
) -> list[Measurement]:
    """Measure `candidates` at `batch_size`. Measurements without host copies are listed last."""
    runner.progress.update(f"Batch {batch_size}: memory and parity", 0)
    # Measured first, so that an out-of-memory error terminates only a subprocess.
    footprints = runner.measure_footprints(candidates, batch_size)
    result = runner.time_candidates(candidates, batch_size, on_device=True)
    measurements = []
    for call in sorted(result.rounds, key=lambda call: not call.host_copies):
        candidate = call.candidate
        speedups = _estimate_peer_speedups(call, result)
        evaluation = runner.evaluations.get(candidate)
        top1 = find_score(evaluation.accuracy_scores, TOP1.name) if evaluation else None
        measurement = Measurement(
            name=candidate.name,
            batch=batch_size,
            host_copies=call.host_copies,
            parity=result.parities[candidate],
            timing=summarize_timing(result.rounds[call], batch_size),
            footprint=footprints[candidate],
            file_bytes=sum(map(get_artifact_size, (candidate.path, *candidate.companion_paths))),
            speedup=speedups.pop(STOCK_NAME, None),
            peer_speedups=speedups,
            top1=top1.value if top1 else None,
            scores=evaluation.scores if evaluation else (),
        )
        measurements.append(measurement)
    return measurements


def _estimate_peer_speedups(call: TimedCall, result: BenchmarkResult) -> dict[str, Estimate]:
    """Return the speedup of `call` over each peer with the same precision and host copies."""
    return {
        peer.candidate.name: estimate_speedup(result.rounds[call], peer_rounds)
        for peer, peer_rounds in result.rounds.items()
        if is_peer_name(peer.candidate.name)
        and peer.candidate != call.candidate
        and peer.candidate.options.precision == call.candidate.options.precision
        and peer.host_copies == call.host_copies
    }
