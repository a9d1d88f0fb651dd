"""timm's re-parameterizable models in repmaf, compared with timm's own fusion and export."""

import time
from pathlib import Path

import timm
import torch
from timm.models.byobnet import RepVggBlock

import repmaf
from sections.inputs import THREADS, Inputs, Rows, format_speedup, format_throughput

MODEL_NAMES = (
    "repvgg_a0",
    "repvgg_b1g4",
    "mobileone_s0",
    "fastvit_t8",
    "repvit_m0_9",
    "repghostnet_100",
)
BATCH_SIZE = 16
BLOCK_COUNTS = 20, 200


@torch.no_grad()
def randomize_batch_norms(model: torch.nn.Module, size: int = 224) -> torch.nn.Module:
    """Randomize the BNs around measured statistics, so activations keep a realistic range."""
    norms = [x for x in model.modules() if isinstance(x, torch.nn.modules.batchnorm._BatchNorm)]
    for name, values in model.named_parameters():
        if name.endswith("gamma"):
            values.uniform_(0.2, 0.6)
    for norm in norms:
        norm.momentum = 1.0
        norm.weight.uniform_(0.3, 0.9)
        norm.bias.normal_(0.3, 0.2)
    model.train()(torch.nn.functional.interpolate(torch.randn(8, 3, 8, 8), size))
    for norm in norms:
        norm.running_mean += 0.2 * norm.running_var.sqrt() * torch.randn_like(norm.running_mean)
        norm.running_var.mul_(torch.empty_like(norm.running_var).uniform_(1, 2))
    return model.eval()


def save_seeded_model(inputs: Inputs, name: str) -> tuple[torch.nn.Module, Path]:
    """Return timm's model `name` with seeded weights, and the path of its state dict."""
    torch.manual_seed(0)
    model = randomize_batch_norms(timm.create_model(name))
    path = inputs.work_directory / f"{name}.pth"
    torch.save(model.state_dict(), path)
    return model, path


def _export_plain_onnx(inputs: Inputs, name: str) -> Path:
    path = inputs.work_directory / f"{name}.onnx"
    if not path.exists():
        repmaf.export(save_seeded_model(inputs, name)[1], path, model=f"timm:{name}")
    return path


@torch.no_grad()
def measure_fusion(inputs: Inputs) -> Rows:
    """Yield each model's convolution counts, fusion error and export parity."""
    yield (
        "model",
        "convolutions",
        "fused",
        "by timm",
        "error in float64",
        "ONNX",
        "Core ML",
        "TensorRT",
    )
    for name in MODEL_NAMES:
        model = save_seeded_model(inputs, name)[0]
        timm_fused = timm.utils.reparameterize_model(model)
        timm_count = sum(isinstance(layer, torch.nn.Conv2d) for layer in timm_fused.modules())
        batch = torch.randn(2, 3, 224, 224, dtype=torch.float64)
        fused, report = repmaf.fuse(model.double(), batch)
        expected = model(batch)
        error = (fused(batch) - expected).abs().max() / expected.abs().max()
        plain = _export_plain_onnx(inputs, name)
        package, engine = (repmaf.export(plain, format=x) for x in ("coreml", "tensorrt"))
        checks = (
            f"{x.evidence}, {x.error:.1e}" for x in (repmaf.verify(plain).parity, package.parity)
        )
        counts = report.convolutions_before, report.convolutions_after, timm_count
        yield f"`{name}`", *counts, f"{error:.1e}", *checks, engine.evidence


def measure_throughput(inputs: Inputs) -> Rows:
    """Yield each tuned model's throughput, relative to timm's export."""
    yield "model", "images/s", "over timm's export"
    for name in MODEL_NAMES:
        options = {"batch": BATCH_SIZE, "threads": THREADS}
        path = repmaf.tune(_export_plain_onnx(inputs, name), **options).path
        source = {"checkpoint": inputs.work_directory / f"{name}.pth", "factory": f"timm:{name}"}
        report = repmaf.bench(path, compare=True, seconds=3, **source, **options)
        measurement = report.measurements[0]
        yield f"`{name}`", format_throughput(measurement), format_speedup(measurement.speedup)


def measure_fusion_time(inputs: Inputs) -> Rows:
    """Yield the time to fuse a model of each depth in `BLOCK_COUNTS`."""
    yield "RepVGG blocks", "seconds to fuse"
    for block_count in (2, *BLOCK_COUNTS):  # The first is a warm-up.
        model = torch.nn.Sequential(*(RepVggBlock(64, 64) for _ in range(block_count)))
        start_time = time.perf_counter()
        repmaf.fuse(model, torch.randn(1, 64, 14, 14))
        if block_count in BLOCK_COUNTS:
            yield block_count, f"{time.perf_counter() - start_time:.1f}"


SECTIONS = {
    "timm_fusion": measure_fusion,
    "timm_speed": measure_throughput,
    "depth": measure_fusion_time,
}
