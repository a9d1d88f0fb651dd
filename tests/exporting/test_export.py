import copy
import hashlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.registry import BACKENDS
from support import (
    LABELS,
    ROOT,
    build_tiny_network,
    compute_logits,
    generate_noise,
    require_format,
    run_artifact,
    run_peer_python,
)


@pytest.mark.parametrize("batch_size", [1, 2, 7, 33])
def test_export_outputs_match_module_at_any_batch_size(plain_onnx, lowered_onnx, batch_size):
    inputs = generate_noise(batch_size, 3, 24, 20)
    for path in (plain_onnx, lowered_onnx):
        np.testing.assert_allclose(
            run_artifact(path, inputs), compute_logits(build_tiny_network(), inputs), atol=1e-5
        )


def test_export_is_self_contained_and_omits_user_paths(
    checkpoint, plain_onnx, lowered_onnx, tmp_path
):
    for path in (plain_onnx, lowered_onnx):
        copied_path = Path(shutil.copy(path, tmp_path))
        model = onnx.load(copied_path)
        onnx.checker.check_model(model, full_check=True)
        assert model.ir_version == 8
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
        assert [value.name for value in (*model.graph.input, *model.graph.output)] == [
            "input",
            "logits",
        ]
        assert repmaf.verify(copied_path).passed
        for private_text in (checkpoint.parent, checkpoint.name, ROOT, sys.prefix, ".py"):
            assert str(private_text).encode() not in copied_path.read_bytes()
    manifest = read_manifest(plain_onnx)
    assert manifest.source.sha256 == hashlib.sha256(checkpoint.read_bytes()).hexdigest()
    assert manifest.labels == LABELS


