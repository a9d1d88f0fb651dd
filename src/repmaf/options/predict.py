"""The options of `predict`."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from repmaf.options.base import CommandOptions
from repmaf.options.metadata import Argument, Flag, Validated
from repmaf.options.shared import ComputeUnitsOption, RuntimeOption, ThreadsOption
from repmaf.types import DEFAULT_IOU_THRESHOLD, StrPath

DEFAULT_MIN_SCORE = 0.25


@dataclass(frozen=True)
class PredictOptions(CommandOptions):
    """The options of `repmaf.predict`."""

    artifact: Annotated[StrPath, Argument("An exported file.")]
    images: Annotated[
        StrPath | Iterable[StrPath],
        Argument("Image files, or directories of images.", value_type=list[Path]),
    ]
    _: KW_ONLY
    top: Annotated[int, Flag("The number of a classifier's labels for each image.", "N")] = 3
    score: Annotated[
        float | None,
        Flag(f"A detector's minimum score. Default: {DEFAULT_MIN_SCORE}.", "SCORE"),
        Validated(float, 0, 1),
    ] = None
    iou: Annotated[
        float | None,
        Flag(f"The IoU threshold of a detector's NMS. Default: {DEFAULT_IOU_THRESHOLD}.", "IOU"),
        Validated(float, 0, 1),
    ] = None
    draw: Annotated[
        StrPath | None, Flag("Write copies of the images with their masks or boxes here.", "DIR")
    ] = None
    save: Annotated[
        StrPath | None, Flag("Write each image's mask, embedding or outputs here.", "DIR")
    ] = None
    runtime: RuntimeOption = None
    threads: ThreadsOption = None
    compute_units: ComputeUnitsOption = None
