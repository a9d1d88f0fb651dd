"""ONNX forms that PyTorch doesn't write, and enumerated sizes, compared with ONNX Runtime."""

import json
import re
from itertools import product

import numpy as np
import onnx
import pytest

from repmaf.backends.artifacts import read_manifest
from repmaf.backends.coreml import exporter
from repmaf.backends.coreml.interpreter import Interpreter, InterpreterSession
from repmaf.backends.onnx.session import OrtSession
from repmaf.errors import InputError, UnsupportedOperatorError
from repmaf.manifest.inputs import DynamicSize
from repmaf.manifest.schema import BatchSizeSpec
from support import generate_noise, mark_slow_cases, require_format

SIZES = (8, 12), (14, 10), (10, 10)
# Each graph computes y from x, which is [batch, 3, height, width]. w is a [3, 3, 3, 3] weight.
ANY_SIZE_GRAPHS = {
    "auto_pad": 'y = Conv<auto_pad="SAME_LOWER">(x, w)',
    "computed_bias": """b = ReduceMean<keepdims=0>(x, [0, 2, 3])
        y = ConvTranspose<strides=[2, 3], output_padding=[1, 2]>(x, w, b)""",
    "block_shuffles": """a = SpaceToDepth<blocksize=2>(x)
        b = DepthToSpace<blocksize=2, mode="CRD">(a)
        c = DepthToSpace<blocksize=2>(a)
        y = Concat<axis=1>(b, c)""",
    "ceil_mode": "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
    "computed_reshape": """s = Shape(x)
        a = Reshape(x, [0, 3, -1])
        b = Softmax(a)
        c = Reshape(b, s)
        y = Flatten<axis=2>(c)""",
    "computed_slice": """s = Shape<start=2>(x)
        e = Div(s, [2])
        a = Slice(x, [1, -9], e, [2, 3])
        y = Slice(a, [-1, 3], [-9999999999, 0], [2, -1], [-1, -2])""",
    "computed_expand": """s = Shape(x)
        a = GlobalMaxPool(x)
        b = Expand(a, s)
        c = ConstantOfShape<value=float[1] {2}>(s)
        y = Mean(x, b, c)""",
    "computed_split": "a, b = Split<axis=3, num_outputs=2>(x) y = Sub(a, b)",
    "coordinates": """s = Shape(x)
        n = Gather(s, 3)
        r = Range(0, n, 1)
        f = Cast<to=1>(r)
        y = Add(x, f)""",
    "nearest_2x": "y = Resize(x, , [1.0, 1.0, 2.0, 3.0])",
    "linear_2x": 'y = Resize<mode="linear">(x, , [1.0, 1.0, 2.0, 2.0])',
    "cubic_fraction": 'y = Resize<mode="cubic">(x, , [1.0, 1.0, 1.5, 0.7])',
    "resize_to_input": """a = AveragePool<kernel_shape=[3, 3], strides=[3, 3]>(x)
        s = Shape(x)
        b = Resize<mode="linear">(a, , , s)
        y = Conv(b, w)""",
    "integer_arithmetic": """a = Mul(x, 9.0)
        i = Cast<to=7>(a)
        q = Div(i, -4)
        r = Mod(i, 4)
        t = Mod<fmod=1>(i, 3)
        u = Mul(q, r)
        v = Add(u, t)
        p = Pad(v, [0, 0, 1, 0, 0, 0, 0, -1])
        y = Clip(p, -3, 3)""",
    "booleans": """a = Greater(x, 0.0)
        l = Log(x)
        b = IsNaN(l)
        c = Equal(a, b)
        d = Div(x, 0.0)
        e = IsInf<detect_negative=0>(d)
        f = Xor(c, e)
        y = Gather<axis=1>(f, [2, 0, 2])""",
}
FIXED_SIZE_GRAPHS = {
    "gemm": """a = Reshape(x, [-1, 9])
        k = Reshape(w, [9, 9])
        b = Gemm<alpha=0.5, beta=2.0>(a, k, [1.0])
        y = Gemm<transA=1>(b, a)""",
    "prelu_along_width": "a = Slice(x, [0], [3], [3]) y = PRelu(a, [0.1, 0.2, 0.3])",
    "normalizations": "a = LRN<size=3, alpha=1.0>(x) y = LpNormalization<axis=1>(a)",
    "padding": """a = Pad<mode="edge">(x, [1, 2], , [1])
        y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], pads=[1, 0, 0, 0], ceil_mode=1>(a)""",
    "scatter": """i = ArgMax<axis=1>(x)
        u = ReduceMin(x, [1])
        y = ScatterElements<axis=1, reduction="add">(x, i, u)""",
    "scatter_into_corner": """u = Slice(x, [0, 0], [1, 2], [1, 3])
        i = ArgMax<axis=1>(u)
        y = ScatterElements<axis=1>(x, i, u)""",
    "rank_6": """a = Reshape(x, [-1, 3, 2, 4, 3, 4])
        b = Softmax<axis=3>(a)
        c = Transpose<perm=[0, 5, 4, 3, 2, 1]>(b)
        y = Flatten(c)""",
}


