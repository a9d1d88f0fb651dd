"""The options of `ensemble`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.checkpoint import AnyModelOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.parsers import parse_integer_ranges
from repmaf.options.shared import OUTPUT_FLAGS, ModelOption
from repmaf.types import Deviation, Distilled, StrPath

_BlocksOption = Annotated[
    Sequence[int] | None,
    Flag("The blocks whose path to prune, numbered from 1.", "N,N-M", parse=parse_integer_ranges),
]
_LossWeightOption = Annotated[float | None, Flag("This loss's weight in self-distillation.", "X")]


@dataclass(frozen=True)
class EnsembleOptions(AnyModelOptions, CommandOptions):
    """The options of `repmaf.ensemble`.

    `source` may name the model in place of `model`. For that case, set `model` with `copy_with`
    before calling `to_checkpoint_options`.
    """

    source: Annotated[StrPath, Argument("timm:NAME, or a checkpoint of such a model.", None, str)]
    output: Annotated[StrPath, Flag("The new checkpoint.", "FILE", OUTPUT_FLAGS)]
    _: KW_ONLY
    model: ModelOption = None
    split: Annotated[bool | None, Flag("Separate attention and FFN paths: 2N+1 paths.")] = None
    prune: Annotated[
        Sequence[int] | None,
        Flag("The paths to prune. 0 is the embedding.", "N,N-M", parse=parse_integer_ranges),
    ] = None
    prune_attention: _BlocksOption = None
    prune_ffn: _BlocksOption = None
    scale: Annotated[
        bool | None, Flag("EnsembleScale: a learned weight for each path and channel.")
    ] = None
    scale_from: Annotated[
        float | None,
        Flag("The shortest path's initial scale. Default: 1, or 1e-5 if untrained.", "X"),
    ] = None
    deviation: Annotated[Deviation | None, Flag("For Swin. Default: synchronous.")] = None
    exit: Annotated[
        int | None, Flag("Exit after block K, with a head refitted on --data.", "K")
    ] = None
    data: Annotated[StrPath | None, Flag("Images for --exit.", "DIR")] = None
    kl: _LossWeightOption = None
    mse: _LossWeightOption = None
    gap: Annotated[
        int | None, Flag("The distance from a student path to its teacher. Default: 2.", "N")
    ] = None
    distil: Annotated[
        Distilled | None, Flag("What to distill. stream is the control for the standard form.")
    ] = None
    no_shortcuts: Annotated[
        int | None, Flag("A control: remove the shortcuts of the first N blocks.", "N")
    ] = None
