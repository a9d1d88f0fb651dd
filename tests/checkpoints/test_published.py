"""Checkpoints from the paper's published code, compared with that code's logits."""

import numpy as np
import pytest

import repmaf
from repmaf.optimization.winograd import LOWERINGS
from repmaf.verification.parity import compute_relative_error
from support import compute_logits, mark_slow_cases, require_format, run_artifact

AMBIGUOUS_MODELS = ["birepvgg-idt3", "birepvgg-se1", "birepvgg-se3"]
NARROW_MODELS = [
    *AMBIGUOUS_MODELS,
    "birepvgg-se2",
    *(f"repmaf-maf{number}" for number in range(1, 7)),
    "repmaf-maf4.fused",
    "repvgg-idt",
    "repvgg-se",
    "repvgg-se.fused",
    "repvgg-ses",
    "vgg-idt",
    "vgg-se",
]


def test_narrow_list_covers_every_reference_file(reference_directory):
    assert sorted(path.stem for path in reference_directory.glob("narrow/*.pth")) == sorted(
        NARROW_MODELS
    )


def load_reference_case(reference, name):
    stored = np.load(reference / "narrow/expected.npz")
    arch = name if name in AMBIGUOUS_MODELS else None
    checkpoint = repmaf.load_checkpoint(reference / f"narrow/{name}.pth", arch=arch)
    return checkpoint, stored["input"].astype(np.float32), stored[name.removesuffix(".fused")]


@pytest.mark.parametrize("name", NARROW_MODELS)
def test_fused_network_matches_published_logits(reference_directory, name):
    checkpoint, inputs, expected = load_reference_case(reference_directory, name)
    actual = compute_logits(repmaf.fuse(checkpoint.model)[0], inputs)
    assert compute_relative_error(actual, expected) < 1e-5


def compute_max_error(path, inputs, expected):
    errors = []
    for batch in (1, 2, 7):
        indices = np.arange(batch) % len(inputs)
        difference = np.abs(run_artifact(path, inputs[indices]) - expected[indices])
        errors.extend(difference.max(axis=1) / np.abs(expected[indices]).max(axis=1))
    return float(np.max(errors))


@pytest.mark.parametrize("name", mark_slow_cases(NARROW_MODELS, "repmaf-maf4"))
def test_every_export_matches_published_logits(
    reference_directory, name, tmp_path, record_property
):
    """Cover all formats in one test, so that each checkpoint is traced once."""
    checkpoint, *values = load_reference_case(reference_directory, name)
    plain = repmaf.export(checkpoint, tmp_path / "plain.onnx").path
    errors = {"plain": compute_max_error(plain, *values)}
    for lowering in LOWERINGS:
        errors[lowering] = compute_max_error(repmaf.export(plain, lowering=lowering).path, *values)
    require_format("coreml")
    package = repmaf.export(plain, format="coreml", precision="fp32", batch=(2, 7))
    errors["coreml"] = compute_max_error(package.path, *values)
    fp16_report = repmaf.export(plain, format="coreml")
    for format in ("litert", "ncnn"):
        require_format(format)
        errors[format] = compute_max_error(repmaf.export(plain, format=format).path, *values)
    record_property("errors", {**errors, "coreml fp16 probes": fp16_report.parity.error})
    assert np.max(list(errors.values())) < 1e-5, errors
    require_format("tensorrt")
    for precision in ("fp32", "fp16"):
        engine = repmaf.export(plain, format="tensorrt", precision=precision)
        assert (engine.precision, engine.batches.largest) == (precision, 64)


@pytest.mark.slow
def test_full_size_model_exports_to_every_format(reference_directory, tmp_path):
    plain = repmaf.export(reference_directory / "repmaf-v2-cifar10.pth", tmp_path / "plain.onnx")
    assert (plain.fusion.parameters_before, plain.convolutions) == (8_325_182, 19)
    lowered = repmaf.export(plain.path, lowering="winograd4", chunk=4)
    assert lowered.file_bytes < 1.01 * plain.file_bytes
    for format in ("coreml", "tensorrt"):
        require_format(format)
        fp16_report = repmaf.export(plain.path, format=format, precision="fp16")
        assert (fp16_report.kept_fp32, fp16_report.file_bytes < 0.7 * plain.file_bytes) == (
            (),
            True,
        )
