"""The operators that LiteRT and ncnn files are made of, with integer outputs and dynamic sizes."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import repmaf
from repmaf.backends.ncnn.param import parse_layers
from repmaf.backends.runtimes import open_session
from repmaf.backends.session import SessionOptions
from support import mark_slow_cases, randomize_batch_norms, require_format


class FunctionModel(nn.Module):
    """A convolution with 8 filters, and `function` of its result and of `layers`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.stem = nn.Conv2d(3, 8, 3, padding=1)

    def forward(self, x):
        return self.function(self.stem(x), *self.layers)


@pytest.fixture(autouse=True)
def _seed_parameters():
    torch.manual_seed(0)


def export_model(model, directory, format, size=(8, 12), **options):
    require_format(format)
    path = directory / {"litert": "a.tflite", "ncnn": "a.param"}[format]
    report = repmaf.export(model, path, format=format, example=torch.randn(2, 3, *size), **options)
    assert not any("PyTorch module" in note for note in report.notes)
    return report


def run_model(report, runtime, batch):
    with open_session(runtime, report.path, SessionOptions(threads=1)) as session:
        return list(session.run({"input": batch.numpy()}).values())


def list_layer_types(report):
    layers = parse_layers(report.path.read_text())
    return [layer.type for layer in layers if layer.type not in ("Input", "Split")]


def test_ncnn_file_has_one_native_layer_per_module(tmp_path):
    model = nn.Sequential(
        *(nn.PixelUnshuffle(2), nn.Conv2d(12, 8, 1), nn.GroupNorm(2, 8), nn.Mish()),
        *(nn.GELU("tanh"), nn.Hardsigmoid(), nn.GELU(), nn.SELU(), nn.PixelShuffle(2)),
        *(nn.ConvTranspose2d(2, 2, 3, 2, 1, 1), nn.Upsample(scale_factor=2, mode="bicubic")),
    )
    assert list_layer_types(export_model(model, tmp_path, "ncnn")) == [
        *("Reorg", "Convolution", "GroupNorm", "Mish", "GELU", "HardSigmoid", "GELU", "SELU"),
        *("PixelShuffle", "Deconvolution", "Interp"),
    ]


def normalize_rows(x, linear, norm, conv):
    tokens = linear(x.flatten(2).transpose(1, 2))
    x = norm(tokens.flatten(0, 1)).reshape(-1, 4, 8, 12)
    return conv(functional.max_pool2d(x, 2)).reshape(-1, 2, 24).softmax(1)


def test_ncnn_converts_layers_on_rows_and_tiles_in_the_batch_axis(tmp_path):
    layers = nn.Linear(8, 8), randomize_batch_norms(nn.BatchNorm1d(8)), nn.Conv2d(4, 1, 1)
    model, batch = FunctionModel(normalize_rows, *layers).eval(), torch.randn(1, 3, 8, 12)
    (actual,) = run_model(export_model(model, tmp_path, "ncnn"), "ncnn", batch)
    np.testing.assert_allclose(actual, model(batch).detach().numpy(), atol=1e-5)


def select_cells(x):
    scores, indices = x.flatten(1).topk(5)
    return scores, indices, x.argmax(1)


@pytest.mark.parametrize("format", mark_slow_cases(["ncnn", "litert"], "ncnn"))
def test_integer_outputs_equal_pytorch(format, tmp_path):
    model, batch = FunctionModel(select_cells), torch.randn(2, 3, 8, 12)
    actual = run_model(export_model(model, tmp_path, format), format, batch)
    for values, expected in zip(actual, model(batch), strict=True):
        np.testing.assert_allclose(values, expected.detach().numpy(), rtol=1e-5, strict=True)


def test_ncnn_fp16_file_keeps_indices_above_2048_in_fp32(tmp_path):
    model = FunctionModel(lambda x: x.flatten(1).topk(2))
    report = export_model(model, tmp_path, "ncnn", size=(20, 20), precision="fp16")
    layers = parse_layers(report.path.read_text())
    masks = {blob: layer.parameters.get("31") for layer in layers for blob in layer.outputs}
    grids = [layer.inputs[1] for layer in layers if layer.type == "GridSample"]
    assert {masks[blob] for blob in ("out1", *grids)} == {"3"}
    assert [x.parameters.get("31") for x in layers if x.type == "Convolution"] == [None]


