"""The schema of the report of `repmaf bench`."""

from repmaf.benchmarking.footprint import Footprint
from repmaf.evaluation.metrics import Score
from repmaf.manifest.inputs import InputSpec
from repmaf.timing.machine import Machine
from repmaf.timing.statistics import Estimate, Timing
from repmaf.utils.records import Record
from repmaf.verification.parity import ParityReport

STOCK_NAME = "stock"
COMPILED_NAME = "torch.compile"


class Measurement(Record):
    """The parity, timing and footprint of one candidate at one batch size."""

    name: str
    batch: int
    host_copies: bool  # False if the inputs and outputs stayed in GPU memory during the timing.
    parity: ParityReport  # Also names the runtime, the device and the precision.
    timing: Timing
    footprint: Footprint
    file_bytes: int
    speedup: Estimate | None  # Relative to the stock pipeline, if it ran in the same precision.
    # Relative to each other peer that ran in the same precision.
    peer_speedups: dict[str, Estimate]
    top1: float | None  # None except for a classifier on labeled images.
    scores: tuple[Score, ...] = ()  # Against the ground truth, the checkpoint, and by --metric.


class BaselineChange(Record):
    """The change in the speed of one candidate since the baseline."""

    name: str
    batch: int
    measure: str  # The unit of `before` and `now`.
    before: Estimate
    now: Estimate
    # Whether the slowdown between the nearest bounds of the intervals exceeds --max-slowdown.
    slower: bool

    def __str__(self) -> str:
        change = f"{self.before.value:,.2f} to {self.now.value:,.2f} {self.measure}"
        relative_change = self.now.value / self.before.value - 1
        return f"{self.name} at batch {self.batch} went from {change} ({relative_change:+.0%})"


class BenchReport(Record):
    """The result of `repmaf bench`."""

    model: str
    input: InputSpec
    threads: int
    machine: Machine
    top1_images: int | None  # The size of a classifier's test set, as an INT8 export splits it.
    images: int | None = None  # The size of the test set, for any task.
    data: str | None = None  # The origin of the test set.
    measurements: tuple[Measurement, ...]
    changes: tuple[BaselineChange, ...]  # Empty without --baseline.
    notes: tuple[str, ...]


def is_peer_name(name: str) -> bool:
    """Return whether the candidate called `name` comes from another tool's pipeline."""
    return name.startswith((STOCK_NAME, COMPILED_NAME))