@pytest.fixture(scope="module")
def build_manifest(plain_onnx):
    require_format("coreml")
    manifest = read_manifest(plain_onnx).copy_with(task="generic")

    def replace_shapes(sizes, batch_sizes):
        dynamic_size = DynamicSize(sizes=sizes[1:]) if sizes[1:] else None
        spec = manifest.input.replace_size(sizes[0]).copy_with(dynamic_size=dynamic_size)
        reference = manifest.reference.copy_with(other_sizes=[manifest.reference] * len(sizes[1:]))
        batches = BatchSizeSpec(listed=batch_sizes)
        return manifest.copy_with(input=spec, reference=reference, batches=batches)

    return replace_shapes


def parse_graph(body):
    """Parse `body` in ONNX's text syntax, in which an operand may also be a literal."""
    constants = {"w": generate_noise(3, 3, 3, 3, seed=1)}

    def replace_literal(match):
        array = np.array(json.loads(match[0]))
        name = f"constant{len(constants)}"
        constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    literal = r"\[.*?\]|(?<!\w)-?[\d.]+"
    body = re.sub(r"\(.*?\)", lambda x: re.sub(literal, replace_literal, x[0]), body)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> test (float[N, 3, H, W] x) => (y) {{ {body} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in constants.items())
    return model


def assert_matches_onnx_runtime(body, manifest, path):
    model = parse_graph(body)
    exporter.export_graph(model, manifest, path, path)
    package = InterpreterSession(path)
    with OrtSession(model.SerializeToString(), 1) as session:
        for size, batch_size in product(manifest.input.sizes, manifest.batches.listed):
            x = generate_noise(batch_size, 3, *size)
            actual, expected = (
                package.predict_outputs({"input": x})["y"],
                session.run({"x": x})["y"],
            )
            assert actual.shape == expected.shape
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("name", ANY_SIZE_GRAPHS)
def test_graph_matches_onnx_runtime_at_each_size(build_manifest, tmp_path, name):
    manifest = build_manifest(SIZES, (1, 3))
    assert_matches_onnx_runtime(ANY_SIZE_GRAPHS[name], manifest, tmp_path / "a.mlpackage")


@pytest.mark.parametrize("batch_sizes", mark_slow_cases([(1,), (1, 3)], (1, 3)), ids=str)
@pytest.mark.parametrize("name", FIXED_SIZE_GRAPHS)
def test_graph_matches_onnx_runtime_at_one_size(build_manifest, tmp_path, name, batch_sizes):
    manifest = build_manifest([(8, 12)], batch_sizes)
    assert_matches_onnx_runtime(FIXED_SIZE_GRAPHS[name], manifest, tmp_path / "a.mlpackage")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = NonZero(x) y = Cast<to=1>(a)", "NonZero .* no Core ML form"),
        ("a, i = MaxPool<kernel_shape=[2, 2]>(x) y = Neg(i)", "doesn't compute its output 2"),
        ("a = ArgMax<select_last_index=1>(x) y = Neg(a)", "selects the last index"),
        (
            """r = Reshape(x, [1, 3, 2, 4, 3, 4])
            i = Cast<to=7>(r)
            a = ScatterElements(r, i, r)
            y = Flatten(a)""",
            "ScatterElements .* rank 6",
        ),
    ],
)
def test_unsupported_node_raises_error_with_cause_and_value(build_manifest, tmp_path, body, cause):
    path = tmp_path / "a.mlpackage"
    with pytest.raises(UnsupportedOperatorError, match=cause) as error:
        exporter.export_graph(parse_graph(body), build_manifest([(8, 12)], (1,)), path, path)
    assert error.value.value_name == "a"


@pytest.mark.parametrize("node", ["Relu(a)", "Transpose<perm=[0, 5, 4, 3, 2, 1]>(a)"])
def test_rank_6_output_raises_input_error(build_manifest, tmp_path, node):
    model, path = parse_graph(f"a = Reshape(x, [1, 3, 2, 4, 3, 4]) y = {node}"), tmp_path / "a"
    with pytest.raises(InputError, match="rank 6"):
        exporter.export_graph(model, build_manifest([(8, 12)], (1,)), path, path)


def test_fp16_softplus_input_is_below_exp_overflow(build_manifest):
    from repmaf.backends.coreml.program import build_program

    body = "a = Cast<to=10>(x) b = Softplus(a) y = Cast<to=1>(b)"
    main = build_program(parse_graph(body), build_manifest([(8, 12)], (1,))).functions["main"]
    name = main.find_ops(op_type="softplus")[0].x.name
    x = 20 * generate_noise(1, 3, 8, 12)
    values = Interpreter(main).evaluate_program({"input": x}, [name, "y"])
    assert np.exp(values[name].max()) < np.finfo(np.float16).max / 2
    np.testing.assert_allclose(values["y"], np.logaddexp(0, x), 1e-2, 1e-6)


def test_session_rejects_unlisted_size(build_manifest, tmp_path):
    path = tmp_path / "a.mlpackage"
    exporter.export_graph(parse_graph("y = Relu(x)"), build_manifest(SIZES, (1,)), path, path)
    with pytest.raises(InputError, match=r"only \(3, 8, 12\), \(3, 14, 10\), \(3, 10, 10\)"):
        InterpreterSession(path).run({"input": generate_noise(1, 3, 12, 8)})


def test_export_rejects_over_128_shapes(build_manifest, tmp_path):
    path, manifest = tmp_path / "a.mlpackage", build_manifest(SIZES, tuple(range(1, 44)))
    with pytest.raises(InputError, match="--batch and --sizes have 129 combinations"):
        exporter.export_graph(parse_graph("y = Relu(x)"), manifest, path, path)
