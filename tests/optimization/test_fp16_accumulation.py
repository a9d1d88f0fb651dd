import numpy as np
import onnx_ir as ir
import pytest

from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.serialization import serialize_model
from repmaf.graph.validation import validate_graph
from repmaf.optimization.fp16_accumulation import add_accumulation_error
from support import generate_noise


def run_layer(op_type, batch, weight, bias, result_type, **attributes):
    """Run one layer, whose result is rounded to `result_type`, with the accumulation error."""
    tape = ir.tape.Tape()
    source = ir.val("input", ir.DataType.FLOAT, batch.shape)
    constants = tape.initializer(ir.tensor(weight), "w"), tape.initializer(ir.tensor(bias), "b")
    result = tape.op(op_type, [source, *constants], attributes)
    output = ir.val("output", ir.DataType.FLOAT, [None] * batch.ndim)
    rounded = tape.op("Cast", [result], {"to": result_type.value})
    tape.op("Cast", [rounded], {"to": ir.DataType.FLOAT.value}, output=output)
    contents = {"nodes": tape.nodes, "initializers": tape.initializers, "opset_imports": {"": 18}}
    graph = ir.Graph([source], [output], name="layer", **contents)
    model = add_accumulation_error(ir.Model(graph, ir_version=8))
    validate_graph(ir.to_proto(model), "The simulation")
    with OrtSession(serialize_model(model), 1) as session:
        return session.run({"input": batch})["output"].reshape(len(batch), -1)


@pytest.mark.parametrize("op_type", ["Conv", "Gemm"])
@pytest.mark.parametrize(("term_count", "bias_scale"), [(64, 0), (1024, 0), (256, 50)])
def test_modeled_error_matches_sequential_fp16_accumulation(op_type, term_count, bias_scale):
    batch = generate_noise(32, term_count)
    weight = generate_noise(16, term_count, seed=1)
    bias = (bias_scale * generate_noise(16, seed=2)).astype(np.float16)
    sequential = np.tile(bias, (len(batch), 1))
    for index in range(term_count):
        sequential = (sequential + np.outer(batch[:, index], weight[:, index])).astype(np.float16)
    exact = batch.astype(np.float64) @ weight.T + bias

    attributes = {"transB": 1} if op_type == "Gemm" else {}
    if op_type == "Conv":
        batch, weight = batch.reshape(32, -1, 2, 2), weight.reshape(16, -1, 2, 2)
    operands = batch, weight, bias.astype(np.float32)
    modeled = run_layer(op_type, *operands, ir.DataType.FLOAT16, **attributes)
    assert np.std(modeled - exact) == pytest.approx(np.std(sequential - exact), rel=0.25)
    fp32_output = run_layer(op_type, *operands, ir.DataType.FLOAT, **attributes)
    np.testing.assert_allclose(fp32_output, exact, atol=1e-3)
