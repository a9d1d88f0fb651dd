"""`repmaf.export`."""

from repmaf.exporting.command import run_export
from repmaf.exporting.schema import ExportReport
from repmaf.options.base import expand_options
from repmaf.options.export import ExportOptions


@expand_options(ExportOptions)
def export(options: ExportOptions) -> ExportReport:
    """Fuse a model, write it as an artifact, and verify that both compute the same outputs.

    Args:
        source: A checkpoint or its path, a module with an `example`, or an earlier ONNX export.
            An ONNX `source` requires PyTorch only if the format's converter does.
        output: The path of the artifact. By default, it is derived from `source` or `model`.
        example: An input batch for a module in memory: one tensor, or one for each input.
        format: The artifact's format, as in `repmaf export FORMAT`.
        precision: The artifact's precision. By default, that of an FP16 or INT8 `source`, or else
            the format's default.
        data: For INT8, a directory of images for calibration and for the accuracy gate.
        max_drop: For INT8, the maximum drop of the task's metric, in percentage points.
        full_integer: Whether to quantize to INT8 with no float operator.
        target: The processors that an INT8 file is for. "npu" implies `full_integer`.
        minutes: The time limit for learned INT8 accuracy recovery, including that of the earlier
            exports that it resumes. By default, 10 with `full_integer`, or else 0.
        masks: For INT8, a directory of a segmenter's ground truth masks for `data`.
        annotations: For INT8, a detector's ground truth: COCO JSON, or a directory of YOLO text.
        tolerance: The maximum relative error of the parity check, which the manifest stores. By
            default, it is derived from the model's own rounding error.
        input: Whether the artifact takes normalized float32 tensors or 8-bit RGB images.
        dynamic_size: Whether the artifact accepts other heights and widths than `input_size`.
        sizes: The other sizes to check, or to support if the format lists or bounds them. Setting
            it implies `dynamic_size`.
        tune: Whether to time exact rewrites on this machine, and keep the fastest.
        runtime: The runtime that `tune` optimizes for.
        batch: The batch size to optimize for, or the sizes to support if the format lists them.
        max_batch: The maximum batch size, for a format that requires an upper bound.
        lowering: A lowering to apply to every 3x3 convolution, without timing it.
        chunk: The size of the micro-batches into which a larger batch is split.
        form: The form of the INT8 graph. By default, "plain".
        threads: The number of CPU threads.
        model: The factory of a model that is not built in, as `timm:NAME` or `file.py:function`.
            `source`, if set, then contains its weights.
        model_args: The keyword arguments of `model`.
        task: The model's task.
        arch: The architecture of the checkpoint, if the file doesn't record it.
        weights: The network to load, if the checkpoint contains several.
        input_size: The input's height and width.
        resize: The mode for resizing images to `input_size`.
        mean: The normalization mean, on a scale of 0 to 1.
        std: The normalization standard deviation, on the same scale.
        labels: A text file with one label per line.
        outputs: The outputs to keep, in order. Each is a name or an index, with an optional =NEW.
        fill: The gray level of the padding when `resize` is "pad".
        box_layout: The order of a detector's output. By default, the one that its shape implies.
        nms: The number of boxes that a detector returns after NMS inside the artifact.
        nms_iou: The IoU threshold of `nms`.
        progress: Receives progress updates.

    Returns:
        The description of the artifact, and the results of its checks.

    Raises:
        ParityError: If the parity check or the INT8 accuracy gate fails. Nothing is written.
        InputError: If a file or an option is invalid, or the format doesn't support the model.
        RuntimeUnavailableError: If the format's converter or `runtime` can't run on this machine.
    """
    return run_export(options)
