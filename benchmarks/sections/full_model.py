"""RepMAF on ONNX Runtime and OpenVINO: FP32, INT8 and compressed."""

import json
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.pytorch.session import TorchSession
from repmaf.backends.registry import BACKENDS
from repmaf.backends.session import SessionOptions
from repmaf.benchmarking.candidates import BenchmarkCandidate, CandidateBuilder
from repmaf.benchmarking.runner import BenchmarkRunner, TimedCall
from repmaf.fusion.fusing import count_parameters
from repmaf.progress import SILENT
from repmaf.quantization.config import select_local_form
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import estimate_speedup, summarize_timing
from repmaf.verification.parity import ParityReference
from sections.inputs import THREADS, Inputs, Rows, format_speedup, format_throughput

# Images per second in training form and fused, on an RTX 8000.
PAPER_THROUGHPUTS = {
    "vgg": (3484, 3484),
    "vgg-se": (3263, 3263),
    "repvgg": (2889, 3451),
    "repvgg-se": (2745, 3275),
    "birepvgg": (1632, 2010),
    "birepvgg-se": (1542, 1878),
    "repmaf-v1": (2170, 2617),
    "repmaf-v2": (2184, 2640),
}


def _build_tuned_file(inputs: Inputs, name: str, runtime: str, batch: int) -> Path:
    if not (path := inputs.work_directory / f"{name}.{runtime}.{batch}.onnx").exists():
        source = inputs.plain_onnx if name == "full" else getattr(inputs, f"{name}_checkpoint")
        repmaf.export(source, path, tune=True, runtime=runtime, batch=batch, threads=THREADS)
    return path


def measure_tuned_speed(inputs: Inputs) -> Rows:
    over = "over stock ONNX Runtime", "over stock OpenVINO"
    yield "model", "tuned for", "batch", "images/s", *over, "error", "load s", "peak MB"
    for name, runtime, batch in [
        ("full", "openvino", 64),
        ("full", "openvino", 1),
        ("full", "ort", 64),
        ("full", "ort", 1),
        ("narrow", "openvino", 64),
    ]:
        options = {"runtime": runtime, "batch": batch, "threads": THREADS, "compare": True}
        path = _build_tuned_file(inputs, name, runtime, batch)
        measurement = repmaf.bench(
            path, checkpoint=getattr(inputs, f"{name}_checkpoint"), **options
        ).measurements[0]
        speedups = [measurement.speedup, *measurement.peer_speedups.values()][
            :: 1 if runtime == "ort" else -1
        ]
        footprint = (
            f"{measurement.footprint.load_seconds:.1f}",
            measurement.footprint.peak_memory_bytes // 10**6,
        )
        error = f"{measurement.parity.error:.1e}"
        yield (
            name,
            f"`{runtime}`",
            batch,
            format_throughput(measurement),
            *map(format_speedup, speedups),
            error,
            *footprint,
        )


def measure_fastest_stock(inputs: Inputs) -> Rows:
    """Time repmaf's file and the stock file on all four CPU runtimes, interleaved at batch 1."""
    yield "stock runtime", "stock images/s", "repmaf's fastest file", "speedup"
    manifest = read_manifest(inputs.plain_onnx)
    directory = inputs.work_directory / "fastest_stock"
    directory.mkdir()
    checkpoint = repmaf.load_checkpoint(inputs.full_checkpoint)
    builder = CandidateBuilder(directory, checkpoint, manifest.input, THREADS, SILENT)
    paths = {
        runtime: (_build_tuned_file(inputs, "full", runtime, 1), builder.build_stock_onnx())
        for runtime in ("ort", "openvino")
    }
    for format in ("litert", "ncnn"):
        path = builder.build_artifact(inputs.plain_onnx, "plain", format=format).path
        paths[format] = path, builder.build_stock_conversion(BACKENDS[format], "fp32")
    settings = (
        SessionOptions(threads=THREADS),
        manifest.input,
        ParityReference.from_manifest(manifest),
    )
    own_candidates, stock_candidates = (
        [
            BenchmarkCandidate(name, runtime, pair[index], *settings)
            for runtime, pair in paths.items()
        ]
        for index, name in enumerate(("repmaf", "stock"))
    )
    runner = BenchmarkRunner(None, 5, SILENT)
    # The fastest file is selected in a run of its own, so that noise doesn't favor it.
    rounds = runner.time_candidates(own_candidates, 1).rounds
    fastest = min(rounds, key=lambda call: summarize_timing(rounds[call], 1).p50_ms)
    rounds = runner.time_candidates([fastest.candidate, *stock_candidates], 1).rounds
    for candidate in stock_candidates:
        stock_rounds = rounds[TimedCall(candidate)]
        yield (
            f"`{candidate.runtime}`",
            f"{summarize_timing(stock_rounds, 1).images_per_second.value:.1f}",
            f"on `{fastest.candidate.runtime}`",
            format_speedup(estimate_speedup(rounds[fastest], stock_rounds)),
        )


