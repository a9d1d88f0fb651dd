import gc
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import repmaf  # Before ONNX Runtime, to turn its telemetry off.
from repmaf.backends.registry import BACKENDS
from repmaf.cli.app import main
from support import build_tiny_checkpoint, require_format, write_color_dataset, write_digit_dataset

# httpcore overflows on a timeout of over 24 days, which some environments set.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)

gc.set_threshold(100_000)  # As the command does.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class CommandResult:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def reference_directory():
    directory = os.environ.get("REPMAF_TEST_DATA")
    if not directory:
        pytest.skip("REPMAF_TEST_DATA doesn't name the directory of reference checkpoints")
    return Path(directory) / "reference"


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.pth"
    build_tiny_checkpoint().save(path)
    return path


@pytest.fixture(scope="session")
def plain_onnx(checkpoint):
    return repmaf.export(checkpoint).path


@pytest.fixture(scope="session")
def export_tiny_model(tmp_path_factory):
    """A function from a model name to its tiny checkpoint and plain ONNX export."""

    @cache
    def export_model(name):
        path = tmp_path_factory.mktemp("model") / "tiny.pth"
        build_tiny_checkpoint(name=name).save(path)
        return path, repmaf.export(path).path

    return export_model


@pytest.fixture(scope="session")
def build_artifact(export_tiny_model, split_dataset, tmp_path_factory):
    """A cached function that exports a tiny model to a format, precision and input kind."""

    @cache
    def export_source(model, kind):
        weights, plain = export_tiny_model(model)
        if kind == "tensor":
            return plain
        return repmaf.export(weights, weights.with_suffix(".image.onnx"), input=kind).path

    @cache
    def export_artifact(format, precision, kind, model):
        path = tmp_path_factory.mktemp(format) / f"model{BACKENDS[format].suffixes[0]}"
        gate_options = {"data": split_dataset} if precision == "int8" else {}
        return repmaf.export(
            export_source(model, kind), path, format=format, precision=precision, **gate_options
        ).path

    def get_artifact(format, precision="fp32", kind="tensor", model="repmaf-v2"):
        require_format(format)
        return export_artifact(format, precision, kind, model)

    return get_artifact


@pytest.fixture(scope="session")
def lowered_onnx(plain_onnx):
    return repmaf.export(plain_onnx, lowering="winograd4", chunk=3).path


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_color_dataset(tmp_path_factory.mktemp("images"), each=5, size=(37, 51))


@pytest.fixture(scope="session")
def split_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("splits")
    for seed, name in enumerate(("train", "val", "test")):
        write_color_dataset(root / name, each=20, size=(24, 20), seed=seed + 1)
    return root


@pytest.fixture(scope="session")
def color_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    write_color_dataset(root / "train", each=40)
    write_color_dataset(root / "test", each=10, seed=1)
    return root


@pytest.fixture(scope="session")
def int8_onnx(plain_onnx, split_dataset):
    return repmaf.export(plain_onnx, precision="int8", data=split_dataset).path


@pytest.fixture(scope="session")
def digit_dataset(tmp_path_factory):
    return write_digit_dataset(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def trained_checkpoint(digit_dataset, tmp_path_factory):
    """A RepVGG checkpoint with over 90% top-1 on the digits."""
    sizes = {"widths": (32, 32), "depths": (1, 3), "epochs": 5}
    run = tmp_path_factory.mktemp("trained")
    report = repmaf.train(digit_dataset, run, model="repvgg", flip=False, **sizes)
    assert report.test_top1 > 90
    return report.best


@pytest.fixture
def cpu_only(monkeypatch):
    """Hide GPUs from this process and its children, for properties that hold only on a CPU.

    cuDNN's rounding varies between runs, and `torchrun` requires one GPU per process.
    """
    torch.cuda.is_available()  # The driver reads CUDA_VISIBLE_DEVICES once, so load it first.
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
