"""Path ablation, for `inspect --paths`: the accuracy of each path alone, and without it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from repmaf.data.splits import find_evaluation_files
from repmaf.ensembles.conversion import get_ensemble
from repmaf.ensembles.model import Ensemble, sum_paths
from repmaf.ensembles.reports import PathContribution, PathsReport
from repmaf.evaluation.datasets import iterate_batches
from repmaf.evaluation.metrics import TOP1, Predictions
from repmaf.progress import Progress

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint


def measure_paths(checkpoint: "Checkpoint", data: Path, progress: Progress) -> PathsReport:
    """Measure each path's contribution to top-1 accuracy on the labeled images in `data`."""
    ensemble = get_ensemble(checkpoint)
    files = find_evaluation_files(
        data, checkpoint.labels, checkpoint.held_out, progress, checkpoint.explicit_labels
    )
    targets = files.targets
    assert targets is not None
    preprocessing = checkpoint.preprocessing
    batches = []
    for batch in iterate_batches(files, preprocessing, progress, "Classifying images"):
        images = torch.from_numpy(preprocessing.normalize_pixels(batch.pixels))
        names, predictions = _predict_ablations(ensemble, images)
        batches.append(predictions)
    full, *ablations = np.concatenate(batches, axis=1)
    contributions = (
        PathContribution(
            name=name,
            alone=TOP1.estimate_score(alone, targets),
            without=TOP1.estimate_score(without, targets),
            drop=TOP1.estimate_drop(full, without, targets),
        )
        for name, alone, without in zip(names, ablations, ablations[len(names) :], strict=False)
    )
    return PathsReport(
        folder=files.origin,
        images=len(full),
        top1=TOP1.estimate_score(full, targets),
        paths=tuple(contributions),
    )


@torch.inference_mode()
def _predict_ablations(
    ensemble: Ensemble, images: torch.Tensor
) -> tuple[list[str], list[Predictions]]:
    """Return the path names, and the predictions of `ensemble` for `images` in each ablation.

    The predictions are in this order: with all paths, with each path alone, and without each path.
    """
    paths = ensemble.compute_paths(images)
    total = sum_paths(paths)
    sums = total, *paths.values(), *(total - path for path in paths.values())
    return list(paths), [TOP1.predict_classes(ensemble.apply_head(x).numpy()) for x in sums]
