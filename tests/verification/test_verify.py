import json
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Normalize, Resize, ToTensor

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.onnx.artifact import embed_manifest
from repmaf.checkpoints.format import Checkpoint
from support import PREPROCESSING, build_tiny_checkpoint, build_tiny_network, run_python


def test_verify_top1_matches_torchvision_pipeline(lowered_onnx, checkpoint, image_directory):
    transforms = [
        Resize(PREPROCESSING.size),
        ToTensor(),
        Normalize(PREPROCESSING.mean, PREPROCESSING.std),
    ]
    inputs, targets = zip(*ImageFolder(image_directory, Compose(transforms)), strict=True)
    with torch.no_grad():
        probabilities = build_tiny_network()(torch.stack(inputs)).softmax(1).numpy()
    top1 = 100 * np.mean(probabilities.argmax(1) == targets)

    accuracy = repmaf.verify(lowered_onnx, checkpoint=checkpoint, data=image_directory).accuracy
    assert (accuracy.images, accuracy.agreement) == (15, 100)
    assert (accuracy.artifact_top1, accuracy.checkpoint_top1) == pytest.approx((top1, top1))
    predictions = repmaf.predict(lowered_onnx, image_directory).predictions
    top_probabilities = [prediction.top[0].probability for prediction in predictions]
    np.testing.assert_allclose(top_probabilities, probabilities.max(1), atol=1e-6)


def test_verify_parses_onnx_file_once(plain_onnx, monkeypatch):
    parser = Mock(wraps=onnx.load_model_from_string)
    monkeypatch.setattr(onnx, "load_model_from_string", parser)
    repmaf.verify(plain_onnx)
    assert parser.call_count == 1


def test_verify_of_fp32_file_does_not_import_onnx_ir(plain_onnx):
    script = "import sys; sys.modules['onnx_ir'] = None; import repmaf; repmaf.verify(sys.argv[1])"
    process = run_python("-c", script, plain_onnx)
    assert process.returncode == 0, process.stderr


def test_verify_without_checkpoint_omits_checkpoint_accuracy(
    cli, plain_onnx, image_directory, tmp_path
):
    result = cli(
        "verify", plain_onnx, "--data", image_directory, "--json", tmp_path / "report.json"
    )
    accuracy = json.loads((tmp_path / "report.json").read_text())["accuracy"]
    assert (result.code, "Agreement" in result.out) == (0, False)
    assert (accuracy["images"], accuracy["checkpoint_top1"]) == (15, None)


@pytest.mark.parametrize(
    "other_checkpoint",
    [
        build_tiny_checkpoint(seed=1),
        Checkpoint(
            repmaf.build_model("vgg", classes=2, widths=[8], depths=[4]), PREPROCESSING, ("a", "b")
        ),
    ],
)
def test_verify_rejects_different_checkpoint(
    cli, plain_onnx, image_directory, tmp_path, other_checkpoint
):
    other_checkpoint.save(tmp_path / "other.pth")
    result = cli(
        "verify", plain_onnx, "--checkpoint", tmp_path / "other.pth", "--data", image_directory
    )
    assert (result.code, "hash differs" in result.out, "is stem" in result.err) == (1, True, True)


def test_verify_rejects_different_checkpoint_within_fp16_tolerance(cli, plain_onnx, tmp_path):
    fp16_path = repmaf.export(plain_onnx, tmp_path / "fp16.onnx", precision="fp16").path
    similar = build_tiny_checkpoint()
    similar.model.head.linear.weight.data *= 1.001
    similar.save(tmp_path / "similar.pth")
    result = cli("verify", fp16_path, "--checkpoint", tmp_path / "similar.pth", "--json", "-")
    report = json.loads(result.out)
    assert (result.code, report["passed"], report["parity"]["passed"]) == (1, False, True)
    assert "another checkpoint" in result.err


