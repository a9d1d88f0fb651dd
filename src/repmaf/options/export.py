"""The options of `export` and `tune`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.evaluation import GroundTruthOptions
from repmaf.options.metadata import Argument, Flag, Validated
from repmaf.options.parsers import parse_integers, parse_sizes
from repmaf.options.shared import (
    OUTPUT_FLAGS,
    MaxDropOption,
    ThreadsOption,
    ToleranceOption,
    TuningRuntimeOption,
)
from repmaf.types import (
    DEFAULT_FULL_INTEGER_MINUTES,
    MAX_BATCH,
    InputKind,
    IntegerForm,
    LoweringName,
    Precision,
    Size,
    StrPath,
    Target,
)

if TYPE_CHECKING:
    from torch import Tensor, nn

    from repmaf.checkpoints.format import Checkpoint


@dataclass(frozen=True)
class ExportOptions(GroundTruthOptions, CheckpointOptions, CommandOptions):
    """The options of `repmaf.export`."""

    source: Annotated[
        "StrPath | Checkpoint | nn.Module | None",
        Argument("A checkpoint, or an ONNX file.", "checkpoint", Path),
    ] = None
    output: Annotated[
        StrPath | None, Flag("Default: next to CHECKPOINT.", "FILE", OUTPUT_FLAGS)
    ] = None
    _: KW_ONLY
    example: "Tensor | Sequence[Tensor] | None" = None
    format: str = "onnx"
    precision: Annotated[Precision | None, Flag("Default: fp32."), Validated(Precision)] = None
    data: Annotated[
        StrPath | None,
        Flag("For INT8: images for calibration and for the accuracy gate.", "DIR"),
        Validated(Path),
    ] = None
    max_drop: Annotated[MaxDropOption, Validated(float, 0, 100)] = None
    full_integer: Annotated[
        bool, Flag("INT8 with no float operator, as an NPU or a DSP needs."), Validated(bool)
    ] = False
    target: Annotated[
        Target | None,
        Flag("The processors that an INT8 file is for. Default: any."),
        Validated(Target),
    ] = None
    minutes: Annotated[
        float | None,
        Flag(
            "The time limit for learned INT8 accuracy recovery. Default: "
            f"{DEFAULT_FULL_INTEGER_MINUTES} with --full-integer, or else 0.",
            "N",
        ),
        Validated(float, 0, 10**5),
    ] = None
    tolerance: Annotated[ToleranceOption, Validated(float)] = None
    input: Annotated[
        InputKind | None, Flag("Normalized float32, or 8-bit RGB."), Validated(InputKind)
    ] = None
    dynamic_size: Annotated[
        bool, Flag("Accept other heights and widths than --input-size."), Validated(bool)
    ] = False
    sizes: Annotated[
        Sequence[Size] | None,
        Flag("The other sizes to check. Implies --dynamic-size.", "HxW,...", parse=parse_sizes),
        Validated(Size, is_sequence=True),
    ] = None
    tune: Annotated[
        bool, Flag("Time exact rewrites on this machine, and keep the fastest."), Validated(bool)
    ] = False
    runtime: Annotated[TuningRuntimeOption, Validated(str)] = None
    batch: Annotated[
        int | Sequence[int] | None,
        Flag("The batch size to optimize for. Default: 1.", "N", parse=parse_integers),
        Validated(int, 1, MAX_BATCH, is_sequence=True),
    ] = None
    max_batch: Annotated[
        int | None, Flag("The maximum batch size. Default: 64.", "N"), Validated(int, 1, MAX_BATCH)
    ] = None
    lowering: Annotated[
        LoweringName | None,
        Flag("Apply this lowering to every 3x3 convolution, without timing it."),
        Validated(LoweringName),
    ] = None
    chunk: Annotated[
        int | None,
        Flag("Split a larger batch into micro-batches of this size.", "N"),
        Validated(int, 1, MAX_BATCH),
    ] = None
    form: Annotated[
        IntegerForm | None,
        Flag("The INT8 graph's form. Default: plain, which suits every runtime."),
        Validated(IntegerForm),
    ] = None
    threads: ThreadsOption = None

    @property
    def is_full_integer(self) -> bool:
        """Whether `full_integer` is set, or `target` implies it."""
        return self.full_integer or self.target == "npu"

    @property
    def is_size_dynamic(self) -> bool:
        """Whether `dynamic_size` or `sizes` is set."""
        return self.dynamic_size or bool(self.sizes)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """`batch` as a tuple, which is empty if `batch` is None."""
        return (self.batch,) if isinstance(self.batch, int) else tuple(self.batch or ())


@dataclass(frozen=True)
class TuneOptions(CommandOptions):
    """The options of `repmaf.tune`."""

    artifact: Annotated[StrPath, Argument("An FP32 ONNX file, from any exporter.")]
    output: Annotated[
        StrPath | None, Flag("Default: ARTIFACT.tuned.onnx.", "FILE", OUTPUT_FLAGS)
    ] = None
    _: KW_ONLY
    batch: Annotated[int, Flag("The batch size to optimize for.", "N")] = 1
    runtime: TuningRuntimeOption = None
    threads: ThreadsOption = None
