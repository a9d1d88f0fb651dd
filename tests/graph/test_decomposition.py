"""Each decomposition rule computes what ONNX Runtime computes for the original node."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from repmaf.errors import UnsupportedOperatorError
from repmaf.graph.decomposition import (
    convolution,
    elementwise,
    float_only,
    functions,
    fusion,
    grid_sample,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    resize,
    windows,
)
from repmaf.graph.decomposition.builder import get_original_name
from repmaf.graph.decomposition.inference import infer_outputs, set_input_shapes
from repmaf.graph.decomposition.operands import get_sizes, is_constant
from repmaf.graph.decomposition.ranks import limit_rank
from repmaf.graph.decomposition.rewriting import decompose_model, define_rule

seeded = settings(max_examples=20, derandomize=True, deadline=None, database=None)
FLOAT_RULES = [
    float_only.replace_cast,
    float_only.replace_integer_operator,
    float_only.replace_division,
    float_only.replace_comparison,
    float_only.replace_where,
    float_only.replace_argmax,
    float_only.replace_top_k,
]


def generate_values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 2, shape).astype(np.float32)


def generate_integers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape)


class Case:
    """A graph under construction, with an array for each input."""

    def __init__(self, opset=18):
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="case")
        self.model = ir.Model(self.graph, ir_version=9)
        self.inputs = {}

    def add_input(self, array, dynamic_batch=False):
        name = f"input{len(self.inputs)}"
        shape = ("batch", *array.shape[1:]) if dynamic_batch else array.shape
        self.inputs[name] = array
        self.graph.inputs.append(ir.val(name, ir.tensor(array).dtype, shape))
        return self.graph.inputs[-1]

    def add_op(self, op_type, *operands, output_count=1, **attributes):
        inputs = [x if x is None or isinstance(x, ir.Value) else self._add(x) for x in operands]
        outputs = [ir.Value(name=f"value{len(self.graph)}_{i}") for i in range(output_count)]
        self.graph.append(node := ir.node(op_type, inputs, attributes, outputs=outputs))
        infer_outputs(node, self.graph.opset_imports[""])
        return outputs[0] if output_count == 1 else outputs

    def _add(self, values):
        array = np.asarray(values)
        tensor = ir.tensor(array.astype(np.float32) if array.dtype == float else array)
        name = f"constant{len(self.graph.initializers)}"
        self.graph.register_initializer(
            value := ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        )
        return value

    def run_graph(self):
        proto = ir.to_proto(self.model)
        onnx.checker.check_model(proto, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return session.run(None, self.inputs)

    def check_rules(self, rules, tolerance=1e-5):
        """Decompose the graph, compare its last node's outputs, and return its operator types."""
        self.graph.outputs.extend(self.graph[-1].outputs)
        names, expected = [value.name for value in self.graph.outputs], self.run_graph()
        decompose_model(self.model, rules)
        assert [value.name for value in self.graph.outputs] == names
        for actual, reference in zip(self.run_graph(), expected, strict=True):
            atol = tolerance * max(np.abs(reference.astype(float)).max(), 1)
            np.testing.assert_allclose(actual, reference, rtol=0, atol=atol, strict=True)
        return {node.op_type for node in self.graph}


def build_case(op_type, array, *operands, opset=18, dynamic_batch=True, **attributes):
    case = Case(opset)
    case.add_op(op_type, case.add_input(array, dynamic_batch), *operands, **attributes)
    return case


def draw_integers(data, count, low, high):
    return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))


@seeded
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.tuples(*[st.sampled_from([0.4, 0.5, 1.05, 1.5, 2.0, 2.7])] * 2),
    st.booleans(),
    st.booleans(),
)
def test_resize_becomes_matrix_products(mode, coordinates, scales, uses_sizes, antialias):
    sizes = [int(size * scale) for size, scale in zip((7, 10), scales, strict=True)]
    operands = (None, None, sizes) if uses_sizes else (None, scales)
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "axes": [2, 3]}
    antialias = int(antialias and mode != "nearest" and coordinates == "half_pixel")
    case = build_case(
        "Resize", generate_values(2, 3, 7, 10), *operands, antialias=antialias, **attributes
    )
    assert "Resize" not in case.check_rules([resize.decompose_resize])


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5, 3)])
def test_resize_of_1d_and_3d_inputs_becomes_matrix_products(shape):
    scales = [1.0, 1.0, 2.0, 1.5, 3.0][: len(shape)]
    case = build_case("Resize", generate_values(*shape), None, scales, mode="linear")
    assert "Resize" not in case.check_rules([resize.decompose_resize])


