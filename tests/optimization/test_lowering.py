"""Lowering of synthetic graphs, since the pass matches ONNX operators and no model structure."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import repmaf
from repmaf.backends.onnx.session import OrtSession
from repmaf.graph.protos import count_operators
from repmaf.graph.serialization import serialize_model
from repmaf.manifest.schema import Lowering
from repmaf.optimization.lowering import build_uniform_lowering, lower_model
from repmaf.optimization.stages import find_stages
from repmaf.optimization.winograd import LOWERINGS
from repmaf.utils.records import drop_none
from support import generate_noise

CONV = "Conv <pads = [1, 1, 1, 1]>"
POOL = "MaxPool <kernel_shape = [2, 2], strides = [2, 2], ceil_mode = {}>"
UPSAMPLE = 'Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">'
STEPS = {
    "conv": [f"OUT = {CONV} (IN, w, b)"],
    "conv without bias": [f"OUT = {CONV} (IN, w)"],
    "grouped": ["OUT = Conv <pads = [1, 1, 1, 1], group = 2> (IN, grouped, b)"],
    "dilated": ["OUT = Conv <pads = [2, 3, 2, 3], dilations = [2, 3]> (IN, w, b)"],
    "asymmetric pads": ["OUT = Conv <pads = [0, 3, 2, 1]> (IN, w, b)"],
    "strided": ["OUT = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (IN, w, b)"],
    "silu": ["OUT_s = Sigmoid(IN)", "OUT = Mul(IN, OUT_s)"],
    "relu6": ["OUT = Clip(IN, low, high)"],
    "leaky": ["OUT = LeakyRelu <alpha = 0.3> (IN)"],
    "relu": ["OUT = Relu(IN)"],
    "unmatched": ["OUT = Tanh(IN)"],
    "residual": [f"OUT_c = {CONV} (IN, w, b)", "OUT = Add(IN, OUT_c)"],
    "gate": ["OUT_m = GlobalAveragePool(IN)", "OUT_g = Sigmoid(OUT_m)", "OUT = Mul(OUT_g, IN)"],
    "pool": [f"OUT = {POOL.format(1)} (IN)"],
    "upsample": [f"OUT = {UPSAMPLE} (IN, , scales)"],
    "upsample, pool": [f"OUT_d = {UPSAMPLE} (IN, , scales)", f"OUT = {POOL.format(0)} (OUT_d)"],
    "crop": ["OUT = Slice(IN, zeros, fives, axes)"],
}


def parse_model(lines, height, width, rank=4):
    """Return the model of the ONNX text `lines`, from input x to output y of rank `rank`."""
    output = ", ".join(["N", *"CHW"[: rank - 1]])
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 18]>
        test (float[N, 4, {height}, {width}] x) => (float[{output}] y)
        <float[4] scales = {{1, 1, 2, 2}}, int64[2] zeros = {{0, 0}}, int64[2] fives = {{5, 5}},
         float low = {{0}}, float high = {{6}},
         int64[2] axes = {{2, 3}}, int64[2] size = {{{height}, {width}}}>
        {{ {" ".join(lines)} }}"""
    )
    weights = {
        "w": generate_noise(4, 4, 3, 3) / 6,
        "b": generate_noise(4),
        "grouped": generate_noise(4, 2, 3, 3) / 4,
    }
    weights["depthwise"] = generate_noise(4, 1, 3, 3)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return ir.from_proto(onnx.shape_inference.infer_shapes(model, strict_mode=True))


def check_lowering(model, lowering, batch_size):
    """Assert that `lowering` preserves the outputs of `model`, and return its operator counts."""
    lowered = lower_model(model, lowering)
    onnx.checker.check_model(serialize_model(lowered), full_check=True)
    inputs = {"x": generate_noise(batch_size, *model.graph.inputs[0].shape[1:])}
    actual, expected = (
        OrtSession(serialize_model(x), 1).run(inputs)["y"] for x in (lowered, model)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(), strict=True)
    return count_operators(ir.to_proto(lowered))


def build_maf_blocks(count, height, width):
    lines = []
    for index in range(count):
        source = f"v{index - 1}" if index else "x"
        block = [
            f"OUT_x = {CONV} (IN, w, b)",
            f"OUT_p = {POOL.format(1)} (IN)",
            f"OUT_y = {CONV} (OUT_p, w, b)",
            "OUT_m = ReduceMean(OUT_y, axes)",
            "OUT_g = Mul(OUT_x, OUT_m)",
            f"OUT_u = {UPSAMPLE} (OUT_y, , scales)",
            "OUT_c = Slice(OUT_u, zeros, size, axes)",
            "OUT_s = Add(OUT_g, OUT_c)",
            "OUT = Relu(OUT_s)",
        ]
        lines += [line.replace("OUT", f"v{index}").replace("IN", source) for line in block]
    return parse_model([*lines, f"y = Identity(v{count - 1})"], height, width)


SIZES = st.integers(1, 19)


