"""The report of `compress`."""

from pathlib import Path

from typing_extensions import Self

from repmaf.data.splits import SplitsReport
from repmaf.evaluation.gate import GateReport
from repmaf.evaluation.intervals import PairedDrop
from repmaf.utils.records import Record

_MARGIN_STANDARD_ERRORS = 1.28  # The true drop is within the limit with 90% confidence.


class CompressionCandidate(Record):
    """A pruned and distilled student, as measured in INT8."""

    shape: str  # The result of `format_network_config`.
    parameters: int
    int8_bytes: int
    seconds: float  # The duration of distillation in its own round.
    images: int  # The number of images processed during `seconds`.
    speedup: float  # Relative to the INT8 teacher: the geometric mean for batch sizes 1 and 16.
    drop: PairedDrop  # Against the float teacher, on the validation set.
    passed: bool = False  # Whether `drop` is within the limit, with a margin for sampling error.

    def apply_drop_limit(self, max_drop: float) -> Self:
        """Return a copy whose `passed` is evaluated for `max_drop`."""
        return self.copy_with(passed=self.drop.is_within_limit(max_drop, _MARGIN_STANDARD_ERRORS))


class CompressReport(Record):
    """The candidates of a compression search, and the accuracy gate of the selected one."""

    passed: bool
    path: Path | None
    chosen: CompressionCandidate | None
    candidates: tuple[CompressionCandidate, ...]
    gate: GateReport | None  # `chosen` in INT8 against the teacher, on the test set.
    splits: SplitsReport
    training_images: int
    device: str
    seconds: float
    notes: tuple[str, ...]
