"""`repmaf.compress`."""

from repmaf.compression.command import run_compress
from repmaf.compression.schema import CompressReport
from repmaf.options.base import expand_options
from repmaf.options.compress import CompressOptions


@expand_options(CompressOptions)
def compress(options: CompressOptions) -> CompressReport:
    """Prune and distill a network, and write the fastest result that keeps its accuracy in INT8.

    Args:
        source: A checkpoint of a built-in network, or its path.
        data: An image directory. Labels are optional.
        output: The checkpoint to write. The default is `SOURCE.compressed.pth`.
        minutes: The time limit.
        max_drop: The largest top-1 drop of the result in INT8 against `source`, in points.
        flip: Whether distillation augments with horizontal flips.
        input_size: Overrides the input height and width of `source`.
        resize: Overrides the mode for resizing images to the input size.
        mean: Overrides the normalization mean, on a scale of 0 to 1.
        std: Overrides the normalization standard deviation, on the same scale.
        labels: A text file with one label per line, which overrides the labels of `source`.
        arch: The architecture of `source`, if its file does not identify one.
        weights: The weights to load, if `source` contains several sets.
        threads: The number of CPU threads.
        progress: The receiver of progress updates and log lines.

    Returns:
        Every evaluated candidate, the selected one, and its accuracy gate on the test set.

    Raises:
        InputError: If an option or the dataset is invalid, or the model can't be pruned.
        ParityError: If no candidate is faster and within `max_drop`. Its `report` has the details.
        InterruptedRunError: On a keyboard interrupt before any candidate passed. The same call
            resumes the search.
    """
    return run_compress(options)
