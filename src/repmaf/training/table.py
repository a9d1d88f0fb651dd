"""The `table` command: training each recipe of a table with several seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from repmaf.errors import DivergedError, InputError, require_choice, require_range
from repmaf.evaluation.intervals import estimate_proportion
from repmaf.options.train import TableOptions, TrainOptions
from repmaf.training.command import run_train
from repmaf.training.datasets import has_test_split
from repmaf.training.distributed import DistributedContext, init_distributed
from repmaf.training.recipe import PAPER_MODEL, Recipe, load_recipe, read_toml
from repmaf.training.run_directory import LAST_CHECKPOINT, read_run
from repmaf.training.schema import RowResult, TableReport, Top1
from repmaf.training.state import Scores
from repmaf.utils.files import write_atomically
from repmaf.utils.records import Record, drop_none

_RunResult = Scores | Literal["diverged"]
_DIVERGED_MARKER = "diverged.txt"
_MAX_SEEDS = 100


class TableRow(Record):
    """A row of a table file."""

    name: str
    recipe: str  # A path relative to the table file's directory.
    paper_top1: Top1 | None = None


class TableFile(Record):
    """The content of a table file."""

    title: str
    paper_data: str = "the original CIFAR-10"
    rows: Annotated[tuple[TableRow, ...], Field(min_length=1)]


@dataclass(frozen=True)
class _TableRun:
    """The run of one row with one seed."""

    row_number: int  # From 1.
    directory: Path
    recipe: Recipe


def run_table(options: TableOptions) -> TableReport:
    """Train the selected runs that `options.out` lacks, and return the results of every row."""
    path = Path(options.file)
    table = TableFile.parse(read_toml(path), f"table {path}")
    require_range("--seeds", options.seeds, 1, _MAX_SEEDS)
    row_numbers = range(1, len(table.rows) + 1)
    for number in options.rows or ():
        require_choice("row", number, row_numbers)
    overrides = drop_none(
        {"epochs": options.epochs, "widths": options.widths, "depths": options.depths}
    )
    recipe_paths = [path.parent / row.recipe for row in table.rows]
    recipes = [load_recipe(recipe_path).apply_overrides(overrides) for recipe_path in recipe_paths]
    if options.run and not has_test_split(Path(options.data)):
        raise InputError(
            f"A table reports test accuracy, but {options.data} has no test directory."
        )
    # The seed is the outer loop, so that an interrupted table has a result for every row.
    runs = [
        _TableRun(
            number, Path(options.out, recipe_path.stem, f"seed{seed}"), recipe.copy_with(seed=seed)
        )
        for seed in range(options.seeds)
        for number, recipe_path, recipe in zip(row_numbers, recipe_paths, recipes, strict=True)
    ]
    results = _collect_results(runs, options)
    return TableReport(
        title=table.title,
        paper_data=table.paper_data,
        data=Path(options.data),
        seeds=options.seeds,
        changes=overrides,
        rows=tuple(
            _summarize_row(row, results.get(number, ())) for number, row in enumerate(table.rows, 1)
        ),
    )


def _collect_results(
    runs: Sequence[_TableRun], options: TableOptions
) -> dict[int, list[_RunResult]]:
    """Return the results by row number, after training the missing `runs` of the selected rows."""
    results: dict[int, list[_RunResult]] = {}
    with init_distributed() as context:
        stored_results = context.run_on_main_process(lambda: list(map(_read_result, runs)))
        for run, result in zip(runs, stored_results, strict=True):
            is_selected = not options.rows or run.row_number in options.rows
            if result is None and options.run and is_selected:
                _train_run(run, options, context)
                result = context.run_on_main_process(partial(_read_result, run))
            if result is not None:
                results.setdefault(run.row_number, []).append(result)
    return results


def _train_run(run: _TableRun, options: TableOptions, context: DistributedContext) -> None:
    """Train or resume `run`, and write a marker file if it diverges."""
    if context.is_main_process:
        options.progress.log(f"== {run.directory}")
    train_options = TrainOptions(
        options.data, run.directory, recipe=run.recipe, resume=True, progress=options.progress
    )
    try:
        run_train(train_options)
    except DivergedError as error:  # For a control experiment, divergence is a valid result.
        message = f"{error}\n".encode(errors="replace")
        context.run_on_main_process(
            lambda: write_atomically(run.directory / _DIVERGED_MARKER, message)
        )


def _read_result(run: _TableRun) -> _RunResult | None:
    """Return the result of `run`, or None if unfinished. Raise InputError if its recipe differs."""
    if not (run.directory / LAST_CHECKPOINT).exists():
        return None
    state = read_run(run.directory).state
    stored = state.asked or state.recipe
    recipe = run.recipe
    if recipe.model is None and stored.model == PAPER_MODEL:
        # Stored runs may record this model for a recipe that names none.
        recipe = recipe.copy_with(model=PAPER_MODEL)
    if different_keys := [key for key, value in recipe if getattr(stored, key) != value]:
        raise InputError(
            f"{run.directory} was trained with other values of {', '.join(different_keys)}. "
            "Pass the same options, or choose another --out."
        )
    if state.test:
        return state.test
    return "diverged" if (run.directory / _DIVERGED_MARKER).exists() else None


def _summarize_row(row: TableRow, results: Sequence[_RunResult]) -> RowResult:
    scores = [result for result in results if isinstance(result, Scores)]
    diverged_count = len(results) - len(scores)
    accuracies = tuple(score.top1 for score in scores)
    top1: Top1 | None = "diverged" if diverged_count else None
    interval = None
    if scores:
        interval = estimate_proportion(statistics.median(accuracies), scores[0].images)
        top1 = interval.value
    return RowResult(
        name=row.name,
        paper_top1=row.paper_top1,
        top1=top1,
        interval=interval,
        seeds=accuracies,
        diverged=diverged_count,
    )
