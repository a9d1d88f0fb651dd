"""The ort-cuda placement check, on real CPU sessions with relabeled partitions. No CUDA runs."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

import repmaf
from repmaf.backends.onnx import cuda_session
from repmaf.backends.session import SessionOptions
from repmaf.graph.protos import count_operators
from support import generate_noise, run_artifact

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# The attention reshape and scale of a ViT with a dynamic batch, and an int32 bias as in INT8 files.
ATTENTION = """
<ir_version: 8, opset_import: ["" : 18]>
attention (float[N, 8] x) => (float[N, 2, 4] y)
<int64[2] heads = {2, 4}, int32[4] bias = {1, 2, 3, 4}, float scale = {0.5}>
{
    batch = Shape<end = 1>(x)
    shape = Concat<axis = 0>(batch, heads)
    count = Cast<to = 1>(batch)
    root = Sqrt(count)
    offsets = DequantizeLinear(bias, scale)
    split = Reshape(x, shape)
    scaled = Div(split, root)
    shifted = Add(scaled, offsets)
    y = Softmax(shifted)
}
"""


@pytest.fixture
def open_with_placement(monkeypatch):
    """Return a function that opens a model with the nodes that match `is_on_cpu` on the CPU."""

    def open_model(model, is_on_cpu):
        class RelabeledSession(onnxruntime.InferenceSession):
            def __init__(self, model, options, providers, **keywords):
                super().__init__(model, options, [CPU], **keywords)

            def get_providers(self):
                return [CUDA, CPU]

            def get_provider_graph_assignment_info(self):
                return [
                    SimpleNamespace(ep_name=CPU if is_on_cpu(node) else CUDA, get_nodes=[node].copy)
                    for partition in super().get_provider_graph_assignment_info()
                    for node in partition.get_nodes()
                ]

        with monkeypatch.context() as patch:
            patch.setattr(onnxruntime, "InferenceSession", RelabeledSession)
            patch.setattr(cuda_session, "_get_gpu_name", lambda: "Fake")
            return cuda_session.OrtCudaSession.load_model(model, SessionOptions(threads=1))

    return open_model


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="has CUDA")
@pytest.mark.parametrize("reports_placement", [True, False])
def test_session_rejects_missing_cuda_provider(plain_onnx, monkeypatch, reports_placement):
    if not reports_placement:
        monkeypatch.delattr(
            onnxruntime.InferenceSession.__base__, "get_provider_graph_assignment_info"
        )
    # For a missing provider, ONNX Runtime would only warn and fall back to the CPU.
    with pytest.raises(repmaf.RuntimeUnavailableError, match=f"{CUDA} failed to initialize"):
        cuda_session.OrtCudaSession.load_model(plain_onnx, SessionOptions(threads=1))


def test_session_accepts_shape_arithmetic_and_weight_dequantization_on_cpu(open_with_placement):
    model = onnx.parser.parse_model(ATTENTION).SerializeToString()
    on_cpu = "Shape", "Concat", "Cast", "Sqrt", "DequantizeLinear"
    session = open_with_placement(model, lambda node: node.op_type in on_cpu)
    assert session.run({"x": generate_noise(3, 8)})["y"].shape == (3, 2, 4)


@pytest.mark.parametrize("operator", ["Reshape", "Div", "Softmax"])
def test_session_rejects_activation_operator_on_cpu(open_with_placement, operator):
    model = onnx.parser.parse_model(ATTENTION).SerializeToString()
    with pytest.raises(repmaf.RuntimeUnavailableError, match=f"no kernel for {operator} in"):
        open_with_placement(model, lambda node: node.op_type == operator)


def test_session_rejects_loop_body_operator_on_cpu(open_with_placement, lowered_onnx):
    model = onnx.load(lowered_onnx)
    assert "Conv" not in {node.op_type for node in model.graph.node}
    assert count_operators(model)["Conv"] > 0
    with pytest.raises(repmaf.RuntimeUnavailableError, match="no kernel for Conv in"):
        open_with_placement(lowered_onnx, lambda node: node.op_type == "Conv")


def test_session_distinguishes_int8_biases_from_activations(open_with_placement, int8_onnx):
    model, batch = onnx.load(int8_onnx), generate_noise(2, 3, 24, 20)
    int32_names = {x.name for x in model.graph.initializer if x.data_type == x.INT32}
    biases = {
        f"DequantizeLinear#{index}"
        for index, node in enumerate(model.graph.node)
        if node.op_type == "DequantizeLinear" and node.input[0] in int32_names
    }
    assert biases
    session = open_with_placement(int8_onnx, lambda node: node.name in biases)
    np.testing.assert_array_equal(
        session.run({"input": batch})["logits"], run_artifact(int8_onnx, batch)
    )
    with pytest.raises(repmaf.RuntimeUnavailableError, match="no kernel for DequantizeLinear"):
        open_with_placement(int8_onnx, lambda node: node.op_type == "DequantizeLinear")
