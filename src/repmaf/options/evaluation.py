"""The options that score a model on the images of --data."""

from dataclasses import dataclass
from typing import Annotated

from repmaf.errors import InputError
from repmaf.options.base import Options
from repmaf.options.metadata import Flag, Validated
from repmaf.types import StrPath


@dataclass(frozen=True, kw_only=True)
class GroundTruthOptions(Options):
    """The ground truth of a model that is not a classifier."""

    masks: Annotated[
        StrPath | None, Flag("A segmenter's ground truth for --data, to measure mIoU.", "DIR")
    ] = None
    annotations: Annotated[
        StrPath | None,
        Flag(
            "A detector's ground truth, to measure mAP: COCO JSON or a directory of YOLO text.",
            "PATH",
            is_input_file=True,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(GroundTruthOptions):
    """The ground truth and the user's metric, for `verify`, `bench` and `report`."""

    metric: Annotated[
        str | None,
        Flag("Your own score for each image of --data.", "FILE.py:FUNCTION"),
        Validated(str),
    ] = None

    def require_data_option(self, data: StrPath | None) -> None:
        """Raise InputError if one of these options is set, and `data` is not."""
        values = {"--masks": self.masks, "--annotations": self.annotations, "--metric": self.metric}
        for flag, value in values.items():
            if value is not None and data is None:
                raise InputError(f"{flag} requires --data, the directory of the images.")
