"""The options of `verify`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.evaluation import EvaluationOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.shared import ComputeUnitsOption, RuntimeOption, ThreadsOption, ToleranceOption
from repmaf.types import RunPrecision, StrPath


@dataclass(frozen=True)
class VerifyOptions(EvaluationOptions, CheckpointOptions, CommandOptions):
    """The options of `repmaf.verify`."""

    artifact: Annotated[StrPath, Argument("An exported file.")]
    _: KW_ONLY
    checkpoint: Annotated[
        StrPath | None,
        Flag("Compare with this checkpoint, not the stored outputs.", "FILE", is_input_file=True),
    ] = None
    data: Annotated[StrPath | None, Flag("Also score the images in this directory.", "DIR")] = None
    runtime: RuntimeOption = None
    precision: Annotated[
        RunPrecision | None, Flag("Default: the artifact's. OpenVINO can run FP32 as bf16.")
    ] = None
    tolerance: ToleranceOption = None
    threads: ThreadsOption = None
    compute_units: ComputeUnitsOption = None
