"""The accuracy and latency of each early exit, for `inspect --exits`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.data.splits import Splits
from repmaf.ensembles.conversion import convert_to_ensemble, get_ensemble, set_head_weights
from repmaf.ensembles.refitting import refit_heads
from repmaf.ensembles.reports import EarlyExit, ExitsReport
from repmaf.progress import Progress
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import estimate_speedup, summarize_timing

if TYPE_CHECKING:
    from repmaf.backends.session import Session
    from repmaf.checkpoints.format import Checkpoint

_SECONDS_PER_EXIT = 1.0


def evaluate_exits(
    checkpoint: Checkpoint,
    data: Path,
    open_session: Callable[[Checkpoint, str], AbstractContextManager[Session]],
    runtime: str,
    progress: Progress,
) -> ExitsReport:
    """Refit the head of each exit on `data`, then time all exits interleaved at batch size 1.

    Args:
        checkpoint: A timm ViT, DeiT or Swin classifier, or an ensemble of one.
        data: The dataset directory.
        open_session: Exports and verifies the checkpoint of one exit, and returns its session.
            Its second argument names that exit in error messages.
        runtime: The description of those sessions in the report.
        progress: The progress reporter.
    """
    ensemble = get_ensemble(checkpoint)
    preprocessing = checkpoint.preprocessing
    splits = Splits.for_model(data, checkpoint, preprocessing, progress)
    blocks = sorted(set(ensemble.block_by_path.values()) - {0})
    heads, full_top1 = refit_heads(
        ensemble, blocks, splits, preprocessing, len(checkpoint.labels), progress
    )
    inputs = checkpoint.model.get_input_spec(preprocessing).build_example_inputs(1)
    calls = {}
    with ExitStack() as stack:
        for index, (block, head) in enumerate(zip(blocks, heads, strict=True)):
            progress.update("Exporting each exit", index / len(blocks))
            truncated = convert_to_ensemble(checkpoint, {"exit": block, "kl": 0, "mse": 0})
            set_head_weights(truncated, head.weight, head.bias)
            session = stack.enter_context(open_session(truncated, f"Exit {block}"))
            calls[block] = partial(session.run, inputs)
        rounds = time_interleaved(calls, _SECONDS_PER_EXIT * len(calls), progress)
    exits = (
        EarlyExit(
            block=block,
            top1=head.top1,
            p50_ms=summarize_timing(rounds[block], 1).p50_ms,
            speedup=estimate_speedup(rounds[block], rounds[blocks[-1]]),
        )
        for block, head in zip(blocks, heads, strict=True)
    )
    return ExitsReport(
        runtime=runtime,
        labelled=splits.test.targets is not None,
        images=len(splits.test),
        top1=full_top1,
        exits=tuple(exits),
    )
