"""--full-integer, --target, ncnn's INT8 and the coverage report."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from quantization.mobile_network import (
    INPUT_OPTIONS,
    export_mobile_network,
    find_weight_pair_sum,
    list_float_nodes,
)
from torch import nn

import repmaf
from repmaf.backends.ncnn.param import parse_layers
from repmaf.backends.runtimes import get_default_runtime, open_session
from repmaf.backends.session import SessionOptions
from repmaf.data.images import load_images
from repmaf.verification.parity import compute_relative_error
from support import PREPROCESSING, require_format


def measure_error(report, source, data):
    """Return the error of the artifact in `report` against the float file `source`."""
    pixels = load_images(sorted(data.glob("test/*/*"))[::6], report.input.preprocessing)
    outputs = []
    for format, path in ((report.format, report.path), ("onnx", source)):
        with open_session(get_default_runtime(format), path, SessionOptions(threads=1)) as session:
            outputs.append(session.run(report.input.prepare_inputs(pixels))["logits"])
    return compute_relative_error(*outputs)


def test_full_integer_onnx_has_no_float_operator(cli, mobile_onnx, split_dataset, tmp_path):
    report = repmaf.export(mobile_onnx, tmp_path / "a.onnx", full_integer=True, data=split_dataset)
    assert list_float_nodes(report.path) == []
    assert report.int8.coverage.float_operators == ()
    assert (
        onnx.load(report.path).graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    )
    assert measure_error(report, mobile_onnx, split_dataset) < 0.1
    assert "100.00% of the multiplications, and every other" in cli("inspect", report.path).out
    assert list(tmp_path.iterdir()) == [report.path]

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(report.path, options)
    operators = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert not operators & {"Add", "Clip", "Conv", "ConvTranspose", "Gemm", "Mul", "Sigmoid"}


def test_default_export_lists_its_float_operators(cli, mobile_onnx, split_dataset, tmp_path):
    report = repmaf.export(mobile_onnx, tmp_path / "a.onnx", precision="int8", data=split_dataset)
    coverage = report.int8.coverage
    rows = {(x.name, x.operator): x.reason for x in coverage.float_operators}
    assert rows["stem.0", "HardSwish"] == "no kernel"
    assert {"up.0", "tokens.0"} <= report.int8.layers.keys()  # A ConvTranspose and a MatMul.
    assert {"Cast", "Gemm"} <= set(list_float_nodes(report.path))
    assert 90 < coverage.multiplications < 100
    assert "no integer kernel" in cli("inspect", report.path).out


def test_full_integer_litert_has_no_float_tensor_before_output(
    mobile_onnx, split_dataset, tmp_path
):
    require_format("litert")
    from ai_edge_litert.interpreter import Interpreter

    options = {"format": "litert", "target": "npu", "data": split_dataset}
    report = repmaf.export(mobile_onnx, tmp_path / "a.tflite", **options)
    tensors = Interpreter(str(report.path)).get_tensor_details()
    assert [x["name"] for x in tensors if x["dtype"] == np.float32] == ["logits"]
    assert [x["name"] for x in tensors if x["dtype"] == np.uint8] == ["input"]
    assert measure_error(report, mobile_onnx, split_dataset) < 0.1


def test_float_operator_check_detects_default_litert_export(build_artifact):
    path = build_artifact("litert", "int8")
    from ai_edge_litert.tools.flatbuffer_utils import read_model

    from repmaf.backends.litert.postprocessing import list_float_operators

    assert "FULLY_CONNECTED" in list_float_operators(read_model(str(path)))


@pytest.mark.parametrize("format", ["onnx", pytest.param("litert", marks=pytest.mark.slow)])
def test_full_integer_covers_maf_gates(format, plain_onnx, split_dataset, tmp_path):
    require_format(format)
    path = tmp_path / {"onnx": "a.onnx", "litert": "a.tflite"}[format]
    report = repmaf.export(plain_onnx, path, format=format, full_integer=True, data=split_dataset)
    assert report.int8.coverage.float_operators == ()
    assert measure_error(report, plain_onnx, split_dataset) < 0.1


def test_ncnn_layers_are_int8(mobile_onnx, split_dataset, tmp_path):
    require_format("ncnn")
    options = {"format": "ncnn", "precision": "int8", "data": split_dataset}
    report = repmaf.export(mobile_onnx, tmp_path / "a.param", **options)
    layers = [x for x in parse_layers(report.path.read_text()) if x.weight_count]
    minor_layers = [x for x in report.int8.coverage.float_operators if x.reason == "minor"]
    assert [x.name for x in minor_layers] == ["gate.0", "head"]
    assert (len(layers), sum("8" in x.parameters for x in layers)) == (9, 7)
    assert measure_error(report, mobile_onnx, split_dataset) < 0.1
    assert repmaf.verify(report.path).passed


def test_equalization_through_hard_swish_recovers_outlier_channel(
    split_dataset, tmp_path, monkeypatch
):
    source = export_mobile_network(split_dataset, tmp_path / "float.onnx", outlier=2000)
    options = {"precision": "int8", "data": split_dataset}
    report = repmaf.export(source, tmp_path / "a.onnx", **options)
    assert "equalised" in report.int8.layers["stem.0"]
    assert ("kept in float",) not in report.int8.layers.values()
    monkeypatch.setattr("repmaf.quantization.search._MAX_IMBALANCES", ())
    report = repmaf.export(source, tmp_path / "b.onnx", **options)
    assert report.int8.layers["stem.0"] == ("kept in float",)


def test_target_selects_weight_range(mobile_onnx, split_dataset, tmp_path):
    sums = {}
    for target in (None, "x86", "arm64"):
        options = {"precision": "int8", "data": split_dataset, "target": target}
        report = repmaf.export(mobile_onnx, tmp_path / "a.onnx", **options)
        sums[target] = find_weight_pair_sum(report.path)
        assert (report.int8.form, repmaf.inspect(report.path).int8_target) == ("plain", target)
        assert measure_error(report, mobile_onnx, split_dataset) < 0.1
    assert sums[None] == sums["x86"] <= 128 < 240 < sums["arm64"]


@pytest.mark.slow
def test_verify_reports_damaged_full_range_file(mobile_onnx, split_dataset, tmp_path):
    options = {"precision": "int8", "data": split_dataset, "target": "arm64"}
    path = repmaf.export(mobile_onnx, tmp_path / "a.onnx", **options).path
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "Sigmoid"
    onnx.save(model, path)
    with pytest.raises(repmaf.ParityError, match="differs from its stored outputs"):
        repmaf.verify(path)


def test_full_integer_names_operator_without_integer_form(split_dataset, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ELU(), nn.Conv2d(4, 4, 3))
    with pytest.raises(repmaf.ParityError, match="no integer form for Elu at 0"):
        repmaf.export(
            model, tmp_path / "a.onnx", full_integer=True, data=split_dataset, **INPUT_OPTIONS
        )
    assert list(tmp_path.iterdir()) == []


class SharedOutputDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 7, 4, 4)

    def forward(self, x):
        boxes, scores = self.head(x).flatten(2).sigmoid().split([4, 3], 1)
        return torch.cat([boxes * 640, scores], 1)


@pytest.mark.parametrize("full_integer", [False, True])
@pytest.mark.parametrize("format", ["onnx", pytest.param("litert", marks=pytest.mark.slow)])
def test_boxes_and_scores_never_share_a_scale(format, full_integer, split_dataset, tmp_path):
    require_format(format)
    torch.manual_seed(0)
    model = SharedOutputDetector()
    path = tmp_path / {"onnx": "a.onnx", "litert": "a.tflite"}[format]
    options = {"precision": "int8", "full_integer": full_integer, "max_drop": 100, "task": "detect"}
    repmaf.export(model, path, format=format, data=split_dataset, **options, **INPUT_OPTIONS)
    preprocessing = PREPROCESSING.copy_with(size=INPUT_OPTIONS["input_size"])
    batch = preprocessing.normalize_pixels(
        load_images(sorted(split_dataset.glob("train/*/*"))[:2], preprocessing)
    )
    with open_session(get_default_runtime(format), path, SessionOptions(threads=1)) as session:
        (actual,) = session.run({"input": batch}).values()
    errors = np.abs(actual - model(torch.from_numpy(batch)).detach().numpy())
    assert errors[:, 4:].max() < 0.03
    assert errors[:, :4].max() < 0.03 * 640


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["coreml", "--full-integer"], "--full-integer is for ONNX or LiteRT in INT8"),
        (["onnx", "--full-integer", "--precision=fp16"], "not for ONNX in FP16"),
        (["ncnn", "--target=npu"], "implies --full-integer"),
        (["onnx", "--target=npu", "--tune"], "--tune specializes the file for this"),
        (["onnx", "--minutes=1"], "only when a float model is quantized"),
    ],
)
def test_export_rejects_contradictory_int8_options(cli, checkpoint, tmp_path, arguments, message):
    result = cli("export", arguments[0], checkpoint, *arguments[1:], "--data", tmp_path)
    assert (result.code, message in result.err) == (2, True), result.err
