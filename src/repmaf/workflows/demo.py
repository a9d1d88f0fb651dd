"""The demo: train, export, tune, verify and benchmark a small RepMAF on handwritten digits."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from repmaf.benchmarking.command import run_bench
from repmaf.benchmarking.schema import BenchReport
from repmaf.errors import InputError
from repmaf.exporting.command import run_export
from repmaf.exporting.schema import ExportReport
from repmaf.options.bench import BenchOptions
from repmaf.options.demo import DemoOptions
from repmaf.options.export import ExportOptions
from repmaf.options.train import TrainOptions
from repmaf.options.verify import VerifyOptions
from repmaf.training.command import run_train
from repmaf.training.schema import TrainReport
from repmaf.utils.files import create_temporary_directory, translate_os_errors
from repmaf.utils.records import Record
from repmaf.verification.command import VerifyReport, run_verify

_BATCH_SIZE = 64
_MAX_PIXEL_VALUE = 16  # In scikit-learn's digits.
_TEST_IMAGE_INTERVAL = 5


class DemoReport(Record):
    """The result of `repmaf.demo`: the report of each step."""

    training: TrainReport
    export: ExportReport
    verification: VerifyReport
    benchmark: BenchReport
    files_kept: bool


def run_demo(options: DemoOptions) -> DemoReport:
    """Run each step in `options.out` or a temporary directory, as `repmaf.demo` documents."""
    progress = options.progress
    context = (
        create_temporary_directory() if options.out is None else nullcontext(Path(options.out))
    )
    with context as directory:
        data = directory / "digits"
        with translate_os_errors("write", directory):
            if directory.exists() and any(directory.iterdir()):
                raise InputError(f"The directory {directory} is not empty. Choose another --out.")
            _write_digits(data)
        progress.log("Data: handwritten digits by E. Alpaydin and C. Kaynak, from scikit-learn.")
        train_options = TrainOptions(
            data,
            directory,
            widths=(64, 128, 256),
            depths=(1, 1, 1),
            input_size=(16, 16),
            epochs=6,
            flip=False,
            progress=progress,
        )
        training = run_train(train_options)
        exported = run_export(
            ExportOptions(training.best, tune=True, batch=_BATCH_SIZE, progress=progress)
        )
        verification = run_verify(
            VerifyOptions(exported.path, checkpoint=training.best, data=data, progress=progress)
        )
        benchmark = run_bench(
            BenchOptions(
                exported.path,
                batch=_BATCH_SIZE,
                compare=True,
                checkpoint=training.best,
                seconds=3,
                progress=progress,
            )
        )
    return DemoReport(
        training=training,
        export=exported,
        verification=verification,
        benchmark=benchmark,
        files_kept=options.out is not None,
    )


def _write_digits(root: Path) -> None:
    """Write the digits under `root` as PNG files, in a training split and a test split."""
    digits = load_digits()
    for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        split = "test" if index % _TEST_IMAGE_INTERVAL == 0 else "train"
        directory = root / split / str(label)
        directory.mkdir(parents=True, exist_ok=True)
        pixels = (image * 255 / _MAX_PIXEL_VALUE).astype(np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
