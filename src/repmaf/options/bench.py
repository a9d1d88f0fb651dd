"""The options of `bench`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import CheckpointOptions, TaskOptions
from repmaf.options.evaluation import EvaluationOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.parsers import parse_integers
from repmaf.options.shared import ComputeUnitsOption, ModelOption, RuntimeOption, ThreadsOption
from repmaf.types import RunPrecision, StrPath


@dataclass(frozen=True)
class BenchOptions(EvaluationOptions, TaskOptions, CommandOptions):
    """The options of `repmaf.bench`. `model` is the file to time, and `factory` is --model."""

    model: Annotated[
        StrPath | None,
        Argument("A checkpoint, an ONNX file or an artifact. Default: a seeded RepMAF-V2."),
    ] = None
    _: KW_ONLY
    runtime: RuntimeOption = None
    batch: Annotated[
        int | Sequence[int] | None,
        Flag("The batch sizes. Default: 1,64.", "N,...", parse=parse_integers),
    ] = None
    precision: Annotated[RunPrecision | None, Flag("Default: the artifact's or runtime's.")] = None
    data: Annotated[StrPath | None, Flag("Images to score, and for INT8 calibration.", "DIR")] = (
        None
    )
    compare: Annotated[bool, Flag("Also time the stock export, in interleaved rounds.")] = False
    tune: Annotated[bool, Flag("Also time a file that is tuned for each batch size.")] = False
    checkpoint: Annotated[
        StrPath | None,
        Flag("The artifact's checkpoint, for --compare.", "FILE", is_input_file=True),
    ] = None
    factory: ModelOption = None
    threads: ThreadsOption = None
    compute_units: ComputeUnitsOption = None
    seconds: Annotated[float, Flag("The duration for each model and batch size.", "N")] = 5.0
    baseline: Annotated[
        StrPath | None,
        Flag("An earlier --json report. Exit with 1 if slower.", "FILE", is_input_file=True),
    ] = None
    max_slowdown: Annotated[
        float | None,
        Flag("The slowdown allowed beyond the confidence intervals. Default: 10.", "PERCENT"),
    ] = None

    def to_checkpoint_options(self) -> CheckpointOptions:
        """Return the options that describe the checkpoint, with `factory` as their `model`."""
        values = self._collect_checkpoint_fields()
        values["model"] = self.factory
        return CheckpointOptions(**values)
