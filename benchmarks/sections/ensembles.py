"""timm's transformers as path ensembles in ONNX, compared with timm's own models."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.cli.formatting import format_interval
from repmaf.evaluation.metrics import get_logits
from repmaf.manifest.tensors import INPUT_NAME
from repmaf.verification.parity import compute_relative_error
from sections.inputs import THREADS, Inputs, Rows, format_speedup, format_throughput

if TYPE_CHECKING:
    from repmaf.training.schema import RowResult

DEIT_S = "deit_small_patch16_224.fb_in1k"
SMALL_TABLE = Path(__file__).parents[2] / "train" / "ensemble-small.toml"
MODEL_NAMES = "deit_tiny_patch16_224.fb_in1k", DEIT_S, "swin_tiny_patch4_window7_224.ms_in1k"


@torch.no_grad()
def measure_logit_errors(inputs: Inputs) -> Rows:
    """Yield the error of each exported ensemble against timm's logits."""
    yield "model", "N+1 paths", "2N+1 paths"
    path = inputs.work_directory / "ensemble.pth"
    for name in MODEL_NAMES:
        model = timm.create_model(name, pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        photos = map(Image.fromarray, load_sample_images().images)
        batch = torch.stack([transform(photo) for photo in photos])
        errors = []
        for split in (False, True):
            # Unit scales keep the paths separate. Unscaled, their sum is the residual stream.
            repmaf.ensemble(f"timm:{name}", path, split=split, scale=True)
            with OrtSession(repmaf.export(path).path, THREADS) as session:
                actual = get_logits(session.run({INPUT_NAME: batch.numpy()}))
            errors.append(f"{compute_relative_error(actual, model(batch).numpy()):.1e}")
        yield f"`{name}`", *errors


def measure_format_errors(inputs: Inputs) -> Rows:
    """Yield the parity of a pruned and scaled ensemble in each format."""
    yield "model", "ONNX", "ONNX, FP16", "Core ML, FP16", "TensorRT, FP16"
    path = inputs.work_directory / "ensemble.pth"
    for name in MODEL_NAMES[::2]:
        repmaf.ensemble(f"timm:{name}", path, scale=True, prune=(0, 2), prune_attention=(5, 9))
        checkpoint = repmaf.load_checkpoint(path)
        for scale in checkpoint.model.module.scales.values():
            values = np.random.default_rng(0).uniform(0.5, 1.5, len(scale))
            scale.data = torch.tensor(values).float()
        checkpoint.save(path)
        plain = repmaf.export(path)
        onnx_fp16, package, engine = (
            repmaf.export(plain.path, format=format, precision="fp16")
            for format in ("onnx", "coreml", "tensorrt")
        )
        cells = (f"{x.evidence}, {x.parity.error:.1e}" for x in (plain, onnx_fp16, package))
        yield f"`{name}`", *cells, engine.evidence


def measure_throughput(inputs: Inputs) -> Rows:
    """Yield the throughput of DeiT-S as an ensemble, relative to timm's export."""
    yield "batch", "images/s", "over timm's export", "error"
    path = inputs.work_directory / "ensemble.pth"
    repmaf.ensemble(f"timm:{DEIT_S}", path)
    for x in repmaf.bench(path, batch=(1, 16), compare=True, threads=THREADS).measurements:
        if x.name == "plain":
            speedup = format_interval(x.speedup, ".3f", "x")
            yield x.batch, format_throughput(x), speedup, f"{x.parity.error:.1e}"


def _train_table_rows(inputs: Inputs, *rows: int) -> list["RowResult"]:
    data = inputs.create_subset(200)
    report = repmaf.table(SMALL_TABLE, data, inputs.work_directory / "small", seeds=1, rows=rows)
    return [report.rows[number - 1] for number in rows]


def measure_accuracy(inputs: Inputs) -> Rows:
    """Yield the top-1 accuracy of each form in `SMALL_TABLE`."""
    yield "form", "top-1"
    for row in _train_table_rows(inputs, 1, 2, 3, 4):
        yield row.name, format_interval(row.interval, ".1f", "%")


def measure_early_exits(inputs: Inputs) -> Rows:
    """Yield the accuracy and latency of each early exit of the distilled model."""
    yield "last block", "top-1", "ms", "over the whole model"
    _train_table_rows(inputs, 4)
    path = next((inputs.work_directory / "small").glob("*distilled*/**/last.pth"))
    for x in repmaf.inspect(path, exits=True, data=inputs.create_subset(200)).exits.exits:
        yield (
            x.block,
            format_interval(x.top1, ".1f", "%"),
            f"{x.p50_ms:.2f}",
            format_speedup(x.speedup),
        )


SECTIONS = {
    "ensemble_logits": measure_logit_errors,
    "ensemble_formats": measure_format_errors,
    "ensemble_speed": measure_throughput,
    "ensemble_accuracy": measure_accuracy,
    "early_exit": measure_early_exits,
}
