"""Fusion of the parallel branches of an ONNX graph."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_sources import build_model, run_model
from repmaf.fusion.onnx_candidates import has_fusion_candidates
from repmaf.fusion.onnx_pass import fuse_onnx_graph
from repmaf.graph.protos import count_operators
from repmaf.optimization.simplification import GraphSimplifier
from support import generate_noise

INPUT = generate_noise(2, 4, 9, 8)
NORMALIZATION = "gamma, b, mean, var"


def build_annotated_model(body, outputs="float[N,C,H,W] y", **constants):
    source = build_model(body, "float[N,4,9,8] x", outputs, opset=18, **constants)
    model = ir.from_proto(source.__deepcopy__())
    for node in model.graph:
        node.name = node.outputs[0].name
    shapes = GraphSimplifier([{"x": INPUT[:1]}, {"x": INPUT}], 1).annotate_shapes(model)
    return source, model, shapes


def fuse_and_compare_outputs(body, **options):
    """Return the operator counts of the fused graph, and the log."""
    source, model, shapes = build_annotated_model(body, **options)
    is_candidate = has_fusion_candidates(model.graph)
    log = fuse_onnx_graph(model, shapes)
    assert is_candidate or not log.fused
    fused = ir.to_proto(model)
    for actual, expected in zip(run_model(fused, INPUT), run_model(source, INPUT), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return count_operators(fused), log


@settings(max_examples=60)
@given(
    sizes=st.lists(st.tuples(*[st.sampled_from([1, 3])] * 2), min_size=1, max_size=3),
    extras=st.sets(st.sampled_from(["identity", "normalization", "pool", "chain", "scaled"])),
    stride=st.integers(1, 2),
    groups=st.sampled_from([1, 2, 4]),
    operator=st.sampled_from(["Add", "Sub"]),
    epsilon=st.sampled_from([1e-5, 0.1]),
)
def test_fusion_merges_branches_into_one_convolution(
    sizes, extras, stride, groups, operator, epsilon
):
    grouping = f"group={groups}"
    geometry = f"strides=[{stride},{stride}], {grouping}"
    width = 4 // groups
    constants = {"scale": (4, 1, 1), "inner": (4, width, 1, 1), "outer": (4, width, 3, 3)}
    branches = []
    for index, (height, length) in enumerate([(3, 3), *sizes]):
        constants[f"w{index}"] = (4, width, height, length)
        pads = [height // 2, length // 2] * 2
        branches.append(
            f"c{index} = Conv<{geometry}, pads={pads}>(x, w{index})\n"
            f"@ = BatchNormalization<epsilon={epsilon:f}>(c{index}, {NORMALIZATION})"
        )
    window = f"kernel_shape=[3,3], pads=[1,1,1,1], strides=[{stride},{stride}]"
    optional_branches = {
        "pool": f"@ = AveragePool<{window}, count_include_pad=1>(x)",
        "chain": f"i = Conv<{grouping}>(x, inner)\n @ = Conv<{window}, {grouping}>(i, outer)",
    }
    if stride == 1:
        optional_branches |= {
            "normalization": f"@ = BatchNormalization(x, {NORMALIZATION})",
            "scaled": "m = Mul(scale, x)\n @ = Add(m, scale)",
        }
    branches += [text for name, text in optional_branches.items() if name in extras]
    lines = [text.replace("@", f"t{index}") for index, text in enumerate(branches)]
    total = "t0"
    terms = [f"t{index}" for index in range(1, len(branches))]
    for term in terms + ["x"] * ("identity" in extras and stride == 1):
        lines.append(f"sum_{term} = {operator}({total}, {term})")
        total = f"sum_{term}"
    counts, log = fuse_and_compare_outputs("\n".join([*lines, f"y = Relu({total})"]), **constants)
    assert counts == {"Conv": 1, "Relu": 1}
    assert log.unfused == {}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "a = Conv<pads=[0,0,2,2]>(x, k3)\n c = Conv(x, k1)\n y = Add(a, c)",
            {"Conv": 1},
        ),
        (
            'p = Pad<mode="reflect">(x, pads)\n a = Conv(p, k3)\n c = Conv(x, k1)\n y = Add(a, c)',
            {"Pad": 1, "Conv": 1},
        ),
        (
            "a = Conv<pads=[1,1,1,1]>(x, k3)\n c = Conv(x, k1)\n m = Concat<axis=1>(a, c)\n"
            "y = Conv(m, merge)",
            {"Conv": 1},
        ),
        (
            "a = Conv<pads=[1,1,1,1]>(x, k3)\n n = Relu(x)\n c = Conv(x, k1)\n s = Sub(a, n)\n"
            "y = Add(s, c)",
            {"Conv": 1, "Relu": 1, "Mul": 1, "Add": 1},
        ),
    ],
    ids=["asymmetric padding", "reflection", "concatenation", "partial sum"],
)
def test_fusion_writes_expected_operators(body, expected):
    pads = np.array([0, 0, 1, 1, 0, 0, 1, 1])
    assert fuse_and_compare_outputs(body, pads=pads, merge=(4, 8, 1, 1))[0] == expected


def test_fusion_folds_normalization_into_following_gemm():
    body = f"p = GlobalMaxPool(x)\n f = Flatten(p)\n n = BatchNormalization(f, {NORMALIZATION})\n"
    counts, log = fuse_and_compare_outputs(
        f"{body} y = Gemm(n, matrix)", outputs="float[N,6] y", matrix=(4, 6)
    )
    assert counts == {"GlobalMaxPool": 1, "Flatten": 1, "Gemm": 1}
    assert log.fused == {"y.fused": ("y", "n")}


@pytest.mark.parametrize(
    ("branch", "reason"),
    [
        ("c = Conv(x, k1)\n t = Relu(c)", "Relu in t is a non-linearity"),
        ("c = Conv(x, k1, b)\n t = Conv<pads=[1,1,1,1]>(c, k3)", "the border would differ"),
        ("t = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "different divisor"),
        ("t = Conv(x, k1)\n z = Relu(t)", "the result of t is used elsewhere"),
    ],
)
def test_fusion_reports_reason_for_unfusable_branch(branch, reason):
    outputs = "float[N,4,9,8] y" + (", float[N,4,9,8] z" if "z =" in branch else "")
    body = f"a = Conv<pads=[1,1,1,1]>(x, k3)\n {branch}\n y = Add(a, t)"
    assert has_fusion_candidates(build_annotated_model(body, outputs)[1].graph)
    counts, log = fuse_and_compare_outputs(body, outputs=outputs)
    assert counts["Add"] == 1
    assert reason in "; ".join(log.unfused.values())


def test_fusion_keeps_branch_that_subgraph_reads():
    body = """
        a = Conv<pads=[1,1,1,1]>(x, k3)
        c = Conv(x, k1)
        s = Add(a, c)
        peak = ReduceMax<keepdims=0>(x)
        condition = Greater(peak, zero)
        y = If(condition) <
            then_branch = first() => (float[N,4,9,8] u) {u = Mul(s, c)},
            else_branch = second() => (float[N,4,9,8] v) {v = Neg(s)}
        >
    """
    assert fuse_and_compare_outputs(body, zero=np.float32(0))[0]["Conv"] == 2


def test_residual_block_is_not_a_fusion_candidate():
    body = "a = Conv<pads=[1,1,1,1]>(x, k3)\n r = Relu(a)\n c = Conv<pads=[1,1,1,1]>(r, k3)\n"
    _, model, _ = build_annotated_model(f"{body} p = Conv(x, k1)\n y = Add(c, p)")
    assert not has_fusion_candidates(model.graph)
