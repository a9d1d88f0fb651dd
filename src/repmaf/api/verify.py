"""`repmaf.verify`."""

from repmaf.options.base import expand_options
from repmaf.options.verify import VerifyOptions
from repmaf.verification.command import VerifyReport, run_verify


@expand_options(VerifyOptions)
def verify(options: VerifyOptions) -> VerifyReport:
    """Check on this machine that an artifact computes the same outputs as its checkpoint.

    PyTorch is needed only with `checkpoint` or `model`.

    Args:
        artifact: The exported file, in any format.
        checkpoint: The checkpoint to compare with. By default, the reference is the outputs that
            the artifact's manifest stores.
        data: A directory of images on which to also score the artifact, against any ground truth
            and against `checkpoint`.
        masks: A directory with a segmenter's ground-truth mask for each image, to measure mIoU.
        annotations: A detector's ground truth, to measure mAP: a COCO JSON file, or a directory of
            YOLO text files.
        metric: A function that scores each image, as `file.py:function`.
        runtime: The runtime to run the artifact on. By default, that of its format.
        precision: The precision to run in. It must be the artifact's, or BF16 for an FP32 file.
        tolerance: The maximum relative error. By default, the one stored at export, or one derived
            from the model's own rounding error.
        threads: The number of CPU threads.
        compute_units: The hardware that Core ML may use.
        model: The factory of a model that is not built in, as `timm:NAME` or `file.py:function`.
        model_args: The keyword arguments of `model`.
        task: The model's task, which must be the artifact's.
        arch: The architecture of `checkpoint`, if the file doesn't record it.
        weights: The network to load, if `checkpoint` contains several.
        input_size: The input's height and width, as at export.
        resize: The resize mode, as at export.
        mean: The normalization mean, as at export.
        std: The normalization standard deviation, as at export.
        labels: A text file with one label per line, as at export.
        outputs: The outputs to keep, in order. Each is a name or an index, with an optional =NEW.
        fill: The gray level of the padding when `resize` is "pad".
        box_layout: The order of a detector's output. By default, the one that its shape implies.
        nms: The number of boxes that a detector returns after NMS inside the artifact.
        nms_iou: The IoU threshold of `nms`.
        progress: Receives progress updates.

    Returns:
        The parity report and, with `data`, the accuracy report.

    Raises:
        ParityError: If a check fails. Its `report` contains the results, if the artifact was run.
        InputError: If a file or an option is invalid.
        RuntimeUnavailableError: If the runtime can't run on this machine.
    """
    return run_verify(options)
