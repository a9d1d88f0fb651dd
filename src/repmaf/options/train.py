"""The options of `train` and `table`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.metadata import Argument, Flag
from repmaf.options.parsers import parse_integers, parse_size
from repmaf.options.shared import ArchOption, ModelArgsOption, WeightsOption
from repmaf.types import Resize, Size, StrPath

if TYPE_CHECKING:
    from repmaf.training.recipe import Recipe

_DatasetOption = Annotated[
    StrPath, Flag("An image directory, or cifar10 or cifar100 to download.", "DIR")
]
_WidthsOption = Annotated[
    Sequence[int] | None,
    Flag("The stage widths. Default with --model: 64,128,256,512.", "N,...", parse=parse_integers),
]
_DepthsOption = Annotated[
    Sequence[int] | None,
    Flag("The stage depths. Default with --model: 1,3,4,1.", "N,...", parse=parse_integers),
]
_EpochsOption = Annotated[int | None, Flag("Default: the recipe's.", "N")]


@dataclass(frozen=True)
class TrainOptions(CommandOptions):
    """The options of `repmaf.train`."""

    data: _DatasetOption
    out: Annotated[StrPath, Flag("The run directory, for checkpoints and metrics.", "RUN")]
    _: KW_ONLY
    recipe: Annotated[
        "StrPath | Recipe | None",
        Flag("Default: fast. Options override it.", "fast|paper|FILE", value_type=str),
    ] = None
    model: Annotated[
        str | None,
        Flag(
            "A built-in architecture, timm:NAME or FILE.py:FACTORY. Default: a network sized for "
            "the data, the device and --minutes; with --widths or --depths, repmaf-v2.",
            "NAME",
        ),
    ] = None
    model_args: ModelArgsOption = None
    widths: _WidthsOption = None
    depths: _DepthsOption = None
    input_size: Annotated[
        Size | None, Flag("Default: the images' size, up to 224 pixels.", "HxW", parse=parse_size)
    ] = None
    resize: Annotated[
        Resize | None, Flag("How images are resized to the input size. Default: stretch.")
    ] = None
    epochs: _EpochsOption = None
    minutes: Annotated[float | None, Flag("The time limit for the whole schedule.", "N")] = None
    batch: Annotated[int | None, Flag("The total batch size over all processes.", "N")] = None
    learning_rate: Annotated[float | None, Flag("The peak learning rate.", "X")] = None
    flip: Annotated[bool | None, Flag("Random horizontal flips. Default: on.")] = None
    seed: Annotated[int | None, Flag("The random seed. Default: 0.", "N")] = None
    init: Annotated[
        StrPath | None, Flag("Fine-tune this checkpoint.", "CKPT", is_input_file=True)
    ] = None
    arch: ArchOption = None
    weights: WeightsOption = None
    stream: Annotated[
        bool | None, Flag("Read image files at each step. Default: if memory is insufficient.")
    ] = None
    resume: Annotated[bool, Flag("Resume from RUN/last.pth.")] = False


@dataclass(frozen=True)
class TableOptions(CommandOptions):
    """The options of `repmaf.table`."""

    file: Annotated[StrPath, Argument("A table of recipes, such as train/table1.toml.")]
    data: _DatasetOption
    out: Annotated[StrPath, Flag("The directory for the table's runs.", "DIR")]
    _: KW_ONLY
    seeds: Annotated[int, Flag("The number of runs for each row.", "N")] = 3
    rows: Annotated[
        Sequence[int] | None,
        Flag("Train only these rows, numbered from 1.", "N,...", parse=parse_integers),
    ] = None
    run: Annotated[bool, Flag("Train the missing runs, or only print the table.")] = True
    epochs: _EpochsOption = None
    widths: _WidthsOption = None
    depths: _DepthsOption = None
