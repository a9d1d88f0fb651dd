"""`repmaf.train`."""

from repmaf.options.base import expand_options
from repmaf.options.train import TrainOptions
from repmaf.training.command import run_train
from repmaf.training.schema import TrainReport


@expand_options(TrainOptions)
def train(options: TrainOptions) -> TrainReport:
    """Train a classifier, and write `best.pth`, `last.pth`, metrics and plots to `out`.

    An argument that is None takes the recipe's value. If neither sets `model`, `widths` or
    `depths`, the network is selected for the dataset, the device and `minutes`.

    Args:
        data: An image directory, a torchvision CIFAR root, or `cifar10` or `cifar100` to download.
        out: The run directory.
        recipe: `fast`, `paper`, a TOML file or a `Recipe`. The default is `fast`, or the stored
            recipe of a resumed run.
        model: A built-in architecture, `timm:NAME` or `FILE.py:FACTORY`.
        model_args: Keyword arguments for the timm model or the factory.
        widths: The channel count of each stage of a built-in architecture.
        depths: The block count of each stage of a built-in architecture.
        input_size: The input's height and width. The default is the images' size, up to 224.
        resize: The mode for resizing images to `input_size`.
        epochs: The number of epochs.
        minutes: The time limit for the whole schedule.
        batch: The total batch size over all processes.
        learning_rate: The peak learning rate.
        flip: Whether to augment with horizontal flips.
        seed: The seed of the initial weights, the sample order and the augmentation.
        init: A checkpoint to fine-tune.
        arch: The architecture of `init`, if its file does not identify one.
        weights: The weights to load, if `init` contains several sets.
        stream: Whether to decode the image files at each step. By default, they are streamed only
            if they don't fit in memory.
        resume: Whether to continue the run in `out`, if there is one.
        progress: The receiver of progress updates and log lines.

    Returns:
        The checkpoint paths, the validation and test accuracy, and the metrics of each epoch.

    Raises:
        InputError: If an option, the recipe or the dataset is invalid, `out` contains another run,
            or training diverges.
        InterruptedRunError: On a keyboard interrupt. `last.pth` can be resumed.
    """
    return run_train(options)