@pytest.mark.parametrize(("size", "expected"), [(16, True), (17, False)])
def test_fractional_scale_is_standard_only_if_it_equals_the_size_ratio(size, expected):
    scales = [1.0, 1.0, 1.5, 1.5]
    case = build_case("Resize", generate_values(1, 1, size, size), None, scales, mode="linear")
    assert resize.is_standard_resize(case.graph[0]) == expected


@pytest.mark.parametrize(
    "rule", [convolution.crop_conv_transpose, convolution.decompose_conv_transpose]
)
@seeded
@given(st.data(), st.integers(1, 3), st.integers(1, 2))
def test_conv_transpose_loses_its_padding(rule, data, rank, groups):
    kernel, strides = draw_integers(data, rank, 1, 4), draw_integers(data, rank, 1, 3)
    case = build_case(
        "ConvTranspose",
        generate_values(2, 4, *[5] * rank),
        *(generate_values(4, 3, *kernel), generate_values(3 * groups)),
        group=groups,
        strides=strides,
        dilations=draw_integers(data, rank, 1, 2),
        pads=draw_integers(data, 2 * rank, 0, 2),
        output_padding=[data.draw(st.integers(0, stride - 1)) for stride in strides],
    )
    case.check_rules([rule, windows.promote_1d_window])
    for node in case.graph:
        if node.op_type == "ConvTranspose":
            assert rule is convolution.crop_conv_transpose
            assert not any(node.attributes.get_ints("pads", ()))
            assert not any(node.attributes.get_ints("output_padding", ()))


