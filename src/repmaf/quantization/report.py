"""The report of an INT8 quantization."""

from repmaf.data.splits import SplitsReport
from repmaf.evaluation.gate import GateReport
from repmaf.manifest.schema import IntegerCoverage
from repmaf.types import Calibrator, IntegerForm, LayerTransformation, Target
from repmaf.utils.records import Record


class LearningReport(Record):
    """The work of learned accuracy recovery, including that of any resumed export."""

    blocks: int  # Those that were reconstructed.
    distillation_steps: int
    seconds: float
    device: str


class Int8Report(Record):
    """The quantization plan, the images that it used, and the result of the accuracy gate."""

    passed: bool
    form: IntegerForm
    calibrator: Calibrator
    # The divergence from the float model with each calibrator, before accuracy recovery.
    # Empty for a resumed export.
    calibrators: dict[Calibrator, float]
    calibration_images: int
    layers: dict[str, tuple[LayerTransformation, ...]]
    full_integer: bool
    target: Target | None
    coverage: IntegerCoverage
    learning: LearningReport | None
    splits: SplitsReport
    gate: GateReport
