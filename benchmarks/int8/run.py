"""Compare repmaf's INT8 files with the stock quantizers', and write the table into the docs.

python benchmarks/int8/run.py DIRECTORY [MODEL:TOOL ...]

DIRECTORY has `pets`, `cifar10`, `mobilenetv2-pets.pth`, `mobilenetv3-small-pets.pth`, the runs
`efficientnet` and `mobileone` of the recipes next to this file, and `pets-models` from
`benchmarks/pets/run.py`. Each result is cached in it. With arguments, only those are quantized, and
nothing is timed. A TOOL is a format of repmaf, a peer's name, or `peers`.
"""

import json
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

import repmaf  # Before the peers, since it turns their telemetry off.

# isort: split
from figures import write_section
from peers import PEERS
from sections.inputs import THREADS, Rows
from subjects import Subject, list_subjects

from repmaf.backends.registry import BACKENDS, get_runtime
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions
from repmaf.cli.formatting import format_interval
from repmaf.evaluation.intervals import PairedDrop
from repmaf.quantization.calibration import load_calibration_set
from repmaf.timing.clock import time_interleaved
from repmaf.utils.files import write_atomically

_TIMING_SECONDS = 4


def export_with_repmaf(subject: Subject, format: str) -> dict[str, Any]:
    source = subject.builder.build_plain_onnx()
    path = source.with_name(f"repmaf{BACKENDS[format].suffixes[0]}")
    options = {"data": subject.data, **subject.ground_truth, **subject.export_options}
    start = time.monotonic()
    report = repmaf.export(
        source, path, format=format, precision="int8", threads=THREADS, **options
    ).int8
    return {
        "seconds": time.monotonic() - start,
        "file": path.name,
        "runtime": get_default_runtime(format),
        "integer": report.coverage.multiplications,
        "gate": report.gate.model_dump(),
        "learning": report.learning and report.learning.model_dump(),
    }


def quantize_with_peer(subject: Subject, name: str) -> dict[str, Any]:
    peer, options = PEERS[name], SessionOptions(threads=1, precision="int8")
    source = peer.build_source(subject)
    batches = load_calibration_set(subject.splits, subject.builder.input_spec)
    start = time.monotonic()
    path = peer.quantize(subject, source, batches)
    seconds = time.monotonic() - start
    with (
        open_session("ort", subject.builder.build_plain_onnx(), options) as reference,
        open_session(peer.runtime, path, options) as session,
    ):
        evaluation = subject.setup.create_evaluator(
            subject.splits.test, reference
        ).evaluate_session(session)
    products = list(peer.list_products(path))
    return {
        "seconds": seconds,
        "file": path.name,
        "runtime": peer.runtime,
        "integer": 100
        * sum(x for x, is_integer in products if is_integer)
        / sum(x for x, _ in products),
        "gate": evaluation.evaluate_accuracy_gate(subject.setup.model.labels, 100).model_dump(),
    }


def get_result(subject: Subject, tool: str) -> dict[str, Any]:
    """Return the cached result of `tool`, or else quantize `subject` with it."""
    path = subject.work_directory / f"{tool}.json"
    if not path.exists():
        result = (quantize_with_peer if tool in PEERS else export_with_repmaf)(subject, tool)
        write_atomically(path, json.dumps(result).encode())
    return json.loads(path.read_bytes())


def measure_latencies(subject: Subject, results: list[dict[str, Any]]) -> list[float]:
    """Return the median milliseconds of each file at batch 1, from one interleaved run."""
    inputs = subject.builder.input_spec.build_example_inputs(1)
    options = SessionOptions(threads=THREADS, precision="int8")
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(
                open_session(x["runtime"], subject.work_directory / x["file"], options)
            )
            for x in results
        ]
        timings = time_interleaved({x: partial(x.run, inputs) for x in sessions}, _TIMING_SECONDS)
    return [1000 * median(map(median, rounds)) for rounds in timings.values()]


def compare_quantizers(subjects: dict[str, Subject]) -> Rows:
    yield (
        "model, float score",
        "quantizer",
        "runtime",
        "points lost",
        "ms",
        "in integers",
        "s to quantize",
    )
    for name, subject in subjects.items():
        results = {tool: get_result(subject, tool) for tool in (*subject.formats, *PEERS)}
        latencies = measure_latencies(subject, list(results.values()))
        for index, (tool, result) in enumerate(results.items()):
            gate = result["gate"]
            yield (
                ""
                if index
                else f"{name}: {gate['metric']} {gate['before']:.2f} on {gate['images']:,} images",
                tool if tool in PEERS else "**repmaf**",
                get_runtime(result["runtime"]).title,
                format_interval(PairedDrop(**gate["drop"]), ".2f"),
                f"{latencies[index]:.2f}",
                f"{result['integer']:.1f}%",
                f"{result['seconds']:.0f}",
            )


def main(directory: str, *pairs: str) -> None:
    subjects = list_subjects(Path(directory).resolve())
    for name, _, tool in (pair.partition(":") for pair in pairs):
        for each_tool in PEERS if tool == "peers" else [tool]:
            result = get_result(subjects[name], each_tool)
            print(name, each_tool, result["gate"]["drop"], f"{result['seconds']:.0f} s", flush=True)
    if not pairs:
        write_section("quantizers", compare_quantizers(subjects))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
