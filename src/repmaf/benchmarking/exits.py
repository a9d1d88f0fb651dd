"""Timing the early exits of a path ensemble on ONNX Runtime, for `inspect --exits`."""

from pathlib import Path

from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.session import SessionOptions
from repmaf.checkpoints.format import Checkpoint
from repmaf.ensembles.exits import evaluate_exits
from repmaf.ensembles.reports import ExitsReport
from repmaf.exporting.from_checkpoint import trace_checkpoint
from repmaf.progress import Progress
from repmaf.utils.resources import resolve_thread_count
from repmaf.utils.text import format_count
from repmaf.verification.onnx_parity import require_parity


def measure_exits(checkpoint: Checkpoint, data: Path, progress: Progress) -> ExitsReport:
    """Measure the accuracy on `data` and the latency of each early exit of `checkpoint`."""
    threads = resolve_thread_count(None)

    def open_verified_session(early_exit: Checkpoint, subject: str) -> OrtSession:
        input_spec = early_exit.model.get_input_spec(early_exit.preprocessing)
        graph, manifest, _ = trace_checkpoint(early_exit, input_spec, threads)
        require_parity(graph, manifest, SessionOptions(threads=threads), subject)
        return OrtSession(graph.SerializeToString(), threads)

    runtime = f"{OrtSession.runtime}, batch 1, {format_count(threads, 'thread')}"
    return evaluate_exits(checkpoint, data, open_verified_session, runtime, progress)
