import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import repmaf
from repmaf.checkpoints.format import Checkpoint
from repmaf.graph.protos import count_operators
from repmaf.verification.parity import compute_relative_error
from support import (
    LABELS,
    PREPROCESSING,
    build_tiny_network,
    compute_logits,
    generate_noise,
    require_format,
)

BATCH = generate_noise(2, 3, 24, 20)


def run_in_fp16_arithmetic(path):
    """Run `path` on ONNX's reference evaluator, since ONNX Runtime's CPU kernels use FP32."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(str(path)).run(None, {"input": BATCH})[0]


@pytest.fixture(scope="module", params=[1e6, 1e-7])
def out_of_range_export(request, tmp_path_factory):
    """The export and logits of a network whose middle block's output is out of FP16's range."""
    model = build_tiny_network("vgg")
    for values in model.stage2[0].unit.bn.parameters():
        values.data *= request.param
    model.stage2[1].unit.conv.weight.data /= request.param
    path = tmp_path_factory.mktemp("out_of_range") / "model.onnx"
    repmaf.export(Checkpoint(model, PREPROCESSING, LABELS), path)
    return path, compute_logits(model, BATCH)


def test_fp16_export_casts_only_input_and_output(plain_onnx, tmp_path):
    report = repmaf.export(plain_onnx, tmp_path / "fp16.onnx", precision="fp16")
    model = onnx.load(report.path)
    onnx.checker.check_model(model, full_check=True)
    assert report.kept_fp32 == ()
    assert count_operators(model)["Cast"] == 2
    kernels = [weight for weight in model.graph.initializer if len(weight.dims) > 1]
    assert {weight.data_type for weight in kernels} == {onnx.TensorProto.FLOAT16}
    expected = compute_logits(build_tiny_network(), BATCH)
    assert 1e-5 < compute_relative_error(run_in_fp16_arithmetic(report.path), expected) < 5e-3


def test_fp16_export_keeps_only_out_of_range_layers_in_fp32(out_of_range_export, tmp_path):
    plain, expected = out_of_range_export
    report = repmaf.export(plain, tmp_path / "fp16.onnx", precision="fp16")
    assert "stage2.0" in report.kept_fp32
    assert len(report.kept_fp32) == 3  # Its convolution and ReLU, and the next convolution.
    assert compute_relative_error(run_in_fp16_arithmetic(report.path), expected) < 5e-3
    require_format("coreml")
    assert repmaf.export(plain, tmp_path / "fp16.mlpackage", format="coreml").parity.error < 5e-3


def test_fp16_export_fails_parity_without_fp32_fallback(out_of_range_export, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "repmaf.optimization.fp16._find_out_of_range_values", lambda *arguments: set()
    )
    with np.errstate(all="ignore"), pytest.raises(repmaf.ParityError, match=r"stage2\.0"):
        repmaf.export(out_of_range_export[0], tmp_path / "fp16.onnx", precision="fp16")


@pytest.mark.parametrize("options", [{"tune": True}, {"lowering": "winograd2"}])
def test_fp16_export_rejects_lowering_options(plain_onnx, tmp_path, options):
    with pytest.raises(repmaf.InputError, match="ONNX in FP32"):
        repmaf.export(plain_onnx, tmp_path / "fp16.onnx", precision="fp16", **options)
