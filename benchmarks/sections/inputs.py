"""The models, images and formatting helpers that the sections share."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import repmaf
from repmaf.cli.formatting import format_interval
from repmaf.timing.statistics import Estimate

if TYPE_CHECKING:
    from repmaf.benchmarking.schema import Measurement

Rows = Iterator[Sequence[object]]  # A table's headings, and then each of its rows.
THREADS = 2


@dataclass(frozen=True)
class Inputs:
    """The full-size checkpoint, its dataset, and the files that are derived from them."""

    full_checkpoint: Path
    data: Path
    work_directory: Path

    @cached_property
    def plain_onnx(self) -> Path:
        """The untuned ONNX export of `full`."""
        return repmaf.export(self.full_checkpoint, self.work_directory / "plain.onnx").path

    @cached_property
    def narrow_checkpoint(self) -> Path:
        """A small checkpoint with untrained weights."""
        return self._save_untrained_model("narrow", widths=(32, 64, 128), depths=(1, 1, 1))

    @cached_property
    def large_checkpoint(self) -> Path:
        """A checkpoint that is wider than `full_checkpoint`, with untrained weights."""
        return self._save_untrained_model("large", widths=(192, 400, 816, 1632))

    def create_subset(self, images_per_class: int) -> Path:
        """Return a dataset with the first `images_per_class` images of each class and split."""
        root = self.work_directory / f"first{images_per_class}"
        if root.exists():
            return root
        for class_directory in list(self.data.glob("*/*/")):
            destination = root / class_directory.relative_to(self.data)
            destination.mkdir(parents=True)
            for image in sorted(class_directory.iterdir())[:images_per_class]:
                shutil.copy(image, destination)
        return root

    def _save_untrained_model(self, name: str, **sizes: Sequence[int]) -> Path:
        path = self.work_directory / f"{name}.pth"
        torch.save(repmaf.build_model("repmaf-v2", **sizes).state_dict(), path)
        return path


def format_speedup(speedup: Estimate | None) -> str:
    """Return `speedup` and its interval to two decimals, or an empty cell for None."""
    return format_interval(speedup, ".2f", "x") if speedup else ""


def format_throughput(measurement: "Measurement") -> str:
    """Return the images per second of `measurement`."""
    return f"{measurement.timing.images_per_second.value:,.1f}"