@seeded
@given(st.data(), st.sampled_from([1, 3]), st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
def test_conv_of_any_rank_becomes_2d_with_explicit_pads(data, rank, auto_pad):
    weight = generate_values(6, 2, *draw_integers(data, rank, 1, 3))
    attributes = {"strides": draw_integers(data, rank, 1, 2), "auto_pad": auto_pad, "group": 2}
    x = generate_values(2, 4, *draw_integers(data, rank, 4, 5))
    case = build_case("Conv", x, weight, generate_values(6), **attributes)
    rules = windows.resolve_auto_pad, windows.promote_1d_window, convolution.decompose_conv_3d
    case.check_rules(rules)
    convolutions = [node for node in case.graph if node.op_type == "Conv"]
    assert {(len(x.inputs[0].shape), "auto_pad" in x.attributes) for x in convolutions} == {
        (4, False)
    }


@settings(seeded, max_examples=40)
@given(st.data(), st.integers(1, 3), st.booleans(), st.integers(0, 1), st.integers(0, 1))
def test_pool_becomes_plain_2d_pool(data, rank, is_maximum, ceil_mode, option):
    kernel = draw_integers(data, rank, 2, 3)
    attributes = {"dilations": [1 + option] * rank} if is_maximum else {"count_include_pad": option}
    case = build_case(
        "MaxPool" if is_maximum else "AveragePool",
        generate_values(2, 2, *draw_integers(data, rank, 5, 8)),
        opset=22,  # It drops a window that starts in the padding, as PyTorch does.
        kernel_shape=kernel,
        strides=draw_integers(data, rank, 1, 3),
        pads=draw_integers(data, rank, 0, 1) * 2,
        ceil_mode=ceil_mode,
        **attributes,
    )
    rules = pooling.decompose_dilated_max_pool, pooling.extract_pool_padding
    case.check_rules([*rules, pooling.decompose_pool_3d, windows.promote_1d_window])
    for node in (node for node in case.graph if node.op_type.endswith("Pool")):
        assert len(node.attributes.get_ints("kernel_shape")) == 2
        assert not any(node.attributes.get_ints("pads"))
        assert not node.attributes.get_int("ceil_mode")
        assert max(node.attributes.get_ints("dilations", [1])) == 1


SINGLE_NODE_CASES = [
    (elementwise.decompose_mish, "Mish", [], {}),
    (elementwise.decompose_softplus, "Softplus", [], {}),
    (elementwise.decompose_hard_sigmoid, "HardSigmoid", [], {"alpha": 0.1}),
    (elementwise.decompose_log_softmax, "LogSoftmax", [], {"axis": 1}),
    *((elementwise.decompose_integer_power, "Pow", [float(n)], {}) for n in (-2, 1, 3, 6)),
    (elementwise.decompose_variadic_operator, "Mean", [1.0, generate_values(6)], {}),
    (elementwise.decompose_prelu, "PRelu", [generate_values(4, 6)], {}),
    (elementwise.decompose_clip, "Clip", [None, 0.5], {}),
    *((functions.inline_function, x, [], {}) for x in ("Selu", "Softsign", "HardSwish", "Shrink")),
    (functions.inline_function, "Celu", [], {"alpha": 0.5}),
    (functions.inline_function, "ReduceL2", [[1, 3]], {"keepdims": 0}),
    (functions.inline_function, "ReduceLogSumExp", [[1]], {}),
    (normalization.decompose_normalization, "InstanceNormalization", [[1.0, 2, 3, 4]] * 2, {}),
    (normalization.decompose_normalization, "LayerNormalization", [generate_values(6)], {}),
    (normalization.decompose_batch_norm, "BatchNormalization", [[1.0, 2, 3, 4]] * 4, {}),
    (normalization.decompose_lp_normalization, "LpNormalization", [], {"axis": 1}),
    (normalization.decompose_local_response_norm, "LRN", [], {"size": 3, "alpha": 0.1}),
    (pooling.decompose_global_pool, "GlobalMaxPool", [], {}),
    (layout.decompose_block_shuffle, "DepthToSpace", [], {"blocksize": 2}),
    (layout.decompose_block_shuffle, "SpaceToDepth", [], {"blocksize": 2}),
    (layout.decompose_expand, "Expand", [[3, 1, 1, 1, 1]], {}),
    (layout.drop_empty_operands, "Concat", [np.zeros((2, 0, 4, 6))], {"axis": 1}),
    (layout.decompose_triangle, "Trilu", [1], {"upper": 0}),
    (indexing.slice_constant_gather, "Gather", [[[1, 2], [-1, 0]]], {"axis": 2}),
    (indexing.slice_constant_gather, "Gather", [-1], {"axis": 1}),
]


@pytest.mark.parametrize(("rule", "op_type", "operands", "attributes"), SINGLE_NODE_CASES)
def test_rule_removes_its_operator(rule, op_type, operands, attributes):
    case = build_case(op_type, 8 * generate_values(2, 4, 4, 6), *operands, **attributes)
    assert op_type not in case.check_rules([rule.select_operators(op_type)])


def test_depth_to_space_in_channel_major_order_has_rank_five():
    case = build_case("DepthToSpace", generate_values(2, 18, 4, 5), blocksize=3, mode="CRD")
    case.check_rules([layout.decompose_block_shuffle, limit_rank(5)])
    assert max(len(node.outputs[0].shape) for node in case.graph) == 5


def test_mish_keeps_fp16_and_does_not_overflow():
    case = build_case("Mish", np.linspace(-300, 300, 601, dtype=np.float16))
    case.check_rules([elementwise.decompose_mish], tolerance=2e-3)
    case.graph.outputs.extend(node.outputs[0] for node in list(case.graph)[:-1])
    assert all(x.dtype == np.float16 and np.isfinite(x).all() for x in case.run_graph())


def test_gemm_becomes_matmul():
    operands = generate_values(5, 3), generate_values(5)
    case = build_case(
        "Gemm", generate_values(3, 4), *operands, transA=1, transB=1, alpha=2.0, beta=0.5
    )
    assert "Gemm" not in case.check_rules([products.decompose_gemm])


@pytest.mark.parametrize(
    "equation",
    [
        "bhid,bhjd->bhij",
        "bchw,oc->bohw",
        "bij,bj,bk->bk",
        "bi,bj",
        "...ij,...jk->...ki",
        "bchw->cb",
    ],
)
def test_einsum_becomes_matmul(equation):
    case = Case()
    terms = equation.partition("->")[0].replace("...", "bc").split(",")
    arrays = [generate_values(*(2 + ord(label) % 3 for label in term)) for term in terms]
    case.add_op("Einsum", *map(case.add_input, arrays), equation=equation)
    assert "Einsum" not in case.check_rules([products.decompose_einsum])


@seeded
@given(st.data(), st.sampled_from(["constant", "edge", "reflect", "wrap"]))
def test_pad_becomes_slices(data, mode):
    pads = draw_integers(data, 6, -1 if mode == "constant" else 0, 2)
    x = generate_values(2, 3, 4, 5)
    case = build_case("Pad", x, pads, 1.5, [1, 2, -1], opset=19, dynamic_batch=False, mode=mode)
    assert "Pad" not in case.check_rules([layout.decompose_pad, indexing.slice_constant_gather])


@seeded
@given(st.integers(1, 3), st.integers(0, 2), st.sampled_from([2, 3, -2]))
def test_strided_slice_has_unit_steps(axis, start, step):
    bounds = (start, 99) if step > 0 else (-1 - start, -99)
    case = build_case("Slice", generate_values(2, 5, 6, 7), *([x] for x in (*bounds, axis, step)))
    assert "MaxPool" in case.check_rules([layout.decompose_strided_slice], tolerance=0)


def test_col2im_becomes_conv_transpose():
    attributes = {"strides": [2, 2], "pads": [1, 0, 1, 0]}
    case = build_case("Col2Im", generate_values(2, 12, 9), [6, 7], [3, 2], **attributes)
    assert "Col2Im" not in case.check_rules([layout.decompose_col2im])


@seeded
@given(st.integers(1, 2), st.integers(1, 30), st.booleans(), st.randoms(use_true_random=False))
def test_constant_scatter_becomes_concat(depth, count, is_transposed, random):
    case = Case()
    value = case.add_input(generate_values(40, 40, 3))
    if is_transposed:
        value = case.add_op("Transpose", value, perm=[1, 2, 0])
    positions = sorted(random.sample(range(40), count))
    indices = [[position, position % 3][:depth] for position in positions]
    updates = case.add_input(generate_values(count, *get_sizes(value)[depth:]))
    if is_transposed and depth == 1:
        updates = case.add_input(generate_values(40, count, 3))
        updates = case.add_op("Transpose", updates, perm=[1, 2, 0])
    case.add_op("ScatterND", value, indices, updates)
    assert "ScatterND" not in case.check_rules([indexing.decompose_constant_scatter], tolerance=0)


@pytest.mark.parametrize("indices", [np.full((2, 1, 3), -2), [[[0, 3, 1], [2, 0, -1]]]])
def test_constant_scatter_of_elements_becomes_concat(indices):
    case = Case()
    x, updates = map(
        case.add_input, (generate_values(2, 4, 3), generate_values(*np.shape(indices)))
    )
    case.add_op("ScatterElements", x, indices, updates, axis=1)
    rules = indexing.decompose_constant_scatter, indexing.decompose_constant_scatter_elements
    assert not any("Scatter" in name for name in case.check_rules(rules, tolerance=0))


def test_broadcast_replaces_expand():
    case = Case()
    x, y = case.add_input(generate_values(2, 1)), case.add_input(generate_values(2, 3))
    case.add_op("Sub", case.add_op("Expand", x, [2, 3]), y)
    assert case.check_rules([layout.bypass_expand], tolerance=0) == {"Sub"}


@pytest.mark.parametrize(("factor", "expected"), [(0.5**0.5, True), (0.7, False)])
def test_gelu_is_recognized_only_with_its_exact_constants(factor, expected):
    case = Case(opset=20)
    x = case.add_input(generate_values(2, 9))
    gate = case.add_op("Add", 1.0, case.add_op("Erf", case.add_op("Mul", factor, x)))
    case.add_op("Mul", case.add_op("Div", x, 2.0), gate)
    assert (case.check_rules([fusion.fuse_activation]) == {"Gelu"}) == expected


def test_assignment_through_a_mask_becomes_where():
    case = Case()
    x, mask = (
        case.add_input(generate_values(4, 4)),
        case.add_input(generate_values(4, 4, seed=1) > 0),
    )
    indices = case.add_op("Transpose", case.add_op("NonZero", mask), perm=[1, 0])
    case.add_op(
        "ScatterND", x, indices, case.add_op("Expand", 7.0, case.add_op("Shape", indices, end=1))
    )
    assert case.check_rules([fusion.fuse_masked_assignment], tolerance=0) == {"Cast", "Where"}


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("op_type", "shape"), [("Gather", (2, 3)), ("GatherElements", (4, 5, 3)), ("GatherND", (3, 2))]
)
def test_gather_of_computed_indices_becomes_grid_sample(op_type, shape, axis):
    case = Case()
    arrays = generate_values(5, 6, 7), generate_integers(*shape, seed=axis)
    attributes = {} if op_type == "GatherND" else {"axis": axis}
    case.add_op(op_type, *map(case.add_input, arrays), **attributes)
    rules = indexing.decompose_gather_nd, indexing.sample_gather
    assert not any("Gather" in name for name in case.check_rules(rules, tolerance=0))


