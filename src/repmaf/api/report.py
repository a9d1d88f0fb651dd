"""`repmaf.report`."""

from repmaf.options.base import expand_options
from repmaf.options.report import ReportOptions
from repmaf.reporting.command import run_report
from repmaf.reporting.schema import ComparisonReport


@expand_options(ReportOptions)
def report(options: ReportOptions) -> ComparisonReport:
    """Export, check and time every format and precision, and write an HTML page and its JSON.

    An artifact that fails its export or its checks is an entry with that status. The artifacts
    are not kept: each entry has the command that exports it.

    Args:
        checkpoint: The path of a checkpoint, or None to use the weights of `model`.
        data: A directory of images, for the scores and for a classifier's INT8 calibration.
        masks: A directory with a segmenter's ground-truth mask for each image, to measure mIoU.
        annotations: A detector's ground truth, to measure mAP: a COCO JSON file, or a directory of
            YOLO text files.
        metric: A function that scores each image, as `file.py:function`.
        output: The path of the page. By default, `checkpoint` with the suffix .report.html.
        batch: The batch size to tune for and to time.
        formats: The formats to compare. By default, all.
        images: The maximum number of test images.
        max_drop: The maximum drop of the task's score, in percentage points.
        tolerance: The maximum relative error of the FP32 parity checks.
        threads: The number of CPU threads.
        seconds: The timing duration for each artifact.
        model: The factory of a model that is not built in, as `timm:NAME` or `file.py:function`.
        model_args: The keyword arguments of `model`.
        task: The model's task.
        arch: The architecture of `checkpoint`, if the file doesn't record it.
        weights: The network to load, if `checkpoint` contains several.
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
        The contents of the JSON file: an entry for each artifact and runtime, fastest first.

    Raises:
        InputError: If a file or an option is invalid, or the model doesn't take one RGB image.
        ParityError: If the plain FP32 ONNX export, the source of the others, fails its check.
    """
    return run_report(options)