def test_verify_detects_fault_triggered_only_by_dataset_images(
    cli, plain_onnx, checkpoint, tmp_path
):
    # Pure white appears in no probe, so a graph that mishandles it passes on them.
    model = onnx.load(plain_onnx)
    tail = onnx.parser.parse_graph(
        """tail () => () <float bright = {1.3}> {
            darkest = ReduceMin(input) flag = Greater(darkest, bright) cast = Cast <to = 1> (flag)
            error = Squeeze(cast) logits = Add(clean, error) }"""
    )
    model.graph.node[-1].output[0] = "clean"
    model.graph.node.extend(tail.node)
    model.graph.initializer.extend(tail.initializer)
    embed_manifest(model, read_manifest(plain_onnx))
    onnx.save(model, tmp_path / "faulty.onnx")
    (tmp_path / "data" / "red").mkdir(parents=True)
    Image.new("RGB", (9, 9), "white").save(tmp_path / "data" / "red" / "white.png")
    result = cli(
        "verify", tmp_path / "faulty.onnx", "--checkpoint", checkpoint, "--data", tmp_path / "data"
    )
    assert (result.code, "fails on images" in result.err) == (1, True)


@pytest.mark.parametrize("value", [0.5, np.nan])
def test_verify_reports_block_with_changed_weight(cli, plain_onnx, tmp_path, value):
    model = onnx.load(plain_onnx)
    (kernel,) = (w for w in model.graph.initializer if w.name.endswith("stage2.1.second.weight"))
    kernel.raw_data = np.full(32 * 9, value, np.float32).tobytes() + kernel.raw_data[32 * 9 * 4 :]
    onnx.save(model, tmp_path / "changed.onnx")
    result = cli("verify", tmp_path / "changed.onnx")
    assert (result.code, "diverges is stage2.1" in result.err) == (1, True)


@pytest.mark.parametrize("command", ["verify", "bench", "inspect"])
def test_commands_report_cause_of_invalid_artifact(cli, plain_onnx, tmp_path, command):
    path = tmp_path / "model.onnx"
    valid_bytes = plain_onnx.read_bytes()
    without_manifest = onnx.load(plain_onnx)
    del without_manifest.metadata_props[:]
    assert "No such file" in cli(command, path).err
    for content, message in [
        (valid_bytes[:5000], "truncated"),
        (without_manifest.SerializeToString(), "no repmaf manifest"),
        (valid_bytes.replace(b'{"version":2', b'{"version":3'), "Upgrade repmaf"),
    ]:
        if command == "bench" and message == "no repmaf manifest":
            continue  # It is a source ONNX file, which `bench` accepts.
        path.write_bytes(content)
        result = cli(command, path)
        assert (result.code, message in result.err) == (2, True)


def test_verify_rejects_normalization_that_differs_from_checkpoint(checkpoint, tmp_path):
    normalization = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    report = repmaf.export(checkpoint, tmp_path / "a.onnx", **normalization)
    assert "trained with" in report.notes[0]
    with pytest.raises(repmaf.ParityError, match="has a different mean or std"):
        repmaf.verify(report.path, checkpoint=checkpoint)
    assert repmaf.verify(report.path, checkpoint=checkpoint, **normalization).passed


def test_export_rejects_reordered_checkpoint_labels(checkpoint, tmp_path):
    labels = tmp_path / "labels.txt"
    labels.write_text("red\ngreen\nblue\n")
    with pytest.raises(repmaf.InputError, match="another order"):
        repmaf.export(checkpoint, tmp_path / "a.onnx", labels=labels)


def test_verify_rejects_artifact_with_reordered_labels(plain_onnx, checkpoint, tmp_path):
    model = onnx.load(plain_onnx)
    embed_manifest(model, read_manifest(plain_onnx).copy_with(labels=("Green", "Blue", "crimson")))
    onnx.save(model, tmp_path / "a.onnx")
    with pytest.raises(repmaf.ParityError, match="labels in another order"):
        repmaf.verify(tmp_path / "a.onnx", checkpoint=checkpoint)


def test_verify_scores_checkpoint_with_training_preprocessing(checkpoint, tmp_path):
    (tmp_path / "data/red").mkdir(parents=True)
    image = Image.new("RGB", (200, 24), (190, 64, 64))
    image.paste((64, 64, 190), (88, 0, 112, 24))  # The region that a center crop keeps.
    image.save(tmp_path / "data/red/0.png")
    path = repmaf.export(checkpoint, tmp_path / "a.onnx", resize="crop", input_size=(24, 24)).path
    accuracy = repmaf.verify(path, checkpoint=checkpoint, data=tmp_path / "data").accuracy
    assert (accuracy.checkpoint_top1, accuracy.artifact_top1) == (100, 0)
