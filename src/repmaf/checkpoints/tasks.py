"""Setting a checkpoint's task, with the labels and outputs that follow from it."""

from collections.abc import Sequence
from dataclasses import replace

from repmaf.checkpoints.format import Checkpoint
from repmaf.data.labels import require_same_order
from repmaf.data.preprocessing import Preprocessing
from repmaf.manifest.postprocessing import Postprocessing, resolve_output_names
from repmaf.manifest.tasks import resolve_task_outputs
from repmaf.manifest.tensors import OUTPUT_NAME, TensorSpec
from repmaf.models.adapter import ModelAdapter
from repmaf.options.checkpoint import CheckpointOptions


def apply_task(checkpoint: Checkpoint, options: CheckpointOptions) -> Checkpoint:
    """Return `checkpoint` with the task, outputs and labels of `options`, or else its own."""
    model = checkpoint.model
    task = options.requested_task or model.task
    if task == model.task and not (options.outputs or options.labels):
        return checkpoint
    if task != model.task or options.outputs:
        # A classifier's output is renamed, so --outputs refers to those of a generic model.
        model = model.replace_task("generic", Postprocessing())
    outputs = _get_selected_outputs(model, checkpoint.preprocessing, options.outputs)
    postprocessing, labels = resolve_task_outputs(task, outputs, options, model.name)
    if model is not checkpoint.model:
        model = model.replace_task(task, postprocessing)
    is_same_task = task == checkpoint.model.task
    if options.labels_path:
        if is_same_task and checkpoint.has_stored_labels:
            require_same_order(labels, checkpoint.labels, options.labels_path)
    elif is_same_task:
        labels = checkpoint.labels
    elif task == "classify":
        labels = model.get_default_labels(len(labels))
    return replace(
        checkpoint,
        model=model,
        labels=labels,
        held_out=checkpoint.held_out if is_same_task else (),
        explicit_labels=bool(options.labels) or (is_same_task and checkpoint.explicit_labels),
    )


def _get_selected_outputs(
    model: ModelAdapter, preprocessing: Preprocessing, selection: Sequence[str] | None
) -> list[TensorSpec]:
    """Return each output's spec. One that `selection` drops may have any shape, so it has none."""
    if not selection:
        return list(model.get_output_specs(preprocessing))
    names = list(model.infer_output_shapes(preprocessing))
    kept = Postprocessing(names={name: name for name in resolve_output_names(selection, names)})
    specs = {x.name: x for x in model.replace_task("generic", kept).get_output_specs(preprocessing)}
    return [specs.get(name) or TensorSpec(name=name, shape=()) for name in names]


def count_classes(model: ModelAdapter, preprocessing: Preprocessing) -> int:
    """Return the number of logits of `model`, or 0 if it is not a classifier."""
    return model.infer_output_shapes(preprocessing).get(OUTPUT_NAME, (0,))[0]
