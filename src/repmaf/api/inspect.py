"""`repmaf.inspect`."""

from repmaf.options.base import expand_options
from repmaf.options.inspect import InspectOptions
from repmaf.workflows.inspection import ArtifactInfo, CheckpointInfo, run_inspect


@expand_options(InspectOptions)
def inspect(options: InspectOptions) -> CheckpointInfo | ArtifactInfo:
    """Describe the contents of a checkpoint or an artifact.

    Args:
        file: A checkpoint or an artifact. It may be None if `model` names a model.
        paths: For a ViT, whether to measure top-1 on `data` with each path alone and removed.
        exits: For a ViT, whether to measure top-1 on `data` and the latency at each early exit.
        data: The image directory for `paths` and `exits`.
        plot: The .png, .svg or .pdf file for the plot of `paths` and `exits`.
            Default: FILE.paths.png.
        progress: Receives progress updates.
        model, model_args, task, arch, weights, input_size, resize, mean, std, labels: The options
            for loading a checkpoint. See `repmaf.options.checkpoint.CheckpointOptions`.

    Returns:
        A CheckpointInfo for a checkpoint or a named model, and an ArtifactInfo for an artifact.

    Raises:
        InputError: If `file` is invalid, or an option does not apply to it.
    """
    return run_inspect(options)
