"""Block reconstruction, distillation, and resuming them."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from quantization.mobile_network import find_weight_pair_sum

import repmaf
from repmaf.backends.onnx.artifact import read_onnx
from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.serialization import serialize_model
from repmaf.quantization import calibration
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.learning import trainer
from repmaf.quantization.learning.fake_quantization import fake_quantize
from repmaf.quantization.learning.simulator import QuantizationSimulator
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.verification.parity import compute_relative_error
from support import generate_noise


@given(st.floats(-3, -0.1), st.floats(0.1, 3), st.integers(0, 999))
def test_fake_quantize_has_straight_through_gradients(low, high, seed):
    x, weights = torch.from_numpy(generate_noise(2, 50, seed=seed)).double()

    def quantize_with_autograd(x, low, high, step_count):
        scale = (high - low) / step_count
        first = low / scale + ((low / scale).round() - low / scale).detach()
        rounded = x / scale + ((x / scale).round() - x / scale).detach()
        is_below, is_above = rounded < first - 0.5, rounded > first + step_count + 0.5
        return scale * torch.where(
            is_below, first, torch.where(is_above, first + step_count, rounded)
        )

    results = []
    for function in (fake_quantize, quantize_with_autograd):
        inputs = [
            y.requires_grad_()
            for y in (x.clone(), *torch.tensor([low, high]).double().clone().split(1))
        ]
        output = function(inputs[0], inputs[1][0], inputs[2][0], 255)
        results.append([output, *torch.autograd.grad(output @ weights, inputs)])
    torch.testing.assert_close(*results, atol=0.1, rtol=0.01)


def test_simulator_matches_float_and_int8_graphs(mobile_onnx):
    proto, manifest = read_onnx(mobile_onnx)
    inputs, plan = manifest.input.generate_probes(), QuantizationPlan("plain", "percentile")
    quantizer = Quantizer(ir.from_proto(proto), [inputs], QuantizationConfig(full_integer=True), 1)
    simulator = QuantizationSimulator(quantizer, plan, manifest.input, ["logits"])
    batch = {simulator.input: torch.from_numpy(inputs["input"].astype(np.float32))[:, None]}
    for is_quantized, model in ((False, quantizer.model), (True, quantizer.build_model(plan))):
        (actual,) = simulator.run_nodes(
            simulator.nodes, batch, simulator.outputs, is_quantized
        ).values()
        expected = OrtSession(serialize_model(model), 1).run(inputs)["logits"]
        assert compute_relative_error(actual[:, 0].detach().numpy(), expected) < 0.03
    exported, initial = simulator.export_parameters(), quantizer.get_parameters(plan)
    assert all(
        (x.weight == initial.layers[name].weight).all() for name, x in exported.layers.items()
    )


@pytest.fixture
def options(split_dataset, monkeypatch):
    """The options of an export whose calibrated ranges are far too wide."""
    for name, function in list(calibration.CALIBRATORS.items()):
        monkeypatch.setitem(
            calibration.CALIBRATORS, name, lambda x, f=function: tuple(60 * y for y in f(x))
        )
    monkeypatch.setattr(trainer, "_MAX_BATCH_SIZE", 8)
    monkeypatch.setattr(trainer, "_LEARNING_RATE", 0.1)
    monkeypatch.setattr(trainer, "_FIRST_ROUND_STEPS", 64)
    return {"full_integer": True, "data": split_dataset, "threads": 1}


def test_failed_export_keeps_work_for_longer_run(mobile_onnx, options, tmp_path):
    path = tmp_path / "a.onnx"
    with pytest.raises(repmaf.ParityError, match=r"loses \d+.*sensitive layers.*more --minutes"):
        repmaf.export(mobile_onnx, path, minutes=1e-4, **options)
    assert [x.name for x in tmp_path.iterdir()] == ["a.onnx.resume"]
    with pytest.raises(repmaf.InputError, match="another model, data or options"):
        repmaf.export(mobile_onnx, path, minutes=2, target="arm64", **options)

    report = repmaf.export(mobile_onnx, path, minutes=2, **options).int8
    assert (report.passed, report.calibrators) == (True, {})
    assert report.learning.blocks > 1
    assert find_weight_pair_sum(path) <= 128
    assert list(tmp_path.iterdir()) == [path]


def test_interrupted_distillation_resumes_at_its_step(mobile_onnx, options, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "reconstruct_blocks", lambda *arguments: ())
    steps, sample_images = [], trainer.QuantizationTrainer._sample_images

    def interrupt_once(self):
        steps.append(self._state.position.steps)
        if len(steps) == 20:
            raise KeyboardInterrupt
        return sample_images(self)

    monkeypatch.setattr(trainer.QuantizationTrainer, "_sample_images", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        repmaf.export(mobile_onnx, tmp_path / "a.onnx", **options)
    report = repmaf.export(mobile_onnx, tmp_path / "a.onnx", **options).int8
    assert steps[18:22] == [18, 19, 19, 20]
    assert report.learning.distillation_steps == len(steps) - 1


def test_export_rejects_foreign_resume_file(mobile_onnx, options, tmp_path):
    (tmp_path / "a.onnx.resume").write_text("notes")
    with pytest.raises(repmaf.InputError, match="not an INT8 resume file"):
        repmaf.export(mobile_onnx, tmp_path / "a.onnx", **options)
    assert (tmp_path / "a.onnx.resume").read_text() == "notes"