def test_export_runs_on_onnx_runtime_1_17(plain_onnx, lowered_onnx, tmp_path):
    inputs = generate_noise(5, 3, 24, 20)
    np.save(tmp_path / "x.npy", inputs)
    program = (
        "import sys, numpy, onnxruntime as ort; assert ort.__version__.startswith('1.17');"
        "run = ort.InferenceSession(sys.argv[1]).run;"
        "numpy.save('y.npy', run(None, {'input': numpy.load('x.npy')})[0])"
    )
    for path in (plain_onnx, lowered_onnx):
        process = run_peer_python("onnxruntime-1.17", "-c", program, path, cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        np.testing.assert_allclose(
            np.load(tmp_path / "y.npy"), run_artifact(plain_onnx, inputs), atol=1e-5
        )


def test_export_image_input_applies_overrides_at_odd_size(cli, checkpoint, tmp_path):
    (tmp_path / "labels.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n\r\nthree\r\n")
    output = tmp_path / "new" / "image.onnx"
    result = cli(
        *("export", "onnx", checkpoint, "-o", output, "--input", "image", "--input-size", "19x30"),
        *("--mean", "0.1,0.2,0.3", "--std", "(0.5, 0.6, 0.7)", "--labels", tmp_path / "labels.txt"),
    )
    assert result.code == 0
    assert "uint8 [batch, 19, 30, 3]" in result.out
    assert "22 -> 7" in result.out
    assert "--tune" in result.out.splitlines()[-1]
    assert read_manifest(output).labels == ("one", "two", "three")
    pixels = np.random.default_rng(0).integers(0, 256, (3, 19, 30, 3), np.uint8)
    inputs = ((pixels / 255 - [0.1, 0.2, 0.3]) / [0.5, 0.6, 0.7]).transpose(0, 3, 1, 2)
    for path in (output, repmaf.export(output, lowering="winograd4", chunk=2).path):
        np.testing.assert_allclose(
            run_artifact(path, pixels), compute_logits(build_tiny_network(), inputs), atol=1e-5
        )


def test_export_leaves_training_mode_model_unchanged(tmp_path):
    model = build_tiny_network("repvgg-se", classes=1).train()
    original_state = copy.deepcopy(model.state_dict())
    report = repmaf.export(model, tmp_path / "model.onnx", input_size=(4, 4))
    assert model.training
    torch.testing.assert_close(model.state_dict(), original_state, rtol=0, atol=0)
    inputs = generate_noise(2, 3, 4, 4)
    np.testing.assert_allclose(
        run_artifact(report.path, inputs), compute_logits(model.eval(), inputs), atol=1e-5
    )


def test_export_image_input_rejects_unknown_normalization(tmp_path):
    with pytest.raises(repmaf.InputError, match="--mean"):
        repmaf.export(build_tiny_network(), tmp_path / "model.onnx", input="image")


def test_export_rejects_input_size_over_memory_limit(tmp_path):
    model = repmaf.build_model("vgg", widths=(8, 8192), depths=(1, 1))
    with pytest.raises(repmaf.InputError, match="smaller --input-size"):
        repmaf.export(model, tmp_path / "model.onnx", input_size=(2048, 2048))


@pytest.mark.slow
def test_export_with_tune_passes_verification(cli, plain_onnx, tmp_path, monkeypatch):
    monkeypatch.setattr("repmaf.optimization.tuner.SECONDS_PER_CANDIDATE", 0.01)
    monkeypatch.setattr("repmaf.optimization.tuner.FINAL_SECONDS", 0.01)
    result = cli(
        "export", "onnx", plain_onnx, "-o", tmp_path / "t.onnx", "--tune", "--batch", "200"
    )
    assert (result.code, "at batch 200" in result.out) == (0, True)
    assert repmaf.verify(tmp_path / "t.onnx").passed


INVALID_CHECKPOINTS = {
    "empty": (lambda content: b"", "is empty"),
    "truncated": (lambda content: content[: len(content) // 2], "truncated"),
    "html": (lambda content: b"<!DOCTYPE html>", "not a PyTorch"),
    "lfs_pointer": (
        lambda content: b"version https://git-lfs.github.com/spec/v1\n",
        "git lfs pull",
    ),
}


@pytest.mark.parametrize("kind", INVALID_CHECKPOINTS)
def test_export_rejects_invalid_checkpoint_and_keeps_existing_output(
    cli, checkpoint, tmp_path, kind
):
    corrupt_content, message = INVALID_CHECKPOINTS[kind]
    (tmp_path / "bad.pth").write_bytes(corrupt_content(checkpoint.read_bytes()))
    (tmp_path / "bad.onnx").write_bytes(b"earlier")
    result = cli("export", "onnx", tmp_path / "bad.pth", "-o", tmp_path / "bad.onnx")
    assert (result.code, message in result.err, result.err.count("\n")) == (2, True, 1)
    assert (tmp_path / "bad.onnx").read_bytes() == b"earlier"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "model.pth"], "is an input"),
        (["-o", "link.onnx"], "is an input"),
        (["-o", "model.pth/out.onnx"], "Can't write"),
        (["-o", "."], "not a regular file"),
        (["-o", "other.pth"], "must end in .onnx"),
        (["--json", "model.pth"], "is an input"),
        (["--json", "model.onnx"], "must not be a model"),
        (["--batch", "8"], "--batch applies only with --tune"),
        (["--tune", "--batch", "0"], "greater than or equal to 1"),
        (["--tune", "--lowering", "winograd2"], "--tune chooses"),
        (["--input-size", "big"], "as in 32x32"),
        (["--input-size", "99999x32"], "less than or equal to 2048"),
        (["--mean", "0.5,0.5,0.5"], "--mean and --std must be passed together"),
        (["--mean", "0.5", "--std", "1,1,1"], "three numbers"),
        (["--mean", "124,116,104", "--std", "58,57,57"], "divide them by 255"),
        (["--labels", "absent.txt"], "Can't read absent.txt"),
    ],
)
def test_export_rejects_invalid_options(cli, checkpoint, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    shutil.copy(checkpoint, "model.pth")
    os.link("model.pth", "link.onnx")
    result = cli("export", "onnx", "model.pth", *options)
    assert (result.code, message in result.err) == (2, True), result.err
    assert Path("model.pth").read_bytes() == checkpoint.read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


def test_export_from_onnx_rejects_different_input_kind(plain_onnx, tmp_path):
    with pytest.raises(repmaf.InputError, match="--input image needs the checkpoint"):
        repmaf.export(plain_onnx, tmp_path / "out.onnx", input="image")


@pytest.mark.parametrize("format", BACKENDS)
def test_default_output_path_does_not_overwrite_unrelated_file(checkpoint, tmp_path, format):
    require_format(format)
    source = shutil.copy(checkpoint, tmp_path / "model.pth")
    existing = source.with_suffix(BACKENDS[format].suffixes[0])
    if BACKENDS[format].directory_marker:
        existing.mkdir()
        existing /= BACKENDS[format].directory_marker
    existing.write_bytes(b"another tool's")
    with pytest.raises(repmaf.InputError, match=r"not a repmaf artifact.*-o"):
        repmaf.export(source, format=format)
    assert existing.read_bytes() == b"another tool's"


def test_default_output_path_replaces_earlier_export(plain_onnx, tmp_path):
    source = shutil.copy(plain_onnx, tmp_path / "model.onnx")
    shutil.copy(plain_onnx, tmp_path / "model.fp16.onnx")
    assert repmaf.inspect(repmaf.export(source, precision="fp16").path).precision == "fp16"
