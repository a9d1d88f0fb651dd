"""The schema of the report of `repmaf report`."""

from pathlib import Path
from typing import Literal

from repmaf.backends.registry import FormatName
from repmaf.data.splits import SplitsReport
from repmaf.evaluation.gate import GateReport
from repmaf.evaluation.intervals import ProportionEstimate
from repmaf.evaluation.metrics import Score, find_score
from repmaf.manifest.schema import Source
from repmaf.timing.machine import Machine
from repmaf.timing.statistics import Estimate, Timing
from repmaf.types import Evidence, Precision, Size, Task
from repmaf.utils.records import Record
from repmaf.verification.parity import ParityReport


class ReportEntry(Record):
    """The results of one artifact on one runtime."""

    name: str
    format: FormatName
    precision: Precision
    runtime: str
    status: Evidence | Literal["failed", "unavailable"]
    command: str | None  # None for the stock export.
    problem: str | None = None  # Why the artifact failed, or was not run.
    file_bytes: int | None = None
    parity: ParityReport | None = None  # Of the ONNX graph, if the artifact was not run.
    accuracy: GateReport | None = None  # Against the unfused checkpoint, for a score in percent.
    scores: tuple[Score, ...] = ()  # Against the ground truth, the checkpoint, and by --metric.
    images: int | None = None  # The number of images that were scored.
    timing: Timing | None = None  # Set only if `status` is "run".
    speedup: Estimate | None = None  # Over the fastest stock FP32 export.

    @property
    def is_stock(self) -> bool:
        """Whether the artifact is the stock export, which is the baseline."""
        return self.command is None

    def compute_latency_ms(self, batch_size: int) -> float:
        """Return the milliseconds per batch, from the mean throughput that ranks the entries."""
        assert self.timing is not None
        return 1000 * batch_size / self.timing.images_per_second.value


class BlockTime(Record):
    """The median latency of one block, and its percentage of the sum over all blocks."""

    name: str
    milliseconds: float
    percent: float


class ComparisonReport(Record):
    """The result of `repmaf report`."""

    page: Path
    checkpoint: Path | None
    source: Source
    input_size: Size
    batch: int
    threads: int
    max_drop: float
    machine: Machine
    task: Task
    metric: str  # The name of the primary score.
    data: str  # The origin of the test set.
    splits: SplitsReport | None  # Only a classifier has the sets of INT8.
    images: int
    checkpoint_top1: ProportionEstimate | None  # Only for a classifier.
    checkpoint_scores: tuple[Score, ...]  # Against the ground truth, and by --metric.
    entries: tuple[ReportEntry, ...]  # Fastest first, and then those that were not timed.
    # Indices into `entries`: the fastest that passed its checks, in any precision and in FP32.
    fastest: int | None
    fastest_exact: int | None
    blocks: tuple[BlockTime, ...]
    notes: tuple[str, ...]

    @property
    def metric_title(self) -> str:
        """The heading of the primary score. A classifier's is top-1, even with no labels."""
        return "top-1" if self.task == "classify" else self.metric

    @property
    def checkpoint_score(self) -> ProportionEstimate | None:
        """The checkpoint's primary score, or None if that score is a comparison with it."""
        score = find_score(self.checkpoint_scores, self.metric)
        return score.estimate if score else self.checkpoint_top1

    def find_primary_score(self, entry: ReportEntry) -> Score | None:
        """Return the score of `entry` that is called `metric`, or None if it has none."""
        return find_score(entry.scores, self.metric)
