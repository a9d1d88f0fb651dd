"""Export to LiteRT and ncnn."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.artifacts import read_manifest
from repmaf.backends.litert import exporter as litert_exporter
from repmaf.backends.ncnn import exporter as ncnn_exporter
from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.torch_graph import module, operators
from repmaf.backends.torch_graph.preparation import prepare_graph
from repmaf.evaluation.evaluator import Evaluator
from repmaf.verification.parity import compute_relative_error
from support import ROOT, TINY_VIT, require_format, run_artifact


def list_operators(path):
    from ai_edge_litert.tools import flatbuffer_utils as tools

    model = tools.read_model(str(path))
    return {tools.opcode_to_name(model, op.opcodeIndex) for op in model.subgraphs[0].operators}


@pytest.mark.parametrize(
    ("precision", "kind"), [("fp32", "tensor"), ("fp16", "image"), ("int8", "tensor")]
)
def test_tflite_uses_only_gpu_delegate_operators(build_artifact, precision, kind):
    path = build_artifact("litert", precision, kind)
    from ai_edge_litert.interpreter import Interpreter

    assert not {
        name for name in list_operators(path) if name in ("TRANSPOSE", "CUSTOM") or "HLO" in name
    }
    run = Interpreter(str(path)).get_signature_runner()
    input_details = run.get_input_details()["input"]
    dtype = np.uint8 if kind == "image" else np.float32
    assert (list(input_details["shape"]), input_details["dtype"]) == ([1, 24, 20, 3], dtype)
    assert run.get_output_details()["logits"]["dtype"] == np.float32
    assert str(ROOT).encode() not in path.read_bytes()
    max_size_ratio = {"fp32": 1, "fp16": 0.75, "int8": 0.6}[precision]
    assert path.stat().st_size <= max_size_ratio * build_artifact("litert").stat().st_size


@pytest.mark.parametrize("format", ["litert", "ncnn"])
def test_bench_compare_times_stock_conversion(format, build_artifact, checkpoint):
    report = repmaf.bench(build_artifact(format), checkpoint=checkpoint, compare=True, seconds=0.01)
    actual, stock = report.measurements
    assert (actual.batch, stock.name, actual.speedup.value > 0) == (1, "stock", True)
    assert actual.file_bytes == repmaf.inspect(build_artifact(format)).file_bytes > 100_000


def test_tflite_int8_never_requantizes_integers(build_artifact):
    """Check that no tensor is quantized with another tensor's range first."""
    path = build_artifact("litert", "int8")
    from ai_edge_litert.tools import flatbuffer_utils as tools

    model = tools.read_model(str(path))
    graph = model.subgraphs[0]
    sources = {
        tools.type_to_name(graph.tensors[op.inputs[0]].type)
        for op in graph.operators
        if tools.opcode_to_name(model, op.opcodeIndex) == "QUANTIZE"
    }
    assert sources == {"FLOAT32"}


def test_int8_gate_runs_on_litert(plain_onnx, split_dataset, tmp_path, monkeypatch):
    require_format("litert")
    from repmaf.backends.litert.session import LiteRtSession

    evaluate_session = Evaluator.evaluate_session

    def inject_litert_mispredictions(evaluator, session, *arguments):
        if isinstance(session, LiteRtSession):
            session.run = lambda x, run=session.run: {"logits": -run(x)["logits"]}
        return evaluate_session(evaluator, session, *arguments)

    monkeypatch.setattr(Evaluator, "evaluate_session", inject_litert_mispredictions)
    options = {"format": "litert", "precision": "int8", "data": split_dataset}
    with pytest.raises(repmaf.ParityError, match="INT8 on LiteRT"):
        repmaf.export(plain_onnx, tmp_path / "a.tflite", **options)
    assert not list(tmp_path.iterdir())


def test_conversion_with_injected_fault_writes_no_file(plain_onnx, tmp_path, monkeypatch):
    require_format("ncnn")
    monkeypatch.setitem(operators.ELEMENTWISE_OPERATORS, "Sigmoid", torch.tanh)
    with pytest.raises(repmaf.ParityError):
        repmaf.export(plain_onnx, tmp_path / "a.param", format="ncnn")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def param_path(build_artifact, tmp_path):
    for file in build_artifact("ncnn").parent.iterdir():
        shutil.copy(file, tmp_path)
    return tmp_path / build_artifact("ncnn").name


def test_ncnn_rejects_missing_or_modified_weights(cli, param_path, image_directory):
    param_path.write_bytes(param_path.read_bytes().replace(b"\n", b"\r\n"))
    assert cli("verify", param_path).code == 0
    weights = param_path.with_suffix(".bin")
    weights.write_bytes(weights.read_bytes()[:-4])
    for command in (
        ["verify", param_path],
        ["predict", param_path, image_directory],
        ["bench", param_path],
    ):
        result = cli(*command)
        assert (result.code, "doesn't match its manifest" in result.err) == (2, True)
    weights.unlink()
    result = cli("verify", param_path)
    assert (result.code, f"needs its weights, {weights.name}" in result.err) == (2, True)


