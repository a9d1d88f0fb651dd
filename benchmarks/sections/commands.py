"""The run time and peak memory of each command."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from repmaf.backends.registry import BACKENDS
from repmaf.cli.app import build_app
from sections.inputs import Inputs, Rows

# A child inherits its parent's peak memory, so a small intermediate process starts the command.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "repmaf", *sys.argv[1:]], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _measure_subprocess(*arguments: object) -> str:
    """Return the run time and peak memory of `repmaf` with `arguments`, in a new process."""
    command = [sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *map(str, arguments)]
    start_time = time.perf_counter()
    max_rss = int(subprocess.check_output(command))
    gigabytes = max_rss / (1e9 if sys.platform == "darwin" else 1e6)
    return f"{time.perf_counter() - start_time:.1f} s, {gigabytes:.1f} GB"


def _measure_command_in_process(*arguments: object) -> str:
    """Return the run time of `repmaf` with `arguments` in this process, excluding imports."""
    app = build_app()
    for _ in range(2):  # The first call does the imports.
        start_time = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            app(list(map(str, arguments)), standalone_mode=False)
    return f"{time.perf_counter() - start_time:.2f} s"


def _list_model_commands(inputs: Inputs, checkpoint: Path) -> dict[str, list[object]]:
    plain = inputs.work_directory / f"{checkpoint.stem}.onnx"
    conversions = {
        f"export {name} model.onnx": ["export", name, plain, "-o", plain.with_suffix(x.suffixes[0])]
        for name, x in BACKENDS.items()
        if not x.stores_onnx_graph
    }
    return {
        "inspect model.pth": ["inspect", checkpoint],
        "export onnx model.pth": ["export", "onnx", checkpoint, "-o", plain],
        **conversions,
        "verify": ["verify", plain],
        "predict": ["predict", plain, next(inputs.data.rglob("*.jpg"))],
        "bench --batch 1 --seconds 1": ["bench", plain, "--batch", 1, "--seconds", 1],
    }


def measure_by_model_size(inputs: Inputs) -> Rows:
    """Yield the cost of each command for three model sizes."""
    yield "command", "narrow, in Python", "narrow", "full", "large"
    checkpoints = inputs.narrow_checkpoint, inputs.full_checkpoint, inputs.large_checkpoint
    columns = [_list_model_commands(inputs, checkpoint) for checkpoint in checkpoints]
    for name, narrow_arguments in columns[0].items():
        costs = (_measure_subprocess(*commands[name]) for commands in columns)
        yield f"`{name}`", _measure_command_in_process(*narrow_arguments), *costs


def measure_by_dataset_size(inputs: Inputs) -> Rows:
    """Yield the cost of each command that reads images, for two dataset sizes."""
    yield "command", "100 images", "50,000 images"
    run_directory = inputs.work_directory / "run"
    model_options = "--widths", "16,32", "--depths", "1,1", "--epochs", 1
    int8_options = "--precision", "int8", "--max-drop", 100
    checkpoint = run_directory / "best.pth"
    artifact = run_directory / "best.onnx"
    commands = {
        "train --epochs 1": ["train", *model_options, "--out", run_directory, "--data"],
        "export onnx --precision int8": ["export", "onnx", checkpoint, *int8_options, "--data"],
        "predict": ["predict", artifact],
        "verify --data": ["verify", artifact, "--data"],
    }
    columns = []
    for data in (inputs.create_subset(10), inputs.data):
        shutil.rmtree(run_directory, ignore_errors=True)
        # `verify` reads only the test split, so link the training images as that split.
        test_only = inputs.work_directory / f"{data.name}.test-only"
        test_only.mkdir()
        os.symlink(data / "train", test_only / "test")
        directories = data / "train", data / "train", data / "train", test_only
        pairs = zip(commands.values(), directories, strict=True)
        columns.append([_measure_subprocess(*command, directory) for command, directory in pairs])
    yield from zip((f"`{name}`" for name in commands), *columns, strict=True)


SECTIONS = {"by_model": measure_by_model_size, "by_images": measure_by_dataset_size}
