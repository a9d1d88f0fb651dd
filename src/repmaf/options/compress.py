"""The options of `compress`."""

from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import BuiltInModelOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.shared import OUTPUT_FLAGS, MaxDropOption, ThreadsOption
from repmaf.types import StrPath

if TYPE_CHECKING:
    from repmaf.checkpoints.format import Checkpoint


@dataclass(frozen=True)
class CompressOptions(BuiltInModelOptions, CommandOptions):
    """The options of `repmaf.compress`."""

    source: Annotated[
        "StrPath | Checkpoint", Argument("The checkpoint to compress.", "checkpoint", Path)
    ]
    data: Annotated[StrPath, Flag("An image directory. Labels are optional.", "DIR")]
    output: Annotated[
        StrPath | None, Flag("Default: CHECKPOINT.compressed.pth.", "FILE", OUTPUT_FLAGS)
    ] = None
    _: KW_ONLY
    minutes: Annotated[float, Flag("The time limit.", "N")] = 30
    max_drop: MaxDropOption = None
    flip: Annotated[bool, Flag("Random horizontal flips during distillation.")] = True
    threads: ThreadsOption = None
