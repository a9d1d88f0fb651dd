"""Exports that take several heights and widths."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from own_models import Unit
from repmaf.backends.onnx.artifact import embed_manifest, read_onnx
from repmaf.fusion.dynamic_size import resolve_dynamic_sizes
from repmaf.manifest.sizes import choose_other_sizes
from support import randomize_batch_norms, run_artifact

EXAMPLE = torch.zeros(1, 3, 16, 16)


class FeaturePyramid(nn.Module):
    """A model whose concatenation requires sides that are multiples of 4."""

    def __init__(self):
        super().__init__()
        self.first, self.second = Unit(3, 4, 2), Unit(4, 4, 2)

    def forward(self, x):
        fine = self.first(x)
        return torch.cat([fine, functional.interpolate(self.second(fine), scale_factor=2.0)], 1)


class SizeCondition(nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x):
        return x + 1 if self.condition(*x.shape[2:]) else x * 2


class AnchorCache(FeaturePyramid):
    """A model that caches a grid by the size of its feature map, as YOLO heads do."""

    size = None

    def forward(self, x):
        features = super().forward(x)
        if self.size != features.shape[2:]:
            self.size, self.grid = features.shape[2:], torch.arange(features.shape[3])
        return features + self.grid


def build_super_resolution():
    torch.manual_seed(0)
    model = nn.Sequential(Unit(3, 8), nn.Conv2d(8, 12, 3, padding=1), nn.PixelShuffle(2))
    randomize_batch_norms(model)
    return model.eval()


@pytest.fixture(scope="module")
def dynamic_export(tmp_path_factory):
    path = tmp_path_factory.mktemp("dynamic") / "model.onnx"
    return repmaf.export(build_super_resolution(), path, example=EXAMPLE, dynamic_size=True)


def test_dynamic_export_is_fused_and_matches_module_at_unchecked_sizes(dynamic_export):
    assert (dynamic_export.fusion.convolutions_before, dynamic_export.convolutions) == (3, 2)
    sizes = dynamic_export.input.dynamic_size.sizes
    assert len(sizes) == len(dynamic_export.parity.size_errors) == 2
    assert all(height % 2 and width % 2 and height != width for height, width in sizes)
    model = build_super_resolution()
    for shape in [(1, 3, 5, 9), (3, 3, 50, 34)]:
        x = torch.randn(shape)
        actual = run_artifact(dynamic_export.path, x.numpy())
        np.testing.assert_allclose(actual, model(x).detach(), atol=1e-5)


def test_verify_detects_fault_that_spares_default_size(dynamic_export, tmp_path):
    model, manifest = read_onnx(dynamic_export.path)
    ends = [("starts", [0]), ("ends", [32]), ("axes", [2])]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x), n) for n, x in ends)
    model.graph.node[-1].output[0] = "uncropped"
    inputs = ["uncropped", "starts", "ends", "axes"]
    model.graph.node.append(onnx.helper.make_node("Slice", inputs, ["output"]))
    embed_manifest(model, manifest)
    onnx.save(model, tmp_path / "cropped.onnx")
    with pytest.raises(repmaf.ParityError, match="other sizes that differ") as error:
        repmaf.verify(tmp_path / "cropped.onnx")
    assert max(error.value.report.parity.batch_errors.values()) < 1e-5


def test_dynamic_export_converts_to_fp16(dynamic_export, tmp_path):
    report = repmaf.export(dynamic_export.path, tmp_path / "a.onnx", precision="fp16")
    assert all(0 < error < 1e-2 for error in report.parity.size_errors.values())


@pytest.mark.slow
def test_builtin_network_takes_any_size(cli, checkpoint, tmp_path):
    path = tmp_path / "a.onnx"
    result = cli(
        "export", "onnx", checkpoint, "--sizes", "21x33,40x24", "--input", "image", "-o", path
    )
    assert (result.code, "21x33" in result.out) == (0, True)
    report = repmaf.verify(path, checkpoint=checkpoint)
    assert list(report.parity.size_errors) == ["21x33", "40x24"]
    assert read_onnx(path)[1].input.dynamic_size.multiple == 1


@pytest.mark.parametrize(
    ("model", "expected_multiple"),
    [(AnchorCache(), 4), (SizeCondition(lambda height, width: width % 8 == 0), 8)],
)
def test_resolve_dynamic_sizes_finds_required_multiple(model, expected_multiple):
    sizes, multiple = resolve_dynamic_sizes(model, [EXAMPLE], ())
    assert multiple == expected_multiple
    assert all(side % (2 * multiple) == multiple for size in sizes for side in size)


@pytest.mark.parametrize(
    ("model", "sizes", "message"),
    [
        (SizeCondition(lambda height, width: height < 500), (), "valid only if height < 500"),
        (nn.Sequential(nn.Flatten(), nn.Linear(768, 2)), (), "it fails at .* RuntimeError"),
        (FeaturePyramid(), [(18, 18)], "it fails at 18x18"),
    ],
)
def test_resolve_dynamic_sizes_rejects_size_dependent_graph(model, sizes, message):
    with pytest.raises(repmaf.InputError, match=message):
        resolve_dynamic_sizes(model, [EXAMPLE], sizes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "litert"}, "LiteRT files have one input size"),
        ({"format": "coreml"}, "needs a list of sizes"),
        ({"tune": True}, "require one input size"),
        ({"sizes": [(2, 9)]}, "Each side in --sizes must be from 4"),
    ],
)
def test_export_rejects_invalid_size_options(checkpoint, options, message):
    with pytest.raises(repmaf.InputError, match=message):
        repmaf.export(checkpoint, dynamic_size=True, **options)


@pytest.mark.parametrize(
    ("side", "multiple"), [(4, 1), (16, 4), (64, 32), (96, 32), (224, 1), (640, 32), (2048, 32)]
)
def test_choose_other_sizes_returns_two_distinct_odd_multiples(side, multiple):
    sizes = set(choose_other_sizes((side, side), multiple))
    assert len(sizes) == 2
    for height, width in sizes:
        assert height != width
        assert (height % (2 * multiple), width % (2 * multiple)) == (multiple, multiple)
        assert 4 <= min(height, width) < max(height, width) <= 2048


def test_export_rejects_dynamic_size_for_static_export(plain_onnx, tmp_path):
    with pytest.raises(repmaf.InputError, match="export the checkpoint"):
        repmaf.export(plain_onnx, tmp_path / "a.onnx", dynamic_size=True)
