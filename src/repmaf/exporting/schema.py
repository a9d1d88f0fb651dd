"""The schema of the report of `repmaf export` and `repmaf tune`."""

from pathlib import Path

from repmaf.backends.registry import FormatName
from repmaf.fusion.report import FusionReport
from repmaf.manifest.inputs import InputSpec
from repmaf.manifest.postprocessing import Postprocessing
from repmaf.manifest.schema import BatchSizeSpec, Lowering, Source
from repmaf.manifest.tensors import TensorSpec
from repmaf.optimization.tuner import TuningReport
from repmaf.quantization.report import Int8Report
from repmaf.types import Evidence, Precision, Task
from repmaf.utils.records import Record
from repmaf.verification.parity import ParityReport


class ExportReport(Record):
    """The description of a written artifact, and the results of its checks."""

    path: Path
    format: FormatName
    precision: Precision
    file_bytes: int
    source: Source
    input: InputSpec
    batches: BatchSizeSpec
    task: Task
    postprocessing: Postprocessing
    classes: int  # 0 if the task has no classes.
    outputs: tuple[TensorSpec, ...]
    fusion: FusionReport | None  # None if the source was an earlier export.
    convolutions: int  # Counted before lowering to matrix multiplications.
    kept_fp32: tuple[str, ...]
    lowering: Lowering
    tuning: TuningReport | None
    int8: Int8Report | None
    evidence: Evidence
    parity: ParityReport  # Of the artifact or, if that was not run, of its ONNX graph.
    notes: tuple[str, ...]
