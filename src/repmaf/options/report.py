"""The options of `report`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.evaluation import EvaluationOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.parsers import parse_names
from repmaf.options.shared import OUTPUT_FLAGS, MaxDropOption, ThreadsOption
from repmaf.types import StrPath


@dataclass(frozen=True)
class ReportOptions(EvaluationOptions, CheckpointOptions, CommandOptions):
    """The options of `repmaf.report`."""

    checkpoint: Annotated[StrPath | None, Argument("A checkpoint.")]
    data: Annotated[StrPath, Flag("Images to score, and for INT8 calibration.", "DIR")]
    output: Annotated[
        StrPath | None, Flag("Default: CHECKPOINT.report.html.", "FILE", OUTPUT_FLAGS)
    ] = None
    _: KW_ONLY
    batch: Annotated[int, Flag("The batch size to tune for and to time.", "N")] = 1
    formats: Annotated[
        Sequence[str] | None,
        Flag(
            "The formats to compare. Default: all.",
            "NAME,...",
            parse=parse_names,
        ),
    ] = None
    images: Annotated[int, Flag("The maximum number of test images.", "N")] = 2000
    max_drop: MaxDropOption = None
    tolerance: Annotated[
        float | None, Flag("The maximum relative error of the FP32 parity check.", "ERROR")
    ] = None
    threads: ThreadsOption = None
    seconds: Annotated[float, Flag("The duration for timing each file.", "N")] = 2.0