@seeded
@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(1, 2))
def test_gather_of_an_outer_product_becomes_one_gather_per_axis(permutation, order, column_count):
    case = Case()
    value = case.add_op("Transpose", case.add_input(generate_values(5, 6, 7, 8)), perm=permutation)
    grids = generate_integers(3, 2, 1, 1), generate_integers(column_count, 4, seed=1)
    indices = np.stack([x.transpose(order) for x in np.broadcast_arrays(*grids)], -1)
    case.add_op("GatherND", value, indices)
    assert "GatherND" not in case.check_rules([indexing.separate_constant_gather], tolerance=0)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample_becomes_gather(mode, padding_mode, align_corners):
    case = Case()
    inputs = map(case.add_input, (generate_values(2, 3, 5, 7), generate_values(2, 4, 6, 2) / 2))
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    case.add_op("GridSample", *inputs, **attributes)
    assert "GridSample" not in case.check_rules([grid_sample.decompose_grid_sample])


def add_high_rank_operator(case, data, value):
    sizes = get_sizes(value)
    axis = data.draw(st.integers(0, len(sizes) - 1))
    axes = sorted(data.draw(st.sets(st.integers(0, len(sizes) - 1), min_size=1)))
    broadcast = [size if index in axes else 1 for index, size in enumerate(sizes)]
    repeats = [2 if index in axes[:2] else 1 for index in range(len(sizes))]
    operators = {
        "Transpose": lambda: ([], {"perm": data.draw(st.permutations(range(len(sizes))))}),
        "Mul": lambda: ([generate_values(*broadcast)], {}),
        "MatMul": lambda: ([generate_values(*broadcast[:-2], sizes[-1], 2)], {}),
        "Softmax": lambda: ([], {"axis": axis}),
        "Concat": lambda: ([value], {"axis": axis}),
        "CumSum": lambda: ([axis], {}),
        "Gather": lambda: ([[0, -1]], {"axis": axis}),
        "ReduceMean": lambda: ([axes], {}),
        "Slice": lambda: ([[-1] * len(axes), [9] * len(axes), axes], {}),
        "Pad": lambda: ([[1, 0] * len(axes[:2]), 0.5, axes[:2]], {}),
        "Tile": lambda: ([repeats], {}),
        "Expand": lambda: ([[2 if size == 1 else size for size in sizes]], {}),
        "LayerNormalization": lambda: ([generate_values(*sizes[axis:])], {"axis": axis}),
    }
    op_type = data.draw(st.sampled_from(list(operators)))
    operands, attributes = operators[op_type]()
    return case.add_op(op_type, value, *operands, **attributes)


