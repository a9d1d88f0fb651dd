"""`repmaf.ensemble`."""

from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.ensembles.command import run_ensemble
from repmaf.ensembles.reports import EnsembleReport
from repmaf.options.base import expand_options
from repmaf.options.ensemble import EnsembleOptions


@expand_options(EnsembleOptions)
def ensemble(options: EnsembleOptions) -> EnsembleReport:
    """Write a checkpoint of a ViT, DeiT or Swin in path-ensemble form.

    An ensemble option that is None keeps its value from `source`.

    Args:
        source: `timm:NAME`, or the path of a checkpoint of such a model.
        output: The path of the new checkpoint, which must end in .pth or .pt.
        model: The timm model of a `source` file that doesn't record it.
        split: Whether each block's attention and FFN are separate paths.
        prune: The blocks whose paths to prune, numbered from 1. 0 is the embedding.
        prune_attention: The blocks whose attention path to prune.
        prune_ffn: The blocks whose FFN path to prune.
        scale: Whether to learn a weight for each path and channel (EnsembleScale).
        scale_from: The shortest path's initial scale. The default is 1, or 1e-5 if untrained.
        deviation: Whether Swin's patch merging normalizes all paths by the standard deviation of
            the residual stream ("synchronous"), or each by its own ("asynchronous").
        exit: The block after which the model ends. Its head is refitted on `data`.
        data: The dataset directory for `exit`.
        kl: The weight of the KL-divergence loss in self-distillation.
        mse: The weight of the feature loss in self-distillation.
        gap: The distance from each student path to its teacher.
        distil: Whether to distill the "paths" or the residual "stream".
        no_shortcuts: The number of leading blocks whose shortcuts are removed.
        model_args: The keyword arguments of the timm model.
        task: The model's task, which must be "classify".
        arch: Unsupported, since it selects a built-in architecture.
        weights: The weights to load from a file with several: "ema", "raw", or their key.
        input_size: The input's height and width.
        resize: The mode for resizing images to `input_size`.
        mean: The normalization mean of each channel, on a scale of 0 to 1.
        std: The normalization standard deviation of each channel, on the same scale.
        labels: A text file with one label per line.
        progress: The progress reporter.

    Returns:
        The output path, the resulting spec and paths, and the accuracy of a refitted head.

    Raises:
        InputError: If the model has no path-ensemble form, or an option or file is invalid.
    """
    return run_ensemble(options, resolve_checkpoint)
