"""The outputs that an artifact returns, and whether they suit its task."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import Field

from repmaf.errors import InputError
from repmaf.manifest.tensors import INPUT_NAME, OUTPUT_NAME, TensorSpec
from repmaf.types import MAX_BOXES, BoxLayout, Task
from repmaf.utils.records import Record
from repmaf.utils.text import format_truncated_list

DETECTIONS_NAME = "detections"
CANDIDATES_NAME = "candidates"
BOX_SIZE = 4

_OUTPUT_SHAPES: dict[Task, str] = {
    "classify": "one row of logits, float32 [batch, classes]",
    "segment": "float32 [batch, classes, height, width] or an integer [batch, height, width]",
    "detect": "[batch, 4 + classes, boxes], [batch, boxes, 5 + classes] or [batch, boxes, 6]",
    "embed": "float32 [batch, features]",
}


class NmsSpec(Record):
    """Per-class non-maximum suppression inside an artifact, which then has two outputs.

    `detections` is [batch, max_boxes, 6] in the yolov10 layout, sorted by score, with zeros in
    unused rows. `candidates` is [batch, boxes, 5]: the corners and best score before suppression.
    """

    max_boxes: Annotated[int, Field(ge=1, le=MAX_BOXES)]
    iou_threshold: Annotated[float, Field(gt=0, le=1)]


class Postprocessing(Record):
    """The steps from the model's own outputs to those of the artifact."""

    # The artifact's name of each output that --outputs selected. Empty keeps every output.
    names: dict[str, str] = Field(default_factory=dict)
    box_layout: BoxLayout | None = None  # Of a detector's first output, before `nms`.
    nms: NmsSpec | None = None

    def __hash__(self) -> int:
        return hash((*self.names.items(), self.box_layout, self.nms))

    @property
    def output_box_layout(self) -> BoxLayout | None:
        """The layout of the artifact's first output, or None if the model is not a detector."""
        return "yolov10" if self.nms else self.box_layout


def resolve_output_names(selection: Sequence[str], model_names: Sequence[str]) -> dict[str, str]:
    """Map each output in `selection` to its new name. An entry is NAME or INDEX, or either =NEW.

    Raises:
        InputError: If an entry matches none of `model_names`, or a name is invalid or repeated.
    """
    by_key = {str(index): name for index, name in enumerate(model_names)}
    by_key |= {name: name for name in model_names}
    names: dict[str, str] = {}
    for entry in selection:
        key, separator, new_name = (part.strip() for part in entry.partition("="))
        if key not in by_key:
            raise InputError(
                f"--outputs has {key!r}, but the model's outputs are: {', '.join(model_names)}."
            )
        if separator:
            _validate_output_name(new_name)
        new_name = new_name or by_key[key]
        if by_key[key] in names or new_name in names.values():
            raise InputError(f"--outputs repeats an output or a name in {entry!r}.")
        names[by_key[key]] = new_name
    return names


def _validate_output_name(name: str) -> None:
    is_reserved = name.startswith(INPUT_NAME) or name == OUTPUT_NAME
    if is_reserved or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise InputError(
            f"--outputs can't name an output {name!r}. Use a letter and then up to 63 letters, "
            f"digits or underscores. {OUTPUT_NAME} and the prefix {INPUT_NAME} are reserved."
        )


def validate_task_outputs(task: Task, outputs: Sequence[TensorSpec], model_name: str) -> None:
    """Raise InputError unless the first of `outputs` has the rank and type that `task` scores."""
    first = outputs[0]
    rank, is_float = len(first.shape), first.dtype == "float32"
    is_valid = {
        "classify": is_float and rank == 1 and len(outputs) == 1,
        "segment": rank == 3 if is_float else rank == 2 or first.shape[:-2] == (1,),
        "detect": is_float and rank == 2 and bool(_count_classes_by_layout(first)),
        "embed": is_float and rank >= 1 and all(size == 1 for size in first.shape[1:]),
    }.get(task, True)
    if not is_valid:
        remedy = "Select it with --outputs, or change" if len(outputs) > 1 else "Change"
        raise InputError(
            f"--task {task} needs a model that returns {_OUTPUT_SHAPES[task]}, but {model_name} "
            f"returns {format_truncated_list(outputs)}. {remedy} --task."
        )


def count_output_classes(
    task: Task, output: TensorSpec, box_layout: BoxLayout | None
) -> int | None:
    """Return the class count of the first `output`, or None if it contains class indices."""
    if task == "classify":
        return output.shape[0]
    if task == "segment":  # One channel is the foreground's logit.
        return max(output.shape[0], 2) if output.dtype == "float32" else None
    return _count_classes_by_layout(output)[box_layout] if box_layout else 0


def resolve_box_layout(
    output: TensorSpec, layout: BoxLayout | None, label_count: int | None
) -> BoxLayout:
    """Return `layout` or, if it is None, the only layout that suits `output` and `label_count`.

    Raises:
        InputError: If `output` doesn't have `layout`, or suits several layouts.
    """
    class_counts = _count_classes_by_layout(output)
    if layout:
        if layout not in class_counts:
            raise InputError(f"--box-layout {layout} doesn't match the output {output}.")
        return layout
    layouts = [name for name, count in class_counts.items() if count in (None, label_count)]
    if label_count is None or not layouts:
        # A detector has more candidate boxes than values per box.
        rows, columns = output.shape
        layouts = [name for name in class_counts if (name == "yolov8") == (rows < columns)]
    if len(layouts) != 1:
        raise InputError(
            f"The layout of the output {output} is ambiguous. "
            f"Add --box-layout with one of: {', '.join(layouts or class_counts)}."
        )
    return layouts[0]


def _count_classes_by_layout(output: TensorSpec) -> Mapping[BoxLayout, int | None]:
    """Return the class count of `output` in each layout that its shape allows."""
    rows, columns = output.shape
    counts: dict[BoxLayout, int | None] = {}
    if rows > BOX_SIZE:
        counts["yolov8"] = rows - BOX_SIZE
    if columns > BOX_SIZE + 1:
        counts["yolov5"] = columns - BOX_SIZE - 1
    if columns == BOX_SIZE + 2:
        counts["yolov10"] = None
    return counts