@settings(seeded, max_examples=60)
@given(st.data(), st.sampled_from([(4, False), (5, False), (5, True)]), st.integers(2, 7))
def test_limit_rank_leaves_no_tensor_beyond_the_limit(data, limit, rank):
    case = Case()
    sizes = draw_integers(data, rank, 1, 3)
    value = case.add_op("Reshape", case.add_input(generate_values(1, int(np.prod(sizes)))), sizes)
    for _ in range(2):
        value = add_high_rank_operator(case, data, value)
    case.add_op("Reshape", value, [1, -1])
    case.check_rules([limit_rank(*limit)], tolerance=1e-3)
    for shape in (node.outputs[0].shape for node in case.graph):
        assert len(shape) <= limit[0]
        assert shape[0] == 1 or not limit[1]
    permutations = (node.attributes.get_ints("perm", [0]) for node in case.graph)
    assert all(permutation[0] == 0 for permutation in permutations) or not limit[1]


def assert_float_only(case):
    """Assert that only casts, and the indices of gathers, have another type than float."""
    for node in case.graph:
        if node.op_type != "Cast":
            inputs = node.inputs[:1] if "Gather" in node.op_type else node.inputs
            values = [x for x in (*inputs, *node.outputs) if x and not is_constant(x)]
            assert {value.dtype for value in values} == {ir.DataType.FLOAT}, node