def measure_accuracy(inputs: Inputs) -> Rows:
    yield "images", "top-1", "the checkpoint's", "agreement", "worst error"
    path = _build_tuned_file(inputs, "full", "openvino", 64)
    x = repmaf.verify(
        path, checkpoint=inputs.full_checkpoint, data=inputs.data, runtime="openvino"
    ).accuracy
    percentages = (f"{value:.2f}%" for value in (x.artifact_top1, x.checkpoint_top1, x.agreement))
    yield f"{x.images:,}", *percentages, f"{x.error:.1e}"


def measure_paper_table(inputs: Inputs) -> Rows:
    yield "block", "parameters, M", "training form", "fused", "ratio", "the paper's"
    batch = np.random.default_rng(0).standard_normal((64, 3, 32, 32), np.float32)
    for name, (training_rate, fused_rate) in PAPER_THROUGHPUTS.items():
        model = repmaf.build_model(name).eval()
        forms = model, model.build_stock_form()
        with ExitStack() as stack:
            sessions = [stack.enter_context(TorchSession(form, THREADS)) for form in forms]
            rounds = time_interleaved(
                {x: partial(x.run, {"input": batch}) for x in sessions}, 5
            ).values()
        yield (
            f"`{name}`",
            " to ".join(f"{count_parameters(form) / 1e6:.2f}" for form in forms),
            *(f"{summarize_timing(x, len(batch)).images_per_second.value:.0f}" for x in rounds),
            format_speedup(estimate_speedup(*reversed(rounds))),
            f"{training_rate:,} to {fused_rate:,}, {fused_rate / training_rate:.2f}x",
        )


def _build_int8_file(inputs: Inputs) -> Path:
    if not (path := inputs.work_directory / "int8.onnx").exists():
        repmaf.export(
            inputs.plain_onnx, path, precision="int8", form=select_local_form(), data=inputs.data
        )
    return path


def measure_int8(inputs: Inputs) -> Rows:
    return _compare_with_stock_int8(inputs, _build_int8_file(inputs))


def _compare_with_stock_int8(inputs: Inputs, path: Path) -> Rows:
    """Compare the INT8 file at `path` with the stock quantizations of the full model."""
    yield "pipeline", "batch", "top-1", "MB", "images/s", "over ONNX Runtime's", "over NNCF"
    options = {
        "checkpoint": inputs.full_checkpoint,
        "data": inputs.data,
        "threads": THREADS,
        "seconds": 3,
    }
    for x in repmaf.bench(path, compare=True, **options).measurements:
        is_repmaf = not x.name.startswith("stock")
        speedups = (x.speedup, x.peer_speedups["stock NNCF"]) if is_repmaf else (None, None)
        name, size = f"repmaf, `{x.name}`" if is_repmaf else x.name, f"{x.file_bytes / 1e6:.1f}"
        yield (
            name,
            x.batch,
            f"{x.top1:.2f}%",
            size,
            format_throughput(x),
            *map(format_speedup, speedups),
        )


def profile_int8_operators(inputs: Inputs) -> Rows:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = THREADS, True
    options.profile_file_prefix = str(inputs.work_directory / "profile")
    session = onnxruntime.InferenceSession(_build_int8_file(inputs), options)
    feed = read_manifest(_build_int8_file(inputs)).input.build_example_inputs(64)
    for _ in range(22):
        session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    runs, times = [x for x in events if x["name"] == "model_run"][2:], Counter()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= runs[0]["ts"]:
            times[event["args"]["op_name"]] += event["dur"]
    durations = {"whole file": sum(x["dur"] for x in runs), **dict(times.most_common(5))}
    yield "", *durations
    yield "over the convolutions", *(f"{x / times['QLinearConv']:.2f}" for x in durations.values())


def measure_compression(inputs: Inputs) -> Rows:
    small = inputs.work_directory / "small.pth"
    repmaf.compress(
        inputs.full_checkpoint, inputs.data, small, minutes=30, max_drop=1, threads=THREADS
    )
    rows = _compare_with_stock_int8(
        inputs,
        repmaf.export(small, precision="int8", form=select_local_form(), data=inputs.data).path,
    )
    yield from (row for row in rows if not row[0].startswith("stock"))  # The INT8 table has them.


SECTIONS = {
    "speed": measure_tuned_speed,
    "fastest_stock": measure_fastest_stock,
    "accuracy": measure_accuracy,
    "table1": measure_paper_table,
    "int8": measure_int8,
    "int8_operators": profile_int8_operators,
    "compress": measure_compression,
}
