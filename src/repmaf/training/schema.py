"""The reports of `train` and `table`."""

from pathlib import Path
from typing import Literal

from repmaf.evaluation.intervals import ProportionEstimate
from repmaf.training.state import Epoch
from repmaf.utils.records import Record

Top1 = float | Literal["diverged"]


class TrainReport(Record):
    """The checkpoints of a run, and its accuracies in percent."""

    best: Path
    last: Path
    best_epoch: float
    val_top1: float | None  # None if the recipe has no validation. The last epoch is then the best.
    val_images: int
    test_top1: float | None  # Of the best epoch. None if the dataset has no test split.
    test_images: int
    history: tuple[Epoch, ...]
    notes: tuple[str, ...] = ()  # Counts of the files that were skipped or excluded.


class RowResult(Record):
    """The test accuracy of one recipe over several seeds, and the accuracy in the paper."""

    name: str
    paper_top1: Top1 | None
    top1: Top1 | None  # The median of `seeds`, or None if the row was not run.
    # The sampling error of the test set. It excludes the variance between seeds.
    interval: ProportionEstimate | None
    seeds: tuple[float, ...]  # The test top-1 of each finished run.
    diverged: int  # The number of diverged runs, which the median excludes.


class TableReport(Record):
    """The results of a table of recipes."""

    title: str
    paper_data: str
    data: Path
    seeds: int
    changes: dict[str, int | tuple[int, ...]]  # The options that override every recipe.
    rows: tuple[RowResult, ...]
