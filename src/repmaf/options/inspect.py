"""The options of `inspect`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.types import StrPath


@dataclass(frozen=True)
class InspectOptions(CheckpointOptions, CommandOptions):
    """The options of `repmaf.inspect`."""

    file: Annotated[StrPath | None, Argument("A checkpoint or an artifact.")] = None
    _: KW_ONLY
    paths: Annotated[bool, Flag("For a ViT: top-1 with only each path, and without it.")] = False
    exits: Annotated[bool, Flag("For a ViT: top-1 and latency at each early exit.")] = False
    data: Annotated[StrPath | None, Flag("Images for --paths and --exits.", "DIR")] = None
    plot: Annotated[
        StrPath | None, Flag("The plot of --paths and --exits. Default: FILE.paths.png.", "FILE")
    ] = None
