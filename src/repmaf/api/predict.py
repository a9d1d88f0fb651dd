"""`repmaf.predict`."""

from repmaf.options.base import expand_options
from repmaf.options.predict import PredictOptions
from repmaf.workflows.prediction import run_predict
from repmaf.workflows.prediction_schema import PredictReport


@expand_options(PredictOptions)
def predict(options: PredictOptions) -> PredictReport:
    """Run an artifact on image files.

    Args:
        artifact: An exported model that takes one RGB image.
        images: One or more image files, or directories to search recursively for images.
        top: The number of a classifier's labels to report for each image.
        score: The minimum score of a detection. Default: 0.25.
        iou: The IoU threshold of NMS, for a detector that has none of its own. Default: 0.7.
        draw: A directory for copies of the images, with their masks or boxes drawn in.
        save: A directory for each image's index mask (.png), embedding (.npy) or outputs (.npz).
        runtime: The runtime to use. Default: the default runtime of the artifact's format.
        threads: The thread count. Default: the number of physical cores.
        compute_units: The processors that the Core ML runtime may use. Default: all.
        progress: Receives progress updates.

    Returns:
        For each image, by task: its `top` labels, mask's classes, detections, embedding or outputs.

    Raises:
        InputError: If an option or the artifact is invalid. Also if an input is unreadable: the
            other inputs are still processed, and the error's `report` has their predictions.
        ParityError: If the artifact's weights have changed, or its output is not finite.
        RuntimeUnavailableError: If the runtime can't run on this machine.
    """
    return run_predict(options)
