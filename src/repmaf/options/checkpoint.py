"""The options that describe a checkpoint, which every command that loads one inherits."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from repmaf.errors import InputError
from repmaf.options.base import Options
from repmaf.options.metadata import Flag, Validated
from repmaf.options.parsers import parse_list, parse_rgb, parse_size
from repmaf.options.shared import ArchOption, ModelArgsOption, ModelOption, WeightsOption
from repmaf.types import (
    DEFAULT_IOU_THRESHOLD,
    LETTERBOX_FILL,
    MAX_BOXES,
    RGB,
    BoxLayout,
    Resize,
    Size,
    StrPath,
    Task,
)


@dataclass(frozen=True, kw_only=True)
class BuiltInModelOptions(Options):
    """The options that select a checkpoint's weights and override its preprocessing and labels."""

    arch: Annotated[ArchOption, Validated(str)] = None
    weights: Annotated[WeightsOption, Validated(str)] = None
    input_size: Annotated[
        Size | None, Flag("The input's height and width.", "HxW", parse=parse_size), Validated(Size)
    ] = None
    resize: Annotated[
        Resize | None, Flag("How images are resized to the input size."), Validated(Resize)
    ] = None
    mean: Annotated[
        RGB | None,
        Flag("The normalization mean, on a scale of 0 to 1.", "R,G,B", parse=parse_rgb),
        Validated(RGB),
    ] = None
    std: Annotated[
        RGB | None,
        Flag("The normalization standard deviation, on the same scale.", "R,G,B", parse=parse_rgb),
        Validated(RGB),
    ] = None
    labels: Annotated[
        StrPath | None,
        Flag("A text file with one label per line.", "FILE", is_input_file=True),
        Validated(Path),
    ] = None

    @property
    def labels_path(self) -> Path | None:
        """The `labels` file as a Path."""
        return None if self.labels is None else Path(self.labels)

    def to_checkpoint_options(self) -> "CheckpointOptions":
        """Return only the options that describe the checkpoint.

        Raises:
            InputError: If those options conflict.
        """
        return CheckpointOptions(**self._collect_checkpoint_fields())

    def _collect_checkpoint_fields(self) -> dict[str, Any]:
        names = [field.name for field in fields(CheckpointOptions)]
        return {name: getattr(self, name) for name in names if hasattr(self, name)}


@dataclass(frozen=True, kw_only=True)
class AnyModelOptions(BuiltInModelOptions):
    """The checkpoint options except `model`, for commands that name the model in another field."""

    model_args: Annotated[ModelArgsOption, Validated(dict[str, Any])] = None
    task: Annotated[
        Task | None,
        Flag("Default: generic for a factory's model without --labels, otherwise classify."),
        Validated(Task),
    ] = None

    @property
    def model_kwargs(self) -> dict[str, Any]:
        """A copy of `model_args`, or an empty dict if it is None."""
        return dict(self.model_args or {})


@dataclass(frozen=True, kw_only=True)
class TaskOptions(AnyModelOptions):
    """The options that select the outputs of a model for any task, and describe a detector."""

    outputs: Annotated[
        Sequence[str] | None,
        Flag(
            "The outputs to keep, in order, by name or index.", "NAME[=NEW],...", parse=parse_list
        ),
        Validated(str, is_sequence=True),
    ] = None
    fill: Annotated[
        int | None,
        Flag(
            f"The gray level of --resize pad. Default: 0, or {LETTERBOX_FILL} to detect.", "0-255"
        ),
        Validated(int, 0, 255),
    ] = None
    box_layout: Annotated[
        BoxLayout | None,
        Flag("The order of a detector's output. Default: the one that its shape implies."),
        Validated(BoxLayout),
    ] = None
    nms: Annotated[
        int | None,
        Flag("Add NMS to a detector, which then returns this many boxes.", "N"),
        Validated(int, 1, MAX_BOXES),
    ] = None
    nms_iou: Annotated[
        float | None,
        Flag(f"The IoU threshold of --nms. Default: {DEFAULT_IOU_THRESHOLD}.", "IOU"),
        Validated(float, 0.01, 1),
    ] = None


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(TaskOptions):
    """The options for loading a checkpoint, except its path.

    Attributes:
        model: An external model, as timm:NAME or FILE.py:FACTORY. The checkpoint has its weights.
        model_args: Keyword arguments for `model`.
        task: Default: generic for a factory's model without `labels`, otherwise classify.
        arch: The architecture or published model ID, if the file does not record it.
        weights: "ema", "raw" or a key, in a file that has several sets of weights. Default: EMA.
        input_size: The input's height and width.
        resize: The method for resizing images to `input_size`.
        mean: The normalization mean of each RGB channel, on a scale of 0 to 1.
        std: The normalization standard deviation, on the same scale.
        labels: A text file with one label per line.
        outputs: The outputs to keep, in order. Each is a name or an index, with an optional =NEW.
        fill: The gray level of the padding when `resize` is "pad".
        box_layout: The order of a detector's output. Default: the one that its shape implies.
        nms: The number of boxes that a detector returns after NMS inside the model.
        nms_iou: The IoU threshold of `nms`.

    Raises:
        InputError: If a value is invalid, or the options conflict.
    """

    model: Annotated[ModelOption, Validated(str)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model_args and not self.model:
            raise InputError("--model-arg requires --model.")
        if self.labels and self.task in ("embed", "generic"):
            raise InputError(f"--labels is for a model with classes, but --task is {self.task}.")
        if (self.box_layout or self.nms) and self.task != "detect":
            raise InputError("--box-layout and --nms require --task detect.")
        if self.nms_iou and not self.nms:
            raise InputError("--nms-iou requires --nms.")

    @property
    def requested_task(self) -> Task | None:
        """`task` or, if only `labels` is set, "classify"."""
        return self.task or ("classify" if self.labels else None)

    @property
    def preprocessing_overrides(
        self,
    ) -> tuple[Size | None, RGB | None, RGB | None, Resize | None, int | None]:
        """The arguments of `Preprocessing.apply_options`. A detector letterboxes by default."""
        resize = self.resize
        fill = self.fill
        if resize is None and (fill is not None or self.task == "detect"):
            resize = "pad"
        if fill is None and resize == "pad" and self.task == "detect":
            fill = LETTERBOX_FILL
        return self.input_size, self.mean, self.std, resize, fill

    def require_unset_options(self, reason: str) -> None:
        """Raise InputError if a checkpoint option is set.

        `reason` is the clause of the error message that explains why no checkpoint is loaded.
        """
        for name, value in self._collect_checkpoint_fields().items():
            if value or value == 0:
                raise InputError(f"--{name.replace('_', '-')} needs the checkpoint, and {reason}.")
