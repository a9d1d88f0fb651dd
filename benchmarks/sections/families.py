"""A sweep of model families through every format, with the stock converter for each failure."""

import gc
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor, nn

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND
from repmaf.utils.files import create_temporary_directory, write_atomically
from sections.family_models import FAMILIES, Family, build_family_model, generate_images
from sections.inputs import Inputs, Rows
from sections.outcomes import Outcome, check_export, compute_error, compute_expected_outputs
from sections.stock_converters import check_stock_converter

TOLERANCE = 1e-3
# The minimum relative change of a model's output between two images.
MIN_SENSITIVITY = 0.02
_FAMILIES_BY_NAME = {family.name: family for family in FAMILIES}
_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_STOCK_STATUSES = {"right": "right", "built": "built", "wrong": "wrong"}

Check = Callable[[str, str, Path], Outcome]  # Takes a model's name, a format and a directory.


class Sweep:
    """Runs checks in one worker process, and caches their outcomes in `directory`.

    A new worker replaces one that crashes in native code.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._executor = _create_executor()

    def get_outcome(self, check: Check, name: str, format: str, retry: bool = True) -> Outcome:
        """Return the cached outcome of `check`, or run it. `retry` ignores a cached failure."""
        path = self.directory / name / f"{format}.{check.__name__}.json"
        if path.exists():
            outcome = Outcome(**json.loads(path.read_bytes()))
            if outcome.succeeded or not retry:
                return outcome
        try:
            outcome = self._executor.submit(check, name, format, path.parent).result()
        except BrokenProcessPool:
            outcome = Outcome("crash")
            self._executor = _create_executor()
        write_atomically(path, json.dumps(asdict(outcome)).encode())
        return outcome

    def close(self) -> None:
        self._executor.shutdown()


def export_from_module(name: str, format: str, directory: Path) -> Outcome:
    """Export the model `name` to `format`. An ONNX file is kept in `directory`."""
    model, batch, expected = _build_case(name)
    options = {"input_size": tuple(batch.shape[2:]), **_NORMALIZATION}
    with create_temporary_directory() as temporary_directory:
        path = (directory if format == GRAPH_BACKEND.name else temporary_directory) / "model"
        return check_export(model, path, format, batch, expected, TOLERANCE, **options)


def export_from_onnx(name: str, format: str, directory: Path) -> Outcome:
    """Export the ONNX file in `directory` to `format`, so that a model is traced only once."""
    _, batch, expected = _build_case(name)
    with create_temporary_directory() as temporary_directory:
        path = temporary_directory / "model"
        return check_export(directory / "model.onnx", path, format, batch, expected, TOLERANCE)


def convert_with_stock(name: str, format: str, directory: Path) -> Outcome:
    """Convert the model `name` with the stock converter of `format`."""
    model, batch, expected = _build_case(name)
    with create_temporary_directory() as temporary_directory:
        return check_stock_converter(model, temporary_directory, format, batch, expected, TOLERANCE)


def run_sweep(directory: Path) -> Rows:
    """Yield each family's outcome in each format. Successes cached in `directory` are reused."""
    yield "model", "side", *(backend.title for backend in BACKENDS.values())
    sweep = Sweep(directory)
    success_counts = dict.fromkeys(BACKENDS, 0)
    for family in FAMILIES:
        cells = []
        for format, outcome in _export_family(sweep, family).items():
            success_counts[format] += outcome.succeeded
            if outcome.succeeded:
                cell = "built" if outcome.error is None else f"{outcome.error:.0e}"
                cells.append(f"{cell}, fallback" if outcome.used_fallback else cell)
            else:
                stock = sweep.get_outcome(convert_with_stock, family.name, format, retry=False)
                stock_status = _STOCK_STATUSES.get(stock.status, "fails")
                cells.append(f"**{outcome.status}**; stock: {stock_status}")
        yield f"`{family.name}`", family.side, *cells
    sweep.close()
    yield "**exported**", "", *(f"{count} of {len(FAMILIES)}" for count in success_counts.values())


def measure_families(inputs: Inputs) -> Rows:
    """Yield the rows of the sweep, with no cached outcomes."""
    return run_sweep(inputs.work_directory / "families")


def _export_family(sweep: Sweep, family: Family) -> dict[str, Outcome]:
    graph_outcome = sweep.get_outcome(export_from_module, family.name, GRAPH_BACKEND.name)
    outcomes = {}
    for format, backend in BACKENDS.items():
        outcome = graph_outcome
        if backend is not GRAPH_BACKEND and graph_outcome.succeeded:
            outcome = sweep.get_outcome(export_from_onnx, family.name, format)
        # Only a converter that reads PyTorch can succeed on the module and fail on its graph.
        has_fallback = hasattr(backend.exporter, "export_module")
        if has_fallback and outcome.status in ("rejected", "failed parity"):
            outcome = sweep.get_outcome(export_from_module, family.name, format)
        outcomes[format] = outcome
    return outcomes


@lru_cache(maxsize=1)
def _build_case(name: str) -> tuple[nn.Module, Tensor, list[NDArray[Any]]]:
    """Return the model `name`, an image that it was not calibrated on, and its outputs."""
    family = _FAMILIES_BY_NAME[name]
    model = build_family_model(family)
    batch, other_batch = generate_images(2, family.side, seed=1).split(1)
    expected = compute_expected_outputs(model, batch)
    sensitivity = compute_error(compute_expected_outputs(model, other_batch)[0], expected[0])
    if not sensitivity >= MIN_SENSITIVITY:
        raise ValueError(f"The output of {name} differs by only {sensitivity:.1e} between images.")
    return model, batch, expected


def _create_executor() -> ProcessPoolExecutor:
    # The garbage collection threshold is that of the command.
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=gc.set_threshold, initargs=(100_000,)
    )


SECTIONS = {"families": measure_families}
