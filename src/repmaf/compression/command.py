"""The `compress` command: validation of its inputs, and the teacher's export."""

import time
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from repmaf.backends.session import SessionOptions
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.compression.job import CompressionJob
from repmaf.compression.schema import CompressReport
from repmaf.data.splits import Splits
from repmaf.errors import InputError, require_range
from repmaf.evaluation.gate import PREFERRED_GATE_IMAGES, require_sample_size
from repmaf.exporting.from_checkpoint import trace_checkpoint
from repmaf.options.compress import CompressOptions
from repmaf.training.distributed import select_device
from repmaf.types import DEFAULT_MAX_DROP
from repmaf.utils.files import validate_output_path
from repmaf.utils.naming import get_default_stem
from repmaf.utils.resources import resolve_thread_count
from repmaf.verification.onnx_parity import require_parity

_MAX_MINUTES = 60 * 24 * 30


def run_compress(options: CompressOptions) -> CompressReport:
    """Validate `options`, export the teacher, and run or resume the compression search."""
    start_time = time.monotonic()
    threads = resolve_thread_count(options.threads)
    max_drop = DEFAULT_MAX_DROP if options.max_drop is None else options.max_drop
    require_range("--minutes", options.minutes, 0.1, _MAX_MINUTES)
    require_range("--max-drop", max_drop, 0, 100)
    output_path = _resolve_output_path(options)

    checkpoint = resolve_checkpoint(options.source, options.to_checkpoint_options())
    network = checkpoint.model.require_prunable_network()
    preprocessing = checkpoint.preprocessing
    preprocessing.require_normalization()
    splits = Splits.for_model(
        Path(options.data), checkpoint, preprocessing, options.progress, PREFERRED_GATE_IMAGES
    )
    require_sample_size(len(splits.test), max_drop, "Nothing was written: the compressed model")

    options.progress.update("Exporting the teacher", 0)
    export_start_time = time.monotonic()
    proto, manifest, _ = trace_checkpoint(
        checkpoint, network.get_input_spec(preprocessing), threads
    )
    require_parity(proto, manifest, SessionOptions(threads=threads), "The teacher's export")
    export_seconds = time.monotonic() - export_start_time
    return CompressionJob(
        checkpoint=checkpoint,
        onnx_model=ir.from_proto(proto),
        manifest=manifest,
        splits=splits,
        output_path=output_path,
        budget_seconds=60 * options.minutes,
        max_drop=max_drop,
        flip=options.flip,
        threads=threads,
        device=select_device(),
        start_time=start_time,
        export_seconds=export_seconds,
        progress=options.progress,
    ).run_to_completion()


def _resolve_output_path(options: CompressOptions) -> Path:
    """Return `options.output` or its default.

    Raise InputError if that path is an input file, or its suffix is not .pth or .pt.
    """
    source_path = Path(options.source) if isinstance(options.source, str | PathLike) else None
    path = Path(options.output or f"{get_default_stem(source_path, None)}.compressed.pth")
    validate_output_path(path, [source_path, options.labels])
    if path.suffix.lower() not in (".pth", ".pt"):
        raise InputError(f"--output must end in .pth or .pt, but it is {path}.")
    return path
