"""`repmaf.table`."""

from repmaf.options.base import expand_options
from repmaf.options.train import TableOptions
from repmaf.training.schema import TableReport
from repmaf.training.table import run_table


@expand_options(TableOptions)
def table(options: TableOptions) -> TableReport:
    """Train the runs of the table `file` that are missing from `out`, and report test accuracy.

    Args:
        file: A TOML table of recipes, such as `train/table1.toml`.
        data: An image directory with a test split, or CIFAR as `train` accepts it.
        out: The output directory. Each run is in the subdirectory `RECIPE/seedN`.
        seeds: The number of runs for each row.
        rows: The rows to train, numbered from 1. The default is all rows.
        run: Whether to train the missing runs, or only to report the finished ones.
        epochs: Overrides the number of epochs of every recipe.
        widths: Overrides the stage widths of every recipe.
        depths: Overrides the stage depths of every recipe.
        progress: The receiver of progress updates and log lines.

    Returns:
        For each row, the median top-1 over the seeds, and the paper's top-1.

    Raises:
        InputError: If the table, a recipe or the dataset is invalid, or a run in `out` was trained
            with other options.
        InterruptedRunError: On a keyboard interrupt. The same call resumes the table.
    """
    return run_table(options)
