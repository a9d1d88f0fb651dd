"""Loading built-in networks from repmaf's format and from other trainers' files."""

import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import repmaf
from repmaf.checkpoints.published import to_published_key
from repmaf.models.adapter import SPEC_KEY
from support import (
    LABELS,
    OTHER_MODELS,
    PREPROCESSING,
    build_tiny_checkpoint,
    build_tiny_network,
    compute_logits,
    generate_noise,
)

BATCH = generate_noise(2, 3, 12, 12)


def to_published_weights(model):
    return {to_published_key(k): v for k, v in model.state_dict().items() if k != SPEC_KEY}


def add_prefix(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


def compute_checkpoint_logits(path, **options):
    return compute_logits(repmaf.load_checkpoint(path, **options).model, BATCH)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


def test_native_format_round_trips_and_loads_with_weights_only(checkpoint):
    loaded = repmaf.load_checkpoint(checkpoint)
    assert (loaded.labels, loaded.preprocessing, loaded.notes) == (LABELS, PREPROCESSING, ())
    assert np.array_equal(
        compute_checkpoint_logits(checkpoint), compute_logits(build_tiny_network(), BATCH)
    )
    assert torch.load(checkpoint, weights_only=True)["version"] == 1


WRAPPERS = {
    "bare": lambda weights: weights,
    "DataParallel": lambda weights: add_prefix("module.", weights),
    "compiled DDP": lambda weights: add_prefix("_orig_mod.module.", weights),
    "Lightning": lambda weights: {
        "state_dict": {**add_prefix("net.", weights), "loss.weight": torch.ones(3)},
        "optimizer_states": [{"state": {0: {"momentum_buffer": torch.ones(2)}}}],
    },
    "nested with arguments": lambda weights: {
        "run": {"model": weights},
        "args": argparse.Namespace(out=Path("runs")),
        "best": np.float64(0.9),
        "curve": np.arange(3),
    },
}


@pytest.mark.parametrize("layout", [to_published_weights, lambda model: model.state_dict()])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_load_checkpoint_finds_weights_in_trainer_layouts(path, layout, wrapper):
    torch.save(WRAPPERS[wrapper](layout(build_tiny_network())), path)
    assert np.array_equal(
        compute_checkpoint_logits(path), compute_logits(build_tiny_network(), BATCH)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_load_checkpoint_converts_weights_to_float32(path, dtype):
    torch.save(to_published_weights(build_tiny_network().to(dtype)), path)
    assert np.array_equal(
        compute_checkpoint_logits(path),
        compute_logits(build_tiny_network().to(dtype).float(), BATCH),
    )


def test_load_checkpoint_reads_safetensors_and_legacy_container(path):
    weights = to_published_weights(build_tiny_network())
    expected = compute_logits(build_tiny_network(), BATCH)
    safetensors.torch.save_file(weights, path)
    assert np.array_equal(compute_checkpoint_logits(path), expected)
    torch.save(weights, path, _use_new_zipfile_serialization=False)
    assert np.array_equal(compute_checkpoint_logits(path), expected)


def test_load_checkpoint_reads_cuda_tensors_on_cpu(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(to_published_weights(build_tiny_network()), path)
    with zipfile.ZipFile(path) as archive:
        assert b"cuda:3" in archive.read("model/data.pkl")
    assert np.array_equal(
        compute_checkpoint_logits(path), compute_logits(build_tiny_network(), BATCH)
    )


def test_load_checkpoint_prefers_ema_weights_and_records_choice(path):
    raw, ema = build_tiny_network(seed=1), build_tiny_network(seed=2)
    torch.save({"model": to_published_weights(raw), "model_ema": to_published_weights(ema)}, path)
    loaded = repmaf.load_checkpoint(path)
    assert loaded.source.weights == "model_ema"
    assert "under model_ema" in loaded.notes[0]
    assert np.array_equal(compute_checkpoint_logits(path), compute_logits(ema, BATCH))
    assert np.array_equal(
        compute_checkpoint_logits(path, weights="raw"), compute_logits(raw, BATCH)
    )


def test_load_checkpoint_requires_weights_option_for_two_networks(path):
    weights = {"teacher": build_tiny_network(seed=1), "student": build_tiny_network(seed=2)}
    torch.save({name: to_published_weights(model) for name, model in weights.items()}, path)
    with pytest.raises(repmaf.InputError, match="--weights with one of: student, teacher"):
        repmaf.load_checkpoint(path)
    assert np.array_equal(
        compute_checkpoint_logits(path, weights="student"),
        compute_logits(weights["student"], BATCH),
    )


def test_load_checkpoint_does_not_run_pickled_code(path, tmp_path):
    class DirectoryCreatingPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(
        {"model": to_published_weights(build_tiny_network()), "extra": DirectoryCreatingPayload()},
        path,
    )
    assert np.array_equal(
        compute_checkpoint_logits(path), compute_logits(build_tiny_network(), BATCH)
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("classes", "first_label", "has_normalization"),
    [(10, "airplane", True), (100, "apple", True), (7, "0", False)],
)
def test_bare_state_dict_uses_cifar_defaults_only_at_cifar_class_counts(
    path, classes, first_label, has_normalization
):
    torch.save(to_published_weights(build_tiny_network(classes=classes)), path)
    loaded = repmaf.load_checkpoint(path)
    assert (len(loaded.labels), loaded.labels[0]) == (classes, first_label)
    assert (loaded.preprocessing.mean is not None) == has_normalization
    assert "--mean" in loaded.notes[0]


def test_load_checkpoint_requires_arch_for_ambiguous_scales(path):
    model = build_tiny_network("birepvgg-se-8-8")
    torch.save(to_published_weights(model), path)
    with pytest.raises(repmaf.InputError, match=r"--arch with one of: birepvgg-se1.*birepvgg-se3"):
        repmaf.load_checkpoint(path)
    with pytest.raises(repmaf.InputError, match="not a vgg"):
        repmaf.load_checkpoint(path, arch="vgg")
    assert np.array_equal(
        compute_checkpoint_logits(path, arch="birepvgg-se1"), compute_logits(model, BATCH)
    )


VARIANCE_KEY = "block2.0.br1.br_1x1.bn.running_var"


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (lambda weights: weights.pop(VARIANCE_KEY), f"missing keys: {VARIANCE_KEY}"),
        (lambda weights: weights.update(extra=torch.ones(1)), "unexpected keys: extra"),
        (lambda weights: weights[VARIANCE_KEY].fill_(torch.nan), f"{VARIANCE_KEY} contains NaN"),
        (lambda weights: weights[VARIANCE_KEY].fill_(-1), "negative variance"),
        (lambda weights: weights.update({VARIANCE_KEY: torch.ones(5)}), r"has shape \[5\]"),
        (lambda weights: weights.clear(), "no RepMAF-family network"),
    ],
)
def test_load_checkpoint_reports_invalid_weights(path, corrupt_weights, message):
    weights = to_published_weights(build_tiny_network())
    corrupt_weights(weights)
    torch.save(weights, path)
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.load_checkpoint(path)


def test_load_checkpoint_rejects_newer_format_version(checkpoint, path):
    torch.save({**torch.load(checkpoint, weights_only=True), "version": 2}, path)
    with pytest.raises(repmaf.InputError, match="Upgrade repmaf"):
        repmaf.load_checkpoint(path)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_checkpoint_round_trips_for_other_block_types(name, tmp_path):
    (saved := build_tiny_checkpoint(name=name)).save(tmp_path / "model.pth")
    loaded = repmaf.load_checkpoint(tmp_path / "model.pth")
    torch.testing.assert_close(loaded.model.state_dict(), saved.model.state_dict())
    assert loaded.source.architecture == name.removeprefix("strided:")
