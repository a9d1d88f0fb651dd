from dataclasses import replace

import numpy as np
import pytest
import torch

import repmaf
from repmaf.checkpoints.format import Checkpoint
from repmaf.compression.distillation import DistillationDataset, Distiller, compute_kl_divergence
from repmaf.compression.latency import LatencyPredictor
from repmaf.compression.network_config import (
    PrunedBlockConfig,
    describe_network,
    format_network_config,
)
from repmaf.compression.planning import CHANNEL_MULTIPLE, find_pruning_plan
from repmaf.compression.pruning import Pruner
from repmaf.training.muon import Muon
from repmaf.verification.parity import compute_relative_error
from support import (
    LABELS,
    PREPROCESSING,
    build_tiny_network,
    compute_logits,
    generate_color_images,
    generate_noise,
    randomize_batch_norms,
    require_format,
)


def make_distillation_dataset(network, count=160):
    rng = np.random.default_rng(0)
    pixels = generate_color_images(rng, rng.integers(3, size=count), (24, 20))
    logits = compute_logits(network, PREPROCESSING.normalize_pixels(pixels))
    return DistillationDataset(pixels, logits, PREPROCESSING, False, torch.device("cpu"))


def compute_logit_error(network, dataset):
    logits = compute_logits(network, PREPROCESSING.normalize_pixels(dataset.pixels))
    return (logits - dataset.logits).std() / (dataset.logits - dataset.logits.mean(0)).std()


@pytest.mark.parametrize(
    "name",
    [
        "vgg-se",
        "repvgg",
        "repvgg-se1",
        "birepvgg-se-16-8",
        "repmaf-v1",
        "repmaf-v2",
        "dbb",
        "reptree-conv",
        "strided:repmaf-v2-qa",
    ],
)
def test_prune_to_full_config_preserves_logits(name):
    network = build_tiny_network(name)
    dataset = make_distillation_dataset(network)
    pruner = Pruner(network, dataset, 64)
    assert compute_logit_error(pruner.prune_to_config(pruner.config)[0], dataset) < 0.1


def test_pruning_duplicate_channels_preserves_logits():
    network = build_tiny_network("vgg")
    for block in network.stage2:
        for values in block.state_dict().values():
            if values.ndim:
                values[16:] = values[:16]
    dataset = make_distillation_dataset(network)
    pruner = Pruner(network, dataset, 32)
    pruned, _ = pruner.prune_to_config(
        tuple(replace(block, width=min(block.width, 16)) for block in pruner.config)
    )
    assert pruned.spec.widths == (8, 16, 16)
    assert compute_logit_error(pruned, dataset) < 0.1


@pytest.fixture(scope="module")
def pruned_student():
    """A student with a full block and a downsampling block, and its dataset."""
    network = build_tiny_network()
    config = (
        PrunedBlockConfig("stem", 8),
        PrunedBlockConfig("stage1.0", 8, "all"),
        PrunedBlockConfig("stage2.1", 16, "coarse"),
    )
    dataset = make_distillation_dataset(network)
    return Pruner(network, dataset, 32).prune_to_config(config)[0], dataset


@pytest.mark.parametrize("format", ["onnx", "coreml", "tensorrt"])
def test_pruned_network_saves_loads_and_exports(pruned_student, format, tmp_path):
    require_format(format)
    Checkpoint(pruned_student[0], PREPROCESSING, LABELS).save(tmp_path / "small.pth")
    loaded = repmaf.load_checkpoint(tmp_path / "small.pth").model
    batch = generate_noise(2, 3, 24, 20)
    assert describe_network(loaded) == "8 | 8* / 16"
    assert (
        compute_relative_error(
            compute_logits(loaded, batch), compute_logits(pruned_student[0], batch)
        )
        == 0
    )
    assert repmaf.export(tmp_path / "small.pth", format=format).convolutions == 4


@pytest.mark.parametrize("bf16", [False, True])
def test_distillation_reduces_kl_divergence(pruned_student, monkeypatch, bf16):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": bf16})
    student, dataset = pruned_student
    teacher_logits = 4 * np.eye(3, dtype=np.float32)[dataset.pixels.mean((1, 2)).argmax(1)]
    student = Pruner(student, dataset, 32).network
    dataset = replace(dataset, logits=teacher_logits)

    def measure_divergence():
        return compute_kl_divergence(
            torch.from_numpy(teacher_logits), student(dataset.prepare_inputs(dataset.pixels))
        )

    initial_divergence = measure_divergence()
    distiller = Distiller(student, dataset, seed=0)
    for step in range(120):
        distiller.run_step(step / 120)
    assert measure_divergence() < initial_divergence / 2


def test_muon_update_is_near_orthogonal_and_relative_to_norm():
    kernel = torch.nn.Parameter(torch.from_numpy(generate_noise(8, 4, 3, 3)))
    row_scales = torch.logspace(0, 1, 8).view(8, 1, 1, 1)
    kernel.grad = torch.from_numpy(generate_noise(8, 4, 3, 3, seed=1)) * row_scales
    initial_kernel = kernel.detach().clone()
    muon = Muon([kernel])
    muon.param_groups[0]["lr"] = 0.01
    muon.step()
    update = initial_kernel - kernel.detach()
    spectrum = torch.linalg.svdvals(update.flatten(1))
    assert spectrum.max() < 2 * spectrum.min()
    assert update.norm() / initial_kernel.norm() == pytest.approx(0.01, rel=0.3)
    assert (update * kernel.grad).sum() > 0


@pytest.mark.parametrize("latency_ratio", [0.6, 0.1])
def test_pruning_plan_meets_target_latency_with_aligned_widths(latency_ratio):
    network = randomize_batch_norms(
        repmaf.build_model("repmaf-v2", classes=3, widths=(40, 64), depths=(1, 2))
    )
    pruner = Pruner(network, make_distillation_dataset(network, 40), 8)
    predict_latency = LatencyPredictor(network.spec, PREPROCESSING.size, threads=1).predict_latency
    target = latency_ratio * predict_latency(pruner.config)
    plan = find_pruning_plan(pruner, predict_latency, target, deadline=float("inf"))
    widths = {block.width for block in plan.config}
    assert predict_latency(plan.config) <= target or widths == {CHANNEL_MULTIPLE}
    assert all(width % CHANNEL_MULTIPLE == 0 or width == 40 for width in widths)
    assert describe_network(plan.network) == format_network_config(plan.config)