@settings(max_examples=250)
@given(
    st.lists(st.sampled_from(list(STEPS)), max_size=5), SIZES, SIZES, st.integers(1, 3), st.data()
)
def test_lower_model_preserves_outputs_of_random_operator_sequences(
    steps, height, width, batch_size, data
):
    names = ["x", *(f"v{index}" for index in range(len(steps))), "y"]
    lines = [
        line.replace("OUT", names[index + 1]).replace("IN", names[index])
        for index, step in enumerate(["conv", *steps])
        for line in STEPS[step]
    ]
    model = parse_model(lines, height, width)
    variants = {x.key: data.draw(st.sampled_from(list(LOWERINGS))) for x in find_stages(model)}
    lowering = Lowering(convolutions=variants)
    check_lowering(model, lowering, batch_size)
    # The 1D variant adds its own convolutions, whose names start with "rows/".
    convolutions = [x for x in lower_model(model, lowering).graph if x.op_type == "Conv"]
    assert sum(not x.name.startswith("rows/") for x in convolutions) == steps.count("strided")


@settings(max_examples=80)
@given(SIZES, SIZES, st.data())
def test_lower_model_preserves_outputs_of_partly_lowered_maf_blocks(height, width, data):
    model = build_maf_blocks(3, height, width)
    variants = {x.key: data.draw(st.sampled_from([*LOWERINGS, None])) for x in find_stages(model)}
    check_lowering(model, Lowering(convolutions=drop_none(variants)), 2)


def test_1d_lowering_stays_pixel_major_and_reorders_only_coarse_maps():
    model = build_maf_blocks(4, 16, 16)
    counts = check_lowering(model, build_uniform_lowering(model, "winograd4-lines"), 2)
    assert (counts["Resize"], counts["MaxPool"], counts["Gather"] - 4 * counts["Max"]) == (0, 1, 5)


def test_2d_lowering_stays_pixel_major_and_reorders_only_coarse_maps():
    model = build_maf_blocks(4, 16, 16)
    counts = check_lowering(model, build_uniform_lowering(model, "winograd4"), 2)
    reorder_count = counts["Gather"] - 4 * counts["Max"]  # Each pool has four Gathers.
    # The first pool reads the graph's input, and the last Gather restores the output's order.
    assert (counts["Conv"], counts["Resize"], counts["MaxPool"], reorder_count) == (0, 0, 1, 5)


@pytest.mark.parametrize(
    "conv",
    [
        "Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)",
        "Conv <pads = [1, 1, 1, 1], group = 4> (x, depthwise)",
    ],
)
def test_find_stages_skips_strided_and_depthwise_convolutions(conv):
    assert find_stages(parse_model([f"y = {conv}"], 8, 8)) == []


@pytest.mark.parametrize(
    ("step", "expected"), [("conv", "4x8x6"), ("grouped", "4x8x6g2"), ("dilated", "4x8x6d3")]
)
def test_stage_key_has_stored_manifest_format(step, expected):
    model = parse_model([STEPS[step][0].replace("OUT", "y").replace("IN", "x")], 8, 6)
    assert [stage.key for stage in find_stages(model)] == [expected]


@pytest.mark.parametrize(
    "line",
    [
        "y = MaxPool <kernel_shape = [2, 2]> (c)",
        "y = MaxPool <kernel_shape = [2, 2], strides = [2, 2], pads = [1, 1, 0, 0]> (c)",
        'y = Resize <mode = "linear"> (c, , scales)',
        "y = Slice(c, axes, fives, axes)",
        "y = Slice(c, zeros, fives, axes, axes)",
        "m = GlobalAveragePool(c) y = Add(c, m)",
    ],
)
def test_lower_model_keeps_unsupported_operator_variants(line):
    model = parse_model([f"c = {CONV} (x, w, b)", line], 8, 8)
    assert (
        check_lowering(model, build_uniform_lowering(model, "winograd4"), 2)[
            model.graph[-1].op_type
        ]
        >= 1
    )


@pytest.mark.parametrize("batch_size", [1, 3, 4, 7, 9])
def test_micro_batch_loop_accepts_any_batch_size(batch_size):
    model = parse_model(
        [f"c = {CONV} (x, w, b)", "y = ReduceMean <keepdims = 0> (c, axes)"], 6, 6, 2
    )
    lowering = build_uniform_lowering(model, "winograd2", chunk=3)
    assert check_lowering(model, lowering, batch_size)["Loop"] == 1


def test_lower_model_does_not_modify_its_argument():
    model = build_maf_blocks(1, 8, 8)
    original = serialize_model(model)
    lower_model(model, build_uniform_lowering(model, "winograd4", chunk=2))
    assert serialize_model(model) == original


@pytest.mark.parametrize("name", ["repmss", "strided:repmaf-v2-qa"])
@pytest.mark.parametrize("lowering", ["winograd4", "winograd2-gather"])
def test_lowered_export_of_two_stream_and_strided_models_passes_parity(
    name, lowering, export_tiny_model, tmp_path
):
    report = repmaf.export(export_tiny_model(name)[1], tmp_path / "lowered.onnx", lowering=lowering)
    assert [node.op_type for node in onnx.load(report.path).graph.node].count("Conv") == 1
    assert report.parity.error < 1e-5