def decode_features(x, linear, conv):
    coarse = functional.max_pool2d(x, 2)
    x = x + functional.interpolate(coarse, x.shape[2:], mode="bilinear")
    x = linear(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
    return functional.pixel_shuffle(conv(x), 2)


@pytest.mark.slow
def test_ncnn_file_with_dynamic_size_takes_images(tmp_path):
    model = FunctionModel(decode_features, nn.Linear(8, 8), nn.Conv2d(8, 4, 1))
    options = {"input": "image", "mean": (0.5,) * 3, "std": (0.5,) * 3, "precision": "fp16"}
    report = export_model(model, tmp_path, "ncnn", dynamic_size=True, **options)
    pixels = torch.randint(256, (1, 37, 10, 3), dtype=torch.uint8)
    expected = model(pixels.permute(0, 3, 1, 2) / 127.5 - 1).detach().numpy()
    np.testing.assert_allclose(run_model(report, "ncnn", pixels)[0], expected, atol=1e-2)


def test_ncnn_file_with_dynamic_size_runs_at_an_unchecked_size(tmp_path):
    model = FunctionModel(decode_features, nn.Linear(8, 8), nn.Conv2d(8, 4, 1))
    report = export_model(model, tmp_path, "ncnn", dynamic_size=True)
    batch = torch.randn(1, 3, 37, 10)
    (actual,) = run_model(report, "ncnn", batch)
    np.testing.assert_allclose(actual, model(batch).detach().numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda x: functional.interpolate(x, scale_factor=1.3), {"dynamic_size": True}, "Resize"),
        pytest.param(
            lambda x: x.scatter(1, x.argmax(1, True), x[:, :1]),
            {},
            "Scatter",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ncnn_rejects_operator_by_name(function, options, cause, tmp_path):
    require_format("ncnn")
    example = torch.randn(2, 3, 8, 12)
    source = repmaf.export(FunctionModel(function), tmp_path / "a.onnx", example=example, **options)
    with pytest.raises(repmaf.InputError, match=f"computes output to ncnn: .*{cause}"):
        repmaf.export(source.path, format="ncnn", **options)
    assert not list(tmp_path.glob("*.param"))


def test_operator_that_pnnx_leaves_unconverted_is_rejected(plain_onnx, tmp_path, monkeypatch):
    require_format("ncnn")
    from repmaf.backends.torch_graph import operators

    monkeypatch.setitem(operators.ELEMENTWISE_OPERATORS, "Sigmoid", torch.lgamma)
    with pytest.raises(repmaf.InputError, match=r"computes sigmoid.*Sigmoid: .* torch\.lgamma"):
        repmaf.export(plain_onnx, tmp_path / "a.param", format="ncnn")


def list_litert_operators(report):
    from ai_edge_litert.tools import flatbuffer_utils as tools

    model = tools.read_model(str(report.path))
    return [tools.opcode_to_name(model, op.opcodeIndex) for op in model.subgraphs[0].operators]


def test_litert_pixel_shuffle_is_one_operator(tmp_path):
    report = export_model(FunctionModel(nn.PixelShuffle(2)), tmp_path, "litert")
    assert list_litert_operators(report) == ["CONV_2D", "DEPTH_TO_SPACE"]


def decode_boxes(x):
    boxes, scores = x.flatten(2).sigmoid().split(4, 1)
    return torch.cat([12 * boxes, scores], 1)


def test_litert_nms_equals_onnx(tmp_path):
    model = FunctionModel(decode_boxes)
    options = {"task": "detect", "box_layout": "yolov8", "nms": 60, "nms_iou": 0.3}
    report = export_model(model, tmp_path, "litert", **options)
    example, batch = torch.randn(2, 2, 3, 8, 12)
    source = repmaf.export(model, tmp_path / "a.onnx", example=example, **options)
    expected = run_model(source, "ort", batch)[0]
    assert "NON_MAX_SUPPRESSION_V4" in list_litert_operators(report)
    assert 1 < np.count_nonzero(expected[0, :, 4]) < 60
    np.testing.assert_allclose(run_model(report, "litert", batch)[0], expected, atol=1e-4)