@pytest.mark.parametrize("op_type", ["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"])
@pytest.mark.parametrize("logic", ["And", "Or", "Xor"])
def test_comparison_and_selection_use_only_floats(op_type, logic):
    case = Case()
    x, y = (case.add_input(np.float32(generate_integers(40, seed=i) * 1e-20)) for i in range(2))
    is_zero = case.add_op("Not", case.add_op("Cast", x, to=ir.DataType.BOOL))
    mask = case.add_op(logic, case.add_op(op_type, x, y), is_zero)
    case.add_op("Where", mask, case.add_op("Sign", x), y)
    case.check_rules(FLOAT_RULES, tolerance=0)
    assert_float_only(case)


@pytest.mark.parametrize(
    ("op_type", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})]
)
@pytest.mark.parametrize("divisor", [3, -7])
def test_integer_division_uses_only_floats(op_type, attributes, divisor):
    case = Case()
    x = case.add_op("Cast", case.add_input(np.arange(-50, 50, 0.7, np.float32)), to=7)
    case.add_op(op_type, case.add_op("Add", x, 1), divisor, **attributes)
    case.check_rules(FLOAT_RULES, tolerance=0)
    assert_float_only(case)


@seeded
@given(st.sampled_from(["ArgMax", "ArgMin"]), st.integers(0, 2), *[st.integers(0, 1)] * 2)
def test_argmax_breaks_ties_as_onnx_does(op_type, axis, keepdims, last):
    x = np.float32(generate_integers(6, 7, 8))
    attributes = {"axis": axis, "keepdims": keepdims, "select_last_index": last}
    case = build_case(op_type, x, dynamic_batch=False, **attributes)
    case.check_rules(FLOAT_RULES, tolerance=0)
    assert_float_only(case)


@seeded
@given(st.sampled_from([9, 40, 513, 2500]), st.integers(1, 12), st.integers(0, 1))
def test_top_k_uses_only_floats(size, count, largest):
    assume(count <= size)
    x = generate_values(2, size, 2)
    x = x.round() if size < 512 else x  # Ties.
    attributes = {"axis": 1, "largest": largest, "output_count": 2}
    case = build_case("TopK", x, [count], dynamic_batch=False, **attributes)
    assert "TopK" not in case.check_rules([*FLOAT_RULES, indexing.sample_gather], tolerance=0)
    assert_float_only(case)


def test_wrong_rule_fails_the_comparison():
    rule = define_rule("Mish")(lambda graph, node: graph.add_op("Relu", node.inputs[0]))
    with pytest.raises(AssertionError, match="Not equal"):
        build_case("Mish", generate_values(2, 3)).check_rules([rule])


def test_rule_that_matches_its_own_result_raises():
    rule = define_rule("Relu")(lambda graph, node: graph.add_op("Relu", node.inputs[0]))
    with pytest.raises(UnsupportedOperatorError, match="doesn't end"):
        build_case("Relu", generate_values(2, 3)).check_rules([rule])


def test_rule_leaves_node_unchanged_if_it_needs_a_dynamic_size():
    case = build_case("Resize", generate_values(1, 1, 5, 5), None, [1.0, 1, 1.5, 1.5], mode="cubic")
    case.graph.inputs[0].shape = case.graph[0].outputs[0].shape = ir.Shape([1, 1, None, None])
    assert case.check_rules([resize.decompose_resize]) == {"Resize"}


def test_added_values_map_to_the_original_name():
    case = build_case("Mish", generate_values(2, 3))
    case.check_rules([functions.inline_function.select_operators("Mish")])
    decompose_model(case.model, [elementwise.decompose_softplus])
    assert {get_original_name(node.outputs[0]) for node in case.graph} == {"value0_0"}
    assert len({node.outputs[0].name for node in case.graph}) == len(case.graph) > 3


def test_set_input_shapes_folds_only_what_all_examples_share():
    case = Case()
    x = case.add_input(generate_values(1, 2, 3, 4), dynamic_batch=True)
    shape = case.add_op("Concat", case.add_op("Shape", x, end=2), [-1], axis=0)
    case.graph.outputs.append(case.add_op("Reshape", x, shape))
    set_input_shapes(case.model, [{"input0": [1, 2, 3, 4]}, {"input0": [1, 2, 5, 4]}])
    assert [node.op_type for node in case.graph] == ["Reshape"]
    assert (get_sizes(x), get_sizes(case.graph.outputs[0])) == ([1, 2, -1, 4], [1, 2, -1])
