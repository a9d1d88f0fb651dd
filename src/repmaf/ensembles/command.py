"""The `ensemble` command."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from repmaf.data.splits import Splits
from repmaf.ensembles.conversion import convert_to_ensemble, get_ensemble, set_head_weights
from repmaf.ensembles.refitting import refit_heads
from repmaf.ensembles.reports import EnsembleReport, HeadRefit
from repmaf.ensembles.spec import EnsembleSpec
from repmaf.errors import InputError
from repmaf.fusion.fusing import count_parameters
from repmaf.models.external_spec import PRETRAINED_ARGUMENT, TIMM_PREFIX
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.ensemble import EnsembleOptions
from repmaf.progress import Progress
from repmaf.utils.files import validate_output_path
from repmaf.utils.records import drop_none

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint

_PRUNING_NOTE = (
    "Pruning a short path saves no block, since the longer paths pass through it. "
    "For a faster model, use --exit."
)


def run_ensemble(
    options: EnsembleOptions,
    resolve_checkpoint: Callable[[Path | None, CheckpointOptions], Checkpoint],
) -> EnsembleReport:
    """Write the ensemble that `options` describe. `resolve_checkpoint` loads its source."""
    changes = {name: getattr(options, name) for name in EnsembleSpec.model_fields}
    # Validated before the model is loaded. The source may already have scales.
    implied_scale = {"scale": options.scale or bool(options.scale_from)}
    EnsembleSpec.parse(drop_none(changes | implied_scale), "options")
    source_path, checkpoint_options = _parse_source(options)
    output_path = Path(options.output)
    validate_output_path(output_path, [source_path, options.labels_path])
    if output_path.suffix.lower() not in (".pth", ".pt"):
        raise InputError(f"The output path must end in .pth or .pt, but it is {output_path}.")
    if (options.exit is None) != (options.data is None):
        raise InputError("--exit refits the head on --data. Pass both options, or neither.")

    source = resolve_checkpoint(source_path, checkpoint_options)
    untrained = source_path is None and not options.model_kwargs.get(PRETRAINED_ARGUMENT, True)
    result = convert_to_ensemble(source, changes, untrained)
    refit = None
    if options.exit and options.data:
        full = convert_to_ensemble(source, changes | {"exit": None}, untrained)
        refit = _refit_exit_head(result, full, options.exit, Path(options.data), options.progress)
    result.save(output_path)
    ensemble = get_ensemble(result)
    return EnsembleReport(
        path=output_path,
        model=source.source.architecture,
        spec=ensemble.spec,
        paths=tuple(ensemble.block_by_path),
        parameters=count_parameters(ensemble),
        refit=refit,
        notes=(*source.notes, _PRUNING_NOTE) if ensemble.spec.is_pruned else source.notes,
    )


def _parse_source(options: EnsembleOptions) -> tuple[Path | None, CheckpointOptions]:
    """Return the source's path, or None for `timm:NAME`, and the options to load it with."""
    source = str(options.source)
    if not source.startswith(TIMM_PREFIX):
        return Path(options.source), options.to_checkpoint_options()
    if options.model:
        raise InputError(f"The source {source} already names the model. Remove --model.")
    return None, options.copy_with(model=source).to_checkpoint_options()


def _refit_exit_head(
    truncated: Checkpoint, full: Checkpoint, exit_block: int, data: Path, progress: Progress
) -> HeadRefit:
    """Overwrite the head of `truncated` with one fitted to the features of `full` at its exit."""
    preprocessing = full.preprocessing
    preprocessing.require_normalization()
    splits = Splits.for_model(data, full, preprocessing, progress)
    (head,), full_top1 = refit_heads(
        get_ensemble(full), [exit_block], splits, preprocessing, len(full.labels), progress
    )
    set_head_weights(truncated, head.weight, head.bias)
    return HeadRefit(
        labelled=splits.test.targets is not None,
        images=len(splits.test),
        before=full_top1,
        after=head.top1,
    )
