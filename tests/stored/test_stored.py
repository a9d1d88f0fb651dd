"""Files in each released format. Never regenerate them: users hold files like these."""

import shutil
from pathlib import Path

import pytest
import torch

import repmaf
from repmaf.backends import artifacts
from repmaf.backends.sidecar import read_manifest
from support import LABELS, PREPROCESSING, require_format, write_color_dataset

STORED_DIRECTORY = Path(__file__).parent


def test_version_1_checkpoint_and_onnx_open_and_verify():
    checkpoint, artifact = (
        STORED_DIRECTORY / "checkpoint-v1.pth",
        STORED_DIRECTORY / "manifest-v1.onnx",
    )
    for info in map(repmaf.inspect, (checkpoint, artifact)):
        assert (info.labels, info.input.preprocessing) == (LABELS, PREPROCESSING)
    assert repmaf.verify(artifact).passed
    assert repmaf.verify(artifact, checkpoint=checkpoint).passed


def test_version_1_pruned_checkpoint_and_int8_export_verify():
    checkpoint, artifact = (
        STORED_DIRECTORY / "checkpoint-v1-pruned.pth",
        STORED_DIRECTORY / "manifest-v1-int8.onnx",
    )
    assert repmaf.inspect(checkpoint).widths == (8, 16, 8)
    assert len(repmaf.inspect(artifact).int8_layers) == 5
    assert repmaf.verify(artifact, checkpoint=checkpoint).passed


def test_version_1_coreml_package_verifies():
    require_format("coreml")
    package = STORED_DIRECTORY / "manifest-v1.mlpackage"
    assert repmaf.verify(
        package, runtime="mil", checkpoint=STORED_DIRECTORY / "checkpoint-v1.pth"
    ).passed


def test_version_1_engine_manifest_opens():
    manifest = read_manifest(
        STORED_DIRECTORY / "manifest-v1.engine"
    )  # The engine itself is too large to keep.
    assert (manifest.labels, manifest.engine.library) == (LABELS, "tensorrt_rtx")
    assert (manifest.batches.largest, manifest.evidence) == (64, "built, not run")


def test_version_1_run_keeps_strides_validation_set_and_state(tmp_path):
    last = shutil.copy(STORED_DIRECTORY / "run-v1.pth", tmp_path / "last.pth")
    ema, raw = (repmaf.load_checkpoint(last, weights=name) for name in ("ema", "raw"))
    assert (ema.model.spec.stem_stride, ema.model.spec.halved, len(ema.held_out)) == (2, (2,), 3)
    assert not torch.equal(ema.model.head.linear.weight, raw.model.head.linear.weight)
    data = write_color_dataset(tmp_path / "data", each=8)
    assert repmaf.train(data, tmp_path, resume=True, epochs=3).history[-1].epoch == 3


def test_version_1_ensemble_and_multi_output_artifacts_verify():
    checkpoint = STORED_DIRECTORY / "checkpoint-v1-ensemble.pth"
    assert repmaf.verify(
        STORED_DIRECTORY / "manifest-v1-ensemble.onnx", checkpoint=checkpoint
    ).passed
    errors = repmaf.verify(STORED_DIRECTORY / "manifest-v1-outputs.onnx").parity.output_errors
    assert list(errors) == ["mask", "boxes", "scores"]


@pytest.mark.parametrize(("format", "suffix"), [("litert", ".tflite"), ("ncnn", ".param")])
def test_version_1_mobile_artifact_verifies_on_its_own_probes(format, suffix):
    require_format(format)
    path, checkpoint = (
        STORED_DIRECTORY / f"manifest-v1{suffix}",
        STORED_DIRECTORY / "checkpoint-v1.pth",
    )
    parity = repmaf.verify(path, checkpoint=checkpoint).parity
    assert (parity.tolerance, parity.tolerance_origin) == (2e-2, "fixed in manifest format 1")


def test_version_1_onnx_converts_to_version_2(tmp_path):
    report = repmaf.export(
        STORED_DIRECTORY / "manifest-v1-outputs.onnx", tmp_path / "a.onnx", precision="fp16"
    )
    assert repmaf.verify(report.path).parity.fp16_error > 0


@pytest.mark.parametrize(
    ("name", "expected_task"),
    [("manifest-v1.onnx", "classify"), ("manifest-v1-outputs.onnx", "generic")],
)
def test_version_1_manifest_infers_task_from_its_labels(name, expected_task):
    assert artifacts.read_manifest(STORED_DIRECTORY / name).task == expected_task
