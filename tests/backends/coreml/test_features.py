"""The inputs and outputs of packages for each task: sizes, integer types, names and NMS."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from repmaf.backends.coreml.artifact import import_coremltools, read_package
from repmaf.backends.coreml.interpreter import InterpreterSession
from repmaf.backends.onnx.session import OrtSession
from support import generate_noise, mark_slow_cases, require_format

IMAGE_OPTIONS = {"format": "coreml", "mean": (0.5,) * 3, "std": (0.25,) * 3}


class Segmenter(nn.Module):
    """Logits at the input's size, from a feature map of about half that size."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 4, 3, 2, 1)

    def forward(self, x):
        return functional.interpolate(self.head(x), x.shape[2:], mode="bilinear")


class Detector(nn.Module):
    """64 overlapping boxes of 3 classes, in the yolov8 layout."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 4, 4)

    def forward(self, x):
        centers, sizes, scores = (3 * self.head(x)).flatten(2).sigmoid().split([2, 2, 3], 1)
        return torch.cat([32 * centers, 16 + 8 * sizes, scores], 1)


class Masker(nn.Module):
    """Integer and boolean inputs and outputs. `state` is a reserved word in MIL."""

    def forward(self, x, offsets):
        return {"state": x.argmax(1) + offsets, "mask": x[:, 0] > 0}


@pytest.fixture(autouse=True)
def _require_coreml():
    require_format("coreml")
    torch.manual_seed(0)


def test_segmenter_takes_images_of_each_listed_size(tmp_path):
    options = {"task": "segment", "input_size": (16, 20), "sizes": [(13, 9), (24, 24)]}
    path = repmaf.export(Segmenter(), tmp_path / "a.mlpackage", **options, **IMAGE_OPTIONS).path
    description = read_package(path).spec.description
    image = description.input[0].type.imageType
    sizes = [(size.height, size.width) for size in image.enumeratedSizes.sizes]
    assert ((image.height, image.width), sizes) == ((16, 20), [(16, 20), (13, 9), (24, 24)])
    assert (description.predictedFeatureName, len(description.output)) == ("", 1)
    assert "classifier" not in description.metadata.shortDescription
    (logits,) = InterpreterSession(path).run({"input": np.zeros((1, 13, 9, 3), np.uint8)}).values()
    assert logits.shape == (1, 4, 13, 9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["image", "tensor"])
def test_built_in_network_takes_each_listed_size(checkpoint, tmp_path, kind):
    options = {"format": "coreml", "input": kind, "sizes": [(17, 23), (32, 32)]}
    assert repmaf.export(checkpoint, tmp_path / "a.mlpackage", **options).parity.passed


def test_nms_matches_onnx_runtime(tmp_path):
    options = {"task": "detect", "input_size": (32, 32), "nms": 30, "nms_iou": 0.4}
    source = repmaf.export(Detector(), tmp_path / "a.onnx", **options).path
    path = repmaf.export(source, format="coreml", precision="fp32", batch=(3,)).path
    inputs = {"input": generate_noise(3, 3, 32, 32)}
    with OrtSession(source, 1) as session:
        expected = session.run(inputs)["detections"]
    assert 0 < (expected[..., 4] == 0).sum() < 60  # Some rows are padding.
    actual = InterpreterSession(path).run(inputs)["detections"]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("target", mark_slow_cases(["iOS16", "iOS17"]))
def test_nms_exports_in_fp16_with_image_input(tmp_path, monkeypatch, target):
    for module in ("exporter", "program"):  # INT8 selects iOS 17, whose NMS has another layout.
        monkeypatch.setattr(
            f"repmaf.backends.coreml.{module}.get_minimum_target",
            lambda manifest: import_coremltools().target[target],
        )
    options = {"task": "detect", "input_size": (32, 32), "nms": 30, **IMAGE_OPTIONS}
    path = repmaf.export(Detector(), tmp_path / "a.mlpackage", **options).path
    outputs = read_package(path).spec.description.output
    assert [output.name for output in outputs] == ["detections", "candidates"]


def test_integer_features_are_int32(tmp_path):
    x, offsets = generate_noise(2, 3, 4, 5), np.arange(40).reshape(2, 4, 5)
    example = torch.from_numpy(x), torch.from_numpy(offsets)
    options = {"format": "coreml", "precision": "fp32", "input": "tensor", "example": example}
    path = repmaf.export(Masker(), tmp_path / "a.mlpackage", **options).path
    description = read_package(path).spec.description
    arrays = [y.type.multiArrayType for y in (description.input[1], *description.output)]
    assert {array.dataType for array in arrays} == {arrays[0].INT32}
    session = InterpreterSession(path)
    outputs = session.run(dict(zip(session.manifest.input.names, (x, offsets), strict=True)))
    for name, expected in Masker()(*example).items():
        np.testing.assert_array_equal(outputs[name], expected.numpy(), strict=True)
