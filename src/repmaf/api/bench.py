"""`repmaf.bench`."""

from repmaf.benchmarking.command import run_bench
from repmaf.benchmarking.schema import BenchReport
from repmaf.options.base import expand_options
from repmaf.options.bench import BenchOptions


@expand_options(BenchOptions)
def bench(options: BenchOptions) -> BenchReport:
    """Check the parity of a checkpoint or an artifact, and then time it at each batch size.

    Args:
        model: The path of a checkpoint or an artifact. By default, a seeded, untrained model.
        runtime: The runtime to time. By default, the first runtime of the artifact's format, or
            ONNX Runtime for a checkpoint.
        batch: The batch sizes. By default, 1 and 64, or the largest supported sizes up to those.
        precision: The precision to run in. By default, the artifact's or the runtime's.
        data: A directory of images, for each candidate's scores and for INT8 calibration.
        masks: A directory with a segmenter's ground-truth mask for each image, to measure mIoU.
        annotations: A detector's ground truth, to measure mAP: a COCO JSON file, or a directory of
            YOLO text files.
        metric: A function that scores each image, as `file.py:function`.
        compare: Whether to also time the stock pipeline. An artifact then requires `checkpoint`
            or `factory`.
        tune: Whether to also time a file that is tuned for each batch size.
        checkpoint: The checkpoint from which the artifact `model` was exported.
        factory: The factory of a model that is not built in, as `timm:NAME` or `file.py:function`.
            This is the command's --model.
        threads: The number of CPU threads.
        compute_units: The hardware that Core ML may use.
        seconds: The timing duration for each candidate and batch size.
        baseline: The JSON report of an earlier run to compare with.
        max_slowdown: The maximum slowdown relative to `baseline`, beyond the confidence
            intervals, in percent. By default, 10.
        model_args: The keyword arguments of `factory`.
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
        A measurement for each candidate and batch size, and the changes relative to `baseline`.

    Raises:
        ParityError: If a parity check fails, or the slowdown relative to `baseline` exceeds
            `max_slowdown`. After a slowdown, its `report` contains the measurements.
        InputError: If a file or an option is invalid, or `baseline` is not comparable.
        RuntimeUnavailableError: If `runtime` can't run on this machine.
    """
    return run_bench(options)
