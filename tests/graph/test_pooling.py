"""Pools with `ceil_mode`, whose last window PyTorch and ONNX define differently."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.pooling import normalize_ceil_mode
from repmaf.graph.serialization import serialize_model
from repmaf.graph.validation import validate_graph
from support import generate_noise, mark_slow_cases, require_format, run_peer_python


def build_pool_model(op_type, input_shape, output_shape, **attributes):
    source = ir.val("input", ir.DataType.FLOAT, input_shape)
    result = ir.val("output", ir.DataType.FLOAT, output_shape)
    node = ir.node(op_type, [source], {"ceil_mode": 1, **attributes}, outputs=[result])
    graph = ir.Graph([source], [result], nodes=[node], opset_imports={"": 18}, name="pool")
    return ir.Model(graph, ir_version=8)


@pytest.mark.parametrize(
    ("op_type", "torch_options", "attributes"),
    [
        ("MaxPool", {}, {}),
        ("MaxPool", {"dilation": 2}, {"dilations": [2, 2]}),
        ("AveragePool", {"count_include_pad": False}, {"count_include_pad": 0}),
        ("AveragePool", {"count_include_pad": True}, {"count_include_pad": 1}),
    ],
)
def test_normalized_pool_matches_pytorch(op_type, torch_options, attributes):
    pool = nn.MaxPool2d if op_type == "MaxPool" else nn.AvgPool2d
    windows = [(1, 2, 0), (2, 2, 0), (2, 2, 1), (2, 3, 1), (3, 2, 1), (3, 3, 1), (2, 4, 0)]
    for (kernel, stride, pad), size in itertools.product(windows, [(7, 8), (8, 9), (9, 11)]):
        batch = generate_noise(1, 2, *size)
        expected = pool(kernel, stride, pad, ceil_mode=True, **torch_options)(torch.tensor(batch))
        window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
        model = build_pool_model(op_type, batch.shape, expected.shape, **window, **attributes)
        normalize_ceil_mode(model)
        validate_graph(ir.to_proto(model), "The pool")
        with OrtSession(serialize_model(model), 1) as session:
            np.testing.assert_allclose(session.run({"input": batch})["output"], expected, atol=1e-6)


def test_validate_graph_rejects_declared_shape_that_contradicts_inference():
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}
    model = build_pool_model("MaxPool", (1, 1, 17, 17), (1, 1, 9, 9), **window)
    with pytest.raises(repmaf.InputError, match=r"The pool is not valid ONNX: .*MaxPool"):
        validate_graph(ir.to_proto(model), "The pool")


class CeilModePools(nn.Module):
    """Pools that drop a window or have a partial one on 17x20 pixels, on one axis or both."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.pools = nn.ModuleList(
            [
                nn.Sequential(*(nn.MaxPool2d(2, 2, 1, ceil_mode=True) for _ in range(2))),
                nn.MaxPool2d(3, (3, 2), 1, ceil_mode=True),
                nn.AvgPool2d(2, 2, 1, ceil_mode=True),
                nn.AvgPool2d(2, 2, ceil_mode=True),
                nn.AvgPool2d(3, (3, 2), 1, ceil_mode=True),
                nn.AvgPool2d(3, (3, 2), 1, ceil_mode=True, count_include_pad=False),
                nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.AvgPool2d(2, 2, ceil_mode=True)),
            ]
        )

    def forward(self, image):
        features = self.stem(image)
        return tuple(pool(features) for pool in self.pools)


@pytest.fixture(scope="module")
def pools_export(tmp_path_factory):
    torch.manual_seed(0)
    model = CeilModePools()
    example = torch.randn(1, 3, 17, 20)
    path = repmaf.export(model, tmp_path_factory.mktemp("pools") / "a.onnx", example=example).path
    return path, example.numpy(), [output.detach().numpy() for output in model(example)]


def test_exported_pools_match_pytorch_on_oldest_onnx_runtime(pools_export, tmp_path):
    path, example, expected = pools_export
    onnx.checker.check_model(path, full_check=True)
    np.save(tmp_path / "input.npy", example)
    program = (
        "import sys, numpy, onnxruntime; session = onnxruntime.InferenceSession(sys.argv[1]);"
        "numpy.savez('outputs', *session.run(None, {'input': numpy.load('input.npy')}))"
    )
    process = run_peer_python("onnxruntime-1.17", "-c", program, path, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    for actual, output in zip(np.load(tmp_path / "outputs.npz").values(), expected, strict=True):
        np.testing.assert_allclose(actual, output, atol=1e-5, strict=True)


@pytest.mark.parametrize("format", mark_slow_cases(["coreml", "ncnn", "litert"], "coreml", "ncnn"))
def test_exported_pools_convert_to_other_formats(pools_export, format):
    require_format(format)
    assert repmaf.export(pools_export[0], format=format, precision="fp32").parity.passed
