"""Each layer of `layer_cases.py` has its expected result in each format."""

import re
from dataclasses import replace

import numpy as np
import pytest
from backends.layer_cases import ALL_EXCEPT_ONNX, CASES, SECTIONS
from backends.layer_models import (
    Lambda,
    LayerCase,
    ParallelLayers,
    bisect_failure,
    check_layers,
    generate_batch,
)
from backends.layer_page import LAYER_PAGE, render_page
from sections.outcomes import compare_outputs, compute_expected_outputs
from sections.stock_converters import check_stock_converter
from torch import nn
from torchvision import ops

from repmaf.backends.registry import BACKENDS, GRAPH_BACKEND
from support import mark_slow_cases, require_format

PORTABLE_CASES = [case for case in CASES if not case.rejected_by]
# The default tests export these, and the slow tests export every portable case.
QUICK_NAMES = {
    "conv1d",
    "convtranspose2d_output_padding",
    "gelu",
    "mish_with_inputs_beyond_100",
    "groupnorm",
    "maxpool2d_padded_ceil_mode",
    "adaptiveavgpool2d_unequal_windows",
    "nearest_to_any_size",
    "bilinear_fractional_scale",
    "padding_with_inf_before_a_pool",
    "pixelshuffle",
    "window_partition_in_rank_6",
    "slice_assignment_in_rank_5",
    "gather_at_the_indices_of_topk",
}
SELECTIONS = {"quick": [case for case in CASES if case.name in QUICK_NAMES], "all": PORTABLE_CASES}
CASES_BY_NAME = {case.name: case for case in CASES}
REJECTIONS = [f"{case.name}-{format}" for case in CASES for format in case.rejected_by]
PARTIAL_SUPPORT = [
    f"{case.name}-{format}"
    for case in CASES
    for format in BACKENDS
    if case.rejected_by and format not in case.rejected_by
]


def assert_layers_succeed(cases, format, directory, source=None):
    outcome = check_layers(cases, format, directory, source)
    assert outcome.succeeded, bisect_failure(cases, outcome, format, directory)


@pytest.fixture(scope="module", params=mark_slow_cases(SELECTIONS, "quick"))
def portable_export(request, tmp_path_factory):
    """Cases that every format supports, and their ONNX file, which is checked here."""
    cases, directory = SELECTIONS[request.param], tmp_path_factory.mktemp("layers")
    assert_layers_succeed(cases, GRAPH_BACKEND.name, directory)
    return cases, directory / "layers.onnx"


@pytest.mark.parametrize("format", ALL_EXCEPT_ONNX)
def test_portable_layers_match_pytorch(format, portable_export, tmp_path):
    require_format(format)
    cases, source = portable_export
    assert_layers_succeed(cases, format, tmp_path, source)


@pytest.mark.slow
@pytest.mark.parametrize("pair", PARTIAL_SUPPORT)
def test_partially_supported_layer_matches_pytorch(pair, tmp_path):
    name, format = pair.split("-")
    require_format(format)
    assert_layers_succeed([CASES_BY_NAME[name]], format, tmp_path)


@pytest.mark.parametrize("pair", mark_slow_cases(REJECTIONS, "fft_rfft2-tensorrt"))
def test_unsupported_layer_is_rejected_with_its_location(pair, tmp_path):
    name, format = pair.split("-")
    require_format(format)
    outcome = check_layers([CASES_BY_NAME[name]], format, tmp_path)
    assert outcome.status == "rejected", outcome
    assert f"layers.case_{name}" in outcome.message
    assert re.search(r"layer_(cases|models)\.py, line \d+", outcome.message)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize("input_channels", [1, 5])
@pytest.mark.parametrize("format", BACKENDS)
def test_input_that_is_not_rgb_matches_pytorch(format, input_channels, tmp_path):
    require_format(format)
    cases = [LayerCase("pool", nn.MaxPool2d(2))]
    outcome = check_layers(cases, format, tmp_path, input_channels=input_channels)
    assert outcome.succeeded, outcome


def suppress_boxes(x):
    corners = x[0, :2].flatten(1).T
    return ops.nms(corners.repeat(1, 2) + corners.new_tensor([0, 0, 2, 2]), corners[:, 0], 0.4)


@pytest.mark.slow
@pytest.mark.parametrize("function", [lambda x: x[x > 1], suppress_boxes], ids=["threshold", "nms"])
def test_data_dependent_output_size_is_rejected(function, tmp_path):
    outcome = check_layers([LayerCase("filter", Lambda(function))], GRAPH_BACKEND.name, tmp_path)
    assert outcome.status == "rejected"
    assert "--nms" in outcome.message


@pytest.mark.parametrize(
    "actual",
    [[[[1.0, 2.001]]], [[[1.0, np.nan]]], [[1.0, 2.0]], [[[1.0, 2.0]]] * 2],
    ids=["value", "nan", "shape", "count"],
)
def test_compare_outputs_detects_injected_fault(actual):
    expected = [np.array([[1.0, 2.0]])]
    assert compare_outputs(expected, expected, 1e-4).status == "right"
    assert compare_outputs(list(map(np.array, actual)), expected, 1e-4).status == "wrong"


@pytest.mark.slow
@pytest.mark.parametrize("format", BACKENDS)
def test_stock_converter_check_distinguishes_right_from_wrong(format, tmp_path):
    require_format(format)
    model, batch = ParallelLayers([CASES_BY_NAME["maxpool2d"]]), generate_batch(1)[:1]
    (expected,) = compute_expected_outputs(model, batch)
    statuses = [
        check_stock_converter(model, tmp_path, format, batch, [scale * expected], 1e-4).status
        for scale in (1, 1.01)
    ]
    assert statuses == (["built"] * 2 if format == "tensorrt" else ["right", "wrong"])


def test_case_names_are_unique_and_include_quick_names():
    assert len(CASES_BY_NAME) == len(CASES)
    assert CASES_BY_NAME.keys() >= QUICK_NAMES


def test_layer_page_matches_cases():
    page = LAYER_PAGE.read_text(encoding="utf-8")
    assert page == render_page(SECTIONS), "Run the command in docs/layers.md."
    title, (first, *others) = next(iter(SECTIONS.items()))
    changed_case = replace(first, rejected_by=tuple(BACKENDS.keys() - set(first.rejected_by)))
    assert page != render_page(SECTIONS | {title: [changed_case, *others]})
