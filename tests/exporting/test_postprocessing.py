"""Output selection, box layouts, letterboxing and NMS inside an artifact."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.ops import batched_nms, box_convert

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.onnx.session import OrtSession
from repmaf.checkpoints.resolution import resolve_checkpoint
from repmaf.manifest.postprocessing import NmsSpec, resolve_box_layout, resolve_output_names
from repmaf.manifest.tensors import TensorSpec
from repmaf.models.nms import apply_nms
from repmaf.options.checkpoint import CheckpointOptions
from support import NO_FOOTPRINT

DETECTOR = {"model": f"{__file__}:GridDetector", "input_size": (32, 32)}


class GridDetector(nn.Module):
    """An output without a batch axis, the features, and 64 boxes of 3 classes as in YOLOv8."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 4, 4)

    def forward(self, x):
        features = self.head(x)
        centers, sizes, scores = (3 * features).flatten(2).sigmoid().split([2, 2, 3], 1)
        boxes = torch.cat([32 * centers, 16 + 8 * sizes, scores], 1)
        return {"strides": torch.ones(5), "features": features, "raw": boxes}


def suppress_boxes(output, count, threshold):
    """Return the detections of one sample of the yolov8 layout, by torchvision's per-class NMS."""
    boxes = box_convert(output[:4].T, "cxcywh", "xyxy")
    scores, classes = output[4:].max(0)
    kept = batched_nms(boxes, scores, classes, threshold)[:count]
    rows = torch.cat([boxes, scores[:, None], classes[:, None]], 1)[kept]
    return nn.functional.pad(rows, (0, 0, 0, count - len(rows)))


@pytest.fixture(scope="module")
def nms_export(tmp_path_factory):
    path = tmp_path_factory.mktemp("nms") / "model.onnx"
    return repmaf.export(output=path, task="detect", outputs="raw", nms=30, nms_iou=0.4, **DETECTOR)


def test_outputs_are_selected_renamed_and_verified(cli, tmp_path):
    path = tmp_path / "a.onnx"
    model = "--model", DETECTOR["model"]
    options = "--input-size", 32, "--task", "detect", "--outputs", "raw = boxes, 1"
    assert cli("export", "onnx", *model, *options, "-o", path).code == 0
    manifest = read_manifest(path)
    assert [output.name for output in manifest.outputs] == ["boxes", "features"]
    assert (manifest.postprocessing.box_layout, manifest.labels) == ("yolov8", ("0", "1", "2"))
    assert cli("verify", path, *model).code == 0
    letterboxed = manifest.input.preprocessing.resize_image(Image.new("RGB", (64, 32), "white"))
    assert letterboxed[:, 16, 0].tolist() == [114] * 8 + [255] * 16 + [114] * 8


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (["box"], "outputs are: boxes, masks"),
        (["0", "boxes"], "repeats"),
        (["0=a", "1=a"], "repeats"),
        (["0=a/b"], "can't name an output"),
        (["0="], "can't name an output"),
        (["0=logits"], "reserved"),
    ],
)
def test_resolve_output_names_rejects_invalid_selection(selection, message):
    with pytest.raises(repmaf.InputError, match=message):
        resolve_output_names(selection, ["boxes", "masks"])


@pytest.mark.parametrize(
    ("shape", "label_count", "expected"),
    [
        ((84, 8400), None, "yolov8"),
        ((84, 21), 80, "yolov8"),
        ((25200, 85), None, "yolov5"),
        ((300, 6), 80, "yolov10"),
        ((300, 6), None, None),
        ((300, 6), 1, None),
    ],
)
def test_resolve_box_layout_infers_only_unambiguous_layout(shape, label_count, expected):
    output = TensorSpec(name="output", shape=shape)
    if expected:
        assert resolve_box_layout(output, None, label_count) == expected
    else:
        with pytest.raises(repmaf.InputError, match="--box-layout with one of: yolov5, yolov10"):
            resolve_box_layout(output, None, label_count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "segment", "outputs": "raw"}, "--task segment needs a model that returns"),
        ({"task": "detect", "outputs": ["features", "raw"]}, "Select it with --outputs"),
        ({"task": "embed", "outputs": "features"}, r"returns features: float32 \[batch, 7, 8, 8\]"),
        ({"task": "detect", "outputs": "raw", "box_layout": "yolov10"}, "doesn't match"),
        ({"task": "detect", "outputs": "raw", "nms": 65}, "exceeds the 64 boxes"),
        ({"outputs": "raw", "nms": 5}, "require --task detect"),
        ({"outputs": "raw", "resize": "crop", "fill": 3}, "--fill requires --resize pad"),
        ({}, "output strides is .* --outputs"),
    ],
)
def test_export_rejects_options_that_contradict_outputs(options, message, tmp_path):
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.export(output=tmp_path / "a.onnx", **DETECTOR, **options)


def test_nms_artifact_matches_torchvision(nms_export):
    options = CheckpointOptions(outputs="raw", **DETECTOR)
    x = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        outputs = resolve_checkpoint(None, options).model(x)
    expected = torch.stack([suppress_boxes(output, 30, 0.4) for output in outputs])
    assert 0 < (expected[..., 4] == 0).sum() < 60  # Some rows are padding.
    with OrtSession(nms_export.path, 1) as session:
        np.testing.assert_allclose(
            session.run({"input": x.numpy()})["detections"], expected, atol=1e-4
        )
    assert repmaf.verify(nms_export.path, model=DETECTOR["model"]).passed


def test_nms_multiplies_yolov5_scores_by_objectness():
    output = torch.rand(2, 40, 8, generator=torch.Generator().manual_seed(0))
    equivalent = torch.cat([output[..., :4], output[..., 5:] * output[..., 4:5]], 2).mT
    actual = apply_nms(output, "yolov5", NmsSpec(max_boxes=10, iou_threshold=0.3))["detections"]
    torch.testing.assert_close(
        actual, torch.stack([suppress_boxes(x, 10, 0.3) for x in equivalent])
    )


def test_nms_artifact_converts_to_fp16(nms_export, tmp_path):
    assert repmaf.export(nms_export.path, tmp_path / "a.onnx", precision="fp16").parity.passed


def test_parity_detects_wrong_iou_threshold(monkeypatch, tmp_path):
    from repmaf.exporting.nms import translate_nms_mask

    def translate_with_fault(boxes, scores, max_boxes: int, iou_threshold: float):
        return translate_nms_mask(boxes, scores, max_boxes, iou_threshold + 0.05)

    monkeypatch.setattr("repmaf.exporting.tracing.translate_nms_mask", translate_with_fault)
    with pytest.raises(repmaf.ParityError, match="outputs that differ: detections"):
        repmaf.export(output=tmp_path / "a.onnx", task="detect", outputs="raw", nms=30, **DETECTOR)


def test_bench_on_pytorch_keeps_selected_outputs_and_nms(monkeypatch):
    monkeypatch.setattr("repmaf.benchmarking.runner.measure_footprint", lambda job: NO_FOOTPRINT)
    options = {"task": "detect", "outputs": "raw", "nms": 5, "input_size": (32, 32)}
    report = repmaf.bench(
        factory=DETECTOR["model"], runtime="torch", batch=1, seconds=0.01, **options
    )
    assert report.measurements[0].parity.error < 1e-5


def test_format_without_nms_is_rejected(nms_export):
    with pytest.raises(repmaf.InputError, match="ncnn has no NMS operator"):
        repmaf.export(nms_export.path, format="ncnn")