def test_verify_rejects_corrupt_tflite(cli, build_artifact, tmp_path):
    content = build_artifact("litert").read_bytes()
    for corrupt in (content[:200], content.replace(b'"size":[24,20]', b'"size":[20,24]')):
        (tmp_path / "a.tflite").write_bytes(corrupt)
        assert cli("verify", tmp_path / "a.tflite").code == 2


@pytest.mark.parametrize(
    ("precision", "kind"), [("fp32", "tensor"), ("fp16", "image"), ("int8", "tensor")]
)
def test_every_tflite_activation_has_batch_size_one(build_artifact, precision, kind):
    path = build_artifact("litert", precision, kind)
    from ai_edge_litert.tools import flatbuffer_utils as tools

    (graph,) = tools.read_model(str(path)).subgraphs
    activations = set(graph.inputs)
    for operator in graph.operators:
        if not activations.isdisjoint(operator.inputs):
            activations.update(operator.outputs)
    assert activations >= set(graph.outputs)
    assert {graph.tensors[index].shape[0] for index in activations} == {1}


def test_missing_litert_converter_error_reports_the_pinned_packages(cli, plain_onnx, monkeypatch):
    monkeypatch.setattr(litert_exporter, "find_spec", lambda name: None)
    result = cli("export", "litert", plain_onnx)
    lines = (ROOT / "export/litert-converter.txt").read_text().splitlines()
    requirements = [f"'{line.partition(';')[0]}'" for line in lines if not line.startswith("#")]
    assert result.code == 3
    assert f"--no-deps {' '.join(requirements)}" in " ".join(result.err.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--full-integer", "--data=."], "ONNX or LiteRT"), (["--batch=4"], "only batch size 1")],
)
def test_ncnn_export_rejects_unsupported_options(cli, plain_onnx, options, cause):
    result = cli("export", "ncnn", plain_onnx, *options)
    assert (result.code, cause in result.err) == (2, True)


def test_ncnn_export_keeps_unrelated_bin_file(cli, plain_onnx, tmp_path):
    (tmp_path / "a.bin").write_text("weights")
    assert cli("export", "ncnn", plain_onnx, "-o", tmp_path / "a.param").code == 2
    assert (tmp_path / "a.bin").read_text() == "weights"


def test_missing_ncnn_tools_error_includes_install_command(cli, plain_onnx, monkeypatch):
    monkeypatch.setattr(ncnn_exporter, "find_spec", lambda name: None)
    result = cli("export", "ncnn", plain_onnx)
    assert (result.code, "pip install ncnn pnnx" in result.err) == (3, True)


class MultiInputModel(nn.Module):
    """Two inputs, two outputs, and many kinds of layer."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.Hardswish(), nn.BatchNorm2d(8), nn.PReLU(8)),
            *(nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3, groups=8), nn.LeakyReLU(), nn.AvgPool2d(2)),
        )
        self.up = nn.Sequential(
            *(nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU6(), nn.Hardsigmoid()),
            nn.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.GELU(), nn.Softmax(1))

    def forward(self, image, hint):
        features = self.down(image)
        mask = torch.cat([self.up(features), hint.tanh()], 1)
        return mask[:, 1:], self.head(features.mean((2, 3)))


@pytest.fixture(scope="module")
def multi_input_onnx(tmp_path_factory):
    torch.manual_seed(0)
    example = torch.randn(1, 3, 16, 12), torch.randn(1, 2, 16, 12)
    return repmaf.export(
        MultiInputModel(), tmp_path_factory.mktemp("multi_input_onnx") / "a.onnx", example=example
    ).path


@pytest.mark.parametrize("format", ["litert", "ncnn"])
def test_export_converts_multiple_inputs_and_outputs(format, multi_input_onnx):
    require_format(format)
    report = repmaf.export(multi_input_onnx, format=format)
    assert (len(report.parity.output_errors), report.evidence) == (2, "run")


def test_torch_graph_matches_onnx_for_transformer(tmp_path):
    options = {"model": "timm:vit_tiny_patch16_224", "model_args": TINY_VIT | {"pretrained": False}}
    path = repmaf.export(output=tmp_path / "a.onnx", **options).path
    spec = read_manifest(path).input
    x = spec.build_example_inputs(1)["input"]
    graph = prepare_graph(read_onnx(path)[0], spec, rules=())
    (logits,) = module.TorchGraph(graph, "test")(torch.from_numpy(x))
    assert compute_relative_error(logits.numpy(), run_artifact(path, x)) < 1e-5


def test_ncnn_uses_global_pooling_instead_of_reduction(build_artifact):
    assert "Reduction" not in build_artifact("ncnn").read_text()
