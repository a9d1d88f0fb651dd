"""`repmaf ensemble`, and its checkpoints in the other commands."""

import numpy as np
import pytest
import timm
import torch

import repmaf
from support import (
    TINY_SWIN,
    TINY_VIT,
    compute_logits,
    generate_noise,
    require_format,
    run_artifact,
    skip_test_unless_ci,
)

UNTRAINED = {"pretrained": False, "num_classes": 3}
MODELS = {
    "vit": ("timm:deit_tiny_patch16_224", TINY_VIT | UNTRAINED, {"prune_attention": (2,)}),
    "swin": ("timm:swin_tiny_patch4_window7_224", TINY_SWIN | UNTRAINED, {"prune": (0, 3)}),
}


@pytest.fixture(scope="module", params=MODELS)
def scaled_export(request, tmp_path_factory):
    """Return an ensemble with random scales and pruned paths, and its export report."""
    name, arguments, pruning = MODELS[request.param]
    path = tmp_path_factory.mktemp("ensemble") / "a.pth"
    repmaf.ensemble(name, path, model_args=arguments, scale=True, kl=1, mse=1, **pruning)
    checkpoint = repmaf.load_checkpoint(path)
    for scale in checkpoint.model.module.scales.values():
        scale.data.uniform_(0.2, 2, generator=torch.Generator().manual_seed(len(scale)))
    checkpoint.save(path)
    return checkpoint, repmaf.export(path)


@pytest.fixture(scope="module")
def trained_run(color_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained_run")
    name, arguments, _ = MODELS["vit"]
    repmaf.ensemble(
        name, directory / "a.pth", model_args=arguments, scale=True, scale_from=1, kl=0.1, mse=0.1
    )
    return repmaf.train(
        color_dataset,
        directory / "run",
        init=directory / "a.pth",
        epochs=6,
        batch=8,
        learning_rate=0.05,
    )


def test_ensemble_checkpoint_exports_without_options(scaled_export):
    checkpoint, report = scaled_export
    x = generate_noise(3, 3, 32, 32)
    np.testing.assert_allclose(
        run_artifact(report.path, x), compute_logits(checkpoint.model, x), atol=1e-5
    )
    assert report.fusion.parameters_after < report.fusion.parameters_before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.onnx", {"precision": "fp16"}),
        ("a.mlpackage", {"format": "coreml", "precision": "fp32"}),
        ("a.mlpackage", {"format": "coreml"}),
        ("a.engine", {"format": "tensorrt", "precision": "fp16"}),
    ],
)
def test_ensemble_exports_to_every_format(name, options, scaled_export, tmp_path):
    require_format(options.get("format", "onnx"))
    assert repmaf.export(scaled_export[1].path, tmp_path / name, **options).parity.passed


def test_pretrained_ensemble_matches_timm_logits(tmp_path):
    try:
        model = timm.create_model(name := "deit_tiny_patch16_224.fb_in1k", pretrained=True).eval()
    except Exception as error:
        skip_test_unless_ci(f"the hub's weights can't be fetched: {error}")
    path = repmaf.ensemble(f"timm:{name}", tmp_path / "a.pth", split=True).path
    ensemble = repmaf.load_checkpoint(path).model
    x = generate_noise(2, 3, 224, 224)
    for form in (ensemble, repmaf.fuse(ensemble)[0]):
        np.testing.assert_allclose(compute_logits(form, x), compute_logits(model, x), atol=1e-4)


def test_train_updates_scales_and_keeps_projections(trained_run):
    model = repmaf.load_checkpoint(trained_run.best).model.module
    assert trained_run.test_top1 > 90
    assert all((scale != 1).any() for scale in model.scales.values())
    assert len(model.projections) == 3


def test_inspect_path_ablation_matches_pruning(trained_run, color_dataset, cli, tmp_path):
    info = repmaf.inspect(trained_run.best, paths=True, data=color_dataset)
    assert info.paths.top1.value == trained_run.test_top1
    assert info.plot.read_bytes().startswith(b"\x89PNG")
    pruned = repmaf.ensemble(trained_run.best, tmp_path / "b.pth", prune=(2, 3, 4), kl=0, mse=0)
    assert "saves no block" in pruned.notes[-1]
    first, second = repmaf.inspect(pruned.path, paths=True, data=color_dataset).paths.paths
    assert (first.without, second.without) == (second.alone, first.alone)
    assert (first.alone, second.alone) == tuple(path.alone for path in info.paths.paths[:2])
    assert "Top-1 alone" in cli("inspect", trained_run.best, "--paths", "--data", color_dataset).out


def test_early_exit_is_smaller_and_matches_reported_accuracy(trained_run, split_dataset, tmp_path):
    report = repmaf.ensemble(trained_run.best, tmp_path / "b.pth", exit=2, data=split_dataset)
    assert report.paths == ("p0", "p1", "p2")
    assert report.path.stat().st_size < 0.7 * trained_run.best.stat().st_size
    info = repmaf.inspect(report.path, paths=True, exits=True, data=split_dataset)
    assert info.paths.top1.value == report.refit.after.value == info.exits.exits[-1].top1.value > 90
    assert [point.block for point in info.exits.exits] == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--prune", "5"), "--prune 5 is out of range"),
        (("--prune-ffn", "0-2"), "--prune-ffn 0 is out of range"),
        (("--prune", "3-1"), "numbers and ranges"),
        (("--prune", "0-4"), "prunes every path"),
        (("--prune-ffn", "1-4", "--prune-attention", "1-4"), "prunes every path"),
        (("--exit", "2"), "--data"),
        (("--deviation", "asynchronous"), "such as Swin"),
        (("--no-shortcuts", "1"), "standard form"),
    ],
)
def test_ensemble_reports_invalid_option(options, message, trained_run, cli, tmp_path):
    result = cli("ensemble", trained_run.best, "-o", tmp_path / "a.pth", *options)
    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("name", "message"),
    [("test_resnet", "A ResNet has no"), ("vit_base_patch16_rpn_224", "A ResPostBlock has no")],
)
def test_ensemble_rejects_unsupported_architecture(name, message, checkpoint, tmp_path):
    arguments = UNTRAINED | (TINY_VIT if "vit" in name else {})
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.ensemble(f"timm:{name}", tmp_path / "a.pth", model_args=arguments)
    with pytest.raises(repmaf.InputError, match="is for timm's"):
        repmaf.ensemble(checkpoint, tmp_path / "a.pth")
