"""Exactness of the float rewrites, and the Q/DQ models that `Quantizer` builds."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.backends.spec import Int8Scheme
from repmaf.exporting.tracing import trace_to_onnx
from repmaf.graph.builder import run_cleanup_passes
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.inputs import InputSpec
from repmaf.quantization import center_splitting, equalization, forms
from repmaf.quantization.calibration import collect_statistics
from repmaf.quantization.canonicalization import canonicalize_model
from repmaf.quantization.config import QuantizationConfig
from repmaf.quantization.layers import find_convolutions, get_layer_name
from repmaf.quantization.plan import QuantizationPlan, Quantizer
from repmaf.verification.parity import compute_relative_error
from support import PREPROCESSING, build_tiny_network, generate_noise, randomize_batch_norms

DEFAULT, SYMMETRIC = QuantizationConfig(), QuantizationConfig(Int8Scheme(symmetric=True))


def trace_network(network, size):
    """Return the fused ONNX model of `network`, and a batch of inputs."""
    spec = InputSpec(kind="tensor", preprocessing=PREPROCESSING.copy_with(size=size))
    model = ir.from_proto(trace_to_onnx(repmaf.fuse(network)[0], spec))
    return model, {"input": generate_noise(6, 3, *size)}


def measure_error(model, reference, inputs):
    actual, expected = (
        OrtSession(serialize_model(x), 1).run(inputs)["logits"] for x in (model, reference)
    )
    return compute_relative_error(actual, expected)


def apply_rewrites(model, *rewrites):
    rewritten = canonicalize_model(model.clone(), DEFAULT)
    for rewrite in rewrites:
        rewrite(rewritten.graph)
    return run_cleanup_passes(rewritten)


@pytest.fixture(
    scope="module",
    params=[
        ("repmaf-v2", (24, 20)),
        ("repmaf-v1", (22, 18)),
        ("birepvgg-se-16-8", (16, 12)),
        ("repvgg", (8, 12)),
    ],
    ids=str,
)
def tiny_model_and_inputs(request):
    name, size = request.param
    return trace_network(build_tiny_network(name), size)


@pytest.fixture(scope="module")
def wide_model_and_inputs():
    """A model with enough channels for row pairing, and its inputs."""
    network = repmaf.build_model("repmaf-v2", classes=3, widths=(160,), depths=(2,))
    return trace_network(randomize_batch_norms(network), (8, 8))


def test_float_rewrites_preserve_outputs(tiny_model_and_inputs, monkeypatch):
    model, inputs = tiny_model_and_inputs
    monkeypatch.setattr(forms, "_MIN_PAIRING_SAVING", 0)
    baseline = apply_rewrites(model)
    convolutions = find_convolutions(baseline.graph)
    layers = set(map(get_layer_name, convolutions))
    names = sorted({node.inputs[0].name for node in convolutions})
    statistics = collect_statistics(baseline, names, [inputs], 1)
    rewrites = {
        "equalization": lambda graph: equalization.equalize_layers(graph, statistics),
        "center splitting": lambda graph: center_splitting.split_center_taps(graph, layers),
        "row pairing": lambda graph: forms.pair_rows(graph, forms.find_pairable_layers(graph)),
    }
    for name, rewrite in rewrites.items():
        rewritten = apply_rewrites(model, rewrite, forms.replace_upsampling_with_broadcast)
        assert serialize_model(rewritten) != serialize_model(baseline), name
        assert measure_error(rewritten, model, inputs) < 1e-5, name


@pytest.mark.parametrize("symmetric", [False, True])
def test_build_model_is_valid_and_close_to_float_model(tiny_model_and_inputs, symmetric):
    model, inputs = tiny_model_and_inputs
    original = serialize_model(model)
    quantizer = Quantizer(model, [inputs], SYMMETRIC if symmetric else DEFAULT, 1)
    _, second, *_, last = quantizer.layers
    form = "plain" if symmetric else "paired"
    for plan in (
        QuantizationPlan(form, "minmax"),
        QuantizationPlan(form, "minmax", equalized=True, split_layers=frozenset([last])),
        QuantizationPlan(form, "minmax", fallback_layers=frozenset([second])),
    ):
        quantized = quantizer.build_model(plan)
        onnx.checker.check_model(serialize_model(quantized), full_check=True)
        assert 0 < measure_error(quantized, model, inputs) < 0.05
    assert serialize_model(model) == original


def test_paired_form_keeps_feature_maps_in_int8_on_onnx_runtime(wide_model_and_inputs, tmp_path):
    model, inputs = wide_model_and_inputs
    quantizer = Quantizer(model, [inputs], DEFAULT, 1)
    plan = QuantizationPlan("paired")
    quantized = quantizer.build_model(plan)
    assert measure_error(quantized, model, inputs) < 0.05
    assert quantizer.list_layer_transformations(plan)["stage1.1.first"] == (
        "rows paired",
        "bias corrected",
    )
    assert {node.domain for node in quantized.graph} == {""}
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(serialize_model(quantized), options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    float_operators = {"Resize", "Conv", "FusedConv", "Mul", "Add", "MaxPool", "ReduceMean"}
    assert not counts.keys() & float_operators
    # Only pooled vectors are dequantized: two for each block's gates, and one for the head.
    assert counts["DequantizeLinear"] == counts["QLinearGlobalAveragePool"] == 5


def test_symmetric_scheme_has_int8_zero_points_of_zero_and_float_biases(wide_model_and_inputs):
    model, inputs = wide_model_and_inputs
    quantized = Quantizer(model, [inputs], SYMMETRIC, 1).build_model(QuantizationPlan("plain"))
    for node in quantized.graph:
        if node.op_type.endswith("Linear"):
            zero_points = node.inputs[2].const_value.numpy()
            assert zero_points.dtype == np.int8
            assert not zero_points.any()
        if node.op_type == "Conv":
            assert node.inputs[2].const_value.dtype == ir.DataType.FLOAT


def test_bias_correction_preserves_channel_means():
    network = build_tiny_network("vgg")
    with torch.no_grad():
        # This outlier leaves few quantization levels for the other taps.
        network.stem.unit.conv.weight[:, 0, 2, 2] = 30
    model, inputs = trace_network(network, (64, 64))
    channel_means = np.array([0, 2, 2])[:, None, None]
    calibration_set = [{"input": (0.01 * inputs["input"] + channel_means).astype(np.float32)}]
    quantizer = Quantizer(model, calibration_set, DEFAULT, 1)
    quantized = quantizer.build_model(QuantizationPlan("plain", "minmax"))
    expected, actual = (
        collect_statistics(x, ["stem"], calibration_set, 1)["stem"].mean for x in (model, quantized)
    )
    assert np.abs(actual - expected).max() < 0.05 * expected.max()
