"""`repmaf train` compared with a plain PyTorch loop, and the accuracy of its default recipe."""

import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torchvision import datasets, transforms

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.onnx.session import OrtSession
from repmaf.data.cifar import PREPROCESSING
from repmaf.progress import Progress
from repmaf.timing.clock import time_interleaved
from repmaf.timing.statistics import estimate_speedup
from repmaf.training.hardware import select_training_dtype
from repmaf.training.recipe import load_recipe
from sections.inputs import THREADS, Inputs, Rows, format_speedup

ROUND_COUNT = 3
BATCH_SIZE = 64
TIMING_SECONDS = 10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
EXPORT_BATCH_SIZES = 1, 64
EMULATED_BATCH_SIZE = 2  # Where BF16 is emulated, a full batch takes minutes.


class StepTimer(Progress):
    """A progress sink that times training steps, and raises TimeoutError when it has enough."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []
        # A GPU's first steps select kernels.
        self.warm_up_steps = 10 if DEVICE.type == "cuda" else 0

    def update(self, task: str, done: float) -> None:
        if task.startswith("Epoch"):
            self.timestamps.append(time.perf_counter())
            if self.warm_up_steps:
                self.warm_up_steps -= 1
                del self.timestamps[:-1]
            elif self.timestamps[-1] - self.timestamps[0] > TIMING_SECONDS:
                raise TimeoutError

    @property
    def steps_per_second(self) -> float:
        return (len(self.timestamps) - 1) / (self.timestamps[-1] - self.timestamps[0])


def time_plain_loop(data_directory: str, use_bf16: bool) -> float:
    """Return the training throughput of a plain PyTorch loop, in images per second."""
    transform = transforms.Compose(
        [
            transforms.RandomCrop(32, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(*PREPROCESSING[10].require_normalization()),
        ]
    )
    images = datasets.ImageFolder(data_directory, transform)
    is_emulated = use_bf16 and select_training_dtype(DEVICE) != torch.bfloat16
    batch_size = EMULATED_BATCH_SIZE if is_emulated else BATCH_SIZE
    loader = torch.utils.data.DataLoader(images, batch_size, shuffle=True, drop_last=True)
    model = repmaf.build_model("repmaf-v2", classes=len(images.classes)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    timer = StepTimer()
    with contextlib.suppress(TimeoutError):
        while True:
            for inputs, targets in loader:
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=use_bf16):
                    logits = model(inputs.to(DEVICE))
                loss = torch.nn.functional.cross_entropy(logits.float(), targets.to(DEVICE))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                timer.update(f"Epoch, loss {loss.item()}", 0)
    return batch_size * timer.steps_per_second


def time_repmaf_train(data_directory: str, recipe_name: str) -> float:
    """Return the throughput of `repmaf.train` at full resolution, in images per second."""
    timer = StepTimer()
    recipe = load_recipe(recipe_name).copy_with(progressive_resizing=False)
    with tempfile.TemporaryDirectory() as run_directory, contextlib.suppress(TimeoutError):
        repmaf.train(
            data_directory,
            run_directory,
            recipe=recipe,
            model="repmaf-v2",
            batch=BATCH_SIZE,
            progress=timer,
        )
    return BATCH_SIZE * timer.steps_per_second


def measure_training_speed(inputs: Inputs) -> Rows:
    """Yield each training loop's median throughput, and its speedup over the plain loop."""
    yield "loop", "images/s", "over the plain loop"
    data_directory = str(inputs.create_subset(200) / "train")
    candidates = {
        "plain loop, FP32": (time_plain_loop, False),
        "repmaf, paper recipe": (time_repmaf_train, "paper"),
        "repmaf, fast recipe": (time_repmaf_train, "fast"),
        "plain loop, BF16 autocast": (time_plain_loop, True),
    }
    throughputs: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUND_COUNT):
        for name, (time_loop, argument) in candidates.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                throughputs[name].append(pool.apply(time_loop, (data_directory, argument)))
    for name, samples in throughputs.items():
        ratios = [x / y for x, y in zip(samples, throughputs["plain loop, FP32"], strict=True)]
        speedup = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        yield name, f"{statistics.median(samples):.1f}", speedup


def measure_export_speedups(checkpoint: Path, inputs: Inputs) -> Iterator[str]:
    """Yield the speedup of `checkpoint` over the full RepMAF-V2 in ONNX, for each batch size."""
    export_path = repmaf.export(checkpoint, inputs.work_directory / "default.onnx").path
    with (
        OrtSession(export_path.read_bytes(), THREADS) as default,
        OrtSession(inputs.plain_onnx.read_bytes(), THREADS) as full,
    ):
        for batch_size in EXPORT_BATCH_SIZES:
            batch = read_manifest(export_path).input.build_example_inputs(batch_size)
            calls = {session: partial(session.run, batch) for session in (default, full)}
            yield format_speedup(
                estimate_speedup(*time_interleaved(calls, TIMING_SECONDS).values())
            )


def measure_training_accuracy(inputs: Inputs) -> Rows:
    """Yield the accuracy, training time and inference speedup of the default recipe."""
    speed_headings = [f"export's speed-up, batch {size}" for size in EXPORT_BATCH_SIZES]
    yield "test top-1", "validation top-1", "minutes", *speed_headings
    start_time = time.monotonic()
    report = repmaf.train(inputs.data, inputs.work_directory / "default")
    minutes = (time.monotonic() - start_time) / 60
    accuracies = f"{report.test_top1:.2f}%", f"{report.val_top1:.2f}%"
    yield *accuracies, f"{minutes:.0f}", *measure_export_speedups(report.best, inputs)


SECTIONS = {
    "training_speed": measure_training_speed,
    "training_accuracy": measure_training_accuracy,
}
