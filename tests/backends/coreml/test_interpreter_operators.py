"""The interpreter's operators, compared with coremltools' constant folding or with PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.ops import box_convert, nms

import repmaf
from repmaf.backends.coreml.artifact import import_coremltools
from repmaf.backends.coreml.interpreter import Interpreter
from repmaf.backends.coreml.interpreter_operators import OPERATORS
from support import generate_noise, require_format

X = generate_noise(2, 4, 5, 7)
KERNEL, BIAS = generate_noise(3, 4, 3, 5, seed=1), generate_noise(3, seed=2)
INT8_VALUES = np.arange(-120, 120, 2, np.int8).reshape(2, 3, 4, 5)
POOL = {"kernel_sizes": [2, 2], "strides": [2, 2], "pad_type": "custom", "pad": [0] * 4}
PADDED = {"pad_type": "custom", "pad": [1] * 4}
FIRST_INPUT_NAMES = (
    "boxes",
    "cond",
    "data",
    "input",
    "quantized_data",
    "ref_tensor",
    "start",
    "values",
)
UNIT = np.tanh(X)
MASK = X > 0
INDICES = np.random.default_rng(0).integers(0, 4, (2, 3, 5, 7), np.int32)
ROWS = np.array([[1, 2], [0, 3], [1, 0]], np.int32)
CHANNEL_VALUES = generate_noise(4, seed=3)
GRID = 1.5 * generate_noise(2, 3, 6, 2, seed=4)
SCATTERED = generate_noise(2, 3, 5, 7, seed=5)

COREMLTOOLS_CASES = [
    *((op_type, {"x": UNIT}) for op_type in ("acos", "asin", "atan", "atanh", "tan")),
    *((op_type, {}) for op_type in ("ceil", "cos", "cosh", "exp2", "floor", "round", "shape")),
    *((op_type, {}) for op_type in ("sign", "sin", "sinh", "softsign", "square")),
    *((op_type, {"x": X * X, "epsilon": 0.1}) for op_type in ("inverse", "log", "rsqrt")),
    *((op_type, {"alpha": 0.3}) for op_type in ("elu", "threshold")),
    *(
        (op_type, {"x": X.round(), "y": np.float32([1, 2, -1, 1, -2, 1, 3])})
        for op_type in (
            *("equal", "floor_div", "greater", "greater_equal", "less", "less_equal"),
            *("maximum", "minimum", "mod", "not_equal"),
        )
    ),
    *((f"logical_{name}", {"x": MASK, "y": MASK[0]}) for name in ("and", "or", "xor")),
    *((f"reduce_{name}", {"axes": [-1, 1]}) for name in ("l2_norm", "log_sum_exp", "min", "prod")),
    *((f"reduce_arg{name}", {"axis": 1, "keep_dims": name == "max"}) for name in ("max", "min")),
    *(("cast", {"x": X * 3, "dtype": dtype}) for dtype in ("bool", "int32")),
    *(("cumsum", {"axis": 2, "exclusive": x, "reverse": x}) for x in (False, True)),
    *(("topk", {"k": 3, "axis": 2, "ascending": x}) for x in (False, True)),
    ("argsort", {"axis": 1}),
    ("band_part", {"lower": 1, "upper": -1}),
    ("einsum", {"values": [X[0], generate_noise(7, 5, 3)], "equation": "chw,whr->chr"}),
    ("expand_dims", {"x": X[0], "axes": [-1, 1]}),
    ("fill", {"shape": [2, 3], "value": 1.5}),
    ("fill_like", {"ref_tensor": X, "value": 1.5}),
    ("gather", {"indices": ROWS, "axis": 2}),
    ("gather_along_axis", {"indices": INDICES, "axis": 1}),
    ("gelu", {"mode": "SIGMOID_APPROXIMATION"}),
    ("layer_norm", {"axes": [1], "gamma": CHANNEL_VALUES}),
    ("linear_activation", {"alpha": 0.3, "beta": 2.0}),
    ("logical_not", {"x": MASK}),
    ("non_zero", {"x": MASK}),
    ("range_1d", {"start": 2, "end": 9, "step": 3}),
    ("relu6", {"x": X * 5}),
    ("reshape", {"shape": [0, 0, 35, -1]}),
    ("reverse", {"axes": [1, -1]}),
    (
        "scatter_along_axis",
        {"data": X, "indices": INDICES[:, :1], "updates": UNIT[:, :1], "axis": 1, "mode": "update"},
    ),
    ("select", {"cond": MASK, "a": X, "b": UNIT[0]}),
    (
        "slice_by_index",
        {
            **{"begin": [1, 3, 1, -2], "end": [0, 2, 0, 1], "stride": [1, 1, 2, -2]},
            **{"begin_mask": [False, True, False, False], "end_mask": [False, False, True, False]},
            "squeeze_mask": [True, False, False, False],
        },
    ),
    ("slice_by_size", {"begin": [0, 1, -3, 2], "size": [-1, 2, 2, -1]}),
    ("softplus_parametric", {"alpha": CHANNEL_VALUES, "beta": generate_noise(4)}),
    ("squeeze", {"x": X[:1, :, :1], "axes": [-2]}),
    ("stack", {"values": [X, UNIT], "axis": 2}),
    ("thresholded_relu", {"x": X.copy(), "alpha": 0.3}),  # Its inference writes to the input.
    ("tile", {"reps": [1, 2, 1, 3]}),
    *((op_type, {}) for op_type in ("abs", "erf", "exp", "softplus", "tanh")),
    *(("gelu", {"mode": mode}) for mode in ("EXACT", "TANH_APPROXIMATION")),
    *((f"reduce_{op_type}", {"axes": [1], "keep_dims": False}) for op_type in ("max", "sum")),
    ("clip", {"alpha": -0.5, "beta": 0.7}),
    ("layer_norm", {"axes": [3], "gamma": generate_noise(7), "beta": generate_noise(7, seed=1)}),
    ("leaky_relu", {"alpha": 0.1}),
    ("matmul", {"y": generate_noise(3, 7), "transpose_y": True}),
    *(
        ("pad", {"pad": [1, 0, 2, 3], "mode": mode})
        for mode in ("constant", "reflect", "replicate")
    ),
    ("pow", {"y": 2.0}),
    ("prelu", {"alpha": generate_noise(4)}),
    ("sigmoid_hard", {"alpha": 0.4, "beta": 0.5}),
    ("split", {"split_sizes": [1, 3], "axis": 1}),
    ("sqrt", {"x": X * X}),
    ("transpose", {"perm": [0, 2, 3, 1]}),
    ("add", {"y": generate_noise(2, 4, 1, 1)}),
    ("cast", {"dtype": "fp16"}),
    ("concat", {"values": [X, X[:, :2] * 2], "axis": 1}),
    ("dequantize", {"input": INT8_VALUES, "scale": np.float32(0.3)}),
    ("identity", {}),
    ("linear", {"x": X[0, 0], "weight": generate_noise(3, 7), "bias": BIAS}),
    ("mul", {"y": generate_noise(4, 1, 1)}),
    ("quantize", {"input": X, "scale": np.float32(0.01), "output_dtype": "int8"}),
    ("real_div", {"y": generate_noise(4, 1, 1)}),
    ("reduce_mean", {"axes": [2, 3], "keep_dims": True}),
    ("relu", {}),
    ("reshape", {"shape": [-1, 35]}),
    ("sigmoid", {"x": X * 20}),
    (
        "slice_by_index",
        {"begin": [0] * 4, "end": [0, 0, 4, 5], "end_mask": [True, True, False, False]},
    ),
    ("softmax", {"axis": -1}),
    ("split", {"num_splits": 2, "axis": 1}),
    ("sub", {"y": generate_noise(4, 1, 1)}),
]
PYTORCH_CASES = [
    *(
        (
            "resample",
            {
                **{"coordinates": GRID, "sampling_mode": mode, "align_corners": aligned},
                **{"padding_mode": padding, "padding_value": 0.0},
                "coordinates_mode": "normalized_minus_one_to_one",
            },
            partial(
                functional.grid_sample,
                grid=torch.tensor(GRID),
                mode=mode,
                padding_mode=pytorch_padding,
                align_corners=aligned,
            ),
        )
        # coremltools' own front end pairs the padding modes in this way.
        for padding, pytorch_padding, aligned in (
            *(("constant", "zeros", False), ("border", "border", True)),
            *(("reflection", "reflection", True), ("symmetric", "reflection", False)),
        )
        for mode in ("bilinear", "nearest")
    ),
    *(
        (
            "upsample_bilinear",
            {"scale_factor_height": 2, "scale_factor_width": 3, "align_corners": aligned},
            partial(
                functional.interpolate, scale_factor=(2, 3), mode="bilinear", align_corners=aligned
            ),
        )
        for aligned in (False, True)
    ),
    (
        "upsample_nearest_neighbor",
        {"scale_factor_height": 1.7, "scale_factor_width": 0.5},
        lambda x: functional.interpolate(x, (8, 3)),
    ),
    (
        "conv",
        {"x": X[0], "weight": KERNEL[:, :, :2].transpose(0, 3, 1, 2)[..., 0], "pad_type": "same"},
        lambda x: functional.conv1d(functional.pad(x[0], (1, 2)), torch.tensor(KERNEL[:, :, 0]).mT),
    ),
    (
        "conv",
        {"x": X[None], "weight": np.stack([KERNEL, -KERNEL], 1), "strides": [1, 2, 1]},
        lambda x: functional.conv3d(
            x[None], torch.tensor(np.stack([KERNEL, -KERNEL], 1)), stride=(1, 2, 1)
        ),
    ),
    (
        "conv_transpose",
        {"weight": KERNEL.swapaxes(0, 1), "groups": 2, "strides": [2, 1], "dilations": [1, 2]},
        lambda x: functional.conv_transpose2d(
            x, torch.tensor(KERNEL.swapaxes(0, 1)), stride=(2, 1), groups=2, dilation=(1, 2)
        ),
    ),
    (
        "max_pool",
        {"x": X[None], "kernel_sizes": [2, 3, 2], "strides": [2, 1, 2], "pad_type": "valid"},
        lambda x: functional.max_pool3d(x[None], (2, 3, 2), (2, 1, 2)),
    ),
    ("crop", {"crop_height": [1, 0], "crop_width": [2, 1]}, lambda x: x[..., 1:, 2:-1]),
    (
        "depth_to_space",
        {"x": X.reshape(1, 8, 5, 7)[:, [0, 4, 1, 5, 2, 6, 3, 7]], "block_size": 2},
        lambda x: functional.pixel_shuffle(x.reshape(1, 8, 5, 7), 2),
    ),
    (
        "space_to_depth",
        {"x": X[:, :2, :4, :6], "block_size": 2},
        lambda x: functional.pixel_unshuffle(x[:, :2, :4, :6], 2)[:, [0, 4, 1, 5, 2, 6, 3, 7]],
    ),
    ("pixel_shuffle", {"upscale_factor": 2}, lambda x: functional.pixel_shuffle(x, 2)),
    (
        "pixel_unshuffle",
        {"x": X[..., :4, :6], "downscale_factor": np.uint32(2)},
        lambda x: functional.pixel_unshuffle(x[..., :4, :6], 2),
    ),
    ("gather_nd", {"indices": ROWS}, lambda x: x[[1, 0, 1], [2, 3, 0]]),
    ("gather_nd", {"indices": ROWS[:2], "batch_dims": 1}, lambda x: x[[0, 1], [1, 0], [2, 3]]),
    (
        "instance_norm",
        {"gamma": CHANNEL_VALUES, "beta": -CHANNEL_VALUES},
        lambda x: functional.instance_norm(
            x, weight=torch.tensor(CHANNEL_VALUES), bias=-torch.tensor(CHANNEL_VALUES)
        ),
    ),
    (
        "one_hot",
        {"indices": ROWS, "one_hot_vector_size": 5, "axis": 0},
        lambda x: functional.one_hot(torch.tensor(ROWS).long(), 5).movedim(-1, 0),
    ),
    (
        "scatter",
        {"data": X, "indices": [3, 0, 3], "updates": SCATTERED, "axis": 1, "mode": "add"},
        lambda x: x.index_add(1, torch.tensor([3, 0, 3]), torch.tensor(SCATTERED)),
    ),
    (
        "scatter_nd",
        {"data": X, "indices": ROWS, "updates": SCATTERED[0], "mode": "update"},
        lambda x: x.index_put(tuple(torch.tensor(ROWS.T)), torch.tensor(SCATTERED[0])),
    ),
    (
        "sliding_windows",
        {"axis": 2, "size": 2, "stride": 2},
        lambda x: x.unfold(2, 2, 2).movedim(-1, 3),
    ),
    (
        "conv",
        {
            "weight": KERNEL,
            "bias": BIAS,
            "pad_type": "custom",
            "pad": [1, 0, 2, 3],
            "strides": [1, 2],
        },
        lambda x: functional.conv2d(
            functional.pad(x, (2, 3, 1, 0)), torch.tensor(KERNEL), torch.tensor(BIAS), (1, 2)
        ),
    ),
    (
        "conv",
        {"weight": KERNEL[:2, :2, :2], "groups": 2, "dilations": [2, 1]},
        lambda x: functional.conv2d(x, torch.tensor(KERNEL[:2, :2, :2]), None, 1, 0, (2, 1), 2),
    ),
    (
        "conv_transpose",
        {"weight": KERNEL.swapaxes(0, 1), "bias": BIAS, "strides": [2, 3], **PADDED},
        lambda x: functional.conv_transpose2d(
            x, torch.tensor(KERNEL.swapaxes(0, 1)), torch.tensor(BIAS), (2, 3), 1
        ),
    ),
    (
        "batch_norm",
        {
            "mean": X[0, :, 0, 0],
            "variance": X[1, :, 0, 0] ** 2,
            "gamma": generate_noise(4),
            "beta": generate_noise(4),
        },
        lambda x: functional.batch_norm(
            x, x[0, :, 0, 0], x[1, :, 0, 0] ** 2, *[torch.tensor(generate_noise(4))] * 2
        ),
    ),
    *(
        (
            "avg_pool",
            POOL | PADDED | {"exclude_padding_from_average": not counts},
            partial(functional.avg_pool2d, kernel_size=2, padding=1, count_include_pad=counts),
        )
        for counts in (True, False)
    ),
    *(
        (
            "resize_bilinear",
            {"target_size_height": 11, "target_size_width": 4, "sampling_mode": mode},
            partial(functional.interpolate, size=(11, 4), mode="bilinear", align_corners=aligned),
        )
        for mode, aligned in (("UNALIGN_CORNERS", False), ("STRICT_ALIGN_CORNERS", True))
    ),
    (
        "max_pool",
        POOL | PADDED | {"ceil_mode": True},
        lambda x: functional.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    ),
    ("silu", {}, functional.silu),
    ("max_pool", POOL, lambda x: functional.max_pool2d(x, 2)),
    ("max_pool", POOL | {"ceil_mode": True}, lambda x: functional.max_pool2d(x, 2, ceil_mode=True)),
    (
        "upsample_nearest_neighbor",
        {"scale_factor_height": 2, "scale_factor_width": 3},
        lambda x: functional.interpolate(x, scale_factor=(2, 3)),
    ),
]


@pytest.fixture(autouse=True)
def _require_coreml():
    require_format("coreml")


def evaluate_operator(op_type, arguments, target="iOS17"):
    """Return each interpreter result with the variable that coremltools inferred for it."""
    ct = import_coremltools()
    builder = ct.converters.mil.mil.Builder
    if arguments.keys().isdisjoint(FIRST_INPUT_NAMES) and op_type not in ("fill", "one_hot"):
        arguments = {"x": X, **arguments}

    @builder.program([builder.TensorSpec((1,))], opset_version=ct.target[target])
    def build_program(unused):
        return getattr(builder, op_type)(**arguments)

    function = build_program.functions["main"]
    actual = Interpreter(function).evaluate_program({}, [var.name for var in function.outputs])
    return [(actual[var.name], var) for var in function.outputs]


def test_operator_cases_cover_every_operator():
    # A classifier's outputs are checked against its logits on every run, and the others below.
    exempt = {"classify", "constexpr_affine_dequantize", "lstm", "non_maximum_suppression"}
    assert {case[0] for case in (*COREMLTOOLS_CASES, *PYTORCH_CASES)} == OPERATORS.keys() - exempt


@pytest.mark.parametrize(("op_type", "arguments"), COREMLTOOLS_CASES)
def test_operator_matches_coremltools(op_type, arguments):
    for actual, var in evaluate_operator(op_type, arguments):
        expected = var.op.materialized_val_inference() if op_type == "dequantize" else var.val
        expected = expected if expected.dtype in (np.int32, bool) else expected.astype(np.float32)
        np.testing.assert_allclose(actual, expected, 2e-6, 1e-6, strict=True)


@pytest.mark.parametrize(("op_type", "arguments", "expected"), PYTORCH_CASES)
def test_operator_matches_pytorch(op_type, arguments, expected):
    ((actual, var),) = evaluate_operator(op_type, arguments)
    assert (var.val, var.shape) == (None, actual.shape)
    np.testing.assert_allclose(actual, expected(torch.tensor(X)), atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_weights_are_dequantized_per_channel(axis):
    channels = INT8_VALUES.shape[axis]
    parameters = {
        "scale": generate_noise(channels),
        "zero_point": np.arange(channels, dtype=np.int8),
        "axis": axis,
    }
    ((actual, var),) = evaluate_operator(
        "constexpr_affine_dequantize", {"quantized_data": INT8_VALUES, **parameters}
    )
    np.testing.assert_allclose(actual, var.op.materialized_val_inference(), rtol=1e-6)


@pytest.mark.parametrize("target", ["iOS16", "iOS17"])
def test_non_maximum_suppression_matches_torchvision(target):
    boxes = np.abs(generate_noise(2, 30, 4)) + np.float32(0.5)
    scores = generate_noise(2, 30, 1, seed=1)
    arguments = {"boxes": boxes, "scores": scores, "score_threshold": -9.0}
    if target == "iOS17":
        arguments = {"boxes": boxes.mT, "scores": scores.mT}
    arguments |= {"iou_threshold": 0.3, "max_boxes": 25}
    indices, _ = evaluate_operator("non_maximum_suppression", arguments, target)[2]
    for sample, actual in enumerate(indices):
        corners = box_convert(torch.tensor(boxes[sample]), "cxcywh", "xyxy")
        expected = nms(corners, torch.tensor(scores[sample, :, 0]), 0.3).tolist()
        assert 1 < len(expected) < 25
        assert actual.tolist() == expected + [-1] * (25 - len(expected))


def test_interleaved_concat_matches_pytorch():  # coremltools' inference ignores `interleave`.
    arguments = {"values": [X, UNIT], "axis": 1, "interleave": True}
    ((actual, _),) = evaluate_operator("concat", arguments)
    expected = functional.channel_shuffle(torch.tensor(np.concatenate([X, UNIT], 1)), 2)
    np.testing.assert_array_equal(actual, expected)


def test_lstm_matches_pytorch():
    torch.manual_seed(0)
    layer = torch.nn.LSTM(7, 3, bidirectional=True).requires_grad_(False)
    states = generate_noise(2, 2, 5, 3)
    initial_h, initial_c = np.concatenate(states.swapaxes(0, 1), -1)
    arguments = {"x": X[0], "initial_h": initial_h, "initial_c": initial_c}
    for suffix, source in (("", "l0"), ("_back", "l0_reverse")):
        weights = {x: getattr(layer, f"{x}_{source}") for x in ("weight_ih", "weight_hh")}
        weights["bias"] = getattr(layer, f"bias_ih_{source}") + getattr(layer, f"bias_hh_{source}")
        for name, values in weights.items():  # MIL has the output gate before the cell's.
            arguments[name + suffix] = (
                values.unflatten(0, (4, 3))[[0, 1, 3, 2]].flatten(0, 1).numpy()
            )
    results = evaluate_operator(
        "lstm", arguments | {"direction": "bidirectional", "output_sequence": True}
    )
    sequence, final_states = layer(torch.tensor(X[0]), tuple(torch.tensor(states)))
    expected = sequence, *(torch.cat(list(state), -1) for state in final_states)
    for (actual, _), values in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual, values, atol=1e-6)


def test_result_with_undeclared_shape_raises_input_error(monkeypatch):
    monkeypatch.setitem(OPERATORS, "relu", lambda x: x[..., 1:])
    with pytest.raises(repmaf.InputError, match=r"declares the shape \(2, 4, 5, 7\)"):
        evaluate_operator("relu", {})


def test_fp16_results_are_rounded_and_overflow():
    x, y = np.float16([2048, 60000]), np.float16([1, 60000])
    with np.errstate(over="ignore"):
        ((actual, _),) = evaluate_operator("add", {"x": x, "y": y})
    assert actual.tolist() == [2048, np.inf]


@pytest.mark.parametrize(
    ("op_type", "arguments"),
    [
        ("l2_norm", {}),
        ("conv", {"weight": KERNEL, "pad_type": "same_lower"}),
        ("pad", {"pad": [1, 1, 0, 0, 0, 0], "mode": "reflect"}),
        ("gather_along_axis", {"indices": np.full(X.shape, -1, np.int32)}),
    ],
)
def test_unsupported_operator_raises_input_error(op_type, arguments):
    with pytest.raises(repmaf.InputError, match=f"doesn't support.*{op_type}"):
        evaluate_operator(op_type, arguments)
