"""The greedy search that supplies lowering candidates to the tuner.

It tries each Winograd variant on all stages at once, then micro-batch sizes, then the other
variants on the stages of one feature map size at a time, and finally on one stage at a time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from repmaf.manifest.schema import Lowering, Manifest
from repmaf.optimization.lowering import build_uniform_lowering, lower_model
from repmaf.optimization.stages import Stage, count_multiplications, find_stages
from repmaf.optimization.tuner import Tuner, TuningReport, TuningTarget
from repmaf.optimization.winograd import LOWERINGS
from repmaf.progress import Progress
from repmaf.types import LoweringName
from repmaf.utils.records import drop_none
from repmaf.verification.onnx_parity import check_onnx_parity

SEARCH_TIMEOUT_SECONDS = 90.0  # No further group of stages is started after this time.
# Throughput peaks near the micro-batch size at which a typical feature map has this many pixels,
# summed over the samples.
_MICRO_BATCH_PIXELS = 5120


def tune_lowering(
    plain: ir.Model, manifest: Manifest, target: TuningTarget, progress: Progress
) -> tuple[Lowering, TuningReport]:
    """Search for the lowering of `plain` that is fastest on this machine.

    Args:
        plain: The FP32 model, without any lowering.
        manifest: The manifest of `plain`, whose reference outputs each selection must match.
        target: The runtime and batch size to tune for.
        progress: Updated before each comparison.

    Returns:
        The lowering, which is empty unless it is significantly faster than `plain`, and the report.
    """
    tuner = _build_tuner(plain, manifest, target)
    batch_size = target.batch_size
    typical_size = _estimate_micro_batch_size(plain)

    progress.update("Tuning: whole-network lowerings", 0)
    candidates = [build_uniform_lowering(plain, name) for name in LOWERINGS]
    # On a noisy machine the first speedup may be insignificant. The final comparison checks it.
    best, _ = tuner.select_fastest(
        Lowering(), candidates, min(batch_size, typical_size), requires_significance=False
    )

    progress.update("Tuning: micro-batch sizes", 0.1)
    # A larger batch is always split, since running it unsplit would only use more memory.
    max_size = min(batch_size, 4 * typical_size)
    sizes = _list_micro_batch_sizes(typical_size, max_size)
    sizes.append(max_size if max_size < batch_size else None)
    baseline, *candidates = (best.copy_with(chunk=size) for size in sizes)
    best, _ = tuner.select_fastest(baseline, candidates, max_size)

    groups = _group_stages(find_stages(plain))
    for index, group in enumerate(groups):
        if tuner.elapsed_seconds > SEARCH_TIMEOUT_SECONDS:
            break
        keys = ", ".join(stage.key for stage in group)
        progress.update(f"Tuning: {keys}", 0.2 + 0.7 * index / len(groups))
        variants = (_replace_variant(best, group, name) for name in (None, *LOWERINGS))
        candidates = [lowering for lowering in variants if lowering != best]
        timed_size = min(best.chunk or batch_size, typical_size)
        best, _ = tuner.select_fastest(best, candidates, timed_size)

    progress.update("Tuning: comparing with the plain model", 0.9)
    speedup = None if best == Lowering() else tuner.validate_speedup(Lowering(), best)
    return best if speedup else Lowering(), tuner.build_report(speedup)


def _build_tuner(plain: ir.Model, manifest: Manifest, target: TuningTarget) -> Tuner[Lowering]:
    def build_model(lowering: Lowering) -> ir.Model:
        return lower_model(plain, lowering, manifest.reference.blocks)

    def passes_parity(lowering: Lowering) -> bool:
        model = ir.to_proto(build_model(lowering))
        lowered_manifest = manifest.copy_with(lowering=lowering)
        return check_onnx_parity(
            model, lowered_manifest, target.options, runtime=target.runtime
        ).passed

    return Tuner(
        target,
        manifest.input,
        lambda lowering: target.open_session(build_model(lowering)),
        passes_parity,
    )


def _estimate_micro_batch_size(model: ir.Model) -> int:
    """Return the largest power-of-two batch size for `model` within `_MICRO_BATCH_PIXELS`.

    The typical pixel count is the geometric mean over the stages, weighted by multiplications.
    """
    counts = count_multiplications(model)
    if not counts:
        return 2  # With no stage to lower, small micro-batches keep the feature maps in cache.
    log_pixel_counts = np.log([stage.pixel_count for stage in counts])
    pixel_count = float(np.exp(np.average(log_pixel_counts, weights=list(counts.values()))))
    return 1 << max(0, int(math.log2(_MICRO_BATCH_PIXELS / pixel_count)))


def _list_micro_batch_sizes(typical_size: int, max_size: int) -> list[int | None]:
    """Return distinct sizes near `typical_size` and below `max_size`, likeliest optimum first."""
    # An odd size keeps the rows from mapping to the same cache sets.
    odd_size = typical_size * 3 // 4 | 1
    sizes = dict.fromkeys((odd_size, typical_size, typical_size // 2, 2 * typical_size))
    return [size for size in sizes if 0 < size < max_size]


def _group_stages(stages: Sequence[Stage]) -> list[tuple[Stage, ...]]:
    """Return the groups of `stages` that differ only in channel count, then each stage alone."""
    groups: dict[tuple[int, ...], list[Stage]] = defaultdict(list)
    for stage in stages:
        groups[stage.height, stage.width, stage.groups, stage.dilation].append(stage)
    return list(dict.fromkeys([*map(tuple, groups.values()), *((stage,) for stage in stages)]))


def _replace_variant(
    lowering: Lowering, stages: Sequence[Stage], name: LoweringName | None
) -> Lowering:
    """Return `lowering` with the variant `name` for `stages`. None leaves them unlowered."""
    names = {**lowering.convolutions, **{stage.key: name for stage in stages}}
    return lowering.copy_with(convolutions=drop_none(names))
