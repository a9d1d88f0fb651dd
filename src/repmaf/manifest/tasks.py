"""Resolving the labels and the postprocessing of a task, for a checkpoint or an ONNX file."""

from collections.abc import Sequence

from repmaf.data.labels import make_index_labels, read_labels
from repmaf.errors import InputError
from repmaf.manifest.postprocessing import (
    NmsSpec,
    Postprocessing,
    count_output_classes,
    resolve_box_layout,
    resolve_output_names,
    validate_task_outputs,
)
from repmaf.manifest.tensors import TensorSpec
from repmaf.options.checkpoint import CheckpointOptions
from repmaf.types import DEFAULT_IOU_THRESHOLD, Task


def resolve_task_outputs(
    task: Task, model_outputs: Sequence[TensorSpec], options: CheckpointOptions, model_name: str
) -> tuple[Postprocessing, tuple[str, ...]]:
    """Return the postprocessing and the labels that `options` specify for a model.

    Args:
        task: The model's task.
        model_outputs: The model's own outputs, before --outputs selects any.
        options: The values of --outputs, --box-layout, --nms, --nms-iou and --labels.
        model_name: The model's name, for error messages.

    Returns:
        The postprocessing, and the labels of --labels or else the class indices. The labels are
        empty if `task` has no classes, or if their count is unknown.

    Raises:
        InputError: If the selected outputs don't suit `task`, or the options don't suit them.
    """
    by_name = {output.name: output for output in model_outputs}
    names = resolve_output_names(options.outputs or (), list(by_name))
    outputs = [by_name[name] for name in names] or model_outputs
    validate_task_outputs(task, outputs, model_name)
    labels_path = options.labels_path
    box_layout = nms = None
    if task == "detect":
        label_count = len(read_labels(labels_path, None)) if labels_path else None
        box_layout = resolve_box_layout(outputs[0], options.box_layout, label_count)
    if options.nms:
        if box_layout == "yolov10":
            raise InputError(f"{model_name} returns final detections (yolov10). Remove --nms.")
        box_count = outputs[0].shape[box_layout == "yolov8"]
        if options.nms > box_count:
            raise InputError(f"--nms {options.nms} exceeds the {box_count} boxes of {model_name}.")
        nms = NmsSpec(max_boxes=options.nms, iou_threshold=options.nms_iou or DEFAULT_IOU_THRESHOLD)
    class_count = count_output_classes(task, outputs[0], box_layout)
    labels = make_index_labels(class_count or 0)
    if labels_path:
        labels = read_labels(labels_path, class_count)
    return Postprocessing(names=names, box_layout=box_layout, nms=nms), labels
